"""Sharing a machine's cores with other programs."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pathlib import Path

import joblib
import torch
from threadpoolctl import threadpool_limits

_granted: ContextVar[int | None] = ContextVar("cores", default=None)
_TIMES = Path("/proc/stat")


def usable_cores() -> int:
    """Those that ``sharing_cores`` found free, or else those that the affinity and a container's quota allow."""
    return _granted.get() or int(joblib.cpu_count())


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside, no library has more threads than there are free cores.

    A thread spins while it waits for a partner that has no core, which makes a fit ten times as slow. Sleeping instead
    would double the time on an idle machine. ``OMP_NUM_THREADS`` is obeyed, since rounding depends on the threads.
    """
    threads = torch.get_num_threads()
    with ExitStack() as stack:
        stack.callback(torch.set_num_threads, threads)
        if _granted.get() is None and "OMP_NUM_THREADS" not in os.environ:
            cores = min(usable_cores(), _idle_cores())
            stack.callback(_granted.reset, _granted.set(cores))
            if cores < (os.cpu_count() or 1):
                stack.enter_context(threadpool_limits(min(threads, cores)))
                torch.set_num_threads(min(threads, cores))
        yield


def _idle_cores(seconds: float = 0.1) -> int:
    """Of this process's own. A core that others use only a little counts. Only Linux says how busy each core is."""
    if not _TIMES.exists():
        return os.cpu_count() or 1
    own = {f"cpu{number}" for number in os.sched_getaffinity(0)}

    def others_seconds() -> float:
        lines = [line.split() for line in _TIMES.read_text().splitlines()]
        ticks = sum(int(count) for name, *counts in lines if name in own for count in counts[:3])
        return ticks / os.sysconf("SC_CLK_TCK") - time.process_time()

    before = others_seconds()
    time.sleep(seconds)
    return max(1, len(own) - math.floor((others_seconds() - before) / seconds + 0.3))
