"""Matching two sorted rows, with the cost and its gradient in one pass. The rows become their gradients."""

import numpy as np

from sw_lightning._common.compiled import inlined, inner, inner_sums
from sw_lightning.transport._portable import DUST

_STAYS = np.array([1.0, 0.0])


@inlined
def cost_and_slope(gap: float, p: float) -> tuple[float, float]:
    if p == 2:
        return gap * gap, 2 * gap
    if p == 1:
        return abs(gap), np.sign(gap)
    lower_power = abs(gap) ** (p - 1)
    return lower_power * abs(gap), p * lower_power * np.sign(gap)


@inner_sums
def match_one_to_one(left: np.ndarray, right: np.ndarray, p: float) -> float:
    count, total = len(left), 0.0
    if p == 2:
        factor = left.dtype.type(2 / count)
        for i in range(count):
            gap = left[i] - right[i]
            total += np.float64(gap) * np.float64(gap)
            left[i], right[i] = factor * gap, -factor * gap
    else:
        for i in range(count):
            cost, slope = cost_and_slope(np.float64(left[i] - right[i]), p)
            total += cost
            left[i], right[i] = slope / count, -slope / count
    return total / count


@inner
def line_up(values: np.ndarray, order: np.ndarray, weights: np.ndarray, steps: np.ndarray) -> None:
    """Fill ``steps`` with the sorted values and their cumulative weights. No weights means equal ones."""
    count, level = len(values), 0.0
    for rank in range(count):
        level = level + weights[order[rank]] if len(weights) else (rank + 1) / count
        steps[0, rank], steps[1, rank] = values[rank], level
    steps[1, count - 1] = np.inf  # so that a walk never passes the last point


@inner
def match_by_mass(a: np.ndarray, b: np.ndarray, left: np.ndarray, right: np.ndarray, p: float) -> float:
    """Walk the rows by cumulative weight. ``left`` and ``right`` come from ``line_up``."""
    # Levels are not negative, so their bits compare as they do, and each step waits less for the one before.
    left_bits, right_bits = left[1].view(np.uint64), right[1].view(np.uint64)
    one = np.uint64(1)
    i = j = np.uint64(0)
    total = reached = left_slope = right_slope = 0.0
    for _ in range(len(a) + len(b) - 1):
        level = min(min(left[1, i], right[1, j]), 1.0)
        mass, reached = level - reached, level
        cost, slope = cost_and_slope((left[0, i] - right[0, j]) * (mass > DUST), p)
        total += mass * cost
        # The sums stay in registers and nothing branches, since which side moves cannot be predicted.
        left_slope, right_slope = left_slope + mass * slope, right_slope - mass * slope
        a[i], b[j] = left_slope, right_slope
        left_moves = np.uint64(left_bits[i] <= right_bits[j])
        left_slope, right_slope = left_slope * _STAYS[left_moves], right_slope * _STAYS[one - left_moves]
        i, j = i + left_moves, j + one - left_moves
    return total
