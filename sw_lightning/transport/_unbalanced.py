"""Unbalanced transport on the line, which may drop or add mass at a price."""

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.numerics import host_double
from sw_lightning._common.threads import in_parts
from sw_lightning.transport._line import ranked
from sw_lightning.transport._portable import Matching

# The masses' relative error. The cost's is far less, since it is stationary in them.
_PRECISION = {torch.float32: 1e-6, torch.float64: 1e-10}


def unbalanced_costs(a: Tensor, b: Tensor, matching: Matching, rho: float) -> Tensor:
    """The least of ``cost(plan) + rho KL(first marginal | a's weights) + rho KL(second marginal | b's weights)``.

    There is one value, with no root, for each row of ``a`` (..., L, n) and ``b`` (..., L, m). It is solved on the CPU,
    and has first derivatives in the points and the weights.
    """
    return _UnbalancedCosts.apply(a, b, matching.a_weights, matching.b_weights, float(matching.p), float(rho))


class _UnbalancedCosts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, a_weights: Any, b_weights: Any, p: float, rho: float) -> Tensor:
        kernel = import_module("sw_lightning.transport._cpu_unbalanced")
        sides = [_table(rows, weights) for rows, weights in ((a, a_weights), (b, b_weights))]
        problem = (*(table.flatten(0, -3).numpy() for table, _ in sides), p, rho, _PRECISION[a.dtype])
        rows = a.shape[:-1].numel()
        parts = max(1, min(torch.get_num_threads(), rows))
        in_parts(lambda part: kernel.solve_rows(*problem, rows * part // parts, rows * (part + 1) // parts), parts)
        costs = torch.zeros(a.shape[:-1], dtype=torch.float64)
        slopes = list[Tensor]()
        prices = list[Tensor]()
        for table, order in sides:
            price = -rho * torch.expm1(-table[..., kernel.POTENTIAL, :] / rho)
            costs += (table[..., kernel.WEIGHT, :] * price).sum(-1)
            for found, values in ((slopes, table[..., kernel.SLOPE, :]), (prices, price)):
                found.append(torch.empty_like(price).scatter_(-1, order, values).to(a.dtype).to(a.device))
        ctx.save_for_backward(*slopes, *prices)
        ctx.weights = a_weights, b_weights
        return costs.clamp_min(0).to(a.dtype).to(a.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        of_a, of_b, *prices = (part * upstream[..., None] for part in ctx.saved_tensors)
        of_weights = (
            None if own is None else price.sum(-2).to(own) for own, price in zip(ctx.weights, prices, strict=True)
        )
        return of_a, of_b, *of_weights, None, None


def _table(rows: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor]:
    """For each row: its sorted values, their weights, the weight after each, and room for the results."""
    values, order = ranked(rows.detach().cpu())
    shares = torch.full((1,), 1 / rows.shape[-1], dtype=torch.float64) if weights is None else host_double(weights)
    shares = shares.unsqueeze(-2).expand_as(order).gather(-1, order)
    rest = (1 + 1e-12 - shares.cumsum(-1)).clamp_min(0)
    return torch.stack([values.double(), shares, rest, *[torch.zeros_like(rest)] * 2], -2), order
