"""Translators and generators with their defaults, beside simpler maps and OT-CFM. Figures are medians over the seeds.

C2ST is the per cent of held-out rows that a perceptron assigns rightly, and "own" is that of the run's report. "Moved"
is the mean of |T(x) - x|^2, over the Gaussian map's. Seconds are CPU seconds on one core, the report included. The
known maps are scored by UVP, which is 100 E|T(x) - T*(x)|^2 / Var(target), for the optimal map T*.
"""

import contextlib
import io
import statistics
import sys
import time
from argparse import Namespace
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
import yaml
from _common import in_parallel, parser, print_table, silence
from _flow_matching import ot_cfm
from _large_tasks import SOURCE_CLASSES, TRAINING_ROWS, perceptron_c2st
from _map_tasks import TASKS, Task, task_rows
from torch import Tensor

from sw_lightning import GaussianMap, Synthesizer, Translator
from sw_lightning.datamodules import CloudsDataModule, Split
from sw_lightning.metrics import baselines


def fitted(task: Task, name: str, seed: int, options: Namespace) -> Any:
    kind: Any = Synthesizer if task.source is None else Translator
    settings = {"seed": seed, "progress": False, "eval_every": 10**6, "accelerator": options.device} | options.settings
    if name.startswith("known"):
        settings["preset"] = "optimal"
    elif options.flow_steps:
        chain: Any = kind.module_type.presets["chain"]
        teaching = replace(chain.teaching, steps=options.flow_steps, steps_per_update=options.flow_steps)
        settings |= {"preset": replace(chain, teaching=teaching), "steps": 1}
    with contextlib.redirect_stdout(io.StringIO()):
        if len(task.target) >= TRAINING_ROWS:  # as a user would, so the run holds out rows of its own
            return kind(**settings).fit(task.source, task.target)
        source = None if task.source is None else Split(task.source, task.inputs)
        return kind(**settings).fit(CloudsDataModule(source, Split(task.target, task.real)))


def simpler_maps(task: Task) -> dict[str, Tensor]:
    found = baselines(task.source, task.target, None if task.source is None else task.inputs, len(task.real))
    lines = {"Gaussian map": found["gaussian_map"], "Real rows": found["real_rows"]}
    return lines if task.source is None else {"Doing nothing": task.inputs} | lines


def figures(name: str, seed: int, arguments: tuple[str, ...]) -> dict[str, float]:
    silence()
    options = flags(list(arguments))
    task = task_rows(name, options.data, options.pictures, options.classes)
    started = time.process_time()
    if options.peer:
        source = torch.randn_like(task.target) if task.source is None else task.source
        seconds, width, rate = options.peer
        made = {"OT-CFM": ot_cfm(source, task.target, task.inputs, seconds, width, rate, seed)}
        found = {"Seconds": time.process_time() - started}
    else:
        estimator = fitted(task, name, seed, options)
        found = {"Seconds": time.process_time() - started, "Own": 100 * estimator.summary_["c2st"]}
        found["Network kept"] = "network" in [operation.name for operation in estimator.module_.map]
        made = {
            "Ours": estimator.module_.sample(len(task.real))
            if task.source is None
            else estimator.transform(task.inputs)
        }
    outputs = next(iter(made.values())).cpu()
    if task.source is None:
        training = task.target[: len(task.real)]
        near, far = (torch.cdist(outputs, rows).amin(1).median().item() for rows in (training, task.real))
        found["Nearness to training rows"] = near / far
    else:
        linear = GaussianMap(task.source, task.target)(task.inputs)
        found["Moved"] = ((outputs - task.inputs).square().mean() / (linear - task.inputs).square().mean()).item()
    for line, rows in ((simpler_maps(task) if options.baselines and seed == options.seeds[0] else {}) | made).items():
        is_known = name.startswith("known")
        found[line] = (
            100 * (rows.cpu() - task.real).square().mean().item()
            if is_known
            else perceptron_c2st(rows.cpu(), task.real)
        )
    print(name, seed, {line: round(value, 2) for line, value in found.items()}, file=sys.stderr, flush=True)
    return found


def flags(arguments: list[str]) -> Namespace:
    known = parser(__doc__)
    known.add_argument("--pictures", type=Path, help="FASHION of docs/results.md, for the two large tasks")
    known.add_argument("--tasks", choices=TASKS, nargs="+", default=list(TASKS))
    known.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    known.add_argument("--classes", type=int, nargs=5, default=SOURCE_CLASSES, help="the large tasks' source")
    known.add_argument("--settings", type=yaml.safe_load, default={}, help="the estimator's, as in '{effort: 8}'")
    known.add_argument("--flow-steps", type=int, help="flow matching alone, for this many steps")
    known.add_argument("--peer", type=float, nargs=3, metavar=("SECONDS", "WIDTH", "RATE"), help="OT-CFM in our place")
    known.add_argument("--no-baselines", dest="baselines", action="store_false")
    options = known.parse_args(arguments)
    if options.pictures is None and {"latents", "components"} & set(options.tasks):
        known.error("the tasks latents and components need --pictures")
    return options


def main() -> None:
    options = flags(sys.argv[1:])
    cases = [(name, seed, tuple(sys.argv[1:])) for name, seed in product(options.tasks, options.seeds)]
    results = in_parallel(figures, cases, options.workers)
    lines = list(dict.fromkeys(line for found in results.values() for line in found))

    def median(name: str, line: str) -> float | str:
        values = [float(found[line]) for case, found in results.items() if case[0] == name and line in found]
        return statistics.median(values) if values else ""

    print_table(["Task", *lines], ([TASKS[name], *(median(name, line) for line in lines)] for name in options.tasks))


if __name__ == "__main__":
    main()
