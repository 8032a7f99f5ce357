"""Matrix products for the projections, and the memory that they reuse."""

import threading
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sw_lightning.transport._portable import warn_of_fallback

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


# Numbers of features, and of values in a cloud.
NARROW = 8
WIDE = 128
_LARGE = 2**18


def project(directions: Tensor, cloud: Tensor) -> Tensor:
    """``directions @ cloud.mT``, contiguous."""
    if cloud.ndim > 2:
        return torch.bmm(directions.expand(len(cloud), -1, -1), cloud.mT)
    if _suits_onednn(len(cloud), directions) and cloud.is_contiguous():
        return _onednn_linear(directions, cloud)
    return linear(directions, cloud)


def project_briefly(name: str, directions: Tensor, cloud: Tensor) -> Tensor:
    """``project``, in memory that the next call with this name may take back."""
    if not cloud.is_cpu or cloud.ndim > 2 or _suits_onednn(len(cloud), directions):
        return project(directions, cloud)
    out = scratch(name, (directions.shape[0], cloud.shape[0]), np.float32 if cloud.itemsize == 4 else np.float64)
    return torch.mm(directions, cloud.T, out=torch.from_numpy(out))


def spread_back(slopes: Tensor, directions: Tensor, total: Tensor | None = None) -> Tensor:
    """``slopes.mT @ directions``, added in place to ``total`` if there is one."""
    if slopes.ndim > 2:
        if total is None:
            return slopes.mT @ directions
        return total.add_(slopes.mT @ directions)
    if total is not None:
        return total.addmm_(slopes.T, directions)
    if _suits_onednn(slopes.shape[1], directions):
        return _onednn_linear(slopes.T, directions.T)
    return slopes.T @ directions


def _suits_onednn(points: int, directions: Tensor) -> bool:
    """MKL first repacks the cloud, and leaves AVX-512 unused on AMD's CPUs. oneDNN costs more to call."""
    dim = directions.shape[1]
    large = dim >= WIDE and points * dim >= _LARGE
    return large and directions.is_cpu and directions.dtype == torch.float32 and _onednn_works()


@cache
def _onednn_works() -> bool:
    """It is reached through an operator that torch keeps private."""
    if not torch.backends.mkldnn.is_available():
        return False
    try:
        rows = torch.arange(6.0, dtype=torch.float32).view(2, 3)
        if not torch.equal(_onednn_linear(rows, rows), rows @ rows.T):
            raise ValueError("it gives a wrong product")
    except Exception as error:
        warn_of_fallback("oneDNN's matrix product", error)
        return False
    return True


def _onednn_linear(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach(), None, "none", [], "")
