"""Exact W_2 squared, less the part that is only due to sampling."""

from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds, check_exact_size
from sw_lightning._common.numerics import host_double, squared_distances
from sw_lightning._common.random import derived_generator
from sw_lightning.transport._exact import plan_and_potentials


class DebiasedDistance(NamedTuple):
    """The result of ``debiased_wasserstein``. All four are squared, in the data's units.

    Attributes:
        value: ``between - within``. It is about 0 for two samples of one law, and may be negative.
        error: Its standard error.
        between: The mean W_2^2 between a half of one cloud and a half of the other.
        within: The mean W_2^2 between a cloud's own two halves.
    """

    value: float
    error: float
    between: float
    within: float


def debiased_wasserstein(x: Array, y: Array, max_samples: int | None = None) -> DebiasedDistance:
    """``W_2^2(x, y) - W_2^2(x, x') / 2 - W_2^2(y, y') / 2``, where x, x' and y, y' are random halves of the clouds.

    In many dimensions most of W_2 is sampling distance, which a model can lower by shrinking its outputs. This cannot
    be lowered so. The first term is the mean over both pairs of halves. The error comes from the dual potentials, which
    say how much each row adds.

    Args:
        x: Shape (n, d). The halves have ``min(n, m) // 2`` rows each.
        y: Shape (m, d).
        max_samples: The most rows of each cloud to use. None uses all.

    Raises:
        ValueError: If a cloud has under 4 rows, or the halves are past the limit of exact transport.
    """
    clouds = [host_double(as_points(name, rows)) for name, rows in (("x", x), ("y", y))]
    check_clouds(*clouds)  # type: ignore[arg-type]
    if (half := min(*map(len, clouds), max_samples or len(clouds[0])) // 2) < 2:
        raise ValueError(f"the clouds have {len(clouds[0])} and {len(clouds[1])} rows; halving them needs 4 of each")
    check_exact_size(half, half, "take a sample")
    halves = [part for side, rows in enumerate(clouds) for part in _shuffled(rows, side)[: 2 * half].chunk(2)]
    costs, influences = [], torch.zeros(4, half, dtype=torch.float64)
    for first, second, sign in ((0, 2, 0.5), (1, 3, 0.5), (0, 1, -0.5), (2, 3, -0.5)):
        plan, potentials = plan_and_potentials(squared_distances(halves[first], halves[second]))
        costs.append(plan.cost(halves[first], halves[second]).item())
        influences[[first, second]] += sign * torch.stack(potentials)
    between, within = sum(costs[:2]) / 2, sum(costs[2:]) / 2
    return DebiasedDistance(between - within, (influences.var(1).sum() / half).sqrt().item(), between, within)


def _shuffled(rows: Tensor, side: int) -> Tensor:
    """In a random order that does not depend on the order they came in."""
    generator = derived_generator("halves", side)
    ordered = rows[(rows @ torch.randn(rows.shape[1], generator=generator, dtype=torch.float64)).argsort()]
    return ordered[torch.randperm(len(rows), generator=generator)]
