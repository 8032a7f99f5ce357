"""Does a labelled distance rank sources by how well a classifier trained on them does on the target?

The sets are five classes each of MNIST, scikit-learn's digits, Fashion-MNIST and CIFAR-10, as grey pictures of 16 by
16. Distances ignore the labels' names, so the classifier's classes are paired with the target's at best on half of the
target, and its accuracy is read on the other half.
"""

import time
from itertools import product
from pathlib import Path

import numpy as np
import torch
from _common import parser, print_table
from scipy.optimize import linear_sum_assignment
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression

from sw_lightning import dataset_distance
from sw_lightning.datamodules import Labelled, open_labelled
from sw_lightning.labelled import METHODS, rank_sources

ROWS = 440


def real_sets(folder: Path) -> dict[str, tuple[Labelled, Labelled]]:
    """Two disjoint samples of each set: one as a source, and one as a target."""
    sets = {}
    for name, first in product(
        (f"{folder}/mnist", "digits", f"{folder}/fashion_mnist", f"{folder}/cifar10/train_10k.npz"), (0, 5)
    ):
        images, labels = open_labelled(name, classes=range(first, first + 5), max_samples=2 * ROWS).train
        points = torch.nn.functional.interpolate(
            images.mean(1, keepdim=True), 16, mode="bilinear", antialias=True
        ).flatten(1)
        one, other = np.split(np.random.default_rng(0).permutation(len(labels)), 2)
        sets[f"{name} {first}"] = (
            Labelled(points[one], labels[one] - first),
            Labelled(points[other], labels[other] - first),
        )
    return sets


def transferred_accuracy(classifier: LogisticRegression, target: Labelled) -> float:
    guesses, counts = classifier.predict(target.points.numpy()), np.zeros((5, 5))
    np.add.at(counts, (guesses[::2], target.labels[::2]), 1)
    return float((linear_sum_assignment(counts, maximize=True)[1][guesses[1::2]] == target.labels[1::2]).mean())


def main() -> None:
    sets = real_sets(parser(__doc__).parse_args().data)
    classifiers = {
        name: LogisticRegression(max_iter=500).fit(one.points.numpy(), one.labels) for name, (one, _) in sets.items()
    }
    pairs = [(source, target) for source, target in product(sets, sets) if source != target]
    accuracy = np.array([transferred_accuracy(classifiers[source], sets[target][1]) for source, target in pairs])
    rows = []
    for method in ("difference of means", *METHODS, "rank_sources"):
        start, found = time.perf_counter(), []
        for source, target in pairs:
            first, second = sets[source][0], sets[target][1]
            if method in METHODS:
                found.append(
                    dataset_distance(*first, *second, method=method, generator=torch.Generator().manual_seed(0)).item()
                )
            elif method == "rank_sources":
                found.append(rank_sources({source: first}, second)[0][1])
            else:
                found.append((first.points.mean(0) - second.points.mean(0)).norm().item())
        by_target = [
            spearmanr(*(np.array(side)[[pair[1] == name for pair in pairs]] for side in (found, -accuracy)))[0]
            for name in sets
        ]
        rows.append(
            [
                method,
                f"{spearmanr(found, -accuracy)[0]:.2f}",
                f"{np.mean(by_target):.2f}",
                1000 * (time.perf_counter() - start) / len(pairs),
            ]
        )
    print_table(
        ["Distance", f"Spearman with the error, {len(pairs)} pairs", "Mean within one target", "ms for a pair"], rows
    )
    print(f"\nAccuracy runs from {accuracy.min():.0%} to {accuracy.max():.0%}, and chance is 20%.")


if __name__ == "__main__":
    main()
