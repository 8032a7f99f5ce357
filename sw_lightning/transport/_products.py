"""The tuned path's matrix products, each by the routine that suits its shape."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sw_lightning.transport._scratch import scratch

# Numbers of features, and of values in a cloud.
_NARROW, WIDE, _LARGE = 8, 128, 2**18
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def project(directions: Tensor, cloud: Tensor) -> Tensor:
    """``directions @ cloud.T``."""
    if _suits_onednn(len(cloud), directions) and cloud.is_contiguous():
        return _onednn_linear(directions, cloud)
    return linear(directions, cloud)


def project_briefly(name: str, directions: Tensor, cloud: Tensor) -> Tensor:
    """``project``, in memory that the next call with this name may take back."""
    if not cloud.is_cpu or _suits_onednn(len(cloud), directions):
        return project(directions, cloud)
    out = scratch(name, (directions.shape[0], cloud.shape[0]), np.float32 if cloud.itemsize == 4 else np.float64)
    if cloud.shape[1] >= _NARROW or cloud.numel() >= _LARGE // 4:
        return torch.mm(directions, cloud.T, out=torch.from_numpy(out))
    from sw_lightning.transport._cpu_project import project_narrow  # Numba is slow to import

    project_narrow(*(np.ascontiguousarray(m) for m in (directions.numpy(), cloud.detach().numpy().T)), out)
    return torch.from_numpy(out)


def spread_back(slopes: Tensor, directions: Tensor, total: Tensor | None = None) -> Tensor:
    """``slopes.T @ directions``, added in place to ``total`` if there is one."""
    if total is not None:
        return total.addmm_(slopes.T, directions)
    if _suits_onednn(slopes.shape[1], directions):
        return _onednn_linear(slopes.T, directions.T)
    # The long side should be the one that vectorises.
    plain = directions.shape[1] >= _NARROW or slopes.is_cuda
    return slopes.T @ directions if plain else (directions.T @ slopes).T


def _suits_onednn(points: int, directions: Tensor) -> bool:
    """MKL first repacks the cloud, and leaves AVX-512 unused on AMD's CPUs. oneDNN costs more to call."""
    dim = directions.shape[1]
    large = dim >= WIDE and points * dim >= _LARGE
    return large and directions.is_cpu and directions.dtype == torch.float32 and _HAS_ONEDNN


def _onednn_linear(a: Tensor, b: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(a.detach(), b.detach(), None, "none", [], "")
