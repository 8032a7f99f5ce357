"""Closed forms between Gaussians: the cost and the map."""

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds
from sw_lightning._common.gaussians import Matrix, fit_moments
from sw_lightning._common.names import matched_clouds, ordered_rows
from sw_lightning._common.numerics import host_double


def covariance_factor(points: Tensor) -> Tensor:
    """F of shape (min(n, d), d) such that F'F is the covariance of ``points`` (n, d), with divisor n - 1."""
    factor = (points - points.mean(0)) / max(1, len(points) - 1) ** 0.5
    # QR has no gradient at deficient rank, so a differentiated factor stays as tall as it is.
    if factor.requires_grad or len(factor) <= factor.shape[1]:
        return factor
    return torch.linalg.qr(factor, mode="r").R


def gaussian_cost(mean: Tensor, factor: Tensor, other_mean: Tensor, other_factor: Tensor) -> Tensor:
    """W_2^2 (no root) between two Gaussians, each given by its mean (d,) and its ``covariance_factor``."""
    # tr (S^(1/2) S' S^(1/2))^(1/2) is the sum of the singular values of F F'^T, so no matrix root is needed.
    overlap = torch.linalg.svdvals(factor @ other_factor.T).sum()
    traces = factor.square().sum() + other_factor.square().sum()
    spread = traces - 2 * overlap
    is_rounding = spread <= 64 * torch.finfo(spread.dtype).eps * traces
    return (mean - other_mean).square().sum() + torch.where(is_rounding, 0.0, spread)


class GaussianMap:
    """The optimal map between Gaussians with two clouds' moments: ``T(x) = m' + A (x - m)``.

    ``A = S^(-1/2) (S^(1/2) S' S^(1/2))^(1/2) S^(-1/2)``. Correlations are shrunk by at least 1%, and by more where rows
    are few. If one column's spread is over 30 times another's, the map is optimal in units that bring that ratio
    under 30. Past 1,024 columns, covariances are kept along 512 principal axes and as one variance for the rest.

    Args:
        source: Shape (n, d). A DataFrame's columns of numbers are matched by name.
        target: Shape (m, d).

    Raises:
        ValueError: If the clouds are empty, not finite, or differ in d.
    """

    def __init__(self, source: Array, target: Array) -> None:
        self._columns, clouds = matched_clouds(source=source, target=target)
        source, target = (cloud.cpu() for cloud in clouds)
        check_clouds(source, target)
        self._moments = fit_moments(source, target)
        self._matrix = Matrix(*self._moments.transport)

    def __call__(self, rows: Array) -> Tensor:
        """Map rows (n, d). The result has their dtype and device, the source's order of columns, and no gradient."""
        rows = as_points("rows", ordered_rows(rows, self._columns))
        (units, (start, end), _, varies, _) = self._moments
        if rows.shape[1] != len(units):
            raise ValueError(f"the rows have {rows.shape[1]} features, and the map was fitted to {len(units)}")
        moved = torch.addcmul(end, self._matrix((host_double(rows) - start) / units), units * varies)
        return moved.to(rows.dtype).to(rows.device)
