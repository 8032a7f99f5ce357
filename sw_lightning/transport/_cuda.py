"""The tuned GPU solver: a fused kernel for rows that fit on chip; for others, torch's sort and a matching kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning.transport._cuda_kernels import match_sorted, sort_and_match
from sw_lightning.transport._portable import Matching, cumulative_weights

# At twice this length, torch's sort is faster than the fused kernel.
_LONGEST_FUSED_ROW = 4096
# Each block size is compiled on first use, so short rows share one. A batch has too many rows to pad them so far.
_SHORTEST_BLOCK = 512
_SHORTEST_BLOCK_OF_A_BATCH = 64
_MATCH_BLOCK = 512


def try_out() -> None:
    rows = torch.zeros(2, 1, 2, device="cuda")
    _match_after_sort(rows[0], rows[1], Matching(2), False, False)
    solve_in_place(rows[0], rows[1], Matching(2), False, False)


def solve_in_place(a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool) -> Tensor:
    """Return each row's W_p^p. Contiguous ``a`` and ``b`` are overwritten with their gradients where asked.

    The kernels see a batch, of shapes (pairs, L, n) and (pairs, L, m), as that many more rows.
    """
    shape = a.shape[:-1]
    count = a.shape[-1]
    if shape.numel() == 0:
        return a.new_empty(shape)
    with torch.cuda.device(a.device):
        if not (matching.is_one_to_one(a, b) and a.dtype == torch.float32 and count <= _LONGEST_FUSED_ROW):
            return _match_after_sort(a, b, matching, a_gradient, b_gradient)
        shortest = _SHORTEST_BLOCK if a.ndim == 2 else _SHORTEST_BLOCK_OF_A_BATCH
        costs = a.new_empty(shape)
        block = max(shortest, 1 << (count - 1).bit_length())
        settings = (float(matching.p), a_gradient, b_gradient, block)
        sort_and_match[(shape.numel(),)](a, b, costs, count, *settings, num_warps=min(16, max(1, block // 128)))
        return costs


class _Sorted(NamedTuple):
    values: Tensor
    order: Tensor
    levels: Tensor | None


def _sorted(rows: Tensor, weights: Tensor | None) -> _Sorted:
    values, order = rows.sort(dim=-1, stable=True)
    return _Sorted(values, order, None if weights is None else cumulative_weights(weights, order))


def _match_after_sort(a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool) -> Tensor:
    left = _sorted(a, matching.a_weights)
    right = _sorted(b, matching.b_weights)

    def match(own: _Sorted, other: _Sorted, slopes: Tensor | None) -> Tensor:
        n = own.values.shape[-1]
        m = other.values.shape[-1]
        parts = a.new_empty(*a.shape[:-1], -(-n // _MATCH_BLOCK))
        arrays = (own.values, other.values, own.levels, other.levels, own.order, slopes, parts)
        settings = (float(matching.p), matching.is_one_to_one(a, b), _MATCH_BLOCK)
        match_sorted[(parts.numel(),)](*arrays, n, m, m.bit_length(), *settings)
        return parts

    if b_gradient:
        parts = match(right, left, b)
    if a_gradient or not b_gradient:
        parts = match(left, right, a if a_gradient else None)
    return parts.sum(-1)
