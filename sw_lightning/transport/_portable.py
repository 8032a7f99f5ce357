"""The matching of two sorted rows in plain torch, which every tuned solver falls back to."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.numerics import widest_float
from sw_lightning._common.paths import first_line

# Cumulative weights are rounded sums, so levels that should be equal differ by up to this mass.
DUST = 1e-14


class Matching(NamedTuple):
    """The settings of 1-D transport, taken as given by ``line_costs``, ``slice_costs`` and ``mean_slice_cost``.

    Attributes:
        p: The cost's order.
        a_weights: float64 weights that sum to one, or None for equal ones. The shape is (n,), or (pairs, n) in a batch.
        b_weights: The same for the second cloud.
        portable: Keep to plain torch.
    """

    p: float
    a_weights: Tensor | None = None
    b_weights: Tensor | None = None
    portable: bool = False

    def is_one_to_one(self, a: Tensor | np.ndarray, b: Tensor | np.ndarray) -> bool:
        """Whether the i-th smallest of each row of ``a`` simply goes to the i-th smallest of ``b``."""
        return self.a_weights is None and self.b_weights is None and a.shape[-1] == b.shape[-1]

    def of_pairs(self, pairs: int | slice) -> "Matching":
        """The settings for some pairs of a batch."""
        a, b = (None if weights is None else weights[pairs] for weights in (self.a_weights, self.b_weights))
        return Matching(self.p, a, b, self.portable)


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
        a_levels = a_levels.expand_as(a_order).contiguous()
        b_levels = b_levels.expand_as(b_order).contiguous()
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


def warn_of_fallback(what: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {first_line(error)}"
    warnings.warn(f"{what} cannot be used here ({cause}), so a slower, portable path takes over.", stacklevel=3)
