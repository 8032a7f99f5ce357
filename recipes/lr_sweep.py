"""Run slicers x rates x seeds on one task, beside the automatic rate, and draw the basins."""

import csv
import logging
import math
import time
from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import product
from typing import Any

from sw_lightning import DivergenceError
from sw_lightning._common.checks import check_count, check_positive, choose
from sw_lightning._runs._arguments import chosen_device
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._run import Run
from sw_lightning._runs._training import bare_trainer, fit, resolve_devices
from sw_lightning.callbacks import DistanceMonitor
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._flow_task import build_flow, essf_callbacks, flow_data, flow_distances
from sw_lightning.recipes._network_task import estimator_for, network_data
from sw_lightning.recipes._start import settings_of, start
from sw_lightning.recipes._sweep_report import Cell, basin_figure, best_rows, markdown_table

_TASKS = ("flow", "m2f", "f2m", "a2c", "c2a", "translate", "generate")
_FLOW_RATES = [1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0]
_NETWORK_RATES = [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
_CELLS = "cells.csv"


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    outputs = [_CELLS, "best.md", "basins.png"]
    options, run = start(flags.Sweep, arguments, outputs, ["slicers", "rates", "seeds"], fixed=["steps"])
    options.task = choose("task", options.task, _TASKS)
    options.slicers = [name if ":" in name else name.lower() for name in options.slicers]
    options.rates = options.rates or (_FLOW_RATES if options.task == "flow" else _NETWORK_RATES)
    check_count("--steps", options.steps or 0)
    for rate in options.rates:
        check_positive("each of --rates", rate)
    resolve_devices(options)
    if options.task != "flow":
        if options.preset == "auto":  # the swept rates suit plain SGD on the paper's network
            options.preset = "paper" if chosen_device(options) == "cuda" else "small"
        resolved = estimator_for(options, options.task).resolve_defaults()
        options.batch_size = resolved.batch_size
        options.hidden = list(resolved.hidden or [])
    seeds = options.seeds or [options.seed]
    data = {seed: _data(_cell_options(options, "sw", "auto", seed)) for seed in seeds}
    for slicer in options.slicers:  # a misspelt name fails now
        _module(_cell_options(options, slicer, "auto", seeds[0]), data[seeds[0]])
    cells = _saved_cells(run)
    run.settings = settings_of(options)
    run.begin()

    for key in product(options.slicers, ["auto", *map(repr, options.rates)], seeds):
        if key not in {cell[:3] for cell in cells}:
            cells.append(cell := _run_cell(_cell_options(options, *key), data[key[2]], key[1], run))
            say(f"{cell.slicer}, rate {cell.rate}, seed {cell.seed}: {cell.status}, W2 {cell.w2:.4g}")
            if is_first_rank():
                run.save_table(_CELLS, [Cell._fields, *cells])
    if is_first_rank():
        best = best_rows(cells)
        run.save_text("best.md", markdown_table(best))
        run.save_figure("basins.png", basin_figure(cells, "raw rate" if options.no_essf else "base rate"))
        say(f"\n{markdown_table(best)}")
        diverged = sum(cell.status == "diverged" for cell in cells)
        run.finish(data[seeds[0]].name, {"best": best, "cells": len(cells), "diverged": diverged})


def _cell_options(options: flags.Sweep, slicer: str, rate: str, seed: int) -> flags.Sweep:
    cell = copy(options)
    cell.slicer = slicer
    cell.slicer_options = None
    cell.lr = rate if rate == "auto" else float(rate)
    cell.seed = seed
    return cell


def _data(options: flags.Sweep) -> Any:
    if options.task == "flow":
        if options.data:
            raise ValueError("--data is for the tasks of the networks; add one, such as --task m2f")
        return flow_data(options)
    rows = network_data(options, "m2f" if options.task == "translate" else options.task)
    data = rows.datamodule(batch_size=options.batch_size, steps_per_epoch=options.steps, seed=options.seed)
    data.name = rows.name
    data.setup()
    return data


def _module(options: flags.Sweep, data: Any) -> Any:
    policy = "back_off" if options.lr == "auto" else "stop"
    if options.task == "flow":
        return build_flow(options, data, on_divergence=policy)
    return estimator_for(options, options.task).build_module(data.target.train.shape[1], on_divergence=policy)


def _run_cell(options: flags.Sweep, data: Any, rate: str, run: Run) -> Cell:
    module = _module(options, data)
    trainer = bare_trainer(options, essf_callbacks(options), run)
    cell = partial(Cell, str(options.slicer), rate, options.seed)
    started = time.perf_counter()
    logging.disable(logging.INFO)  # or the callback would introduce itself in every cell
    try:
        fit(trainer, module, data)
        seconds = time.perf_counter() - started
        if options.task == "flow":
            distances = flow_distances(data, module.particles)
        else:
            distances = DistanceMonitor(data.source and data.source.held_out, data.target.held_out).measure(module)
    except DivergenceError:
        return cell("diverged", math.inf, math.inf, module.base_lr, module.effective_lr, time.perf_counter() - started)
    finally:
        logging.disable(logging.NOTSET)
    return cell("finished", distances["w2"], distances["sw2"], module.base_lr, module.effective_lr, seconds)


def _saved_cells(run: Run) -> list[Cell]:
    if not (run.resumed and (run.folder / _CELLS).exists()):
        return []
    with (run.folder / _CELLS).open(newline="", encoding="utf-8") as file:
        rows = list(csv.reader(file))[1:]
    return [Cell._make([row[0], row[1], int(row[2]), row[3], *map(float, row[4:])]) for row in rows]


if __name__ == "__main__":
    main()
