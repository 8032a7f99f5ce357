"""What the benchmarks share: flags, a silent Trainer, parallel runs and Markdown tables."""

import argparse
import logging
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer


def parser(description: str | None, data: bool = True) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    if data:
        flags.add_argument("--data", type=Path, required=True, help="the folder described in docs/results.md")
    flags.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    flags.add_argument("--workers", type=int, default=2, help="single-threaded processes, for independent runs")
    return flags


def silence() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "sw_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")


def fit(
    module: LightningModule,
    data: LightningDataModule | None,
    steps: int,
    callbacks: Sequence[Callback] = (),
    device: str = "cpu",
    **settings: Any,
) -> Trainer:
    silence()
    trainer = Trainer(
        accelerator=device,
        devices=1,
        max_steps=steps,
        max_epochs=-1,
        limit_val_batches=0,
        callbacks=list(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"logger": False, "enable_checkpointing": False, **settings},
    )
    trainer.fit(module, datamodule=data)
    return trainer


def in_parallel(function: Callable[..., Any], cases: Iterable[tuple[Any, ...]], workers: int) -> dict[Any, Any]:
    """``function(*case)`` by case."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(workers, context, torch.set_num_threads, (1,)) as pool:
        running = {case: pool.submit(function, *case) for case in cases}
        try:
            return {case: future.result() for case, future in running.items()}
        finally:
            pool.shutdown(cancel_futures=True)


def interleaved_ms(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Median times of calls that take turns, after one round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, contender in contenders.items():
            start = time.perf_counter()
            contender()
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times[name].append(1000 * (time.perf_counter() - start))
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def print_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3g}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)
