"""The tuned CPU solver: cache-sized blocks of slices, shared among torch's number of threads."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sw_lightning.transport import _cpu_loops as loops
from sw_lightning.transport._matching import Matching

_BLOCK_VALUES = 2**16
# Below this, waking a thread costs more than it saves.
_VALUES_PER_THREAD = 2**16
# Longer rows leave too few bits of a 32-bit key for the value.
_SHORT_KEY_INDEX_BITS = 13


def solve_in_place(a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool) -> Tensor:
    """Return each row's W_p^p. Contiguous ``a`` and ``b`` are overwritten, with their gradients where asked."""
    left, right = a.numpy(), b.numpy()
    costs = np.empty(len(left), left.dtype)
    rows = max(1, _BLOCK_VALUES // max(left.shape[1], right.shape[1]))
    one_to_one = matching.is_one_to_one(a, b)

    def work(starts: Iterator[int]) -> None:
        for start in starts:
            block = slice(start, start + rows)
            _solve_block(left[block], right[block], matching, one_to_one, a_gradient, b_gradient, costs[block])

    starts = iter(range(0, len(left), rows))
    threads = min(torch.get_num_threads(), left.size // _VALUES_PER_THREAD, len(left))
    helpers = [_pool(os.getpid()).submit(work, starts) for _ in range(threads - 1)]
    work(starts)
    for helper in helpers:
        if not helper.cancel():
            helper.result()
    return torch.from_numpy(costs)


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sw-lightning-sort")


def _solve_block(
    a: np.ndarray,
    b: np.ndarray,
    matching: Matching,
    one_to_one: bool,
    a_gradient: bool,
    b_gradient: bool,
    costs: np.ndarray,
) -> None:
    a_sorted, a_order = _sort(a, a_gradient or matching.a_weights is not None)
    b_sorted, b_order = _sort(b, b_gradient or matching.b_weights is not None)
    if one_to_one:
        loops.match_one_to_one(a_sorted, b_sorted, float(matching.p), costs)
    else:
        a_levels = _levels(matching.a_weights, a_order, a.shape[1])
        b_levels = _levels(matching.b_weights, b_order, b.shape[1])
        loops.match_by_mass(a_sorted, b_sorted, a_levels, b_levels, float(matching.p), costs)
    if b_gradient:
        loops.unsort(a_sorted if one_to_one else b_sorted, b_order, -1 if one_to_one else 1, b)
    if a_gradient:
        loops.unsort(a_sorted, a_order, 1, a)


def _levels(weights: Tensor | None, order: np.ndarray | None, count: int) -> np.ndarray:
    if weights is None:
        return np.arange(1, count + 1)[None] / count
    return loops.cumulate(weights.detach().numpy(), order)


def _sort(values: np.ndarray, with_order: bool) -> tuple[np.ndarray, np.ndarray | None]:
    """Sort each row, stably. Without the order, that happens in place."""
    if not with_order:
        values.sort()
        return values, None
    index_bits = (values.shape[1] - 1).bit_length()
    short = index_bits <= _SHORT_KEY_INDEX_BITS
    keys = np.empty(values.shape, np.int32 if short else np.int64)
    ordered = np.empty_like(values)
    if values.dtype == np.float32 and not short:
        loops.pack_exact(values.view(np.int32), keys)
        keys.sort()
        loops.unpack_exact(keys, ordered.view(np.int32))
        return ordered, keys
    loops.pack_rounded(values, values.min(1), values.max(1), index_bits, keys)
    keys.sort()
    given_up = loops.unpack_rounded(values, keys, index_bits, ordered)
    for row in given_up.nonzero()[0]:
        keys[row] = values[row].argsort(kind="stable")
        ordered[row] = values[row, keys[row]]
    return ordered, keys
