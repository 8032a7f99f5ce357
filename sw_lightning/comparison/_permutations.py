"""Two-sample statistics along many slices, for many divisions of the pooled rows at once.

Each slice is sorted once. A division only changes which rows belong to the first set, so its statistic is a running
count along the sorted slice, and that vectorises over the divisions.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.threads import in_parts

# Keeps a few extreme rows from deciding a slice.
_LEAST_VARIANCE = 0.02
_DIVISIONS_AT_ONCE = 1024


def divisions(n: int, m: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Membership of the first set, shape (n + m, count). The first column is the true one."""
    members = np.zeros((count, n + m), np.uint8)
    members[0, :n] = 1
    for row in members[1:]:
        row[rng.choice(n + m, n, replace=False, shuffle=False)] = 1
    return np.ascontiguousarray(members.T)


def group_divisions(groups: np.ndarray, n: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """``divisions`` in which the rows of each of ``groups`` (n + m,) change sides together.

    Groups that lie in one set are dealt anew. One that has rows in both swaps them, or does not.
    """
    is_first = np.arange(len(groups)) < n
    shares = np.bincount(groups, is_first) / np.bincount(groups)
    alone = np.flatnonzero(shares % 1 == 0)
    swaps = rng.random((len(shares), count)) < 0.5
    swaps[alone] = rng.permuted(np.tile(shares[alone, None], count), axis=0) != shares[alone, None]
    swaps[:, 0] = False
    return (swaps[groups] ^ is_first[:, None]).view(np.uint8)


def slice_statistics(projections: Tensor, members: np.ndarray) -> np.ndarray:
    """Anderson and Darling's weighted squared gap between the sets' distribution functions, shape (slices, divisions).

    It depends on ranks alone, so every slice counts alike, whatever its units. Tied values count as one step.
    """
    rows = len(members)
    statistics = np.zeros((len(projections), members.shape[1]), np.float32)
    levels = np.arange(1, rows) / rows
    variances = np.maximum(levels * (1 - levels), _LEAST_VARIANCE)
    blocks = [
        np.ascontiguousarray(members[:, at : at + _DIVISIONS_AT_ONCE])
        for at in range(0, members.shape[1], _DIVISIONS_AT_ONCE)
    ]
    shares = [block.mean(0, dtype=float).astype(np.float32) for block in blocks]
    kernel = _kernel()
    parts = min(torch.get_num_threads(), len(projections))

    def work(part: int) -> None:
        for index in range(part, len(projections), parts):
            values = projections[index].numpy()
            order = values.argsort()
            steps = np.flatnonzero(np.diff(values[order]))
            edges = np.r_[-1, steps, rows - 1]
            weights = np.zeros(rows, np.float32)
            weights[steps] = (edges[2:] - edges[:-2]) / variances[steps] / rows**2
            statistics[index] = np.concatenate(
                [kernel(order, weights, *one) for one in zip(blocks, shares, strict=True)]
            )

    in_parts(work, parts)
    variances = np.concatenate(shares) * (1 - np.concatenate(shares))  # groups give divisions of unequal sizes
    return statistics * (variances[0] / variances)


def _running_gaps(order: np.ndarray, weights: np.ndarray, members: np.ndarray, shares: np.ndarray) -> np.ndarray:
    counts = np.zeros(members.shape[1], np.float32)
    totals = np.zeros(members.shape[1], np.float32)
    for rank in range(len(order)):
        row = members[order[rank]]
        weight = weights[rank]
        passed = np.float32(rank + 1)
        for division in range(len(counts)):
            counts[division] += row[division]
            gap = counts[division] - passed * shares[division]
            totals[division] += weight * gap * gap
    return totals


def _running_gaps_portable(
    order: np.ndarray, weights: np.ndarray, members: np.ndarray, shares: np.ndarray
) -> np.ndarray:
    gaps = members[order].cumsum(0, dtype=np.float32) - np.arange(1, len(order) + 1, dtype=np.float32)[:, None] * shares
    return weights @ gaps**2


@cache
def _kernel() -> Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]:
    try:
        from sw_lightning._common.compiled import compiled  # Numba is slow to import
    except ImportError:
        return _running_gaps_portable
    return compiled(_running_gaps)


def p_values(statistics: np.ndarray) -> np.ndarray:
    """For each division, the fraction of all divisions whose statistic is at least as large.

    The last axis is divisions.
    """
    ascending = np.sort(statistics, axis=-1)
    below = [np.searchsorted(row, values) for row, values in zip(ascending, statistics, strict=True)]
    return 1 - np.array(below) / statistics.shape[-1]
