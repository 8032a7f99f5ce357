"""Run slicers x rates x seeds on one task, beside the automatic rate, and draw the basins."""

import csv
import logging
import math
import time
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from jsonargparse import ArgumentParser

from sw_lightning import DivergenceError
from sw_lightning._common.checks import check_count, check_positive, choose
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._options import Options, chosen_device
from sw_lightning._runs._training import bare_trainer, fit, settle_devices
from sw_lightning.callbacks import DistanceMonitor
from sw_lightning.recipes._console import console
from sw_lightning.recipes._flow_task import add_flow_flags, build_flow, essf_callbacks, flow_data, flow_distances
from sw_lightning.recipes._network_task import add_network_flags, estimator_for, network_data
from sw_lightning.recipes._options import add_column_flags, add_loss_flags, add_training_flags, base_parser
from sw_lightning.recipes._run import Run
from sw_lightning.recipes._sweep_report import Cell, basin_figure, best_rows, markdown_table

_TASKS = ("flow", "m2f", "f2m", "a2c", "c2a", "translate", "generate")
_FLOW_RATES = [1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0]
_NETWORK_RATES = [0.003, 0.01, 0.03, 0.1, 0.3, 1.0]
_CELLS = "cells.csv"


def _parser() -> ArgumentParser:
    parser = base_parser("sweep", __doc__)
    parser.add_argument(
        "--task", type=str, default="flow", help=f"{', '.join(_TASKS)}; translate is for your own files"
    )
    parser.add_argument("--slicers", "--slicer", type=str, nargs="+", default=["sw"], help="names, or module:Class")
    parser.add_argument("--rates", "--lr", type=float, nargs="+", help="constant base rates; auto is always added")
    parser.add_argument("--seeds", type=int, nargs="+", help="by default only --seed")
    parser.add_argument("--source", type=str | None, help="your own source points")
    parser.add_argument("--target", type=str | None, help="your own target points")
    add_flow_flags(parser)
    add_column_flags(parser)
    add_network_flags(parser)
    add_loss_flags(parser)
    add_training_flags(parser, steps=1000, rate=False)
    return parser


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    run = Run(_parser(), arguments, [_CELLS, "best.md", "basins.png"], ["slicers", "rates", "seeds"], fixed=["steps"])
    options = run.options
    options.task = choose("task", options.task, _TASKS)
    options.slicers = [name if ":" in name else name.lower() for name in options.slicers]
    options.rates = options.rates or (_FLOW_RATES if options.task == "flow" else _NETWORK_RATES)
    check_count("--steps", options.steps)
    for rate in options.rates:
        check_positive("each of --rates", rate)
    settle_devices(options)
    if options.task != "flow":
        if options.preset == "auto":  # the swept rates suit plain SGD on the paper's network
            options.preset = "paper" if chosen_device(options) == "cuda" else "small"
        settled = estimator_for(options, options.task).settled()
        options.batch_size, options.hidden = settled.batch_size, list(settled.hidden or [])
    seeds = options.seeds or [options.seed]
    data = {seed: _data(_cell_options(options, "sw", "auto", seed)) for seed in seeds}
    for slicer in options.slicers:  # a misspelt name fails now
        _module(_cell_options(options, slicer, "auto", seeds[0]), data[seeds[0]])
    cells = _saved_cells(run)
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


def _cell_options(options: Options, slicer: str, rate: str, seed: int) -> Options:
    cell = options.clone()
    cell.slicer, cell.slicer_options, cell.lr, cell.seed = slicer, None, rate if rate == "auto" else float(rate), seed
    return cell


def _data(options: Options) -> Any:
    if options.task == "flow":
        if options.data:
            raise ValueError("--data is for the tasks of the networks; add one, such as --task m2f")
        return flow_data(options)
    data = network_data(options, "m2f" if options.task == "translate" else options.task)
    data.batch_size, data.steps_per_epoch, data.seed = options.batch_size, options.steps, options.seed
    return data


def _module(options: Options, data: Any) -> Any:
    policy = "back_off" if options.lr == "auto" else "stop"
    if options.task == "flow":
        return build_flow(options, data, on_divergence=policy)
    return estimator_for(options, options.task).build_module(data.schema.dim, on_divergence=policy)


def _run_cell(options: Options, data: Any, rate: str, run: Run) -> Cell:
    module, trainer = _module(options, data), bare_trainer(run, options, essf_callbacks(options))
    cell, started = partial(Cell, options.slicer, rate, options.seed), time.perf_counter()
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
