"""Every slicer trains the small translator on the face latents, with no rate given. Held-out means over the seeds."""

import statistics
import time
from itertools import product
from pathlib import Path

import torch
from _common import fit, in_parallel, parser, print_table

from sw_lightning import ResidualTranslator
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback
from sw_lightning.datamodules import FFHQLatentsDataModule
from sw_lightning.slicers import slicer_names


def run(folder: Path, task: str, steps: int, device: str, slicer: str, seed: int) -> dict[str, float]:
    data = FFHQLatentsDataModule(folder / "face_latents", task, steps_per_epoch=steps, seed=seed)
    data.setup()
    assert data.source is not None
    torch.manual_seed(seed)
    model = ResidualTranslator(data.target.train.shape[1], (256, 256), slicer=slicer, seed=seed)
    monitor, started = (
        DistanceMonitor(data.source.held_out, data.target.held_out, data.target.train),
        time.process_time(),
    )
    fit(model, data, steps, [ESSFCallback(), monitor], device)
    return {"seconds": time.process_time() - started, "back_offs": model.back_offs, **monitor.measure(model)}


def main() -> None:
    flags = parser(__doc__)
    flags.add_argument("--task", default="a2c")
    flags.add_argument("--steps", type=int, default=1000)
    flags.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    flags.add_argument("--slicers", nargs="+", default=slicer_names())
    options = flags.parse_args()
    shared = (options.data, options.task, options.steps, options.device)
    results = in_parallel(run, [(*shared, *case) for case in product(options.slicers, options.seeds)], options.workers)
    first = next(iter(results.values()))
    rows = [
        [mark, *(f"{first[f'{name}_{mark}']:.4g}" for name in ("w2", "sw2")), "", ""] for mark in ("start", "floor")
    ]
    for slicer in options.slicers:
        runs = {name: [results[*shared, slicer, seed][name] for seed in options.seeds] for name in first}
        w2, sw2 = (f"{statistics.mean(runs[name]):.4g} ± {statistics.pstdev(runs[name]):.1g}" for name in ("w2", "sw2"))
        rows.append([f"`{slicer}`", w2, sw2, f"{statistics.mean(runs['seconds']):.0f}", str(sum(runs["back_offs"]))])
    print_table(["Slicer", "W2", "SW2", "CPU seconds", "Back-offs"], rows)


if __name__ == "__main__":
    main()
