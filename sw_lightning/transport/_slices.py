"""Projection followed by 1-D transport, in chunks of slices so that memory does not grow with their number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sw_lightning._numerics import full_precision
from sw_lightning.transport._line import Solver, differentiable_gradients, row_costs, tuned_solver
from sw_lightning.transport._matching import Matching

# Projected values held at once. A GPU needs larger chunks to stay busy.
_CPU_CHUNK_VALUES = 2**22
_ACCELERATOR_CHUNK_VALUES = 2**26
# Each chunk reads the clouds once, so very thin chunks would be bound by that read.
_LEAST_CHUNK_SLICES = 8


def slices_per_chunk(points: int, device: torch.device) -> int:
    budget = _CPU_CHUNK_VALUES if device.type == "cpu" else _ACCELERATOR_CHUNK_VALUES
    return max(_LEAST_CHUNK_SLICES, budget // points)


def in_chunks(costs_of: Callable[[Tensor], Tensor], directions: Tensor, chunk: int) -> Tensor:
    """Concatenate ``costs_of`` over chunks of directions, recomputing each in the backward pass."""
    if len(directions) <= chunk:
        return costs_of(directions)
    if not torch.is_grad_enabled():
        return torch.cat([costs_of(part) for part in directions.split(chunk)])
    return torch.cat([checkpoint(costs_of, part, use_reentrant=False) for part in directions.split(chunk)])


def slice_costs(x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
    """W_p^p along each direction, shape (L,), differentiable in everything."""

    def costs_of(part: Tensor) -> Tensor:
        with full_precision(x.device):
            return row_costs(part @ x.T, part @ y.T, matching)

    return in_chunks(costs_of, directions, slices_per_chunk(len(x) + len(y), x.device))


def mean_slice_cost(x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
    """The mean of ``slice_costs``. Equal slice weights let each chunk's gradient be summed up as it is found."""
    solver = tuned_solver(x.device, matching)
    if solver is None or directions.requires_grad:
        return slice_costs(x, y, directions, matching).mean()
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return _MeanSliceCost.apply(x, y, directions, matching, solver)
    return mean_cost_and_gradients(x, y, directions, matching, solver, False, False)[0]


def mean_cost_and_gradients(
    x: Tensor, y: Tensor, directions: Tensor, matching: Matching, solver: Solver, x_needed: bool, y_needed: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The mean cost, and L times its gradient in each cloud where needed. Call without autograd."""
    count, chunk = len(directions), slices_per_chunk(len(x) + len(y), x.device)
    costs = []
    a = b = x_gradient = y_gradient = None
    for part in (directions,) if count <= chunk else directions.split(chunk):
        a = torch.mm(part, x.T, out=None if a is None else a[: len(part)])
        b = torch.mm(part, y.T, out=None if b is None else b[: len(part)])
        costs.append(solver(a, b, matching, x_needed, y_needed))
        if x_needed:
            x_gradient = a.T @ part if x_gradient is None else x_gradient.addmm_(a.T, part)
        if y_needed:
            y_gradient = b.T @ part if y_gradient is None else y_gradient.addmm_(b.T, part)
    return (costs[0] if len(costs) == 1 else torch.cat(costs)).mean(), x_gradient, y_gradient


class _MeanSliceCost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, directions: Tensor, matching: Matching, solver: Solver) -> Tensor:
        cost, *gradients = mean_cost_and_gradients(x, y, directions, matching, solver, *ctx.needs_input_grad[:2])
        ctx.matching = matching
        ctx.save_for_backward(x, y, directions, *gradients)
        return cost

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y, directions, *sums = ctx.saved_tensors
        if torch.is_grad_enabled():
            portable = ctx.matching._replace(portable=True)
            gradients = differentiable_gradients(
                lambda x, y: slice_costs(x, y, directions, portable).mean(), (x, y), ctx.needs_input_grad[:2], upstream
            )
        else:
            share = upstream / len(directions)
            gradients = [None if total is None else total * share for total in sums]
        return *gradients, None, None, None
