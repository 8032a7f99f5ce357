"""Threads follow the cores that are free, and importing changes no setting."""

import os
import subprocess
import sys

import joblib
import numpy as np
import pytest
import torch
from threadpoolctl import threadpool_info

from sw_lightning import Harmonizer
from sw_lightning._common import cores
from sw_lightning.estimators import _harmonizer


@pytest.fixture
def four_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("quota", "idle", "fixed", "threads"), [(2, 8, "", 2), (8, 1, "", 1), (8, 8, "", 4), (2, 1, "4", 4)]
)
def test_a_fit_takes_no_more_threads_than_it_has_cores(quota, idle, fixed, threads, four_threads, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: quota)
    monkeypatch.setattr(cores, "_idle_cores", lambda: idle)
    if fixed:
        monkeypatch.setenv("OMP_NUM_THREADS", fixed)
    seen = []
    pools = threadpool_info
    monkeypatch.setattr(_harmonizer, "fit_batches", lambda *_: seen.extend([torch.get_num_threads(), pools()]) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Harmonizer().fit(np.random.default_rng(0).normal(size=(40, 2)), batch=[0, 1] * 20)
    assert seen[0] == threads
    assert threads == 4 or max(pool["num_threads"] for pool in seen[1]) == threads
    assert torch.get_num_threads() == 4


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how busy each core is")
def test_cores_that_others_keep_busy_are_not_idle(monkeypatch, tmp_path):
    def write(busy):
        (tmp_path / "stat").write_text("".join(f"cpu{at} {ticks} 0 0 7\n" for at, ticks in enumerate(busy)))

    write([0] * 6)
    monkeypatch.setattr(cores, "_TIMES", tmp_path / "stat")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 2, 3})
    monkeypatch.setattr(cores.time, "sleep", lambda _: write([10, 10, 2, 0, 10, 10]))
    assert cores._idle_cores() == 2


def test_importing_changes_no_global_setting():
    program = (
        "import os, torch, numpy, lightning, ot, sklearn, pandas\n"
        "state = lambda: (dict(os.environ), torch.get_num_threads(), torch.get_float32_matmul_precision(),"
        " torch.get_default_dtype(), torch.get_rng_state().tolist(), numpy.geterr())\n"
        "before = state()\n"
        "from sw_lightning import *\n"
        "import sw_lightning.callbacks, sw_lightning.datamodules\n"
        "assert state() == before"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
