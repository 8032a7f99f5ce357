"""``compare`` on real images: its false alarms, its power beside MMD and Kolmogorov-Smirnov tests, and its cost."""

import time
from collections.abc import Callable
from functools import cache
from itertools import product
from pathlib import Path

import numpy as np
import torch
from _common import in_parallel, interleaved_ms, parser, print_table
from scipy.stats import kstwobign
from torch import Tensor

from sw_lightning import compare, sliced_wasserstein
from sw_lightning.datamodules import Labelled, open_labelled
from sw_lightning.labelled import compare_labelled
from sw_lightning.pictures import PCAEncoder, encode_pictures, pretrained_encoder

PARTS = ("alarms", "power", "cost", "cats")
LEVEL, PERMUTATIONS, SPLITS, DRAWS, ROWS = 0.05, 199, 200, 60, 300
CHANGES = (
    "a missing class",
    "noise of 0.003 on every pixel",
    "noise of 0.1 on lit pixels",
    "a shift of 1 pixel in a third",
)
CAT, DOG = 3, 5


@cache
def fashion(folder: Path, dim: int | None = None) -> Labelled:
    images, labels = open_labelled(folder / "fashion_mnist").train
    return Labelled(images if dim is None else PCAEncoder.fit(images, dim).encode(images), labels)


def alarms(folder: Path, n: int, m: int, split: int) -> tuple[bool, bool]:
    points, labels = fashion(folder, 16)
    first, second = np.split(np.random.default_rng([n, split]).permutation(len(labels))[: n + m], [n])
    plain = compare(points[first], points[second], permutations=PERMUTATIONS, num_slices=64, seed=split)
    labelled = compare_labelled(
        points[first],
        labels[first],
        points[second],
        labels[second],
        num_slices=20,
        permutations=PERMUTATIONS,
        seed=split,
    )
    return plain.p_value < LEVEL, labelled.p_value < LEVEL


def mmd_test(x: Tensor, y: Tensor) -> float:
    """A Gaussian kernel of the median width (Gretton et al., 2012)."""
    squared = torch.cdist(pooled := torch.cat([x, y]).flatten(1), pooled).square()
    signs = torch.cat([torch.full((len(x),), 1 / len(x)), torch.full((len(y),), -1 / len(y))])
    divisions = torch.stack([signs, *(signs[torch.randperm(len(signs))] for _ in range(PERMUTATIONS))])
    statistics = (divisions @ torch.exp(-squared / squared.median()) * divisions).sum(1)
    return (statistics >= statistics[0]).float().mean().item()


def ks_test(x: Tensor, y: Tensor) -> float:
    """The least of the columns' asymptotic p-values, with Bonferroni's correction."""
    a, b = (side.flatten(1).T.sort().values.contiguous() for side in (x, y))
    levels = [torch.searchsorted(side, torch.cat([a, b], dim=1), right=True) / side.shape[1] for side in (a, b)]
    return len(a) * kstwobign.sf(
        (levels[0] - levels[1]).abs().max().item() * (len(x) * len(y) / (len(x) + len(y))) ** 0.5
    )


TESTS: dict[str, Callable[[Tensor, Tensor], float]] = {
    "compare": lambda x, y: compare(x, y, permutations=PERMUTATIONS, num_slices=64).p_value,
    "MMD": mmd_test,
    "Kolmogorov-Smirnov": ks_test,
}


def power(folder: Path, change: str, draw: int) -> list[tuple[bool, float]]:
    images, labels = fashion(folder)
    torch.manual_seed(draw)
    first, rest = np.split(np.random.default_rng(draw).permutation(len(labels)), [ROWS])
    x, y = images[first], images[(rest[labels[rest] != draw % 10] if change == CHANGES[0] else rest)[:ROWS]]
    if change == CHANGES[1]:
        y += 0.003 * torch.randn_like(y)
    elif change == CHANGES[2]:
        y = (y + 0.1 * torch.randn_like(y) * (y > 0)).clamp(1 / 255, 1) * (y > 0)
    elif change == CHANGES[3]:
        y[: ROWS // 3] = y[: ROWS // 3].roll(1, 3)
    outcomes = []
    for test in TESTS.values():
        start = time.perf_counter()
        outcomes.append((test(x, y) < LEVEL, time.perf_counter() - start))
    return outcomes


def report_cost() -> None:
    x, y = torch.randn(2, 5000, 64)
    calls = {
        "compare": lambda: compare(x, y, permutations=1000),
        "distance": lambda: sliced_wasserstein(x, y, num_slices=500),
    }
    ms = interleaved_ms(calls, 3)
    print_table(
        ["1,000 permutations, ms", "One distance on its 500 slices, ms", "Ratio"],
        [[*ms.values(), ms["compare"] / ms["distance"]]],
    )


def report_cats(folder: Path, model: str, side: int) -> None:
    images, labels = open_labelled(folder / "cifar10/train_10k.npz", classes=[CAT, DOG]).train
    sets, rows = {"Pixels": (images[labels == CAT], images[labels == DOG][:500])}, []
    encoder = pretrained_encoder(model, side)
    sets[f"{model} at {side} pixels"] = (
        encode_pictures(sets["Pixels"][0], encoder),
        encode_pictures(sets["Pixels"][1], encoder),
    )
    for name, (cats, dogs) in sets.items():
        settings = {"permutations": 5, "raw_units": True}
        far = compare(dogs, cats[:500], **settings)  # type: ignore[arg-type]
        near = [compare(few, cats[:500], **settings) for few in cats[500:].split(50)]  # type: ignore[arg-type]
        medians = [np.median([getattr(one, figure) for one in near]).item() for figure in ("sw2", "excess")]
        rows.append(
            [name, *medians, far.sw2, far.excess, f"{sum(one.excess < far.excess for one in near)} of {len(near)}"]
        )
    print_table(
        ["Against 500 cats", "50 cats: SW2", "excess", "500 dogs: SW2", "excess", "Sets of cats that rank nearer"], rows
    )


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    flags.add_argument("--encoder", default="facebook/dinov2-small")
    flags.add_argument("--image-size", type=int, default=112)
    options = flags.parse_args()
    if "power" in options.only:
        found = in_parallel(power, product([options.data], CHANGES, range(DRAWS)), options.workers)
        means = np.array(list(found.values())).reshape(len(CHANGES), DRAWS, len(TESTS), 2).mean(1)
        rows = [[change, *(f"{share:.0%}" for share in one[:, 0])] for change, one in zip(CHANGES, means, strict=True)]
        print_table(
            [f"Power at {ROWS} against {ROWS}", *TESTS], [*rows, ["ms", *(1000 * means[..., 1].mean(0)).tolist()]]
        )
    if "alarms" in options.only:
        sizes = [(40, 600), (150, 150)]
        raised = in_parallel(
            alarms, [(options.data, *size, split) for size in sizes for split in range(SPLITS)], options.workers
        )
        shares = np.array(list(raised.values())).reshape(len(sizes), SPLITS, 2).mean(1)
        print_table(
            ["Rows", "p < 0.05, unlabelled", "labelled"],
            (
                [f"{n} against {m}", *(f"{share:.1%}" for share in one)]
                for (n, m), one in zip(sizes, shares, strict=True)
            ),
        )
    if "cost" in options.only:
        report_cost()
    if "cats" in options.only:
        report_cats(options.data, options.encoder, options.image_size)


if __name__ == "__main__":
    main()
