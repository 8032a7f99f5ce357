"""Memory that a thread reuses from call to call. Touching fresh pages can cost as much as sorting what is on them."""

import threading

import numpy as np

_MOST_KEPT_BYTES = 2**25
_kept = threading.local()


def scratch(name: str, shape: tuple[int, int], dtype: np.dtype | type) -> np.ndarray:
    """An uninitialised array, valid until this thread asks for ``name`` again."""
    size = shape[0] * shape[1] * np.dtype(dtype).itemsize
    if size > _MOST_KEPT_BYTES:
        return np.empty(shape, dtype)
    buffer = getattr(_kept, name, None)
    if buffer is None or len(buffer) < size:
        setattr(_kept, name, buffer := np.empty(size, np.uint8))
    return np.ndarray(shape, dtype, buffer)
