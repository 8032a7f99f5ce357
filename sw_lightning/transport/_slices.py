"""Projection followed by 1-D transport, in chunks of slices so that memory does not grow with their number."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from sw_lightning._numerics import full_precision
from sw_lightning.transport._line import Solver, differentiable_gradients, row_costs, tuned_solver
from sw_lightning.transport._matching import Matching
from sw_lightning.transport._products import WIDE, project, project_briefly, spread_back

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
    return _solve_chunks(x, y, directions, matching, solver, (False, False))[0]


def _solve_chunks(
    x: Tensor, y: Tensor, directions: Tensor, matching: Matching, solver: Solver, needed: tuple[bool, bool]
) -> tuple[Tensor, list[Tensor | None], bool]:
    """The mean cost, L times its gradients where needed, and whether those are still in the projections.

    They are when one chunk holds all slices, which spares the backward pass a copy. A CPU does so only for wide clouds.
    """
    (count, dim), chunk = directions.shape, slices_per_chunk(x.shape[0] + y.shape[0], x.device)
    if count <= chunk and (dim >= min(count, WIDE) or not x.is_cpu):
        a, b = project(directions, x), project(directions, y)
        cost = solver(a, b, matching, *needed).mean()
        return cost, [a if needed[0] else None, b if needed[1] else None], True
    costs, sums = [], list[Tensor | None]([None, None])
    for part in directions.split(chunk) if count > chunk else [directions]:
        rows = project_briefly("a", part, x), project_briefly("b", part, y)
        costs.append(solver(rows[0], rows[1], matching, *needed))
        for side, total in enumerate(sums):
            if needed[side]:
                sums[side] = spread_back(rows[side], part, total)
        del rows
    return (torch.cat(costs) if count > chunk else costs[0]).mean(), sums, False


class _MeanSliceCost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, directions: Tensor, matching: Matching, solver: Solver) -> Tensor:
        cost, slopes, ctx.projected = _solve_chunks(x, y, directions, matching, solver, ctx.needs_input_grad[:2])
        ctx.matching = matching
        ctx.save_for_backward(x, y, directions, *slopes)
        return cost

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, y, directions, *slopes = ctx.saved_tensors
        if torch.is_grad_enabled():
            portable = ctx.matching._replace(portable=True)
            gradients = differentiable_gradients(
                lambda x, y: slice_costs(x, y, directions, portable).mean(), (x, y), ctx.needs_input_grad[:2], upstream
            )
        elif ctx.projected:
            with full_precision(x.device):
                scaled = directions * (upstream / directions.shape[0])
                gradients = [None if slope is None else spread_back(slope, scaled) for slope in slopes]
        else:
            gradients = [None if slope is None else slope * (upstream / len(directions)) for slope in slopes]
        return *gradients, None, None, None
