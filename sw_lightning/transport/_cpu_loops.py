"""Compiled loops around NumPy's vectorised sort: key packing, order recovery, matching and gradient.

NumPy sorts values several times as fast as it finds their order. So each value is packed with its index into one
integer key, the keys are sorted as values, and the order is read back from their low bits.
"""

import numba
import numpy as np

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_compiled_sums = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})

_MOVES_PER_POINT = 8


@_compiled
def pack_rounded(values: np.ndarray, lows: np.ndarray, highs: np.ndarray, index_bits: int, keys: np.ndarray) -> None:
    """Put each value's place between its row's extremes in the high bits of a signed key, and its index below."""
    top = 2.0 ** min(8 * keys.itemsize - 1 - index_bits, 50) - 1
    value_type, key_type = values.dtype.type, keys.dtype.type
    shift = key_type(index_bits)
    for row in range(values.shape[0]):
        low, source, packed = lows[row], values[row], keys[row]
        # A little under the full range, since float32 rounding could carry the largest value past it.
        scale = value_type(0.999 * top / (highs[row] - low))
        if 0 < scale < np.inf:
            for i in range(source.shape[0]):
                packed[i] = key_type(key_type((source[i] - low) * scale) << shift) | key_type(i)
        else:
            for i in range(source.shape[0]):
                packed[i] = i


@_compiled
def unpack_rounded(values: np.ndarray, keys: np.ndarray, index_bits: int, ordered: np.ndarray) -> np.ndarray:
    """Turn sorted keys into the exact stable order, and fill ``ordered`` with the sorted values.

    Rounding leaves a few neighbours swapped, which an insertion pass mends. Returns the rows where that would take
    too long, as when one outlier squeezes all other values into a few keys.
    """
    mask = (1 << index_bits) - 1
    count = values.shape[1]
    given_up = np.zeros(values.shape[0], np.bool_)
    for row in range(values.shape[0]):
        source, order, result = values[row], keys[row], ordered[row]
        for i in range(count):
            order[i] &= mask
        budget, largest = _MOVES_PER_POINT * count, -np.inf
        for i in range(count):
            index = order[i]
            value = source[np.uint64(index)]
            if value < largest:
                j = i
                while j > 0 and result[j - 1] > value:
                    result[j], order[j] = result[j - 1], order[j - 1]
                    j -= 1
                result[j], order[j] = value, index
                budget -= i - j
                if budget < 0:
                    given_up[row] = True
                    break
            else:
                result[i] = largest = value
    return given_up


@_compiled
def pack_exact(bits: np.ndarray, keys: np.ndarray) -> None:
    """Put the bits of float32 values, rearranged to sort as integers, above their index."""
    for row in range(bits.shape[0]):
        source, packed = bits[row], keys[row]
        for i in range(source.shape[0]):
            magnitude = np.int64(source[i] & 0x7FFFFFFF)
            packed[i] = ((-magnitude if source[i] < 0 else magnitude) << 32) | i


@_compiled
def unpack_exact(keys: np.ndarray, ordered_bits: np.ndarray) -> None:
    """Split sorted keys into the values' bits and, in place, their order."""
    for row in range(keys.shape[0]):
        packed, result = keys[row], ordered_bits[row]
        for i in range(packed.shape[0]):
            signed = packed[i] >> 32
            result[i] = -signed | -0x80000000 if signed < 0 else signed
            packed[i] &= 0xFFFFFFFF


@_compiled
def _cost_and_slope(gap: float, p: float) -> tuple[float, float]:
    if p == 2:
        return gap * gap, 2 * gap
    if p == 1:
        return abs(gap), np.sign(gap)
    lower_power = abs(gap) ** (p - 1)
    return lower_power * abs(gap), p * lower_power * np.sign(gap)


@_compiled_sums
def match_one_to_one(a: np.ndarray, b: np.ndarray, p: float, costs: np.ndarray) -> None:
    """Pair sorted rows rank by rank. ``a`` becomes the cost's gradient in its sorted values."""
    count = a.shape[1]
    for row in range(a.shape[0]):
        left, right = a[row], b[row]
        total = 0.0
        if p == 2:
            factor = a.dtype.type(2 / count)
            for i in range(count):
                gap = left[i] - right[i]
                total += np.float64(gap) * np.float64(gap)
                left[i] = factor * gap
        else:
            for i in range(count):
                cost, slope = _cost_and_slope(np.float64(left[i] - right[i]), p)
                total += cost
                left[i] = slope / count
        costs[row] = total / count


@_compiled
def match_by_mass(
    a: np.ndarray, b: np.ndarray, a_levels: np.ndarray, b_levels: np.ndarray, p: float, costs: np.ndarray
) -> None:
    """Walk sorted rows by cumulative weight. ``a`` and ``b`` become the cost's gradients in their sorted values.

    A single row of levels serves all rows.
    """
    n, m = a.shape[1], b.shape[1]
    a_slopes, b_slopes = np.empty(n), np.empty(m)
    for row in range(a.shape[0]):
        left, right = a[row], b[row]
        left_levels, right_levels = a_levels[row % len(a_levels)], b_levels[row % len(b_levels)]
        a_slopes[:] = 0
        b_slopes[:] = 0
        i = j = 0
        total = reached = 0.0
        for _ in range(n + m - 1):
            level = min(left_levels[i], right_levels[j])
            mass, reached = level - reached, level
            cost, slope = _cost_and_slope(np.float64(left[i]) - np.float64(right[j]), p)
            total += mass * cost
            a_slopes[i] += mass * slope
            b_slopes[j] -= mass * slope
            left_moves = np.int64((j == m - 1) | ((i < n - 1) & (left_levels[i] <= right_levels[j])))
            i, j = i + left_moves, j + 1 - left_moves
        costs[row] = total
        for i in range(n):
            left[i] = a_slopes[i]
        for j in range(m):
            right[j] = b_slopes[j]


@_compiled
def cumulate(weights: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Cumulative weights of each row, in its sorted order."""
    levels = np.empty(order.shape)
    for row in range(order.shape[0]):
        total = 0.0
        for i in range(order.shape[1]):
            total += weights[np.uint64(order[row, i])]
            levels[row, i] = total
    return levels


@_compiled
def unsort(ordered: np.ndarray, order: np.ndarray, sign: int, result: np.ndarray) -> None:
    """Send each sorted entry, times ``sign``, back to its point."""
    factor = ordered.dtype.type(sign)
    for row in range(order.shape[0]):
        source, places, target = ordered[row], order[row], result[row]
        for i in range(source.shape[0]):
            target[np.uint64(places[i])] = factor * source[i]
