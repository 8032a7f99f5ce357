"""Small numerical helpers that keep values and gradients finite, and memory bounded."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint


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


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch off autocast and rounded float32 products, such as TF32. Both lose the digits of rows far from 0."""
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    uncast = torch.autocast(device.type, enabled=False) if is_cast else nullcontext()
    return uncast if torch.compiler.is_compiling() or (mode := _product_mode()) == "highest" else _exact(mode, uncast)


def _product_mode() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # it was set for one backend, which that function cannot express
        return str(torch.backends.cuda.matmul.fp32_precision)


@contextmanager
def _exact(mode: str, inner: AbstractContextManager[object]) -> Iterator[None]:
    is_general = mode in ("high", "medium")
    choose = (
        torch.set_float32_matmul_precision
        if is_general
        else partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    )
    choose("highest" if is_general else "ieee")
    try:
        with inner:
            yield
    finally:
        choose(mode)


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """All squared distances in float64, on the CPU and without gradient, for the solver."""
    device = x.device if x.is_cuda else torch.device("cpu")
    x = x.detach().to(device).double()
    y = y.detach().to(device).double()
    centre = x[:: 1 + len(x) // 64].median(0).values  # a far row would drag the mean away from all the others
    x = x - centre
    y = y - centre
    return torch.addmm(y.square().sum(1), x, y.T, alpha=-2).add_(x.square().sum(1)[:, None]).clamp_min_(0).cpu()


def trace_of_root(matrices: Tensor) -> Tensor:
    """tr M^(1/2) for positive semi-definite M. Eigenvalues that are only rounding count as 0, with no gradient."""
    values = torch.linalg.eigvalsh(matrices)
    rounding = 8 * torch.finfo(values.dtype).eps * values[..., -1:]
    return safe_power(torch.where(values <= rounding, 0.0, values), 0.5).sum(-1)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def gaussian_spread(ascending: Tensor, levels: Tensor | None = None) -> Tensor:
    """The integral of the quantiles times the standard normal ones, for sorted atoms and the levels between them.

    Summing by parts makes it blind to any shift.
    """
    if levels is None:
        count = ascending.shape[-1]
        levels = torch.arange(1, count, dtype=widest_float(ascending.device), device=ascending.device) / count
    tiny = torch.finfo(levels.dtype).eps
    density = torch.exp(-torch.special.ndtri(levels.clamp(tiny, 1 - tiny)).square() / 2) / math.sqrt(2 * math.pi)
    return torch.linalg.vecdot(ascending.diff(dim=-1), density.to(ascending.dtype))


def commonest_first(classes: np.ndarray) -> np.ndarray:
    values, counts = np.unique(classes, return_counts=True)
    return values[np.argsort(-counts, kind="stable")]


def mean_variance(rows: Tensor) -> float:
    return rows.detach().flatten(1).float().var(0, correction=0).mean().item()


def host_double(values: Tensor) -> Tensor:
    """float64 for linear algebra that is done once. It is on the CPU, since not every device has that type."""
    return values.detach().cpu().double()


def tame_padding(points: Tensor, weights: Tensor | None, total: Callable[[Tensor], Tensor] | None = None) -> Tensor:
    """Put points (..., n, d) of weight zero at their cloud's mean, so that what they held cannot overflow or be NaN.

    ``total`` sums a shard's part of that mean over the ranks.
    """
    if weights is None or (total is None and is_readable(weights) and weights.all()):
        return points
    counts = (weights > 0).unsqueeze(-1)
    with full_precision(points.device):
        mean = weights.detach().to(points.dtype).unsqueeze(-2) @ torch.where(counts, points.detach(), 0.0)
    return torch.where(counts, points, mean if total is None else total(mean))


def is_readable(values: Tensor) -> bool:
    """Whether code may branch on the values at no cost: no wait for a device, no graph to break, no vmap."""
    return values.is_cpu and not torch.compiler.is_compiling() and torch.func.debug_unwrap(values) is values


def principal_scores(points: Tensor, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Coordinates (n, k) on the leading principal axes, two radii (n, 2), and those axes (d, k), for float64 points.

    The radii are the norm of the standardised coordinates, and the norm of what they leave out.
    """
    centred = points - points.mean(0)
    wide = len(centred) < centred.shape[1]
    variances, vectors = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    count = min(most, max(1, int((variances > 1e-10 * variances[-1]).sum())))
    axes = unit(vectors[:, -count:].T @ centred).T.flip(1) if wide else vectors[:, -count:].flip(1)
    scores = centred @ axes
    rest = (centred - scores @ axes.T).norm(dim=1) * (variances[:-count].sum() > 1e-9 * variances[-1])
    return scores, torch.stack([(scores / scores.std(0).clamp_min(1e-300)).norm(dim=1), rest], dim=1), axes


def scaled_product(a: Tensor, b: Tensor, scale: float) -> Tensor:
    """``scale * a * b``, in one launch on a device."""
    if a.is_cpu or torch.compiler.is_compiling():
        return a * (b * scale)
    return torch.addcmul(_zero(a.device, a.dtype), a, b, value=scale)


@cache
def _zero(device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.zeros((), device=device, dtype=dtype)


# Projected values held at once. A GPU needs larger chunks to stay busy.
_CPU_CHUNK_VALUES = 2**22
_ACCELERATOR_CHUNK_VALUES = 2**26
# Each chunk reads the clouds once, so very thin chunks would be bound by that read.
_LEAST_CHUNK_SLICES = 8


def slices_per_chunk(points: int, device: torch.device) -> int:
    budget = _CPU_CHUNK_VALUES if device.type == "cpu" else _ACCELERATOR_CHUNK_VALUES
    return max(_LEAST_CHUNK_SLICES, budget // points)


def in_chunks(costs_of: Callable[[Tensor], Tensor], directions: Tensor, chunk: int) -> Tensor:
    """Concatenate ``costs_of`` over chunks of directions, recomputing each in the backward pass."""
    if len(directions) <= chunk:
        return costs_of(directions)
    if not torch.is_grad_enabled():
        return torch.cat([costs_of(part) for part in directions.split(chunk)], dim=-1)
    return torch.cat([checkpoint(costs_of, part, use_reentrant=False) for part in directions.split(chunk)], dim=-1)


def clipped(rows: Tensor, limits: Tensor | None) -> Tensor:
    """``rows`` (n, d) within ``limits`` (3, d): each column's least, its greatest, and its steps to the unit or 0."""
    if limits is None:
        return rows
    wide = rows.flatten(1).to(torch.promote_types(rows.dtype, torch.float32))
    low, high, steps = limits.to(wide).unbind()
    rounded = torch.where(steps > 0, (wide * steps).round() / steps.clamp_min(1), wide)
    return (torch.minimum(torch.maximum(rounded, low), high) + 0.0).to(rows.dtype).view_as(rows)  # + 0.0 clears -0.0
