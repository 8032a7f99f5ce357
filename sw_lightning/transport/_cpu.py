"""The tuned CPU solver: cache-sized blocks of slices, shared among torch's number of threads."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sw_lightning.transport._cpu_match import match_by_mass, match_one_to_one
from sw_lightning.transport._cpu_order import order_rows, order_whole_rows, sort_rows
from sw_lightning.transport._cpu_vectors import VECTOR_BYTES
from sw_lightning.transport._matching import Matching

_BLOCK_VALUES = 2**16
# Below this, waking a thread costs more than it saves.
_VALUES_PER_THREAD = 2**18
# Longer rows leave too few bits of a 32-bit key for the value. Without AVX-512, 64-bit keys are slow to compare.
_LONGEST_FOR_SHORT_KEYS = 2**13 if VECTOR_BYTES == 64 else 2**14


def solve_in_place(a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool) -> Tensor:
    """Return each row's W_p^p. Contiguous ``a`` and ``b`` are overwritten, with their gradients where asked."""
    left, right = a.numpy(), b.numpy()
    rows = max(1, _BLOCK_VALUES // max(left.shape[1], right.shape[1]))
    if rows >= len(left):
        return torch.from_numpy(_solve_block(left, right, matching, a_gradient, b_gradient))
    costs = np.empty(len(left), left.dtype)

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            block = slice(start, start + rows)
            costs[block] = _solve_block(left[block], right[block], matching, a_gradient, b_gradient)

    starts = iter(range(0, len(left), rows))
    threads = min(torch.get_num_threads(), left.size // _VALUES_PER_THREAD, len(left))
    helpers = [_pool(os.getpid()).submit(work, starts) for _ in range(threads - 1)]
    work(starts)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return torch.from_numpy(costs)


def sorted_rows(values: Tensor) -> Tensor:
    rows = values.detach().clone(memory_format=torch.contiguous_format)
    order = _sort(rows.view(-1, rows.shape[-1]).numpy(), values.requires_grad and torch.is_grad_enabled())
    return rows if order is None else values.gather(-1, torch.from_numpy(order).long().view(values.shape))


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sw-lightning-sort")


def _solve_block(a: np.ndarray, b: np.ndarray, matching: Matching, a_gradient: bool, b_gradient: bool) -> np.ndarray:
    a_weights, b_weights = (
        None if w is None else w.numpy(force=True) for w in (matching.a_weights, matching.b_weights)
    )
    a_order, b_order = _sort(a, a_gradient or a_weights is not None), _sort(b, b_gradient or b_weights is not None)
    if matching.is_one_to_one(a, b):
        return match_one_to_one(a, b, a_order, b_order, float(matching.p))
    return match_by_mass(a, b, a_order, b_order, a_weights, b_weights, float(matching.p))


def _sort(values: np.ndarray, with_order: bool) -> np.ndarray | None:
    """Return each row's stable order or, if that is not needed, sort the rows in place."""
    bits = values.view(np.int32 if values.itemsize == 4 else np.int64)
    if not with_order:
        sort_rows(bits)
        return None
    short = values.shape[1] <= _LONGEST_FOR_SHORT_KEYS
    if values.itemsize == 4 and not short and values.shape[1] < 2**31:
        order_whole_rows(bits, order := np.empty(values.shape, np.int32))
    else:
        order_rows(values, bits, order := np.empty(values.shape, np.int32 if short else np.int64))
    return order
