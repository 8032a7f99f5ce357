"""Share compiled work among torch's number of threads."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch

_Task = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Making a C callback takes longer than a small job does, so there is one, which finds its job here.
_jobs: dict[int, Callable[[], None]] = {}
_run_job = _Task(lambda key: _jobs[key]())


def in_parts(work: Callable[[int], None], parts: int) -> None:
    """Call ``work`` for each part, at once. It should spend its time without the GIL."""
    if parts == 1:
        return work(0)
    waiting = iter(range(parts))
    errors = list[BaseException]()

    def drain() -> None:
        try:
            for part in waiting:
                work(part)
        except BaseException as error:  # a C callback cannot raise
            errors.append(error)

    if (run_team := _torchs_team()) is not None:
        _jobs[id(drain)] = drain
        try:
            run_team(_run_job, id(drain), torch.get_num_threads(), 0)
        finally:
            del _jobs[id(drain)]
    else:
        helpers = [_pool(os.getpid()).submit(drain) for _ in range(parts - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()
    if errors:
        raise errors[0]


@cache
def _torchs_team() -> Callable[..., None] | None:
    """On Linux, torch's OpenMP threads spin for a while after each operation.

    Threads of our own would queue behind them.
    """
    try:
        run_team = ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD).GOMP_parallel
    except (OSError, AttributeError):
        return None
    run_team.argtypes = [_Task, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    run_team.restype = None
    return run_team


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sw-lightning")
