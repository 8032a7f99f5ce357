"""Launchers: torchrun and SLURM."""

import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)

from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning.formats import SUMMARY, read_record
from sw_lightning.settings import TrainerSettings


def _number(name: str, default: int = 1) -> int:
    return int(os.environ.get(name) or default)


def _under_torchrun() -> bool:
    return TorchElasticEnvironment.detect()


def _under_srun() -> bool:
    """A batch script also has SLURM_NTASKS, though it is one process. Only srun starts a step."""
    is_step = any(name.startswith("SLURM_STEP") for name in os.environ)
    return SLURMEnvironment.detect() and is_step and _number("SLURM_NTASKS") > 1 and not _under_torchrun()


def follow_launcher(settings: TrainerSettings) -> None:
    """Make ``--devices`` and ``--num-nodes`` the number of processes that there really are, or stop with the fix."""
    wanted = settings.ranks
    if _under_torchrun():
        world = _number("WORLD_SIZE")
        devices = _number("LOCAL_WORLD_SIZE", world)
        if world % devices:
            raise ValueError(f"torchrun started {world} processes, {devices} of them here; give every node as many")
        if (wanted, settings.num_nodes) != (world, world // devices):
            say(f"torchrun started {world} process(es), so --devices is {devices} and --num-nodes {world // devices}.")
            settings.devices = devices
            settings.num_nodes = world // devices
    elif _under_srun():
        tasks = _number("SLURM_NTASKS")
        nodes = _number("SLURM_NNODES", settings.num_nodes)
        if tasks != wanted or nodes != settings.num_nodes or "SLURM_NTASKS_PER_NODE" not in os.environ:
            raise ValueError(
                f"SLURM has {tasks} tasks on {nodes} node(s), and this run asks for {wanted}; submit it with "
                f"--ntasks-per-node={max(1, tasks // nodes)}, "
                f"and give --devices {max(1, tasks // nodes)} --num-nodes {nodes}"
            )
    elif "MASTER_ADDR" not in os.environ and settings.num_nodes > 1:
        raise ValueError(f"--num-nodes {settings.num_nodes} needs a launcher; start the command with torchrun or srun")
    elif "RANK" in os.environ and _number("WORLD_SIZE") != wanted:
        world = _number("WORLD_SIZE")
        raise ValueError(
            f"the launcher started {world} processes; give --devices and --num-nodes that multiply to {world}"
        )


def is_launched() -> bool:
    return _under_torchrun() or _under_srun()


def environment(ranks: int) -> ClusterEnvironment | None:
    """A job of one SLURM task starts its other processes itself. Lightning's own requeuing is never used."""
    if ranks == 1:
        return LightningEnvironment()
    if _under_torchrun():
        return TorchElasticEnvironment()
    if _under_srun():
        return SLURMEnvironment(auto_requeue=False)
    return LightningEnvironment() if SLURMEnvironment.detect() else None


def job_of(arguments: Sequence[str]) -> list[str] | None:
    if "SLURM_JOB_ID" in os.environ:
        return [os.environ["SLURM_JOB_ID"], *map(str, arguments)]
    return None


def was_requeued(folder: Path, job: list[str] | None) -> bool:
    """Whether this same job and command began the run in ``folder``, before SLURM started it again."""
    record = None if job is None else read_record(folder)
    interrupted = _number("SLURM_RESTART_COUNT", 0) > 0 or not (folder / SUMMARY).exists()
    return record is not None and record.job == job and interrupted


def requeue_on_signal() -> Callable[[], object]:
    """As Lightning does, but with no checkpoint from mid-step, which another run in that folder would load.

    It holds for the whole command, and not just for training. Returns what undoes it.
    """

    def requeue(*_: object) -> None:
        array = [os.environ.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
        job = f"{array[0]}_{array[1]}" if all(array) else os.environ["SLURM_JOB_ID"]
        try:
            subprocess.run(["scontrol", "requeue", job], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            os.write(2, f"Job {job} could not be requeued ({error}). Submit it again with --resume.\n".encode())

    if "SLURM_JOB_ID" in os.environ and hasattr(signal, "SIGUSR1"):
        return partial(
            signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, requeue if is_first_rank() else signal.SIG_IGN)
        )
    return lambda: None
