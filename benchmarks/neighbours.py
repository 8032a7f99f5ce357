"""How much longer the commands take beside as many busy processes as there are cores. A fair share would be twice."""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pandas as pd
from _common import print_table

from sw_lightning._common.cores import usable_cores

RECIPES = Path(__file__).resolve().parents[1] / "recipes"
JOBS = {
    "translate": "ffhq_translate.py --source x.npy --target y.npy",
    "harmonize": "harmonize_batches.py table.csv --batch site",
    "readme": "ffhq_translate.py --slicer sw --devices 4",
}


def seconds(job: str, folder: str, busy: int) -> float:
    script, *arguments = JOBS[job].split()
    with ExitStack() as stack:
        for _ in range(busy):
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        started = time.perf_counter()
        call = [sys.executable, str(RECIPES / script), *arguments, "--out", job, "--overwrite"]
        subprocess.run(call, cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started


def main() -> None:
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--jobs", choices=JOBS, nargs="+", default=list(JOBS))
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        np.save(f"{folder}/x.npy", rng.normal(size=(3000, 20)))
        np.save(f"{folder}/y.npy", rng.gamma(2, size=(3000, 20)) @ rng.normal(size=(20, 20)))
        sites = np.arange(20_000) % 8
        table = pd.DataFrame(rng.gamma(2, size=(20_000, 30)) + 0.3 * sites[:, None]).add_prefix("x")
        table.assign(site=sites).to_csv(f"{folder}/table.csv", index=False)
        times = ((job, [seconds(job, folder, busy) for busy in (0, usable_cores())]) for job in flags.parse_args().jobs)
        print_table(
            ["Job", "Alone, s", "Beside them, s", "Ratio"], ([job, *own, own[1] / own[0]] for job, own in times)
        )


if __name__ == "__main__":
    main()
