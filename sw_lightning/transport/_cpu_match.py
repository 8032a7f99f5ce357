"""Matching sorted rows, with the cost and its gradient in one pass.

Where a loop takes None for a row's order, its values are already sorted.
"""

import numba
import numpy as np

from sw_lightning.transport._cpu_network import compiled

# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_compiled_sums = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})


@compiled
def _cost_and_slope(gap: float, p: float) -> tuple[float, float]:
    if p == 2:
        return gap * gap, 2 * gap
    if p == 1:
        return abs(gap), np.sign(gap)
    lower_power = abs(gap) ** (p - 1)
    return lower_power * abs(gap), p * lower_power * np.sign(gap)


@compiled
def _place(order: np.ndarray | None, row: int, rank: int) -> np.uint64:
    """Where a row holds its value of the given rank."""
    return np.uint64(rank) if order is None else np.uint64(order[row, rank])


@_compiled_sums
def match_one_to_one(
    a: np.ndarray, b: np.ndarray, a_order: np.ndarray | None, b_order: np.ndarray | None, p: float
) -> np.ndarray:
    """Pair rows rank by rank, and return the costs. A row with an order becomes the cost's gradient."""
    count = a.shape[1]
    costs = np.empty(a.shape[0], a.dtype)
    partners = np.empty(count, a.dtype)
    for row in range(a.shape[0]):
        left, right = a[row], b[row]
        for rank in range(count):
            partners[_place(a_order, row, rank)] = right[_place(b_order, row, rank)]
        total = 0.0
        if p == 2:
            factor = a.dtype.type(2 / count)
            for i in range(count):
                gap = left[i] - partners[i]
                total += np.float64(gap) * np.float64(gap)
                left[i] = factor * gap
        else:
            for i in range(count):
                cost, slope = _cost_and_slope(np.float64(left[i] - partners[i]), p)
                total += cost
                left[i] = slope / count
        if b_order is not None:
            for rank in range(count):
                right[_place(b_order, row, rank)] = -left[_place(a_order, row, rank)]
        costs[row] = total / count
    return costs


@compiled
def _line_up(
    values: np.ndarray, order: np.ndarray | None, weights: np.ndarray | None, row: int, steps: np.ndarray
) -> None:
    """Fill ``steps`` with the sorted values and their cumulative weights."""
    count, level = values.shape[1], 0.0
    for rank in range(count):
        place = _place(order, row, rank)
        level = (rank + 1) / count if weights is None else level + weights[place]
        steps[0, rank], steps[1, rank] = values[row, place], level
    steps[1, count - 1] = np.inf  # so that a walk never passes the last point


@compiled
def match_by_mass(
    a: np.ndarray,
    b: np.ndarray,
    a_order: np.ndarray | None,
    b_order: np.ndarray | None,
    a_weights: np.ndarray | None,
    b_weights: np.ndarray | None,
    p: float,
) -> np.ndarray:
    """Walk rows by cumulative weight, and return the costs. A row with an order becomes the cost's gradient."""
    n, m = a.shape[1], b.shape[1]
    costs = np.empty(a.shape[0], a.dtype)
    left, right = np.empty((3, n)), np.empty((3, m))
    # Levels are not negative, so their bits compare as they do, and each step waits less for the one before.
    left_bits, right_bits = left[1].view(np.uint64), right[1].view(np.uint64)
    one, stays = np.uint64(1), np.array([1.0, 0.0])
    for row in range(a.shape[0]):
        _line_up(a, a_order, a_weights, row, left)
        _line_up(b, b_order, b_weights, row, right)
        i = j = np.uint64(0)
        total = reached = left_slope = right_slope = 0.0
        for _ in range(n + m - 1):
            left_level, right_level = left[1, i], right[1, j]
            level = min(min(left_level, right_level), 1.0)
            mass, reached = level - reached, level
            cost, slope = _cost_and_slope(left[0, i] - right[0, j], p)
            total += mass * cost
            # The sums stay in registers and nothing branches, since which side moves cannot be predicted.
            left[2, i] = left_slope = left_slope + mass * slope
            right[2, j] = right_slope = right_slope - mass * slope
            left_moves = np.uint64(left_bits[i] <= right_bits[j])
            left_slope, right_slope = left_slope * stays[left_moves], right_slope * stays[one - left_moves]
            i, j = i + left_moves, j + one - left_moves
        costs[row] = total
        for rank in range(n):
            a[row, _place(a_order, row, rank)] = left[2, rank]
        for rank in range(m):
            b[row, _place(b_order, row, rank)] = right[2, rank]
    return costs
