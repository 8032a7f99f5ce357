"""Sorting rows of floats, and finding their order, with a sort of integers.

For the order, each value is packed with its index into one key, and the order is read from the sorted keys' low bits.
Where a value must be rounded to fit, the few neighbours that rounded alike are put right afterwards.
"""

import numba
import numpy as np

from sw_lightning.transport._cpu_network import compiled, sort_into, workspace

_inlined = numba.njit(inline="always")
_MOVES_PER_POINT = 8


@_inlined
def _flipped(bits: np.ndarray, i: int) -> int:
    """A float's bits, rearranged to sort as an integer. Doing it twice undoes it."""
    return bits.dtype.type(bits[i] ^ np.iinfo(bits.dtype).max) if bits[i] < 0 else bits[i]


@compiled
def sort_rows(bits: np.ndarray) -> None:
    """Sort rows of floats in place, given as integers of the same width."""
    count = bits.shape[1]
    keys, result = workspace(count, bits)
    for row in range(bits.shape[0]):
        values = bits[row]
        for i in range(count):
            keys[i] = _flipped(values, i)
        sort_into(keys, count, result)
        for i in range(count):
            values[i] = _flipped(result, i)


@compiled
def order_whole_rows(bits: np.ndarray, order: np.ndarray) -> None:
    """Fill ``order`` with the stable order of float32 rows, given as int32. A 64-bit key holds a value unrounded."""
    count = bits.shape[1]
    keys, result = workspace(count, np.empty(0, np.int64))
    for row in range(bits.shape[0]):
        values, ranked = bits[row], order[row]
        for i in range(count):
            # Negative values move up by one, so that the two zeros are equal.
            keys[i] = (np.int64(_flipped(values, i)) + (values[i] < 0)) << 32 | i
        sort_into(keys, count, result)
        for i in range(count):
            ranked[i] = result[i] & 0xFFFFFFFF


@compiled
def order_rows(values: np.ndarray, bits: np.ndarray, order: np.ndarray) -> None:
    """Fill ``order``, whose dtype is that of the keys, with each row's stable order. ``bits`` views ``values``."""
    count, key_type, index_bits = values.shape[1], order.dtype.type, 0
    while 1 << index_bits < count:
        index_bits += 1
    shift, mask = key_type(index_bits), key_type((1 << index_bits) - 1)
    # A little under the full range, since float32 rounding could carry the largest value past it.
    top = 0.999 * (1 << min(8 * order.itemsize - 1 - index_bits, 50))
    keys, result = workspace(count, order)
    ends, tied = np.empty(2, bits.dtype), np.zeros(count // 8 * 8 + 8, np.uint8)
    for row in range(values.shape[0]):
        source, ranked = values[row], order[row]
        _find_ends(bits[row], ends)
        low, high = ends.view(values.dtype)
        scale = values.dtype.type(top / (high - low))
        if not 0 < scale < np.inf:  # all equal, not finite, or too close to tell apart
            for i in range(count):
                keys[i] = i
        else:
            for i in range(count):
                keys[i] = key_type(key_type((source[i] - low) * scale) << shift) | key_type(i)
        sort_into(keys, count, result)
        later = result[1:]
        for i in range(count - 1):
            tied[i] = key_type(result[i] ^ later[i]) <= mask
        for i in range(count):
            ranked[i] = result[i] & mask
        if not _mend(source, ranked, tied):
            _shell_sort(source, ranked)


@_inlined
def _find_ends(bits: np.ndarray, ends: np.ndarray) -> None:
    """The least and greatest value. Compared as integers, they vectorise, and NaN ends up among them."""
    low = high = _flipped(bits, 0)
    for i in range(len(bits)):
        low, high = min(low, _flipped(bits, i)), max(high, _flipped(bits, i))
    ends[0], ends[1] = low, high
    ends[0], ends[1] = _flipped(ends, 0), _flipped(ends, 1)


@_inlined
def _mend(values: np.ndarray, order: np.ndarray, tied: np.ndarray) -> bool:
    """Sort tied neighbours by insertion. Gives up when, say, an outlier squeezes all other values into a few keys."""
    budget, words = _MOVES_PER_POINT * len(order), tied.view(np.uint64)
    for word in range(len(words)):
        if words[word] and budget >= 0:  # ties are rare, so eight places are skipped at once
            for i in range(8 * word, 8 * word + 8):
                if tied[i]:
                    index, j = order[i + 1], i + 1
                    while j > 0 and values[order[j - 1]] > values[index]:
                        order[j] = order[j - 1]
                        j -= 1
                    order[j] = index
                    budget -= i + 1 - j
    return budget >= 0


@_inlined
def _shell_sort(values: np.ndarray, order: np.ndarray) -> None:
    gap = len(order)
    while gap > 1:
        gap = max(1, gap * 4 // 9)
        for i in range(gap, len(order)):
            index, j = order[i], i
            while j >= gap:
                before = order[j - gap]
                if not (values[before] > values[index] or (values[before] == values[index] and before > index)):
                    break
                order[j] = before
                j -= gap
            order[j] = index
