"""Small numerical helpers that keep values and gradients finite."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def safe_power(value: Tensor, exponent: float) -> Tensor:
    """``value ** exponent`` for value >= 0, with gradient 0 at 0. NaN passes through."""
    if exponent == 1:
        return value
    at_zero = value <= 0
    return torch.where(at_zero, 0.0, torch.where(at_zero, 1.0, value) ** exponent)


def unit(vectors: Tensor) -> Tensor:
    """Scale each row to length one. A zero row stays zero."""
    return vectors / torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).clamp_min(1e-30)


def orthonormalise(vectors: Tensor) -> Tensor:
    """Gram-Schmidt on the rows, in order. Leading dimensions are batches."""
    q, r = torch.linalg.qr(vectors.mT)
    return q.mT * torch.where(r.diagonal(dim1=-2, dim2=-1) < 0, -1.0, 1.0)[..., None]


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Switch autocast off, if it is on."""
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()
