"""The automatic rate against a sweep, on five tasks at three data scales. Mean held-out SW2 of three seeds.

The default networks work in the data's own units, so the sweep is run at scale 1, where its best rate is that of any
scale. ``--sweep-all-scales`` checks that too.
"""

import math
import statistics
from functools import cache
from itertools import product
from pathlib import Path

import torch
from _common import fit, in_parallel, parser, print_table
from torch import Tensor

from sw_lightning import DivergenceError, ResidualTranslator
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import CloudsDataModule, FFHQLatentsDataModule, ToyFlowDataModule, open_labelled
from sw_lightning.metrics import SlicedWassersteinDistance

TASKS = ("faces m2f", "faces a2c", "Fashion-MNIST", "CIFAR pixels", "8 Gaussians")
SEEDS, SCALES = (0, 1, 2), (1.0, 100.0, 0.01)
# Raw rates, in units of d.
GRID = (0.0002, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05)


@cache
def clouds(folder: Path, task: str) -> tuple[Tensor, Tensor]:
    if task.startswith("faces"):
        faces = FFHQLatentsDataModule(folder / "face_latents", task[-3:])
        faces.setup()
        assert faces.source is not None
        return torch.cat(faces.source), torch.cat(faces.target)
    if task == "8 Gaussians":
        toy = ToyFlowDataModule("8-gaussians", 512, 7000)
        return toy.source, toy.target
    fashion = task == "Fashion-MNIST"
    images, labels = open_labelled(folder / ("fashion_mnist" if fashion else "cifar10/train_10k.npz")).train
    # Shoes to upper-body clothes, and vehicles to animals.
    sides = ((5, 7, 9), (0, 2, 4, 6)) if fashion else ((0, 1, 8, 9), (2, 3, 4, 5, 6, 7))
    source, target = (images[torch.isin(torch.from_numpy(labels), torch.tensor(side))].flatten(1) for side in sides)
    return source, target


def held_out_sw2(
    source: Tensor,
    target: Tensor,
    lr: float | str,
    seed: int,
    steps: int,
    device: str,
    essf: bool,
    schedule: bool | None,
) -> tuple[float, int]:
    """Train the small translator, and return its result and its number of back-offs."""
    data = CloudsDataModule(source, target, steps_per_epoch=steps, seed=seed)
    torch.manual_seed(seed)
    policy = "back_off" if lr == "auto" else "stop"
    model = ResidualTranslator(source.shape[1], (256, 256), lr=lr, schedule=schedule, seed=seed, on_divergence=policy)
    try:
        fit(model, data, steps, [ESSFCallback()] if essf else [], device)
    except DivergenceError:
        return math.inf, 0
    assert data.source is not None
    return SlicedWassersteinDistance()(
        model.predict(data.source.held_out), data.target.held_out
    ).item(), model.back_offs


def run(
    folder: Path, steps: int, device: str, task: str, scale: float, rate: float | None, schedule: bool, seed: int
) -> tuple[float, int]:
    source, target = (cloud * scale for cloud in clouds(folder, task))
    lr = "auto" if rate is None else rate * source.shape[1]
    sw2, back_offs = held_out_sw2(source, target, lr, seed, steps, device, rate is None, schedule)
    return sw2 / scale, back_offs


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--steps", type=int, default=1000)
    flags.add_argument("--tasks", choices=TASKS, nargs="+", default=TASKS)
    flags.add_argument("--sweep-all-scales", action="store_true")
    options = flags.parse_args()
    results: dict[tuple, tuple[float, int]] = {}

    def mean_sw2(*settings: list) -> dict[tuple, float]:
        shared = (options.data, options.steps, options.device)
        cases = [(*shared, *case) for case in product(*settings, SEEDS)]
        results.update(in_parallel(run, [case for case in cases if case not in results], options.workers))
        return {
            case: statistics.mean(results[*shared, *case, seed][0] for seed in SEEDS) for case in product(*settings)
        }

    rows, swept_scales = [], list(SCALES if options.sweep_all_scales else SCALES[:1])
    for task in options.tasks:
        constant = mean_sw2([task], swept_scales, list(GRID), [False])
        best = min(constant, key=constant.__getitem__)
        # A schedule moves the best rate up, so that rate and the next two are tried with it.
        scheduled = mean_sw2([task], [1.0], list(GRID[GRID.index(best[2]) :][:3]), [True])
        best_scheduled = min(scheduled, key=scheduled.__getitem__)
        auto = list(mean_sw2([task], list(SCALES), [None], [True]).values())
        back_offs = sum(count for case, (_, count) in results.items() if case[3] == task)
        swept = [f"{sw2[case]:.3g} at {case[2]:g} d" for sw2, case in ((constant, best), (scheduled, best_scheduled))]
        rows.append([task, *auto, *swept, f"{max(auto) / constant[best] - 1:+.0%}", back_offs])
        print(rows[-1], {case[1:3]: round(value, 4) for case, value in constant.items()}, flush=True)
    header = [
        "Task",
        "auto",
        "auto, x100",
        "auto, x0.01",
        "Best constant",
        "Best scheduled",
        "Worst auto against constant",
    ]
    print_table([*header, "Back-offs"], rows)


if __name__ == "__main__":
    main()
