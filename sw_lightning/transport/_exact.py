"""Exact optimal transport through POT's network simplex."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import as_points, check_clouds, check_exact_size, normalised_weights
from sw_lightning._common.numerics import safe_power, squared_distances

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
    low, high = matrix.min(), matrix.max()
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
    x, y = as_points("x", x), as_points("y", y)
    check_clouds(x, y)
    check_exact_size(len(x), len(y), "take a sample, or use sliced_wasserstein")
    plan = optimal_plan(
        squared_distances(x, y),
        normalised_weights("x_weights", x_weights, len(x), x.device),
        normalised_weights("y_weights", y_weights, len(y), y.device),
        max_iterations,
    )
    return safe_power(plan.cost(x, y), 0.5)
