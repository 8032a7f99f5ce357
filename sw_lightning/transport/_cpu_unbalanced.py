"""An exact solver for unbalanced transport between sorted rows, with Kullback-Leibler penalties.

The best plan is monotone, and falls into *blocks* that exchange no mass. Inside a block, the dual potential f of the
first point fixes all the others: each point's mass is its weight times ``exp(-potential / rho)``, the side whose mass
has run out moves on, and a matched pair's potentials sum to its cost. Too low an f leaves the first cloud with mass to
spare at the end, and too high a one the second. So bisection finds f. The block ends where both sides run out together,
and the rest is a problem of the same kind.
"""

import math

import numpy as np

from sw_lightning._common.compiled import compiled, inlined, inner
from sw_lightning.transport._cpu_match import cost_and_slope

# The rows of a side's table.
VALUE, WEIGHT, REST, SLOPE, POTENTIAL = range(5)


@inlined
def _cost(x: np.ndarray, y: np.ndarray, i: int, j: int, p: float) -> float:
    return cost_and_slope(x[VALUE, i] - y[VALUE, j], p)[0]


@inner
def _is_too_low(x: np.ndarray, y: np.ndarray, i: int, j: int, f: float, p: float, rho: float) -> bool:
    n, m, g = x.shape[1], y.shape[1], _cost(x, y, i, j, p) - f
    x_share, y_share = math.exp(-f / rho), math.exp(-g / rho)
    spare = x[WEIGHT, i] * x_share - y[WEIGHT, j] * y_share
    while True:
        x_has_more = spare > 0 or (spare == 0 and f < g)
        if j + 1 < m and (x_has_more or i + 1 == n):
            if spare > y_share * y[REST, j] and y[VALUE, j] >= x[VALUE, i]:
                return True  # all later partners are further away, and cannot take it
            j += 1
            g = _cost(x, y, i, j, p) - f
            y_share = math.exp(-g / rho)
            spare -= y[WEIGHT, j] * y_share
        elif i + 1 < n:
            if -spare > x_share * x[REST, i] and x[VALUE, i] >= y[VALUE, j]:
                return False
            i += 1
            f = _cost(x, y, i, j, p) - g
            x_share = math.exp(-f / rho)
            spare += x[WEIGHT, i] * x_share
        else:
            return x_has_more


@inner
def _bracket(
    x: np.ndarray, y: np.ndarray, i: int, j: int, guess: float, step: float, p: float, rho: float, width: float
) -> tuple[float, float]:
    is_low = _is_too_low(x, y, i, j, guess, p, rho)
    step = step if is_low else -step
    while abs(step) < 1e300 and _is_too_low(x, y, i, j, guess + step, p, rho) == is_low:
        guess, step = guess + step, 4 * step
    low, high = min(guess, guess + step), max(guess, guess + step)
    while high - low > width and low < (low + high) / 2 < high:
        middle = (low + high) / 2
        low, high = (middle, high) if _is_too_low(x, y, i, j, middle, p, rho) else (low, middle)
    return low, high


@inner
def _fill_block(
    x: np.ndarray, y: np.ndarray, i: int, j: int, f: float, p: float, rho: float, doubt: float
) -> tuple[int, int]:
    """Write the block's potentials and slopes, and return its last pair. Masses are known to the fraction ``doubt``."""
    n, m, g = x.shape[1], y.shape[1], _cost(x, y, i, j, p) - f
    sent, taken, moved = x[WEIGHT, i] * math.exp(-f / rho), y[WEIGHT, j] * math.exp(-g / rho), 0.0
    while True:
        flow, moved = min(sent, taken) - moved, min(sent, taken)
        slope = flow * cost_and_slope(x[VALUE, i] - y[VALUE, j], p)[1]
        x[SLOPE, i], y[SLOPE, j], x[POTENTIAL, i], y[POTENTIAL, j] = x[SLOPE, i] + slope, y[SLOPE, j] - slope, f, g
        if (
            i + 1 < n
            and j + 1 < m
            and abs(sent - taken) <= doubt * (sent + taken)
            and (sent > 0 or doubt * rho >= abs(f - g))
        ):
            return i, j
        if j + 1 < m and (sent > taken or (sent == taken and f < g) or i + 1 == n):
            j += 1
            g = _cost(x, y, i, j, p) - f
            taken += y[WEIGHT, j] * math.exp(-g / rho)
        elif i + 1 < n:
            i += 1
            f = _cost(x, y, i, j, p) - g
            sent += x[WEIGHT, i] * math.exp(-f / rho)
        else:
            return i, j


@inner
def _solve(x: np.ndarray, y: np.ndarray, p: float, rho: float, precision: float) -> None:
    n, m = x.shape[1], y.shape[1]
    span = cost_and_slope(max(x[VALUE, n - 1], y[VALUE, m - 1]) - min(x[VALUE, 0], y[VALUE, 0]), p)[0]
    width = max(precision * min(rho, span), 1e-15 * rho)
    i = j = np.intp(0)
    guess, step = _cost(x, y, i, j, p) / 2, min(rho, span)
    while True:
        low, high = _bracket(x, y, i, j, guess, max(step, width, 1e-15 * abs(guess)), p, rho, width)
        i, j = _fill_block(x, y, i, j, (low + high) / 2, p, rho, (high - low) / rho + 1e-13)
        if i + 1 == n:
            return
        # The next f lies between those that would join the blocks, one way or the other.
        most = _cost(x, y, i + 1, j, p) - y[POTENTIAL, j]
        guess = _cost(x, y, i + 1, j + 1, p) - _cost(x, y, i, j + 1, p) + x[POTENTIAL, i]
        i, j, step = i + 1, j + 1, most - guess


@compiled
def solve_rows(a: np.ndarray, b: np.ndarray, p: float, rho: float, precision: float, start: int, end: int) -> None:
    """Fill the slopes and potentials of these rows' tables, of shapes (rows, 5, n) and (rows, 5, m)."""
    for row in range(start, end):
        has_a, has_b = np.nonzero(a[row, WEIGHT])[0], np.nonzero(b[row, WEIGHT])[0]
        x, y = np.ascontiguousarray(a[row][:, has_a]), np.ascontiguousarray(b[row][:, has_b])
        if math.isfinite(x[VALUE].sum() + y[VALUE].sum()):
            _solve(x, y, p, rho, precision)
        else:
            x[POTENTIAL, 0] = np.nan
        for table, own, places in ((a[row], x, has_a), (b[row], y, has_b)):
            for rank in range(len(places)):
                table[SLOPE, places[rank]], table[POTENTIAL, places[rank]] = own[SLOPE, rank], own[POTENTIAL, rank]
