"""``ESSFCallback()`` in projects that know nothing of it, over a sweep of their rates, as medians over the seeds.

A run *trains* if its score ends below its start, and *diverges* if it does not. Lower scores are better.
"""

import math
import statistics
import tempfile
import time
from itertools import product
from typing import Any

import numpy as np
import torch
from _common import fit, in_parallel, parser, print_table
from _projects import PROJECTS, AdamGenerator, SquaredGenerator, WideGenerator, mlp
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader

from sw_lightning import c2st
from sw_lightning.callbacks import DistanceMonitor, ESSFCallback

SEEDS, SWEPT, BATCHES = (0, 1, 2), 8, 25


def run(steps: int, name: str, rate: float, callback: str, seed: int) -> tuple[float, float, tuple[object, ...]]:
    """The score at the end and at the start, and what the callback found and did."""
    torch.manual_seed(seed)
    project = PROJECTS[name](rate)
    loader = DataLoader(project.draw(BATCHES * project.rows_in_batch), project.rows_in_batch, shuffle=True)
    project.train_dataloader = lambda: loader  # type: ignore[method-assign]
    essf = ESSFCallback(lr="auto" if callback == "auto" else None)

    def score() -> float:
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.manual_seed(10**6)
            return value if math.isfinite(value := project.score()) else math.inf

    start, optimizers = score(), 1 if project.automatic_optimization else 2
    fit(project, None, steps * optimizers, [] if callback == "none" else [essf])
    return score(), start, (essf.ambient_dim, essf.p, essf.root, essf.effective_dim, essf.multiplier)


class Clock(Callback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_train_batch_start(self, *_: Any) -> None:
        self.ticks.append(time.perf_counter())


def report_cost(steps: int) -> None:
    """Whole runs vary by more than a callback costs, so its cost is read from the batches that it makes longer."""
    gaps, kinds = {}, {"none": Callback, "ESSFCallback": ESSFCallback, "DistanceMonitor": DistanceMonitor}
    for length, (name, kind) in product((3, steps), kinds.items()):  # the short runs pay for imports
        torch.manual_seed(0)
        project = SquaredGenerator(0.05)
        project.net, loader = mlp(8, 384, 384, 80), DataLoader(project.draw(50 * 512).view(50, 512, -1), None)
        project.train_dataloader = lambda loader=loader: loader  # type: ignore[method-assign, misc]
        fit(project, None, length, [clock := Clock(), kind()])
        gaps[name] = np.diff([*clock.ticks, time.perf_counter()])
    usual = {name: np.median(times) for name, times in gaps.items()}
    extra = {name: (times - usual[name])[times > 1.5 * usual[name]].sum() / times.sum() for name, times in gaps.items()}
    print_table(
        ["Callback", "Median step, ms", f"Share of {steps} steps spent beyond that in long batches"],
        ([name, 1000 * usual[name], f"{extra[name]:.1%}"] for name in gaps),
    )


def advised(slices: int, rows: int, seed: int) -> tuple[float, float, float]:
    """A generator's score under Adam, and its readouts."""
    torch.manual_seed(seed)
    project = AdamGenerator(0.01, slices)
    project.train_dataloader = lambda: DataLoader(project.draw(50 * rows), rows, shuffle=True)  # type: ignore[method-assign]
    fit(project, None, 500, [essf := ESSFCallback(interval=50)])
    with torch.no_grad():
        return project.score(), essf.readouts["slice_noise_over_rows"], essf.readouts["over_floor"]


def report_advice(workers: int) -> None:
    starts = [(2, 512), (4, 256), (128, 16), (256, 32)]
    cases = {start: [start, (8 * start[0], start[1]), (start[0], 8 * start[1])] for start in starts}
    results = in_parallel(advised, [(*case, seed) for own in cases.values() for case in own for seed in SEEDS], workers)

    def median(case: tuple[int, int], place: int) -> float:
        return statistics.median(results[*case, seed][place] for seed in SEEDS)

    print_table(
        [
            "Slices, rows",
            "Slice noise over rows",
            "Term over floor",
            "SW2",
            "With 8 times the slices",
            "With 8 times the rows",
        ],
        (
            [f"{start[0]}, {start[1]}", median(start, 1), median(start, 2), *(median(case, 0) for case in own)]
            for start, own in cases.items()
        ),
    )


def stopped(key: str, seed: int) -> tuple[float, int]:
    """C2ST of the checkpoint that this key picks, and its step. The data has 64 dimensions of full rank."""
    torch.manual_seed(seed)
    project = WideGenerator(2e-3)
    rows, watched, real = project.draw(8000), project.draw(500), project.draw(1500)
    project.train_dataloader = lambda: DataLoader(rows, 256, shuffle=True)  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory() as folder:
        saver = ModelCheckpoint(folder, monitor=key)
        monitor = DistanceMonitor(target=watched, samples=lambda: project.sample(500))
        fit(project, None, 1500, [monitor, EarlyStopping(key, patience=10), saver], enable_checkpointing=True)
        project.load_state_dict((saved := torch.load(saver.best_model_path, weights_only=True))["state_dict"])
    return 100 * (c2st(project.sample(1500).detach(), real) or [math.nan])[0], saved["global_step"]


def report_stopping(workers: int) -> None:
    results = in_parallel(stopped, product(("w2", "w2_debiased"), SEEDS), workers)
    print_table(
        ["EarlyStopping on", "C2ST", "Step"],
        (
            [key, *(statistics.median(part) for part in zip(*(results[key, seed] for seed in SEEDS), strict=True))]
            for key in ("w2", "w2_debiased")
        ),
    )


def main() -> None:
    flags = parser(__doc__, data=False)
    flags.add_argument("--steps", type=int, default=300)
    flags.add_argument("--projects", choices=PROJECTS, nargs="+", default=list(PROJECTS))
    flags.add_argument("--cost", type=int, metavar="STEPS", help="time the callback in a run of this length instead")
    flags.add_argument("--advice", action="store_true", help="follow the readouts' advice instead")
    flags.add_argument("--stopping", action="store_true", help="stop early on w2 and on w2_debiased instead")
    options = flags.parse_args()
    if options.advice:
        return report_advice(options.workers)
    if options.stopping:
        return report_stopping(options.workers)
    if options.cost:
        return report_cost(options.cost)
    rates = {name: np.geomspace(*PROJECTS[name].rates, SWEPT).tolist() for name in options.projects}
    results: dict[tuple[object, ...], Any] = {}

    def measure(cases: list[tuple[str, float, str]]) -> None:
        results.update(
            in_parallel(run, [(options.steps, *case, seed) for case in cases for seed in SEEDS], options.workers)
        )

    def score(*case: object) -> float:
        return statistics.median(results[options.steps, *case, seed][0] for seed in SEEDS)

    def trains(*case: object) -> bool:
        return results[options.steps, *case][0] < results[options.steps, *case][1]

    measure([(name, rate, callback) for name in rates for rate in rates[name] for callback in ("none", "bare")])
    best = {name: min(rates[name], key=lambda rate: score(name, rate, "none")) for name in rates}
    measure([(name, best[name] / 50, callback) for name in rates for callback in ("none", "bare", "auto")])
    rows = []
    for name, rate in best.items():
        dim, p, root, k, factor = results[options.steps, name, rate / 50, "bare", 0][2]
        if (dim, p, root) != PROJECTS[name].truth:
            raise SystemExit(f"in {name} the callback found d, p, root = {dim, p, root}, not {PROJECTS[name].truth}")
        harmed = sum(
            trains(name, one, "none", seed) and not trains(name, one, "bare", seed)
            for one, seed in product(rates[name], SEEDS)
        )
        scores = [
            score(name, one, callback)
            for one, callback in [(rate, "none"), (rate, "bare"), *product([rate / 50], ("none", "bare", "auto"))]
        ]
        rows.append([name, f"{k:.2g} of {dim}", factor, harmed, rate, *scores])
    print_table(
        [
            "Project",
            "k of d",
            "Factor at a fiftieth",
            "Runs made to diverge",
            "Best rate",
            "There: without",
            "with",
            "At a fiftieth: without",
            "with",
            'lr="auto"',
        ],
        rows,
    )
    print_table(
        ["Sweep: without / with", *map(str, range(1, SWEPT + 1))],
        (
            [name, *(f"{score(name, rate, 'none'):.3g} / {score(name, rate, 'bare'):.3g}" for rate in rates[name])]
            for name in rates
        ),
    )


if __name__ == "__main__":
    main()
