"""Time and memory of reading tables of two sizes, and of ``apply`` on a million rows.

Linux only; it needs 4.5 GB of disk.
"""

import contextlib
import io
import multiprocessing
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from _common import print_table

from sw_lightning.files import read_points
from sw_lightning.recipes import ffhq_translate
from sw_lightning.trained import apply


def own_megabytes() -> float:
    """Resident memory that is no mapped file."""
    return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) / 1000


def watched(function: Callable[..., object], *arguments: object) -> list[float]:
    """Seconds, and the process's MB before and at its peak."""
    samples, done = [own_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.01):
            samples.append(own_megabytes())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    function(*arguments)
    done.set()
    return [time.perf_counter() - start, samples[0], max(samples)]


def in_new_process(function: Callable[..., object], *arguments: object) -> list[float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(watched, function, *arguments).result()


def main() -> None:
    rng, rows = np.random.default_rng(0), list[list[object]]()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        np.savetxt(text := io.StringIO(), rng.normal(size=(20_000, 50)), "%.6g", ",")
        for times in (1, 10):
            (folder / "a.csv").write_text(text.getvalue() * times)
            rows.append([f"Reading {20_000 * times:,} by 50, CSV", *in_new_process(read_points, folder / "a.csv")])
        with contextlib.redirect_stdout(io.StringIO()):
            ffhq_translate.main(
                ["--steps", "2", "--held-out", "0.003", "--accelerator", "cpu", "--out", f"{folder}/run"]
            )
        large = np.lib.format.open_memmap(folder / "large.npy", "w+", np.float32, (10**6, 512))
        large.reshape(100, -1, 512)[:] = rng.standard_normal((10_000, 512), np.float32)
        del large
        rows.append(
            [
                "apply, 1,000,000 by 512, .npy",
                *in_new_process(apply, folder / "run", folder / "large.npy", folder / "out.npy"),
            ]
        )
    print_table(["Job", "Seconds", "MB before", "Peak MB, without mapped files"], rows)


if __name__ == "__main__":
    main()
