"""Exact optimal transport through POT's network simplex."""

import warnings

import numpy as np
import torch
from torch import Tensor

from sw_lightning._checks import as_points, check_clouds, normalised_weights
from sw_lightning._numerics import safe_power

MAX_EXACT_PAIRS = 10_000**2
"""The largest cost matrix that exact transport accepts. Solving one this size takes about 5 GB."""

_OPTIMAL = 1


def check_exact_size(n: int, m: int, alternative: str) -> None:
    if n * m > MAX_EXACT_PAIRS:
        raise ValueError(
            f"exact transport between {n:,} and {m:,} points needs {n * m:,} pairs, "
            f"past the limit of {MAX_EXACT_PAIRS:,}; {alternative}"
        )


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """All squared distances in float64, on the CPU and without gradient, for the solver."""
    device = x.device if x.is_cuda else torch.device("cpu")
    x, y = x.detach().to(device).double(), y.detach().to(device).double()
    centre = x.mean(0)
    x, y = x - centre, y - centre
    return torch.addmm(y.square().sum(1), x, y.T, alpha=-2).add_(x.square().sum(1)[:, None]).clamp_min_(0).cpu()


def optimal_plan(
    cost: Tensor, x_weights: Tensor | None = None, y_weights: Tensor | None = None, max_iterations: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Solve the transport problem, and return the plan's support as rows, columns and float64 masses on the CPU."""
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
    return torch.from_numpy(rows), torch.from_numpy(columns), torch.from_numpy(plan[rows, columns])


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
    return safe_power(plan_cost(x, y, plan), 0.5)


def plan_cost(x: Tensor, y: Tensor, plan: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """A plan's mean squared distance, from the points themselves: the matrix loses small ones to cancellation."""
    rows, columns, masses = plan
    costs = (x[rows] - y[columns]).square().sum(1)
    return (costs * masses.to(costs)).sum()
