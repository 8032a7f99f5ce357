"""How much uniform slicing in R^d shrinks the distance between measures that lie in k dimensions."""

import math

from torch import Tensor

from sw_lightning._common.checks import as_points, check_clouds, check_order, check_positive, orthonormal_basis
from sw_lightning.theory._dimension import Spectrum


def essf(ambient_dim: float, effective_dim: float, p: float = 2) -> float:
    """C_k / C_d, where ``C_m = 2^(p/2) Gamma((m + p) / 2) / Gamma(m / 2)``. For p = 2 this is k / d.

    For measures in one k-dimensional subspace of R^d, SW_p^p (no root) is this factor times its value in R^k.
    The factor for the rooted SW_p is its p-th root.

    Args:
        ambient_dim: d.
        effective_dim: k, at most d. It may be fractional.
        p: The cost's order.
    """
    check_positive("ambient_dim", ambient_dim)
    check_positive("effective_dim", effective_dim)
    check_order(p)
    if effective_dim > ambient_dim:
        raise ValueError(
            f"effective_dim={effective_dim} exceeds ambient_dim={ambient_dim}; the order is essf(ambient, effective)"
        )
    if p == 2:
        return float(effective_dim / ambient_dim)
    return math.exp(_log_gamma_ratio(effective_dim / 2, p / 2) - _log_gamma_ratio(ambient_dim / 2, p / 2))


def _log_gamma_ratio(z: float, shift: float) -> float:
    """log(Gamma(z + shift) / Gamma(z)). For large z, Stirling's series avoids subtracting two huge logarithms."""
    if z < 1000:
        return math.lgamma(z + shift) - math.lgamma(z)
    top = z + shift
    series = (1 / top - 1 / z) / 12 - (top**-3 - z**-3) / 360
    return (z - 0.5) * math.log1p(shift / z) + shift * (math.log(top) - 1) + series


def empirical_essf(directions: Tensor, basis: Tensor, p: float = 2) -> float:
    """The mean of ``|U' theta|^p`` over given directions: an unbiased estimate of ``essf`` when they are uniform.

    Args:
        directions: Unit vectors, shape (L, d).
        basis: Shape (d, k). Its columns span the subspace U.
        p: The cost's order.
    """
    check_order(p)
    directions = as_points("directions", directions)
    inside = directions @ orthonormal_basis(basis, directions.shape[1]).to(directions)
    return inside.norm(dim=1).pow(p).mean().item()


def measured_scaling(spectrum: Spectrum, k: float, directions: Tensor, weights: Tensor | None, p: float) -> float:
    """``empirical_essf`` of directions (L, d) and their weights (L,), for data whose subspace is not known.

    ``|U' theta|^2`` is taken as the variance along theta over the mean variance of k axes. NaN if there is no spread.
    """
    if directions.shape[1] != spectrum.dim or not 0 < spectrum.trace < math.inf:
        return math.nan
    inside = (spectrum.variance_along(directions) * (k / spectrum.trace)) ** (p / 2)
    return (inside.mean() if weights is None else inside @ weights.to(inside)).item()


def off_subspace_bounds(x: Tensor, y: Tensor, basis: Tensor, subspace_sw: float) -> tuple[float, float]:
    """Bound SW_2^2 (no root) in R^d, for clouds that lie only near a subspace.

    With s the value inside the subspace and e the clouds' summed second moments outside it, the bounds are
    ``(k/d) s`` and ``(k/d) s + 2 e (d - k) / d``. Moments are taken about the clouds' common centre, which makes
    the upper bound tightest, since moving both clouds changes no distance.

    Args:
        x: Shape (n, d).
        y: Shape (m, d).
        basis: Shape (d, k). Its columns span the subspace.
        subspace_sw: s, as from ``sliced_wasserstein(x, y, slicer=SubspaceSlicer(basis))``.
    """
    x = as_points("x", x)
    y = as_points("y", y)
    check_clouds(x, y)
    basis = orthonormal_basis(basis, x.shape[1]).to(x)
    dim, rank = basis.shape
    centre = (x.mean(0) + y.mean(0)) / 2
    outside = sum(((c - c @ basis @ basis.T).square().sum(1).mean().item()) for c in (x - centre, y.to(x) - centre))
    lower = rank / dim * float(subspace_sw)
    return lower, lower + 2 * outside * (dim - rank) / dim
