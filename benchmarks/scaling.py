"""How the estimators scale with ranks, rows, columns and batches, on synthetic rows. Each figure is one run."""

import argparse
import resource
import time
from itertools import product

import numpy as np
import torch
from _common import in_parallel, print_table, silence

from sw_lightning import Harmonizer, Translator, compare

# Rows, columns and batches.
SIZES = {"base": (1000, 20, 4), "rows": (10_000, 20, 4), "columns": (1000, 200, 4), "batches": (10_000, 20, 40)}


def clouds(rows: int, columns: int) -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(10, columns)) / 3
    factors = rng.normal(size=(rows, 10)), rng.gamma(2, size=(rows, 10))
    return [(one @ mixing + 0.3 * rng.normal(size=(rows, columns))).astype(np.float32) for one in factors]


def cost(job: str, size: str) -> tuple[float, float]:
    """CPU seconds and the process's peak MiB."""
    silence()
    rows, columns, batches = SIZES[size]
    source, target = clouds(rows, columns)
    compare(source[:50], target[:50], permutations=9)  # loads the compiled kernels
    started = time.process_time()
    if job == "translate":
        Translator(progress=False).fit(source, target)
    elif job == "compare":
        compare(source, target)
    else:
        batch = np.arange(rows) % batches
        Harmonizer(progress=False).fit(target + 0.1 * batch[:, None].astype(np.float32), batch=batch)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report_sizes() -> None:
    rows = []
    for job, size in product(("translate", "harmonize", "compare"), SIZES):
        if size != "batches" or job == "harmonize":
            rows.append([job, *SIZES[size], *in_parallel(cost, [(job, size)], 1)[job, size]])
    print_table(["Job", "Rows", "Columns", "Batches", "CPU seconds", "Peak MiB"], rows)


def report_ranks() -> None:
    torch.set_num_threads(1)
    silence()
    source, target = clouds(35_000, 512)
    for ranks in (1, 2):
        translator = Translator(devices=ranks, accelerator="cpu", progress=False).fit(source, target)
        phases = {name: round(seconds, 1) for name, seconds in translator.summary_["phase_seconds"].items()}
        fitting = sum(phases.values()) - phases["report"]
        print(f"{ranks} rank(s): {fitting:.0f} s to fit, C2ST {translator.summary_['c2st']:.1%}, {phases}", flush=True)


if __name__ == "__main__":
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("part", choices=["sizes", "ranks"])
    report_sizes() if flags.parse_args().part == "sizes" else report_ranks()
