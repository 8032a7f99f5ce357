"""1-D transport in plain torch: any device, any derivative, and traceable by ``torch.compile``."""

import torch
from torch import Tensor

from sw_lightning._common.numerics import widest_float
from sw_lightning.transport._matching import DUST, Matching


def portable_costs(a: Tensor, b: Tensor, matching: Matching) -> Tensor:
    """W_p^p between each row of ``a`` (..., L, n) and the same row of ``b`` (..., L, m)."""
    gaps, masses = matched_gaps(a, b, matching)
    costs = gap_costs(gaps, matching.p)
    return costs.mean(-1) if masses is None else (masses * costs).sum(-1)


def gap_costs(gaps: Tensor, p: float) -> Tensor:
    # abs() would lose the second derivative of the square at a gap of zero.
    return gaps.square() if p == 2 else gaps.abs().pow(p)


def matched_gaps(a: Tensor, b: Tensor, matching: Matching) -> tuple[Tensor, Tensor | None]:
    """How far each piece of mass moves, and its mass. None stands for equal masses."""
    a, a_order = a.sort(dim=-1, stable=True)
    b, b_order = b.sort(dim=-1, stable=True)
    if matching.is_one_to_one(a, b):
        return a - b, None
    a_ranks, b_ranks, masses = matched_ranks(a_order, b_order, matching)
    gaps = a.gather(-1, a_ranks) - b.gather(-1, b_ranks)
    if masses.requires_grad:  # a piece of no mass still has a derivative in the weights
        return gaps, masses.to(a.dtype)
    return gaps * (masses > DUST), masses.to(a.dtype)


def matched_ranks(a_order: Tensor, b_order: Tensor, matching: Matching) -> tuple[Tensor, Tensor, Tensor]:
    """For each piece of mass, the ranks of the two points that it joins, and its mass."""
    a_levels = cumulative_weights(matching.a_weights, a_order)
    b_levels = cumulative_weights(matching.b_weights, b_order)
    if matching.a_weights is not None or matching.b_weights is not None:
        a_levels, b_levels = a_levels.expand_as(a_order).contiguous(), b_levels.expand_as(b_order).contiguous()
    levels = torch.cat([a_levels, b_levels], dim=-1).sort(dim=-1).values
    masses = levels.diff(dim=-1, prepend=torch.zeros_like(levels[..., :1]))
    return _ranks(a_order, a_levels, levels), _ranks(b_order, b_levels, levels), masses


def cumulative_weights(weights: Tensor | None, order: Tensor) -> Tensor:
    """The running sums of ``weights`` (..., n) in each row's ``order`` (..., L, n). Equal ones give shape (n,)."""
    if weights is not None:
        return weights.unsqueeze(-2).expand_as(order).gather(-1, order).cumsum(-1)
    count = order.shape[-1]
    return torch.arange(1, count + 1, dtype=widest_float(order.device), device=order.device) / count


def _ranks(order: Tensor, own_levels: Tensor, levels: Tensor) -> Tensor:
    index = torch.searchsorted(own_levels.detach(), levels.detach()).clamp_max(order.shape[-1] - 1)
    return index.expand(*order.shape[:-1], -1)
