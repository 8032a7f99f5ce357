"""1-D transport in plain torch: any device, any derivative, and traceable by ``torch.compile``."""

import torch
from torch import Tensor

from sw_lightning._checks import widest_float
from sw_lightning.transport._matching import Matching


def portable_costs(a: Tensor, b: Tensor, matching: Matching) -> Tensor:
    """W_p^p between each row of ``a`` (L, n) and the same row of ``b`` (L, m)."""
    a, a_order = a.sort(dim=1, stable=True)
    b, b_order = b.sort(dim=1, stable=True)
    if matching.is_one_to_one(a, b):
        return _ground_cost(a - b, matching.p).mean(1)
    a_levels = _cumulative_weights(matching.a_weights, a_order)
    b_levels = _cumulative_weights(matching.b_weights, b_order)
    rows = len(a)
    if matching.a_weights is not None or matching.b_weights is not None:
        a_levels, b_levels = a_levels.expand(rows, -1).contiguous(), b_levels.expand(rows, -1).contiguous()
    levels = torch.cat([a_levels, b_levels], dim=1).sort(dim=1).values
    masses = levels.diff(dim=1, prepend=torch.zeros_like(levels[:, :1])).to(a.dtype)
    gaps = _quantiles(a, a_levels, levels) - _quantiles(b, b_levels, levels)
    return (masses * _ground_cost(gaps, matching.p)).sum(1)


def _ground_cost(gaps: Tensor, p: float) -> Tensor:
    # abs() would lose the second derivative of the square at a gap of zero.
    return gaps.square() if p == 2 else gaps.abs().pow(p)


def _cumulative_weights(weights: Tensor | None, order: Tensor) -> Tensor:
    """One row for each slice, or a single row when equal weights make all rows alike."""
    if weights is not None:
        return weights[order].cumsum(1)
    count = order.shape[1]
    return torch.arange(1, count + 1, dtype=widest_float(order.device), device=order.device)[None] / count


def _quantiles(values: Tensor, own_levels: Tensor, levels: Tensor) -> Tensor:
    index = torch.searchsorted(own_levels.detach(), levels.detach()).clamp_max(values.shape[1] - 1)
    return values.gather(1, index.expand(len(values), -1))
