"""Further ranks for an estimator. Lightning's launchers would run the user's script again, or refuse a notebook."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import cloudpickle
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port
from lightning.pytorch.utilities import rank_zero_only

from sw_lightning._common import distributed as group
from sw_lightning._runs._training import READY, READY_VARIABLE

_CLOSING_SECONDS = 30
# The job is this process's own, and comes through a pipe.
_WORKER = f"""
import os, pickle, sys, torch
from sw_lightning._runs._messages import quiet_lightning
job = pickle.load(sys.stdin.buffer)
os.environ[{READY_VARIABLE!r}] = str(os.dup(1))
os.dup2(2, 1)
with quiet_lightning():
    job()
torch.distributed.destroy_process_group()
"""


@contextmanager
def other_ranks(job: Callable[[], object], ranks: int) -> Iterator[None]:
    """Run ``job`` in processes for the ranks after the first, while the block is the first."""
    before = dict(os.environ)
    packed = cloudpickle.dumps(job)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_network_port()), "NODE_RANK": "0"}
    own = {"OMP_NUM_THREADS": str(torch.get_num_threads()), "PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        stack.callback(_restore, before)
        os.environ.update(shared, LOCAL_RANK="0")
        workers = []
        for rank in range(1, ranks):
            variables = os.environ | own | {"LOCAL_RANK": str(rank)}
            worker = subprocess.Popen(
                [sys.executable, "-c", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=variables
            )
            workers.append(stack.enter_context(worker))
            stack.callback(worker.kill)
        for worker in workers:
            assert worker.stdin is not None
            worker.stdin.write(packed)
            worker.stdin.close()
        for rank, worker in enumerate(workers, 1):
            assert worker.stdout is not None
            if not any(line.endswith(READY) for line in worker.stdout):
                raise OSError(f"rank {rank} could not start; its own message is above")
        yield
        _restore(before)  # NCCL asks that all ranks close the group
        with suppress(subprocess.TimeoutExpired):
            for worker in workers:
                worker.wait(_CLOSING_SECONDS)


@contextmanager
def beside_users_group(ranks: int) -> Iterator[bool]:
    """Yields whether a process group exists already.

    A fit on one device ignores it, and one on all its ranks uses it.
    """
    if (world := group.world_size()) == 1 or ranks == world:
        yield world > 1
        return
    if ranks != 1:
        raise ValueError(
            f"this process is one of {world} in a group; give devices and num_nodes that make {world}, or 1"
        )
    rank = rank_zero_only.rank  # type: ignore[attr-defined]
    rank_zero_only.rank = 0  # type: ignore[attr-defined]
    try:
        with group.alone():
            yield True
    finally:
        rank_zero_only.rank = rank  # type: ignore[attr-defined]


def _restore(variables: dict[str, str]) -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for name in set(os.environ) - set(variables):
        del os.environ[name]
    os.environ.update(variables)
