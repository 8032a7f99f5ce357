"""Compiled loops around NumPy's vectorised sort: key packing, matching and gradient.

NumPy sorts values several times as fast as it finds their order. So each value is rounded and packed with its index
into one integer key, the keys are sorted as values, and the order is read from their low bits. Where a loop takes
None for keys, that row's values are already sorted.
"""

import numba
import numpy as np

_compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
# Sums may be reordered so that they vectorise; NaN and infinity keep their meaning.
_compiled_sums = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath={"reassoc", "contract"})

_MOVES_PER_POINT = 8


@_compiled
def pack(values: np.ndarray, lows: np.ndarray, highs: np.ndarray, index_bits: int, keys: np.ndarray) -> None:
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
def pack_exact(bits: np.ndarray, keys: np.ndarray) -> None:
    """Put the bits of float32 values, rearranged to sort as integers, above a 32-bit index. These need no mending."""
    for row in range(bits.shape[0]):
        source, packed = bits[row], keys[row]
        for i in range(source.shape[0]):
            magnitude = np.int64(source[i] & 0x7FFFFFFF)
            packed[i] = ((-magnitude if source[i] < 0 else magnitude) << 32) | i


@_compiled
def mend(values: np.ndarray, keys: np.ndarray, mask: int) -> np.ndarray:
    """Put neighbours that rounded alike into their exact, stable order.

    Returns the rows where that would take too long, as when one outlier squeezes all other values into a few keys.
    """
    count = values.shape[1]
    given_up = np.zeros(values.shape[0], np.bool_)
    tied = np.zeros(count // 8 * 8 + 8, np.uint8)
    words = tied.view(np.uint64)
    narrow_mask = keys.dtype.type(mask)
    for row in range(values.shape[0]):
        source, order, later, budget = values[row], keys[row], keys[row, 1:], _MOVES_PER_POINT * count
        for i in range(count - 1):
            tied[i] = keys.dtype.type(order[i] ^ later[i]) <= narrow_mask
        # Ties are rare, so eight places are skipped at once.
        for word in range(len(words)):
            if words[word] == 0:
                continue
            for i in range(8 * word, 8 * word + 8):
                if tied[i]:
                    key, j = order[i + 1], i + 1
                    while j > 0 and source[order[j - 1] & mask] > source[key & mask]:
                        order[j] = order[j - 1]
                        j -= 1
                    order[j] = key
                    budget -= i + 1 - j
            if budget < 0:
                given_up[row] = True
                break
    return given_up


@_compiled
def _cost_and_slope(gap: float, p: float) -> tuple[float, float]:
    if p == 2:
        return gap * gap, 2 * gap
    if p == 1:
        return abs(gap), np.sign(gap)
    lower_power = abs(gap) ** (p - 1)
    return lower_power * abs(gap), p * lower_power * np.sign(gap)


@_compiled
def _place(keys: np.ndarray | None, row: int, rank: int, mask: int) -> np.uint64:
    """Where a row holds its value of the given rank."""
    return np.uint64(rank) if keys is None else np.uint64(keys[row, rank] & mask)


@_compiled_sums
def match_one_to_one(
    a: np.ndarray, b: np.ndarray, a_keys: np.ndarray | None, b_keys: np.ndarray | None, mask: int, p: float
) -> np.ndarray:
    """Pair rows rank by rank, and return the costs. A row with keys becomes the cost's gradient."""
    count = a.shape[1]
    costs = np.empty(a.shape[0])
    partners = np.empty(count, a.dtype)
    for row in range(a.shape[0]):
        left, right = a[row], b[row]
        for rank in range(count):
            partners[_place(a_keys, row, rank, mask)] = right[_place(b_keys, row, rank, mask)]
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
        if b_keys is not None:
            for rank in range(count):
                right[_place(b_keys, row, rank, mask)] = -left[_place(a_keys, row, rank, mask)]
        costs[row] = total / count
    return costs


@_compiled
def _line_up(
    values: np.ndarray, keys: np.ndarray | None, weights: np.ndarray | None, row: int, mask: int, steps: np.ndarray
) -> None:
    """Fill ``steps`` with the sorted values and their cumulative weights."""
    count, level = values.shape[1], 0.0
    for rank in range(count):
        place = _place(keys, row, rank, mask)
        level = (rank + 1) / count if weights is None else level + weights[place]
        steps[0, rank], steps[1, rank] = values[row, place], level
    steps[1, count - 1] = np.inf  # so that a walk never passes the last point


@_compiled
def match_by_mass(
    a: np.ndarray,
    b: np.ndarray,
    a_keys: np.ndarray | None,
    b_keys: np.ndarray | None,
    a_weights: np.ndarray | None,
    b_weights: np.ndarray | None,
    masks: tuple[int, int],
    p: float,
) -> np.ndarray:
    """Walk rows by cumulative weight, and return the costs. A row with keys becomes the cost's gradient."""
    n, m = a.shape[1], b.shape[1]
    costs = np.empty(a.shape[0])
    left, right = np.empty((3, n)), np.empty((3, m))
    one, stays = np.uint64(1), np.array([1.0, 0.0])
    for row in range(a.shape[0]):
        _line_up(a, a_keys, a_weights, row, masks[0], left)
        _line_up(b, b_keys, b_weights, row, masks[1], right)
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
            left_moves = np.uint64(left_level <= right_level)
            left_slope, right_slope = left_slope * stays[left_moves], right_slope * stays[one - left_moves]
            i, j = i + left_moves, j + one - left_moves
        costs[row] = total
        for rank in range(n):
            a[row, _place(a_keys, row, rank, masks[0])] = left[2, rank]
        for rank in range(m):
            b[row, _place(b_keys, row, rank, masks[1])] = right[2, rank]
    return costs
