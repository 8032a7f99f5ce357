"""Why the sliced distances' rank correlation with exact OTDD is not higher, on disjoint CIFAR-10 subsets.

"imbalance": each pair is drawn twice with the same class shares. If OTDD follows neither those shares nor its own
second draw, nothing can follow OTDD closely. "chance": the published protocol, where sets differ only by chance, and
their size varies.
"""

from pathlib import Path

import numpy as np
import torch
from _common import in_parallel, parser, print_table
from otdd_correlation import MEAN, STD, cifar
from scipy.stats import spearmanr

from sw_lightning import dataset_distance

METHODS = ("otdd", "swb1dg", "swbg", "sotdd")


def distances(folder: Path, slices: int, size: int, strength: float, pair: int, draw: int) -> list[float]:
    """The total variation between the two sets' class shares, and then each distance."""
    (images, labels), rng = cifar(folder), np.random.default_rng([pair, draw])
    first, rest = np.split(rng.permutation(len(labels)), [size])
    chances = np.exp(-5 * strength * np.random.default_rng(pair).permutation(10)[labels[rest]] / 9)
    second = rng.choice(rest, size, replace=False, p=chances / chances.sum())
    sets = [part for rows in (first, second) for part in ((images[rows] - MEAN) / STD, labels[rows])]
    shares = [np.bincount(labels[rows], minlength=10) / size for rows in (first, second)]
    torch.manual_seed(pair)
    found = [dataset_distance(*sets, method=method, num_slices=slices).item() for method in METHODS]
    return [abs(shares[0] - shares[1]).sum() / 2, *found]


def rank(a: np.ndarray, b: np.ndarray) -> str:
    """Spearman's correlation, with a bootstrap 95% interval."""
    resamples = np.random.default_rng(0).integers(len(a), size=(1000, len(a)))
    low, high = np.percentile([spearmanr(a[rows], b[rows])[0] for rows in resamples], [2.5, 97.5])
    return f"{spearmanr(a, b)[0]:.2f} ({low:.2f} to {high:.2f})"


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--pairs", type=int, default=50)
    flags.add_argument("--slices", type=int, default=1000)
    options = flags.parse_args()
    shared, rng = (options.data, options.slices), np.random.default_rng(0)

    strengths = rng.uniform(size=options.pairs).tolist()
    cases = [(*shared, 1000, strength, pair, draw) for draw in (0, 1) for pair, strength in enumerate(strengths)]
    once, again = np.array(list(in_parallel(distances, cases, options.workers).values())).reshape(2, options.pairs, -1)
    print_table(
        ["Imbalance", "With the shares' distance", "With OTDD", "With its own second draw", "Largest over least"],
        (
            [name, rank(own, once[:, 0]), rank(own, once[:, 1]), rank(own, second), own.max() / own.min()]
            for name, own, second in zip(METHODS, once.T[1:], again.T[1:], strict=True)
        ),
    )

    sizes = rng.choice(range(1500, 3001, 100), options.pairs)
    cases = [(*shared, int(size), 0.0, pair, 0) for pair, size in enumerate(sizes)]
    found = np.array(list(in_parallel(distances, cases, options.workers).values())).T[1:]
    logs = np.log(sizes)
    residuals = [np.log(own) - np.polyval(np.polyfit(logs, np.log(own), 1), logs) for own in found]
    print_table(
        ["Chance", "With OTDD", "With 1 / size", "With OTDD, size taken out", "Scatter at one size"],
        (
            [name, rank(own, found[0]), rank(own, 1 / sizes), rank(left, residuals[0]), f"{left.std():.1%}"]
            for name, own, left in zip(METHODS, found, residuals, strict=True)
        ),
    )


if __name__ == "__main__":
    main()
