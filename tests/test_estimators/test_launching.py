"""Estimators under launchers, and inside a process group that is not theirs."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from support import on_ranks

from sw_lightning import Translator

SOURCE, TARGET = np.random.default_rng(0).normal(size=(2, 60, 3)) + np.array([0, 2])[:, None, None]
QUICK = {"steps": 3, "preset": "standard", "hidden": [4], "batch_size": 16, "accelerator": "cpu", "progress": False}


def shift(**settings):
    return (Translator(**QUICK | settings).fit(SOURCE, TARGET).transform(SOURCE) - SOURCE).mean()


@pytest.mark.parametrize("devices", [-1, [0]])
def test_all_devices_or_a_list_of_them_in_a_batch_script_without_srun(devices, monkeypatch):
    for name, value in {"JOB_ID": "7", "JOB_NAME": "job", "NTASKS": "4", "NNODES": "1", "PROCID": "0"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert shift(devices=devices) == pytest.approx(2, abs=0.3)


def test_the_callers_default_type_and_inference_mode_do_not_matter():
    expected = shift()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            assert shift() == pytest.approx(expected) and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def inside_a_group(folder):
    alone = shift() if dist.get_rank() else None
    translator = Translator(devices=2, **QUICK).fit(SOURCE, TARGET)
    translator.save(folder)
    return alone, translator.transform(SOURCE)


def test_one_rank_may_fit_alone_and_all_may_fit_and_save_together(tmp_path):
    (_, first), (alone, second) = on_ranks(inside_a_group, 2, tmp_path / "run")
    assert alone == pytest.approx(shift()) and np.array_equal(first, second) and Path("run/summary.json").exists()
    np.testing.assert_allclose(Translator.load("run").transform(SOURCE), first)
