"""A vectorised bitonic sort of integers.

NumPy's sort is as quick on some CPUs, but up to ten times slower on others, such as AMD's Zen 4, whose compressing
store is slow. A network needs only minimum, maximum and shuffles, and its time does not depend on the data.

Each lane of the vectors is sorted as a column of its own, so that nearly all comparisons are between whole vectors.
The columns are then merged, and transposed into one row.
"""

import numba
import numpy as np

from sw_lightning.transport import _cpu_vectors as vectors
from sw_lightning.transport._cpu_vectors import LEAF, VECTOR_BYTES

compiled = numba.njit(nogil=True, cache=True, error_model="numpy")
_inlined = numba.njit(inline="always")


@_inlined
def workspace(count: int, like: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Two aligned arrays with room for ``count`` keys, padded to a power of two."""
    lanes = VECTOR_BYTES // like.itemsize
    size = LEAF * lanes
    while size < count:
        size *= 2
    space = np.empty(2 * size + lanes, like.dtype)
    start = -np.intp(space.ctypes.data) % VECTOR_BYTES // like.itemsize
    return space[start : start + size], space[start + size : start + 2 * size]


@compiled
def sort_into(keys: np.ndarray, count: int, result: np.ndarray) -> None:
    """Sort the first ``count`` of ``keys``, which are used up. Both arrays come from ``workspace``."""
    lanes = VECTOR_BYTES // keys.itemsize
    height = len(keys) // lanes
    padding = keys[count:]
    for i in range(len(padding)):
        padding[i] = np.iinfo(keys.dtype).max
    # Depth first, so that a block is finished while it is in the cache. Neighbouring blocks run opposite ways.
    for end in range(LEAF, height + 1, LEAF):
        size = LEAF
        while end & (size - 1) == 0:
            start, sign = (end - size, 1) if end & size else (end - 1, -1)
            if (end - size) * lanes >= count:
                pass  # all padding
            elif size == LEAF:
                vectors.sort_leaf(keys, start, sign)
            else:
                _merge(keys, start, sign, size)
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
        _merge(keys, np.intp(0), np.intp(1), height)
        group *= 2
    for tile in range(height // lanes):
        vectors.transpose_tile(keys, tile * lanes, result, tile, height // lanes)


@numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _merge(keys: np.ndarray, start: int, sign: int, size: int) -> None:
    """Sort ``size`` vectors whose columns are bitonic, several levels in each pass over them."""
    for leaf in range(0, size, LEAF):
        span, first = size, start + sign * leaf
        while span > 1:
            # Sixteen vectors that lie further apart would evict each other from the first-level cache.
            gap = max(span // 8, LEAF * LEAF) if span > LEAF * LEAF else LEAF if span > LEAF else 1
            if leaf & (span - 1) == 0:
                for i in range(gap):
                    if span == 16 * gap:
                        vectors.merge_16(keys, first + sign * i, sign * gap)
                    elif span == 8 * gap:
                        vectors.merge_8(keys, first + sign * i, sign * gap)
                    elif span == 4 * gap:
                        vectors.merge_4(keys, first + sign * i, sign * gap)
                    else:
                        vectors.merge_2(keys, first + sign * i, sign * gap)
            span = gap
