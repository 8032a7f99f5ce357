"""Spearman and Pearson correlation of the sliced distances with exact OTDD, on pairs of disjoint CIFAR-10 subsets.

"published": the subsets differ only by chance, and their size varies from pair to pair.
"fixed": all have one size, and the second of a pair is changed in one way, at a random strength.
"""

from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from _common import in_parallel, parser, print_table
from scipy.stats import pearsonr, spearmanr
from torch import Tensor

from sw_lightning import dataset_distance
from sw_lightning.datamodules import open_labelled

CHANGES = ("label noise", "class imbalance", "pixel noise", "brightness", "occlusion")
ESTIMATORS = list(product(("swb1dg", "swbg", "sotdd"), ("linear", "conv")))
MEAN, STD = torch.tensor([[0.4914, 0.4822, 0.4465], [0.247, 0.243, 0.261]])[..., None, None]


@cache
def cifar(folder: Path) -> tuple[Tensor, np.ndarray]:
    return open_labelled(folder / "cifar10/train_10k.npz").train


def changed(
    images: Tensor, labels: np.ndarray, size: int, change: str, rng: np.random.Generator
) -> tuple[Tensor, np.ndarray]:
    strength = rng.uniform()
    chances = np.exp(-5 * strength * rng.permutation(10)[labels] / 9 * (change == "class imbalance"))
    rows = rng.choice(len(labels), size, replace=False, p=chances / chances.sum())
    images, labels = images[rows], labels[rows]
    if change == "label noise":
        labels = np.where(rng.uniform(size=size) < strength, rng.integers(10, size=size), labels)
    elif change == "pixel noise":
        images += 0.2 * strength * torch.from_numpy(rng.standard_normal(images.shape, np.float32))
    elif change == "brightness":
        images += 0.3 * strength
    elif change == "occlusion":
        side = round(20 * strength)
        for image, (top, left) in zip(images, rng.integers(33 - side, size=(size, 2)), strict=True):
            image[:, top : top + side, left : left + side] = 0
    return images.clamp(0, 1), labels


def distances(folder: Path, device: str, slices: int, size: int, change: str, seed: int) -> list[float]:
    """Exact OTDD, then each estimator."""
    (images, labels), rng = cifar(folder), np.random.default_rng(seed)
    first, rest = np.split(rng.permutation(len(labels)), [size])
    other, other_labels = changed(images[rest], labels[rest], size, change, rng)
    pair = (((images[first] - MEAN) / STD).to(device), labels[first], ((other - MEAN) / STD).to(device), other_labels)
    torch.manual_seed(seed)
    sliced = [dataset_distance(*pair, method=m, projection=way, num_slices=slices).item() for m, way in ESTIMATORS]
    return [dataset_distance(*pair, method="otdd").item(), *sliced]


def correlations(name: str, values: list[list[float]]) -> list[str]:
    otdd, *sliced = np.array(values).T
    return [f"{name} ({len(otdd)})", *(f"{spearmanr(otdd, s)[0]:.2f} / {pearsonr(otdd, s)[0]:.2f}" for s in sliced)]


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--pairs", type=int, default=60)
    flags.add_argument("--slices", type=int, default=5000)
    flags.add_argument("--size", type=int, default=2000, help="of the fixed protocol's sets")
    flags.add_argument("--protocols", choices=["published", "fixed"], nargs="+", default=["published", "fixed"])
    options = flags.parse_args()
    shared, rows = (options.data, options.device, options.slices), []
    if "published" in options.protocols:
        sizes = np.random.default_rng(0).choice(range(2500, 5001, 500), options.pairs).tolist()
        results = in_parallel(distances, [(*shared, n, "none", seed) for seed, n in enumerate(sizes)], options.workers)
        rows.append(correlations("published", list(results.values())))
    if "fixed" in options.protocols:
        cases = [(*shared, options.size, CHANGES[seed % len(CHANGES)], seed) for seed in range(options.pairs)]
        results = in_parallel(distances, cases, options.workers)
        rows.append(correlations("fixed size, all changes", list(results.values())))
        rows += [correlations(change, [results[case] for case in cases if change in case]) for change in CHANGES]
    print_table(["Pairs", *(", ".join(estimator) for estimator in ESTIMATORS)], rows)


if __name__ == "__main__":
    main()
