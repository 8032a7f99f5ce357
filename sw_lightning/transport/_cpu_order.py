"""Sorting a row of floats, and finding its order, with a sort of integers.

For the order, each value is rounded and packed with its index into one key. The rounding is fine near the row's median
and ever coarser in its tails, so that outliers cannot crowd the rest into a few keys. The few neighbours that rounded
alike and are out of order are put right afterwards. A long row would leave too few bits of a key for the value, so it
is first dealt into buckets, which also fit the cache.
"""

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from sw_lightning._common.compiled import inlined, inner
from sw_lightning.transport._cpu_network import sort_into

# Keys tell values apart up to 2^4 - 1 spreads from the centre. They are the bits of 1 + that distance, as a float32.
_OCTAVE_BITS = 2
_LEVEL_BITS = 23 + _OCTAVE_BITS
_BITS_OF_ONE = 0x3F800000
_SAMPLE = 8
_LONGEST_INSERTION = 24
_LONGEST_WHOLE_ROW, _ROW_PER_BUCKET = 2**15, 1024


@inlined
def _flipped(bits: np.ndarray, i: int) -> int:
    """A float's bits, rearranged to sort as an integer. Doing it twice undoes it."""
    return bits.dtype.type(bits[i] ^ np.iinfo(bits.dtype).max) if bits[i] < 0 else bits[i]


@inner
def sort_row(bits: np.ndarray, ascending: np.ndarray, keys: np.ndarray, result: np.ndarray) -> None:
    """Sort floats into ``ascending``. All four arrays are integers of the floats' width."""
    for i in range(len(bits)):
        keys[i] = _flipped(bits, i)
    if _is_sorted(keys[: min(_SAMPLE, len(bits))]) and _is_sorted(keys[: len(bits)]):  # as a law's quantiles are
        result = keys
    else:
        sort_into(keys, len(bits), result)
    for i in range(len(bits)):
        ascending[i] = _flipped(result, i)


@inlined
def _is_sorted(keys: np.ndarray) -> bool:
    falls, later = False, keys[1:]
    for i in range(len(later)):
        falls |= keys[i] > later[i]
    return not falls


@inner
def order_row(
    values: np.ndarray,
    ascending: np.ndarray,
    order: np.ndarray,
    keys: np.ndarray,
    result: np.ndarray,
    spare: np.ndarray,
) -> None:
    """Fill ``order`` with the stable order of ``values``, and ``ascending`` with them in that order.

    ``spare`` is uint32, with two rows that are each 8 longer than ``values``.
    """
    count = len(values)
    centre, spread = _bulk(values, ascending)
    if count > _LONGEST_WHOLE_ROW:
        runs = _deal(values, centre, spread, ascending, order, keys, result, spare)
    else:
        mask = _sort_rounded(values, centre, spread, keys, result)
        for i in range(count):
            order[i] = result[i] & mask
        for i in range(count):
            ascending[i] = values[order[i]]
        runs = _mend(ascending, order, result, mask, np.intp(0), count, spare, np.intp(0))
    while runs:
        runs -= 2
        start, end = np.intp(spare[1, runs]), np.intp(spare[1, runs + 1])
        part, places = ascending[start:end], order[start:end]
        low, high = _ends(part, keys)
        if low == high:
            continue
        if not 0 < np.float32(8 / (high - low)) < np.inf:  # not finite, or too close to tell apart
            _shell_sort(part, places)
            continue
        mask = _sort_rounded(part, np.float64(low), np.float64(high - low) / 8, keys, result)
        for i in range(len(part)):
            keys[i] = places[result[i] & mask]
        for i in range(len(part)):
            places[i] = keys[i]
        copied = keys.view(part.dtype)
        for i in range(len(part)):
            copied[i] = part[result[i] & mask]
        for i in range(len(part)):
            part[i] = copied[i]
        runs = _mend(ascending, order, result, mask, start, end, spare, runs)


@inlined
def _ends(values: np.ndarray, room: np.ndarray) -> tuple[float, float]:
    """The least and the greatest value. They are found as integers, whose minimum vectorises."""
    bits = values.view(room.dtype)
    low = high = _flipped(bits, 0)
    for i in range(len(bits)):
        low, high = min(low, _flipped(bits, i)), max(high, _flipped(bits, i))
    room[0], room[1] = low, high
    room[0], room[1] = _flipped(room, 0), _flipped(room, 1)
    return room.view(values.dtype)[0], room.view(values.dtype)[1]


@inner
def _deal(
    values: np.ndarray,
    centre: float,
    spread: float,
    ascending: np.ndarray,
    order: np.ndarray,
    places: np.ndarray,
    buckets: np.ndarray,
    spare: np.ndarray,
) -> int:
    """A stable counting sort by the coarsest bits. It puts the buckets on the stack, and returns the stack's length."""
    half, dropped = 1, _LEVEL_BITS
    while 2 * half * _ROW_PER_BUCKET < len(values):
        half, dropped = 2 * half, dropped - 1
    origin, scale = _origin_and_scale(values, centre, spread)
    for i in range(len(values)):
        buckets[i] = half + _level(np.float32((values[i] - origin) * scale), np.int32(dropped))
    for bucket in range(2 * half):
        places[bucket] = 0
    for i in range(len(values)):
        places[np.uint32(buckets[i])] += 1
    start = runs = np.intp(0)
    for bucket in range(2 * half):
        end = start + places[bucket]
        if end - start > 1:
            spare[1, runs], spare[1, runs + 1] = start, end
            runs += 2
        places[bucket], start = start, end
    for i in range(len(values)):
        own = np.uint32(buckets[i])
        place = np.uint32(places[own])
        ascending[place], order[place], places[own] = values[i], i, place + 1
    return int(runs)


@inlined
def _origin_and_scale(values: np.ndarray, centre: float, spread: float) -> tuple[float, float]:
    origin, scale = values.dtype.type(centre), values.dtype.type(1 / spread)
    if not (0 < scale < np.inf and abs(origin) < np.inf):
        origin, scale = values.dtype.type(0), values.dtype.type(1)
    return origin, scale


@inlined
def _level(distance: np.float32, dropped: np.int32) -> np.int32:
    bits = np.int32(np.float32(abs(distance) + np.float32(1)).view(np.int32) - np.int32(_BITS_OF_ONE))
    level = np.int32(min(bits, np.int32((1 << _LEVEL_BITS) - 1)) >> dropped)
    return np.int32(-level) if distance < 0 else level


@inlined
def _bulk(values: np.ndarray, room: np.ndarray) -> tuple[float, float]:
    """The centre and spread of a few values, which outliers hardly move."""
    size = min(_SAMPLE, len(values))
    stride = len(values) // size
    for i in range(size):
        room[i] = values[i * stride + (stride >> 1)]
    for turn in range(size):
        for i in range(turn & 1, size - 1, 2):
            room[i], room[i + 1] = min(room[i], room[i + 1]), max(room[i], room[i + 1])
    centre, spread = np.float64(room[size // 2]), np.float64(room[size - 1 - size // 8] - room[size // 8]) * 0.75
    if spread == 0:  # most values are the same, as where a cloud is padded
        for value in values:
            spread = max(spread, abs(value - centre) / 4)
    return centre, spread


@inner
def _sort_rounded(values: np.ndarray, centre: float, spread: float, keys: np.ndarray, result: np.ndarray) -> int:
    """Sort the keys into ``result``, and return the mask of their indices."""
    key_type, index_bits = keys.dtype.type, 0
    while 1 << index_bits < len(values):
        index_bits += 1
    dropped, shift = np.int32(max(0, _LEVEL_BITS + index_bits + 1 - 8 * keys.itemsize)), key_type(index_bits)
    origin, scale = _origin_and_scale(values, centre, spread)
    for i in range(len(values)):
        keys[i] = key_type(key_type(_level(np.float32((values[i] - origin) * scale), dropped)) << shift) | key_type(i)
    sort_into(keys, len(values), result)
    return (1 << index_bits) - 1


@inner
def _mend(
    ascending: np.ndarray,
    order: np.ndarray,
    result: np.ndarray,
    mask: int,
    start: int,
    end: int,
    spare: np.ndarray,
    runs: int,
) -> int:
    """Sort short runs of equal keys that are out of order.

    Long ones go on the stack ``spare[1]``, of length ``runs``.
    """
    part, places, count = ascending[start:end], order[start:end], end - start
    wrong, later = spare[0, : (count + 7) // 8 * 2].view(np.uint8), part[1:]
    words = wrong.view(np.uint64)
    words[len(words) - 1] = 0
    for i in range(count - 1):
        wrong[i] = part[i] > later[i]
    done = 0
    for word in range(len(words)):
        flags = words[word]  # faults are rare, so eight places are skipped at once
        while flags:
            i = 8 * word + np.intp(trailing_zeros(flags) >> np.uint64(3))  # type: ignore[assignment]
            flags &= flags - np.uint64(1)
            if i < done:
                continue
            first, done, level = i, i + 2, result[i] | mask
            while first > 0 and result[first - 1] | mask == level:
                first -= 1
            while done < count and result[done] | mask == level:
                done += 1
            if done - first == 2:
                part[i], part[i + 1], places[i], places[i + 1] = part[i + 1], part[i], places[i + 1], places[i]
            elif done - first <= _LONGEST_INSERTION:
                _insertion_sort(part, places, first, done, 1)
            else:
                spare[1, runs], spare[1, runs + 1] = start + first, start + done
                runs += 2
    return runs


@inner
def _insertion_sort(values: np.ndarray, order: np.ndarray, start: int, end: int, gap: int) -> None:
    for i in range(start + gap, end):
        value, index, j = values[i], order[i], i
        while j >= start + gap and (values[j - gap] > value or (values[j - gap] == value and order[j - gap] > index)):
            values[j], order[j] = values[j - gap], order[j - gap]
            j -= gap
        values[j], order[j] = value, index


@inlined
def _shell_sort(values: np.ndarray, order: np.ndarray) -> None:
    gap = len(order)
    while gap > 1:
        gap = max(1, gap * 4 // 9)
        _insertion_sort(values, order, np.intp(0), len(order), gap)
