"""A coupling of two clouds, from their order along slices."""

from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count, check_order, choose
from sw_lightning._common.numerics import full_precision, safe_power, slices_per_chunk
from sw_lightning.loss._evaluation import checked_slices, is_batch, local_clouds
from sw_lightning.transport import Matching, matched_places


class SlicedPlan(NamedTuple):
    """The result of ``sliced_plan``.

    Attributes:
        plan: A sparse tensor of shape (n, m), with no gradient. Its rows and columns sum to the clouds' weights.
        cost: The sum of ``plan[i, j] |x_i - y_j|^p``, or its root. It is differentiable in the points, at that plan.
    """

    plan: Tensor
    cost: Tensor


def sliced_plan(
    x: Tensor,
    y: Tensor,
    *,
    combine: str = "best",
    num_slices: int = 50,
    p: float = 2,
    root: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    directions: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> SlicedPlan:
    """Pair the points in their order along a slice, and measure that plan in the whole space.

    The cost is an upper bound of W_p^p, and is not rooted unless ``root`` is set.

    Args:
        x: Shape (n, d).
        y: Shape (m, d).
        combine: "best" keeps the cheapest slice's plan (Mahey et al., 2023). "mean" averages all of them (Liu et al.,
            2024), which spreads each point over more partners.

    The other arguments are as for ``sliced_wasserstein``.
    """
    check_order(p)
    check_count("num_slices", num_slices)
    is_best = choose("combine", combine, ("best", "mean")) == "best"
    if is_batch(x, y):
        raise ValueError("sliced_plan takes one pair of clouds, of shapes (n, d) and (m, d); call it for each pair")
    clouds = local_clouds(x, y, x_weights, y_weights, p, False, generator)
    (x, y) = clouds._local
    matching = clouds._constant_matching()
    with full_precision(x.device):
        slices = clouds.uniform_directions(num_slices) if directions is None else checked_slices(directions, clouds)
        if is_best:
            with torch.no_grad():
                parts = slices.split(slices_per_chunk(x.numel() + y.numel(), x.device))
                costs = torch.cat([_costs(x, y, *_matched(x, y, part, matching), p) for part in parts])
            slices = slices[costs.argmin(keepdim=True)]
        rows, columns, masses = _matched(x, y, slices, matching)
        cost = _costs(x, y, rows, columns, masses, p).mean()
    plan = _sparse(rows, columns, masses / len(slices), (len(x), len(y)))
    return SlicedPlan(plan, safe_power(cost, 1 / p) if root else cost)


def _matched(x: Tensor, y: Tensor, slices: Tensor, matching: Matching) -> tuple[Tensor, Tensor, Tensor]:
    return matched_places(slices.detach() @ x.detach().T, slices.detach() @ y.detach().T, matching)


def _costs(x: Tensor, y: Tensor, rows: Tensor, columns: Tensor, masses: Tensor, p: float) -> Tensor:
    if not torch.is_grad_enabled() and len(x) * len(y) <= rows.numel() * x.shape[1] and x.is_cpu:
        # Fewer values are touched by finding all distances at once.
        centre = y.mean(0)
        squares = torch.cdist(x - centre, y - centre).square_().flatten()[rows * len(y) + columns]
    else:
        gaps = x.index_select(0, rows.flatten()) - y.index_select(0, columns.flatten())
        squares = torch.linalg.vecdot(gaps, gaps).view_as(rows)
    return (masses * safe_power(squares, p / 2)).sum(-1)


def _sparse(rows: Tensor, columns: Tensor, masses: Tensor, shape: tuple[int, int]) -> Tensor:
    used = masses > 0
    places = torch.stack([rows[used], columns[used]])
    return torch.sparse_coo_tensor(places, masses[used], shape, check_invariants=False).coalesce()
