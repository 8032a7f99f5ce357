"""``ESSFCallback()`` in projects that know nothing of it, over a sweep of their rates, as medians over the seeds.

A run *trains* if its score ends below its start, and *diverges* if it does not. Lower scores are better.
"""

import math
import statistics
import time
from itertools import product
from typing import Any

import numpy as np
import torch
from _common import fit, in_parallel, parser, print_table
from _projects import PROJECTS, SquaredGenerator, mlp
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from sw_lightning.callbacks import ESSFCallback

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
    """Whole runs vary by more than the callback costs, so its cost is read from the batches that it makes longer."""
    gaps = {}
    for name in ("none", "bare"):
        torch.manual_seed(0)
        project = SquaredGenerator(0.05)
        project.net, loader = mlp(8, 768, 768, 80), DataLoader(project.draw(50 * 512).view(50, 512, -1), None)
        project.train_dataloader = lambda loader=loader: loader  # type: ignore[method-assign, misc]
        fit(project, None, steps, [clock := Clock(), *([ESSFCallback()] if name == "bare" else [])])
        gaps[name] = np.diff(clock.ticks)
    usual = {name: np.median(times) for name, times in gaps.items()}
    extra = {name: (times - usual[name])[times > 1.5 * usual[name]].sum() / times.sum() for name, times in gaps.items()}
    print_table(
        ["Callback", "Median step, ms", f"Share of {steps} steps spent beyond that in long batches"],
        ([name, 1000 * usual[name], f"{extra[name]:.1%}"] for name in gaps),
    )


def main() -> None:
    flags = parser(__doc__, data=False)
    flags.add_argument("--steps", type=int, default=300)
    flags.add_argument("--projects", choices=PROJECTS, nargs="+", default=list(PROJECTS))
    flags.add_argument("--cost", type=int, metavar="STEPS", help="time the callback in a run of this length instead")
    options = flags.parse_args()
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
