"""Which distance ranks damaged copies of CIFAR by how well a classifier that they train does on clean pictures?

Each figure is Spearman's correlation with that classifier's error, as the median over the seeds. The target has 600
pictures, and each source 400 others. The classifier is tested on 3,000 more.
"""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from _common import parser, print_table, silence
from _map_tasks import resnet
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from sw_lightning import dataset_distance
from sw_lightning.labelled import rank_sources

Labelled = tuple[Tensor, Tensor]


def damaged(pictures: Tensor, labels: Tensor) -> list[Labelled]:
    covered = pictures.clone()
    covered[..., 8:24, 8:24] = 0.5
    changed = [
        pictures,
        pictures.roll(1, 1),
        pictures.roll((8, 8), (2, 3)),
        pictures**3,
        covered,
        transforms.rotate(pictures, 30),
        transforms.solarize(pictures, 0.5),
        (2 * pictures).floor(),
        pictures.where(torch.rand_like(pictures[:, :1]) > 0.2, 1.0),
        pictures.lerp(pictures.roll(1, 0), 0.45),
    ]
    wrong = [labels.where(torch.rand(len(labels)) > share, labels.roll(1)) for share in (0.2, 0.5)]
    return [(one, labels) for one in changed] + [(pictures, one) for one in wrong]


def each(distance: Callable[..., object], sources: list[Labelled], target: Labelled, **settings: str) -> list[float]:
    return [float(distance(*source, *target, **settings)) for source in sources]  # type: ignore[arg-type]


def class_means(x: Tensor, a: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return torch.stack([x[a == label].mean(0) - y[b == label].mean(0) for label in range(10)]).norm()


def ranked(sources: list[Labelled], target: Labelled) -> list[float]:
    found = dict(rank_sources(dict(enumerate(sources)), target))
    return [found[place] for place in range(len(sources))]


METHODS: dict[str, Callable[[list[Labelled], Labelled], list[float]]] = {
    "The gaps between class means": partial(each, class_means),
    "swb1dg": partial(each, dataset_distance),
    "swb1dg, slicer classes": partial(each, dataset_distance, slicer="classes"),
    "otdd": partial(each, dataset_distance, method="otdd"),
    "rank_sources": ranked,
}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = flags.parse_args()
    silence()
    data = np.load(options.data / "cifar10/train_10k.npz")
    pictures, labels = (
        torch.from_numpy(data["images"]).permute(0, 3, 1, 2) / 255,
        torch.from_numpy(data["labels"]).long(),
    )
    views: dict[str, Callable[[Tensor], Tensor]] = {"Pixels": lambda rows: rows.flatten(1), "ResNet-18": resnet}
    found = defaultdict(list)
    for seed in options.seeds:
        torch.manual_seed(seed)
        own, known, tested = torch.randperm(len(labels))[:4000].split([400, 600, 3000])
        spoilt = damaged(pictures[own], labels[own])
        for view, encode in views.items():
            sources, rows = [(encode(one), classes) for one, classes in spoilt], encode(pictures[tested])
            errors = [
                1 - LogisticRegression(C=0.05, max_iter=60).fit(*one).score(rows, labels[tested]) for one in sources
            ]
            target = encode(pictures[known]), labels[known]
            for name, method in METHODS.items():
                started = time.process_time()
                distances = method(sources, target)
                found[name, view].append((spearmanr(distances, errors)[0], time.process_time() - started))
    print_table(
        ["Distance", *views, *(f"CPU seconds, {view}" for view in views)],
        (
            [name, *(statistics.median(one[at] for one in found[name, view]) for at in (0, 1) for view in views)]
            for name in METHODS
        ),
    )


if __name__ == "__main__":
    main()
