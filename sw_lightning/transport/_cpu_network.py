"""A vectorised bitonic sort of integers.

NumPy's sort is as quick on some CPUs, but up to ten times slower on others, such as AMD's Zen 4, whose compressing
store is slow. A network needs only minimum, maximum and shuffles, and its time does not depend on the data.

Each lane of the vectors is sorted as a column of its own, so that nearly all comparisons are between whole vectors.
The columns are then merged, and transposed into one row. A column is a power of two of *leaves*, which are sorted in
registers. Leaves come in several lengths, so that a row is padded by at most a fifth.
"""

import numpy as np

from sw_lightning._common.compiled import inlined, inner
from sw_lightning.transport import _cpu_vectors as vectors
from sw_lightning.transport._cpu_vectors import VECTOR_BYTES


@inlined
def workspace(count: int, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two aligned arrays with room for ``count`` keys and their padding."""
    lanes = VECTOR_BYTES // like.itemsize
    size = (count + count // 4) // lanes * lanes + 32 * lanes
    space = np.empty(2 * size + lanes, like.dtype)
    start = -np.intp(space.ctypes.data) % VECTOR_BYTES // like.itemsize
    return space[start : start + size], space[start + size : start + 2 * size]


@inner
def sort_into(keys: np.ndarray, count: int, result: np.ndarray) -> None:
    """Sort the first ``count`` of ``keys``, which are used up. Both arrays come from ``workspace``."""
    lanes = VECTOR_BYTES // keys.itemsize
    leaf, leaves = max((count + lanes - 1) // lanes, lanes, 8), 1
    while leaf > 16:
        leaf, leaves = (leaf + 1) // 2, 2 * leaves
    # Folding pairs up the vectors, so their number must be even.
    leaf += leaf & 1 if leaf > 9 or leaves == 1 else 0
    height = leaf * leaves
    padding = keys[count : height * lanes]
    for i in range(len(padding)):
        padding[i] = np.iinfo(keys.dtype).max
    # Depth first, so that a block is finished while it is in the cache. Neighbouring blocks run opposite ways.
    for end in range(1, leaves + 1):
        size = 1
        while end & (size - 1) == 0:
            start, sign = ((end - size) * leaf, 1) if end & size else (end * leaf - 1, -1)
            if size == 1:
                _sort_leaf(keys, start, sign, leaf)
            else:
                _merge(keys, start, sign, size, leaf)
            size *= 2
    group = 2
    while group <= lanes:
        for i in range(height // 2):
            mirror = height - 1 - 2 * i
            if group == 2:
                vectors.fold_2(keys, i, mirror)
            elif group == 4:
                vectors.fold_4(keys, i, mirror)
            elif group == 8:
                vectors.fold_8(keys, i, mirror)
            else:
                vectors.fold_16(keys, i, mirror)
        _merge(keys, np.intp(0), np.intp(1), leaves, leaf)
        group *= 2
    for top in range(0, height, lanes):
        tile = min(top, height - lanes)  # the last one may overlap its neighbour
        vectors.transpose_tile(keys, tile, result, tile, height)


@inlined
def _sort_leaf(keys: np.ndarray, start: int, sign: int, leaf: int) -> None:
    if leaf == 16:
        vectors.sort_16(keys, start, sign)
    elif leaf == 14:
        vectors.sort_14(keys, start, sign)
    elif leaf == 12:
        vectors.sort_12(keys, start, sign)
    elif leaf == 10:
        vectors.sort_10(keys, start, sign)
    elif leaf == 9:
        vectors.sort_9(keys, start, sign)
    else:
        vectors.sort_8(keys, start, sign)


@inner
def _merge(keys: np.ndarray, start: int, sign: int, leaves: int, leaf: int) -> None:
    """Sort that many leaves, whose columns are bitonic, several levels in each pass over them."""
    for index in range(leaves):
        span, first = leaves, start + sign * index * leaf
        while span > 1:
            # Sixteen vectors that lie further apart would evict each other from the first-level cache.
            ways = min(8, span // 16) if span > 16 else span
            shorter = span >> (4 if ways == 16 else 3 if ways == 8 else ways >> 1)
            gap = shorter * leaf
            if index & (span - 1) == 0:
                for i in range(gap):
                    if ways == 16:
                        vectors.merge_16(keys, first + sign * i, sign * gap)
                    elif ways == 8:
                        vectors.merge_8(keys, first + sign * i, sign * gap)
                    elif ways == 4:
                        vectors.merge_4(keys, first + sign * i, sign * gap)
                    else:
                        vectors.merge_2(keys, first + sign * i, sign * gap)
            span = shorter
        if leaf == 16:
            vectors.merge_16(keys, first, sign)
        elif leaf == 14:
            vectors.merge_14(keys, first, sign)
        elif leaf == 12:
            vectors.merge_12(keys, first, sign)
        elif leaf == 10:
            vectors.merge_10(keys, first, sign)
        elif leaf == 9:
            vectors.sort_9(keys, first, sign)
        else:
            vectors.merge_8(keys, first, sign)
