"""Busemann functions of point clouds, on the line and in any dimension."""

import torch
from torch import Tensor

from sw_lightning._common.checks import (
    as_points,
    as_tensor,
    check_clouds,
    check_exact_size,
    normalised_weights,
    working_dtype,
)
from sw_lightning._common.numerics import gaussian_spread, host_double, squared_distances, widest_float
from sw_lightning.transport import optimal_plan, sorted_rows, wasserstein_1d


def speed_from(squared: Tensor) -> Tensor:
    if (squared <= 0).any():
        raise ValueError("start and end are the same measure, so they define no ray; move the end")
    return squared.sqrt()


def busemann_1d(points: Tensor, start: Tensor, end: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """``-(1/k) integral (F_1^-1 - F_0^-1)(F^-1 - F_0^-1)``, for a ray between two clouds on the line.

    Args:
        points: The atoms of nu, shape (n,), or (L, n) for L problems at once.
        start: The atoms of mu_0, shape (a,) or (L, a).
        end: The atoms of mu_1, shape (b,) or (L, b). See ``is_ray``.
        weights: Shape (n,), normalised here. None means equal weights.
    """
    given = [as_tensor(values) for values in (points, start, end)]
    points, start, end = (values.to(widest_float(values.device)) for values in given)
    # The integral is an inner product of quantile functions, so the law of cosines gives it.
    squared_speed = wasserstein_1d(start, end)
    to_start, to_end = (wasserstein_1d(points, other, a_weights=weights) for other in (start, end))
    return ((to_end - to_start - squared_speed) / (2 * speed_from(squared_speed))).to(working_dtype(*given))


def busemann_1d_gaussian(
    points: Tensor,
    start: tuple[Tensor | float, Tensor | float],
    end: tuple[Tensor | float, Tensor | float],
    *,
    weights: Tensor | None = None,
) -> Tensor:
    """``-((m_1 - m_0)(mean - m_0) + (s_1 - s_0)(s - s_0)) / k``, for a ray of Gaussians on the line.

    Here s is the integral of the product of nu's quantile function and the standard normal's, summed exactly.

    Args:
        points: The atoms of nu, shape (..., n).
        start: The mean m_0 and standard deviation s_0, each broadcast against the leading dimensions.
        end: m_1 and s_1. A ray needs s_1 >= s_0.
        weights: Shape (n,), normalised here. None means equal weights.
    """
    points = as_tensor(points)
    points = points.to(working_dtype(points))
    if points.ndim == 0 or points.shape[-1] == 0:
        raise ValueError(f"points must have shape (..., atoms) and not be empty, got {tuple(points.shape)}")
    m0, s0, m1, s1 = (torch.as_tensor(value, dtype=points.dtype, device=points.device) for value in (*start, *end))
    if (s0 < 0).any() or (s1 < s0).any():
        raise ValueError(f"a ray needs standard deviations 0 <= start <= end, got {s0.tolist()} and {s1.tolist()}")
    weights = normalised_weights("weights", weights, points.shape[-1], points.device)
    if weights is None:
        mean = points.mean(-1)
        spread = gaussian_spread(sorted_rows(points))
    else:
        ascending, order = points.sort(-1)
        mean = points @ weights.to(points)
        spread = gaussian_spread(ascending, weights[order].cumsum(-1)[..., :-1])
    return -((m1 - m0) * (mean - m0) + (s1 - s0) * (spread - s0)) / speed_from((m1 - m0) ** 2 + (s1 - s0) ** 2)


def busemann_discrete(points: Tensor, start: Tensor, end: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """``-(1/k) max E <x_1 - x_0, y - x_0>`` over couplings of y ~ nu with the optimally coupled (x_0, x_1).

    Args:
        points: The atoms of nu, shape (n, d), or (n,) on the line.
        start: The atoms of mu_0, shape (a, d).
        end: The atoms of mu_1, shape (b, d). See ``is_ray``.
        weights: Shape (n,), normalised here. None means equal weights.
    """
    points = _cloud("points", points)
    origins, velocities, masses = _paths(start, end)
    speed = speed_from(masses @ velocities.square().sum(1))
    weights = normalised_weights("weights", weights, len(points), points.device)
    rows, columns, shares = _couple(velocities, points, masses, weights)
    return -(shares @ torch.linalg.vecdot(velocities[rows], points[columns].to(origins) - origins[rows])) / speed


def geodesic(start: Tensor, end: Tensor, t: float) -> tuple[Tensor, Tensor]:
    """The atoms ``x_0 + t (x_1 - x_0)`` of the W_2 geodesic between two clouds, and their weights.

    Past t = 1 it is a geodesic only along a ray. Clouds of shape (n,) give atoms of shape (atoms,).
    """
    origins, velocities, masses = _paths(start, end)
    atoms = origins + t * velocities
    return atoms[:, 0] if as_tensor(start).ndim == 1 else atoms, masses


def is_ray(start: Tensor, end: Tensor) -> bool:
    """Whether the geodesic extends for ever, which it does when positions and velocities are optimally coupled.

    On the line, that is when ``F_1^-1 - F_0^-1`` never decreases.
    """
    origins, velocities, masses = (part.detach() for part in _paths(start, end))
    rounding = 16 * torch.finfo(origins.dtype).eps * (origins.abs().max() + velocities.abs().max()).item()
    origins, velocities, masses = map(host_double, (origins, velocities, masses))
    origins = origins - masses @ origins
    rows, columns, shares = _couple(origins, velocities, masses, masses)
    own = masses @ (origins * velocities).sum(1)
    best = shares @ (origins[rows] * velocities[columns]).sum(1)
    return bool(best - own <= rounding * origins.norm(dim=1).max())


def _cloud(name: str, values: Tensor) -> Tensor:
    values = as_tensor(values)
    return as_points(name, values[:, None] if values.ndim == 1 else values)


def _couple(
    x: Tensor, y: Tensor, x_weights: Tensor | None = None, y_weights: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    check_clouds(x, y)
    check_exact_size(len(x), len(y), "take a sample, or use a closed form")
    rows, columns, masses = optimal_plan(squared_distances(x, y), x_weights, y_weights)
    return rows, columns, masses.to(x)


def _paths(start: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each piece of mass starts, its velocity, and its mass."""
    start = _cloud("start", start)
    end = _cloud("end", end)
    rows, columns, masses = _couple(start, end)
    return start[rows], end[columns].to(start) - start[rows], masses
