"""Slicing inside a subspace, where no direction is wasted."""

import torch
from torch import Tensor

from sw_lightning._common.checks import as_points, check_clouds, orthonormal_basis
from sw_lightning._common.numerics import host_double, orthonormalise, unit
from sw_lightning.slicers._base import Clouds, Slicer
from sw_lightning.theory import essf


def span_basis(x: Tensor, y: Tensor) -> Tensor:
    """An orthonormal basis, shape (d, k), of all differences between points of ``x`` (n, d) and ``y`` (m, d).

    Only what rounding error could explain is left out, since a flow would leave a truncated part unmatched for ever.
    """
    x = as_points("x", x)
    y = as_points("y", y)
    check_clouds(x, y)
    return _span(torch.cat([x, y]).detach())


def _span(points: Tensor) -> Tensor:
    count, dim = points.shape
    exact = host_double(points) if points.device.type == "mps" else points.double()
    # Each column is rounded in proportion to its own size, so a small column is not mistaken for a large one's error.
    sizes = exact.square().mean(0).sqrt()
    sizes = torch.where(sizes > 0, sizes, 1.0)
    centred = (exact - exact.mean(0)) / sizes
    wide = count < dim
    variances, axes = torch.linalg.eigh(centred @ centred.T if wide else centred.T @ centred)
    rounding = torch.finfo(points.dtype).eps ** 2 * (count**0.5 + dim**0.5) ** 2
    kept = variances > (1e-13 * variances[-1]).clamp_min(16 * rounding)
    if not kept.any():
        return torch.eye(dim, 1, dtype=points.dtype, device=points.device)
    spanning = axes[:, kept].T @ centred if wide else axes[:, kept].T
    return orthonormalise(spanning * sizes).T.to(points)


class SubspaceSlicer(Slicer):
    """``subspace``: uniform directions inside a subspace, which gives SW as computed in R^k.

    Args:
        basis: Shape (d, k); its columns span the subspace. None finds the clouds' span at every call, which costs an
            eigendecomposition of size min(n + m, d) and, on several ranks, a gather of the features.
    """

    def __init__(self, basis: Tensor | None = None) -> None:
        super().__init__()
        self.basis = None if basis is None else orthonormal_basis(basis)
        self._rank = None if self.basis is None else self.basis.shape[1]

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        if self.basis is None:
            return self._inside_span(clouds, num_slices)
        if len(self.basis) != clouds.dim:
            raise ValueError(f"the basis has {len(self.basis)} rows, but the clouds have {clouds.dim} features")
        self.basis = self.basis.to(clouds.random.device, clouds.random.dtype)
        return clouds.random.sphere(num_slices, self.basis.shape[1]) @ self.basis.T.to(clouds.random.dtype)

    def _inside_span(self, clouds: Clouds, num_slices: int) -> Tensor:
        directions = clouds.uniform_directions(num_slices)
        points = torch.cat([clouds.x, clouds.y])
        if not points.sum().isfinite():
            return directions  # the loss will be NaN, as with any slicer
        basis = _span(points)
        self._rank = basis.shape[1]
        # Projecting ambient draws makes the result independent of which basis of the span was found.
        return unit(directions @ basis @ basis.T)

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        rank = self._rank or ambient_dim
        return essf(rank, min(effective_dim, rank), p)
