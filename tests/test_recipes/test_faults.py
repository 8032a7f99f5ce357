"""Interruptions, existing runs and several processes."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, recipe, refusal

from sw_lightning.recipes._training import _AtomicCheckpoints

FLAGS = ["--source", "x.npy", "--target", "y.npy", "--hidden", "8", "--batch-size", "32", "--accelerator", "cpu"]


@pytest.fixture(autouse=True)
def files(isolated):
    rng = np.random.default_rng(0)
    np.save("x.npy", rng.normal(size=(200, 4)))
    np.save("y.npy", rng.normal(3, 2, size=(150, 4)))


def start(script, *arguments):
    command = [sys.executable, ROOT / "recipes" / script, *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )


def stop_after_a_checkpoint(process, sign):
    while not Path("out/checkpoints/last.ckpt").exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)
    os.killpg(process.pid, sign)
    output = process.communicate(timeout=60)[0]
    assert process.returncode != 0 and "Traceback" not in output and not Path("out/summary.json").exists(), output


@pytest.mark.parametrize("sign", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_ends_where_an_unbroken_one_does(sign, capsys):
    flags = [*FLAGS, "--steps", 400, "--eval-every", 80]
    stop_after_a_checkpoint(start("ffhq_translate.py", *flags, "--out", "out"), sign)
    resumed = recipe("translate", "--resume")
    assert "Resuming from step" in capsys.readouterr().out
    unbroken = recipe("translate", *flags, out="unbroken")
    assert np.array_equal(np.load("out/translated.npy"), np.load("unbroken/translated.npy"))
    assert all(resumed[name] == unbroken[name] for name in ("sw2", "sw2_start", "w2_floor", "lr", "effective_dim"))


def test_two_processes_start_a_run_that_one_finishes():
    stop_after_a_checkpoint(
        start("ffhq_translate.py", *FLAGS, "--steps", 300, "--devices", 2, "--out", "out"), signal.SIGTERM
    )
    summary = recipe("translate", "--resume", "--devices", 1)
    assert summary["steps"] == 300 and summary["sw2"] < 0.3 * summary["sw2_start"]


def test_bad_input_on_one_rank_ends_the_job_with_its_message():
    Path("faulty.py").write_text(
        "import os, sw_lightning\n"
        "class Faulty(sw_lightning.Slicer):\n"
        "    def directions(self, clouds, num_slices):\n"
        "        if os.environ['LOCAL_RANK'] == '1': raise ValueError('only rank 1 minds')\n"
        "        return clouds.uniform_directions(num_slices)\n"
    )
    process = start("particle_flow.py", "--slicer", "faulty:Faulty", "--devices", 2, "--accelerator", "cpu")
    output = process.communicate(timeout=120)[0]
    assert "error: only rank 1 minds" in output and "Traceback" not in output and process.returncode != 0, output


def test_an_existing_run_is_never_silently_overwritten(capsys):
    recipe("flow", "--steps", 3)
    Path("out/notes.txt").write_text("mine")
    before = Path("out/particles.npy").read_bytes()
    assert "--resume" in refusal(capsys, "flow")
    assert "has --seed 0" in refusal(capsys, "flow", "--resume", "--seed", 1)
    assert "past --steps 2" in refusal(capsys, "flow", "--resume", "--steps", 2)
    assert "no run of color" in refusal(capsys, "color", "--resume")
    assert "unknown shape" in refusal(capsys, "flow", "--overwrite", "--shape", "cube")
    assert "would be overwritten" in refusal(
        capsys, "flow", "--overwrite", "--source", "out/particles.npy", "--target", "y.npy"
    )
    assert Path("out/particles.npy").read_bytes() == before
    recipe("flow", "--steps", 5, "--overwrite")
    assert Path("out/particles.npy").read_bytes() != before and Path("out/notes.txt").exists()


def test_a_saved_config_repeats_a_run_and_flags_override_it():
    first = recipe("translate", *FLAGS, "--steps", 10, "--slicer", "rpsw", "--slicer-options", "{kappa: 5}")
    assert recipe("translate", "--config", "out/config.yaml", out="again")["sw2"] == first["sw2"]
    assert recipe("translate", "--config", "out/config.yaml", "--seed", 1, out="other")["sw2"] != first["sw2"]


def test_runs_are_numbered_and_the_latest_is_resumed():
    from sw_lightning.recipes.particle_flow import main

    for flags in (["--steps", "2"], ["--steps", "3"], ["--steps", "9", "--resume"]):
        main([*flags, "--accelerator", "cpu"])
    assert [json.loads(Path(f"runs/flow/{number}/summary.json").read_text())["steps"] for number in (1, 2)] == [2, 9]


def test_a_failed_save_leaves_the_last_good_checkpoint():
    _AtomicCheckpoints().save_checkpoint({"step": 1}, "last.ckpt")
    with pytest.raises(Exception, match="pickle|local"):
        _AtomicCheckpoints().save_checkpoint({"step": lambda: 2}, "last.ckpt")
    assert torch.load("last.ckpt", weights_only=True) == {"step": 1}
