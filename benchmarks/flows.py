"""How closely, and how soon, flows with no given rate reach their targets. Medians of three seeds."""

import statistics
from itertools import product
from pathlib import Path

from _common import fit, in_parallel, parser, print_table

from sw_lightning import DatasetFlow, ParticleFlow
from sw_lightning.callbacks import ESSFCallback
from sw_lightning.datamodules import (
    ColorCloudDataModule,
    FlowDataModule,
    ImageFlowDataModule,
    ToyFlowDataModule,
    open_labelled,
    three_rings,
)
from sw_lightning.labelled import match_classes
from sw_lightning.slicers import SubspaceSlicer, span_basis
from sw_lightning.transport import exact_wasserstein

SEEDS = (0, 1, 2)
TASKS: dict[str, list[tuple]] = {
    "toys": list(product(("swiss-roll", "8-gaussians", "knot"), (2, 50, 100))),
    "images": [("mnist", 0, 1), ("cifar10/train_10k.npz", None, None)],
    "colours": [
        ("rocket.jpg", "coffee.png"),
        ("astronaut.png", "chelsea.png"),
        ("coffee.png", "hubble_deep_field.jpg"),
    ],
    "rings": [("swb1dg",), ("swbg",), ("sotdd",), ("otdd-gaussian",)],
}


def run(folder: Path, kind: str, task: tuple, seed: int) -> tuple[float, int]:
    if kind == "rings":
        source, target = three_rings(seed=seed)
        rings = DatasetFlow(*source, *target, distance=task[0], seed=seed)
        steps = fit(rings, None, 1000).global_step
        return match_classes(rings.particles.detach(), source.labels, *target).wow ** 2, steps
    data: FlowDataModule
    if kind == "toys":
        data = ToyFlowDataModule(task[0], task[1], seed=seed)
    elif kind == "images":
        data = ImageFlowDataModule(open_labelled(folder / task[0]), task[1], task[2], seed=seed)
    else:
        data = ColorCloudDataModule(*(folder / "photos" / name for name in task), equal_weights=True, seed=seed)
    slicer = SubspaceSlicer(span_basis(data.source, data.target)) if kind == "images" else "sw"
    flow = ParticleFlow(data.source, slicer=slicer, seed=seed)
    steps = fit(flow, data, 3000 if kind == "toys" else 5000, [ESSFCallback()]).global_step
    if flow.stuck:
        print(f"{task} reports that it is stuck, with seed {seed}.")
    return exact_wasserstein(flow.particles.double(), data.target.double()).item(), steps


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--only", choices=TASKS, nargs="+", default=list(TASKS))
    options = flags.parse_args()
    for kind in options.only:
        results = in_parallel(run, product([options.data], [kind], TASKS[kind], SEEDS), options.workers)
        rows = []
        for task in TASKS[kind]:
            distances, steps = zip(*(results[options.data, kind, task, seed] for seed in SEEDS), strict=True)
            rows.append(
                [", ".join(map(str, task)), statistics.median(distances), max(distances), statistics.median(steps)]
            )
        print_table([kind, "WoW squared" if kind == "rings" else "W2", "Worst seed", "Steps"], rows)


if __name__ == "__main__":
    main()
