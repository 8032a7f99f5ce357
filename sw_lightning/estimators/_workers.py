"""Further ranks for an estimator. Lightning's launchers would run the user's script again, or refuse a notebook."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import cloudpickle
import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

_READY = b"ready\n"
# The job is this process's own, and comes through a pipe.
_WORKER = f"""
import os, pickle, sys
from sw_lightning._runs._messages import quiet_lightning
job = pickle.load(sys.stdin.buffer)
os.write(1, {_READY!r})
os.dup2(2, 1)
with quiet_lightning():
    job()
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
        for rank, worker in enumerate(workers, 1):
            assert worker.stdin is not None and worker.stdout is not None
            worker.stdin.write(packed)
            worker.stdin.close()
            if not any(line.endswith(_READY) for line in worker.stdout):
                raise OSError(f"rank {rank} could not start; its own message is above")
        yield


def _restore(variables: dict[str, str]) -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for name in set(os.environ) - set(variables):
        del os.environ[name]
    os.environ.update(variables)
