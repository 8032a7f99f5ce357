"""Exact optimal transport through POT's network simplex, its bound for large clouds, and its debiased form."""

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import (
    Array,
    as_points,
    check_clouds,
    check_count,
    check_exact_size,
    normalised_weights,
)
from sw_lightning._common.numerics import host_double, safe_power, squared_distances
from sw_lightning._common.random import derived_generator
from sw_lightning.transport._portable import DUST

_OPTIMAL = 1


class Plan(NamedTuple):
    """The support of a transport plan, on the CPU: mass ``masses[i]`` goes from ``rows[i]`` to ``columns[i]``."""

    rows: Tensor
    columns: Tensor
    masses: Tensor

    def cost(self, x: Tensor, y: Tensor) -> Tensor:
        """The mean of ``|x - y|^2`` (no root) under the plan, for points (n, d) and (m, d). It is differentiable."""
        # From the points themselves, since the cost matrix loses small distances to cancellation.
        costs = (x[self.rows] - y[self.columns]).square().sum(1)
        return (costs * self.masses.to(costs)).sum()


def optimal_plan(
    cost: Tensor, x_weights: Tensor | None = None, y_weights: Tensor | None = None, max_iterations: int | None = None
) -> Plan:
    """The exact plan for a cost matrix (n, m), and weights (n,) and (m,). None means equal weights.

    Raises:
        ValueError: If a cost is not finite.
        RuntimeError: If the solver stops before the optimum.
    """
    return plan_and_potentials(cost, x_weights, y_weights, max_iterations)[0]


def plan_and_potentials(
    cost: Tensor, x_weights: Tensor | None = None, y_weights: Tensor | None = None, max_iterations: int | None = None
) -> tuple[Plan, list[Tensor]]:
    import ot  # takes a second, which losses that never call this should not pay

    matrix = cost.detach().cpu().double().numpy()
    low = matrix.min()
    high = matrix.max()
    if not np.isfinite(high - low):
        raise ValueError("the transport costs hold NaN or infinity; check the points for non-finite values")
    a, b = (
        np.full(count, 1 / count) if weights is None else weights.detach().cpu().double().numpy()
        for weights, count in zip((x_weights, y_weights), matrix.shape, strict=True)
    )
    limit = max(100_000, 20 * matrix.size) if max_iterations is None else max_iterations
    # The solver's tolerances are absolute, so it is given costs between 0 and 1.
    matrix = matrix - low
    matrix /= (high - low) or 1.0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # raised as an error below
        plan, log = ot.emd(a / a.sum(), b / b.sum(), matrix, numItermax=limit, log=True)
    if log["result_code"] != _OPTIMAL:
        raise RuntimeError(f"exact transport did not converge in {limit:,} iterations: {log['warning']}")
    # Masses are differences of rounded sums, so dust may land on far pairs and hide a distance of 0.
    rows, columns = (plan > 1e-14).nonzero()
    if 0 < (used := matrix[rows, columns].max()) < 1e-8:
        # Far pairs that the plan avoids have pushed the others below those tolerances. A plan that still avoids them
        # when their costs are capped is optimal without the cap too.
        capped = torch.from_numpy(matrix.clip(max=1e4 * used) * (high - low))
        finer, potentials = plan_and_potentials(capped, x_weights, y_weights, max_iterations)
        if matrix[finer.rows, finer.columns].max() < 1e4 * used:
            return finer, potentials
    support = Plan(torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(plan[rows, columns]))
    return support, [torch.from_numpy(log[side] * (high - low)) for side in "uv"]


def exact_wasserstein(
    x: Tensor,
    y: Tensor,
    *,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    max_iterations: int | None = None,
) -> Tensor:
    """W_2 (rooted): the root of the least mean of ``|x - y|^2`` over all couplings.

    Args:
        x: Shape (n, d).
        y: Shape (m, d), with n * m at most ``MAX_EXACT_PAIRS``.
        x_weights: Shape (n,), normalised here. None means equal weights.
        y_weights: Shape (m,), likewise.
        max_iterations: The solver's cap. None sizes it to the problem.

    Returns:
        A scalar, differentiable in the points.

    Raises:
        RuntimeError: If the solver stops before the optimum. An unconverged value is never returned.
    """
    if max(np.ndim(x), np.ndim(y)) > 2:
        raise ValueError(
            f"x and y have the shapes {tuple(np.shape(x))} and {tuple(np.shape(y))}, but must be one pair of clouds; "
            "loop over a batch of clouds, or flatten pictures with .flatten(1)"
        )
    x = as_points("x", x)
    y = as_points("y", y)
    check_clouds(x, y)
    check_exact_size(len(x), len(y), "take a sample, or use sliced_wasserstein")
    plan = optimal_plan(
        squared_distances(x, y),
        normalised_weights("x_weights", x_weights, len(x), x.device),
        normalised_weights("y_weights", y_weights, len(y), y.device),
        max_iterations,
    )
    return safe_power(plan.cost(x, y), 0.5)


Cloud = tuple[Tensor, Tensor]


def wasserstein_bound(
    x: Array, y: Array, *, x_weights: Array | None = None, y_weights: Array | None = None, block: int = 1000
) -> float:
    """An upper bound on W_2 (rooted): the cost of a coupling that is optimal within blocks of nearby points.

    A second coupling first pairs the points that are each other's nearest, and the cheaper one counts. So the bound is
    tight for clouds that nearly coincide, as at the end of a flow, and exact for clouds that fit in one block.

    Args:
        x: Shape (n, d).
        y: Shape (m, d).
        x_weights: Shape (n,), normalised here. None means equal weights.
        y_weights: Shape (m,), likewise.
        block: The most points of each cloud in a block.
    """
    check_count("block", block, 4)
    clouds = []
    for name, given, weights in (("x", x, x_weights), ("y", y, y_weights)):
        points = host_double(as_points(name, given))
        masses = normalised_weights(f"{name}_weights", weights, len(points), points.device)
        clouds.append((points, points.new_full((len(points),), 1 / len(points)) if masses is None else masses))
    check_clouds(clouds[0][0], clouds[1][0])
    if max(len(points) for points, _ in clouds) <= block:
        return _blockwise(clouds[0], clouds[1], block) ** 0.5
    paired_cost, left, right = _pair_mutual_neighbours(clouds[0], clouds[1])
    costs = [paired_cost + _blockwise(left, right, block)]
    if len(left[0]) > block or len(right[0]) > block or costs[0] > 4 * paired_cost:
        costs.append(_blockwise(clouds[0], clouds[1], block))
    return min(costs) ** 0.5


def _pair_mutual_neighbours(first: Cloud, second: Cloud) -> tuple[float, Cloud, Cloud]:
    from sklearn.neighbors import NearestNeighbors  # slow to import

    (x, a) = first
    (y, b) = second
    centre = x.mean(0)
    to_y, to_x = (
        torch.from_numpy(NearestNeighbors(n_neighbors=1).fit(among - centre).kneighbors(own - centre)[1][:, 0])
        for own, among in ((x, y), (y, x))
    )
    moved = torch.minimum(a, b[to_y]) * (to_x[to_y] == torch.arange(len(x)))
    cost = (moved @ (x - y[to_y]).square().sum(1)).item()
    return cost, _with_mass(x, a - moved), _with_mass(y, b.index_add(0, to_y, -moved))


def _with_mass(points: Tensor, masses: Tensor) -> Cloud:
    return points[masses > DUST], masses[masses > DUST]


def _blockwise(first: Cloud, second: Cloud, block: int) -> float:
    return sum(
        a.sum().item() * optimal_plan(squared_distances(x, y), a, b).cost(x, y).item()
        for (x, a), (y, b) in _blocks(first, second, block)
    )


def _blocks(first: Cloud, second: Cloud, block: int) -> Iterator[tuple[Cloud, Cloud]]:
    """Halve both clouds along their widest column, at equal masses. A point on the cut is shared between the halves."""
    if not (len(first[0]) and len(second[0])):
        return
    if max(len(first[0]), len(second[0])) <= block:
        yield first, second
        return
    column = (first[0].var(0, correction=0) + second[0].var(0, correction=0)).argmax()
    ordered = [
        (points[order], masses[order]) for points, masses in (first, second) for order in [points[:, column].argsort()]
    ]
    larger = max(ordered, key=lambda cloud: len(cloud[0]))[1]
    cut = larger[: len(larger) // 2].sum()
    below = [(cut - masses.cumsum(0) + masses).clamp_min(0).minimum(masses) for _, masses in ordered]
    (x, a), (y, b) = ordered
    yield from _blocks(_with_mass(x, below[0]), _with_mass(y, below[1]), block)
    yield from _blocks(_with_mass(x, a - below[0]), _with_mass(y, b - below[1]), block)


class DebiasedDistance(NamedTuple):
    """The result of ``debiased_wasserstein``. All four are squared, in the data's units.

    Attributes:
        value: ``between - within``. It is about 0 for two samples of one distribution, and may be negative.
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
    costs = []
    influences = torch.zeros(4, half, dtype=torch.float64)
    for first, second, sign in ((0, 2, 0.5), (1, 3, 0.5), (0, 1, -0.5), (2, 3, -0.5)):
        plan, potentials = plan_and_potentials(squared_distances(halves[first], halves[second]))
        costs.append(plan.cost(halves[first], halves[second]).item())
        influences[[first, second]] += sign * torch.stack(potentials)
    between = sum(costs[:2]) / 2
    within = sum(costs[2:]) / 2
    return DebiasedDistance(between - within, (influences.var(1).sum() / half).sqrt().item(), between, within)


def _shuffled(rows: Tensor, side: int) -> Tensor:
    """In a random order that does not depend on the order they came in."""
    generator = derived_generator("halves", side)
    ordered = rows[(rows @ torch.randn(rows.shape[1], generator=generator, dtype=torch.float64)).argsort()]
    return ordered[torch.randperm(len(rows), generator=generator)]
