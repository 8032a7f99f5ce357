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
_VALUES_PER_THREAD = 2**18
# Longer rows leave too few bits of a 32-bit key for the value.
_SHORT_KEY_INDEX_BITS = 13


def solve_in_place(a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool) -> Tensor:
    """Return each row's W_p^p. Contiguous ``a`` and ``b`` are overwritten, with their gradients where asked."""
    left, right = a.numpy(), b.numpy()
    costs = np.empty(len(left), left.dtype)
    rows = max(1, _BLOCK_VALUES // max(left.shape[1], right.shape[1]))
    if rows >= len(left):
        costs[:] = _solve_block(left, right, matching, a_gradient, b_gradient)
        return torch.from_numpy(costs)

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
    rows = values.detach().numpy()
    if not (values.requires_grad and torch.is_grad_enabled()):
        return torch.from_numpy(np.sort(rows))
    keys, mask = _sort(np.ascontiguousarray(rows).reshape(-1, rows.shape[-1]), with_order=True)
    return values.gather(-1, (torch.as_tensor(keys) & mask).long().view(values.shape))


@cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One pool for each process, since a forked child does not inherit its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="sw-lightning-sort")


def _solve_block(a: np.ndarray, b: np.ndarray, matching: Matching, a_gradient: bool, b_gradient: bool) -> np.ndarray:
    a_weights, b_weights = (
        None if w is None else w.numpy(force=True) for w in (matching.a_weights, matching.b_weights)
    )
    a_keys, a_mask = _sort(a, a_gradient or a_weights is not None)
    b_keys, b_mask = _sort(b, b_gradient or b_weights is not None)
    if a_weights is None and b_weights is None and a.shape == b.shape:
        return loops.match_one_to_one(a, b, a_keys, b_keys, a_mask | b_mask, float(matching.p))
    return loops.match_by_mass(a, b, a_keys, b_keys, a_weights, b_weights, (a_mask, b_mask), float(matching.p))


def _sort(values: np.ndarray, with_order: bool) -> tuple[np.ndarray | None, int]:
    """Return keys whose bits under the mask give each row's stable order. Without the order, sort in place."""
    if not with_order:
        values.sort()
        return None, 0
    index_bits = (values.shape[1] - 1).bit_length()
    mask, short = (1 << index_bits) - 1, index_bits <= _SHORT_KEY_INDEX_BITS
    keys = np.empty(values.shape, np.int32 if short else np.int64)
    if values.dtype == np.float32 and not short:
        loops.pack_exact(values.view(np.int32), keys)
        keys.sort()
        return keys, mask
    loops.pack(values, values.min(1), values.max(1), index_bits, keys)
    keys.sort()
    for row in loops.mend(values, keys, mask).nonzero()[0]:
        keys[row] = values[row].argsort(kind="stable")
    return keys, mask
