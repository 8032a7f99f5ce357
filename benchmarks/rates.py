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
    outputs = model.predict(data.source.held_out)
    sw2 = SlicedWassersteinDistance()(outputs, data.target.held_out).item() if outputs.isfinite().all() else math.inf
    return sw2, model.back_offs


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
    shared, tasks = (options.data, options.steps, options.device), options.tasks
    results: dict[tuple, tuple[float, int]] = {}

    def measure(cases: list[tuple]) -> None:
        results.update(in_parallel(run, [(*shared, *case, seed) for case in cases for seed in SEEDS], options.workers))

    def sw2(case: tuple) -> float:
        return statistics.mean(results[*shared, *case, seed][0] for seed in SEEDS)

    swept_scales = SCALES if options.sweep_all_scales else SCALES[:1]
    measure([*product(tasks, swept_scales, GRID, [False]), *product(tasks, SCALES, [None], [True])])
    best = {task: min(product([task], swept_scales, GRID, [False]), key=sw2) for task in tasks}
    # A schedule moves the best rate up, so that rate and the next two are tried with it.
    scheduled = {task: [(task, 1.0, rate, True) for rate in GRID[GRID.index(best[task][2]) :][:3]] for task in tasks}
    measure([case for cases in scheduled.values() for case in cases])
    rows = []
    for task in tasks:
        auto = [sw2((task, scale, None, True)) for scale in SCALES]
        swept = [f"{sw2(case):.3g} at {case[2]:g} d" for case in (best[task], min(scheduled[task], key=sw2))]
        back_offs = sum(count for case, (_, count) in results.items() if task in case)
        rows.append([task, *auto, *swept, f"{max(auto) / sw2(best[task]) - 1:+.0%}", back_offs])
    print_table(
        ["Constant rate over d", *map(str, GRID)], ([t, *(sw2((t, 1.0, r, False)) for r in GRID)] for t in tasks)
    )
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
