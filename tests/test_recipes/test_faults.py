"""Interruptions, existing runs and several processes."""

import errno
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from support import ROOT, recipe, refusal

from sw_lightning import load
from sw_lightning._runs import _training
from sw_lightning._runs._run import Run

FLAGS = ["--source", "x.npy", "--target", "y.npy", "--hidden", "8", "--batch-size", "32", "--accelerator", "cpu"]


@pytest.fixture(autouse=True)
def files(isolated):
    rng = np.random.default_rng(0)
    np.save("x.npy", rng.normal(size=(200, 4)))
    np.save("y.npy", rng.normal(3, 2, size=(150, 4)))


def start(script, *arguments, **variables):
    command = [sys.executable, ROOT / "recipes" / script, *map(str, arguments)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | variables,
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
    first = recipe(
        "translate", *FLAGS, "--steps", 10, "--preset", "small", "--slicer", "rpsw", "--slicer-options", "{kappa: 5}"
    )
    assert recipe("translate", "--config", "out/config.yaml", out="again")["sw2"] == first["sw2"]
    assert recipe("translate", "--config", "out/config.yaml", "--seed", 1, out="other")["sw2"] != first["sw2"]


def test_runs_are_numbered_and_the_latest_is_resumed():
    from sw_lightning.recipes.particle_flow import main

    for flags in (["--steps", "2"], ["--steps", "3"], ["--steps", "9", "--resume"]):
        main([*flags, "--accelerator", "cpu"])
    assert [json.loads(Path(f"runs/flow/{number}/summary.json").read_text())["steps"] for number in (1, 2)] == [2, 9]


def test_a_failed_save_leaves_the_last_good_checkpoint():
    (run := Run("flow", [], "out")).begin()
    run.save_checkpoint({"step": 1})
    with pytest.raises(Exception, match="pickle|local"):
        run.save_checkpoint({"step": lambda: 2})
    assert torch.load("out/checkpoints/last.ckpt", weights_only=True) == {"step": 1}


def test_a_changed_input_is_not_resumed(capsys):
    recipe("translate", *FLAGS, "--steps", 3)
    np.save("y.npy", 5 * np.load("y.npy"))
    assert "y.npy has changed" in refusal(capsys, "translate", "--resume", "--steps", 6)


def test_overwrite_removes_a_runs_files_and_no_others(capsys):
    recipe("encode", "--dim", 3)
    mine = [Path("out/classes/mine.npy"), Path("out/tensorboard/notes.txt"), Path("out/curve.png")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert "no run wrote it" in refusal(capsys, "flow", "--overwrite")
    recipe("translate", *FLAGS, "--steps", 2, "--overwrite")
    assert all(path.read_text() == "mine" for path in mine) and list(Path("out/classes").iterdir()) == mine[:1]


def test_runs_that_start_at_once_do_not_share_a_folder(capsys):
    runs = [Run("flow", [], out) for out in (None, None, "out")]
    for run in runs:
        run.begin()
    assert runs[0].folder != runs[1].folder
    assert "another run is writing" in refusal(capsys, "flow", "--overwrite")


def test_a_full_disk_is_one_line_and_the_checkpoint_stays(capsys, monkeypatch):
    recipe("translate", *FLAGS, "--steps", 3)
    before = Path("out/checkpoints/last.ckpt").read_bytes()

    def full(path, data):
        with path.open("wb") as file:
            file.write(data[:99])
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert "the disk is full" in refusal(capsys, "translate", "--resume", "--steps", 6)
    assert [path.read_bytes() for path in Path("out/checkpoints").iterdir()] == [before]


def test_a_killed_rank_is_named():
    Path("dying.py").write_text(
        "import os, sw_lightning\n"
        "class Dying(sw_lightning.Slicer):\n"
        "    def directions(self, clouds, num_slices):\n"
        "        if os.environ['LOCAL_RANK'] == '1': os.kill(os.getpid(), 9)\n"
        "        return clouds.uniform_directions(num_slices)\n"
    )
    process = start(
        "particle_flow.py",
        "--slicer",
        "dying:Dying",
        "--devices",
        2,
        "--accelerator",
        "cpu",
        SLURM_NTASKS="1",
        SLURM_JOB_NAME="job",
        SLURM_PROCID="0",
    )
    output = process.communicate(timeout=120)[0]
    assert "rank 1 was killed" in output or "[rank: 1] Child process" in output, output


def test_ranks_can_be_stopped_where_there_is_no_sigkill(monkeypatch):
    sent = []
    monkeypatch.delattr(signal, "SIGKILL")
    _training._kill_other_ranks(SimpleNamespace(strategy=SimpleNamespace(launcher=SimpleNamespace(kill=sent.append))))
    assert sent == [signal.SIGTERM]


@pytest.fixture
def slurm(monkeypatch):
    variables = {"NTASKS": 1, "JOB_ID": 77, "JOB_NAME": "job", "PROCID": 0, "LOCALID": 0, "NODEID": 0, "NNODES": 1}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    handler = signal.getsignal(signal.SIGUSR1)
    yield
    signal.signal(signal.SIGUSR1, handler)


def test_a_requeued_job_resumes_and_no_other_run_loads_its_checkpoint(slurm, monkeypatch, capsys):
    from sw_lightning.recipes.ffhq_translate import main

    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    flags, save = [*FLAGS, "--steps", "20", "--eval-every", "10"], _training._LastCheckpoint.on_train_epoch_end

    def preempted(*arguments):
        save(*arguments)
        signal.raise_signal(signal.SIGUSR1)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(_training._LastCheckpoint, "on_train_epoch_end", preempted)
        main(flags)
    assert Path("requeued").read_text() == "requeue 77\n" and not list(Path().rglob("hpc_ckpt*"))
    Path("hpc_ckpt_1.ckpt").write_text("another run's")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    main(flags)
    assert "Resuming from step 10" in capsys.readouterr().out
    monkeypatch.setenv("SLURM_JOB_ID", "78")
    main(flags)
    assert "Resuming" not in capsys.readouterr().out and Path("runs/translate/2/summary.json").exists()


def test_a_size_that_slurm_does_not_have_is_refused(slurm, monkeypatch, capsys):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert "--ntasks-per-node=4, and give --devices 4" in refusal(capsys, "flow")


def test_torchrun_on_two_nodes_needs_no_flags():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    script = [ROOT / "recipes/ffhq_translate.py", *FLAGS, "--steps", "10"]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", *script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        for node in (0, 1)
    ]
    outputs = [node.communicate(timeout=200)[0] for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0] and "Finished" not in outputs[1], outputs
    (summary,) = Path().rglob("summary.json")
    assert json.loads(summary.read_text())["settings"]["num_nodes"] == 2


@pytest.mark.parametrize("checkpoints", [0, 1])
def test_an_overwritten_run_is_kept_until_the_new_one_has_finished(checkpoints, capsys, monkeypatch):
    recipe("translate", *FLAGS, "--steps", 4)
    before, saves, save = Path("out/checkpoints/last.ckpt").read_bytes(), iter(range(9)), Run.save_checkpoint

    def fills_the_disk(*arguments):
        if next(saves) == checkpoints:
            raise OSError(errno.ENOSPC, "No space left on device")
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "save_checkpoint", fills_the_disk)
        refusal(capsys, "translate", *FLAGS, "--steps", 4, "--eval-every", 2, "--seed", 1, "--overwrite")
    kept = Path("out/.replaced" if checkpoints else "out")
    assert (kept / "checkpoints/last.ckpt").read_bytes() == before
    assert load(kept).dim == 4
    recipe("translate", *["--resume"] if checkpoints else [*FLAGS, "--steps", 4, "--overwrite"])
    assert not Path("out/.replaced").exists()


def test_a_run_that_is_killed_while_it_reports_gives_the_same_verdict_when_resumed():
    unbroken = recipe("translate", *FLAGS, "--steps", 3)
    Path("out/summary.json").unlink()
    resumed = recipe("translate", "--resume")
    assert (resumed["baselines"], resumed["worse_than"]) == (unbroken["baselines"], unbroken["worse_than"])


def test_a_run_that_is_stopped_during_flow_matching_resumes_with_its_effort(monkeypatch):
    flags = [*FLAGS, "--steps", 3, "--effort", 2]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("sw_lightning.fitting._teaching.path", Mock(side_effect=KeyboardInterrupt))
        recipe("translate", *flags)
    resumed = recipe("translate", "--resume")
    assert resumed["settings"]["effort"] == 2
    assert resumed["sw2"] == recipe("translate", *flags, out="unbroken")["sw2"]
