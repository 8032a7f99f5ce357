"""Rays between clouds of any dimension, through exact transport."""

import torch
from torch import Tensor

from sw_lightning._common.checks import as_points, as_tensor, check_clouds, check_exact_size, normalised_weights
from sw_lightning._common.numerics import host_double, squared_distances
from sw_lightning.busemann._speed import speed_from
from sw_lightning.transport import optimal_plan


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
    own, best = masses @ (origins * velocities).sum(1), shares @ (origins[rows] * velocities[columns]).sum(1)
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
    start, end = _cloud("start", start), _cloud("end", end)
    rows, columns, masses = _couple(start, end)
    return start[rows], end[columns].to(start) - start[rows], masses
