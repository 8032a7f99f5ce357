"""Projection followed by 1-D transport, in chunks of slices so that memory does not grow with their number."""

from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.numerics import full_precision, in_chunks, scaled_product, slices_per_chunk
from sw_lightning.transport._line import Solver, cpu_kernels, differentiable_gradients, line_costs, tuned_solver
from sw_lightning.transport._portable import Matching, matched_gaps
from sw_lightning.transport._products import NARROW, WIDE, project, project_briefly, spread_back


def slice_costs(x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
    """W_p^p (no root) along each of ``directions`` (L, d), differentiable in everything. Nothing is checked.

    Clouds (n, d) and (m, d) give shape (L,). Batches (pairs, n, d) and (pairs, m, d) give (pairs, L).
    """
    if torch.compiler.is_compiling():  # a graph cannot switch TF32 off, and centred rows lose little to it
        centre = y.detach().mean(-2, keepdim=True)
        x, y = x - centre, y - centre

    def costs_of(part: Tensor) -> Tensor:
        with full_precision(x.device):
            return line_costs(part @ x.mT, part @ y.mT, matching)

    return in_chunks(costs_of, directions, _chunk(x, y))


def mean_slice_cost(x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
    """SW_p^p: the mean of ``slice_costs`` over the slices, found with less time and memory."""
    solver = tuned_solver(x, matching)
    if solver is None or directions.requires_grad:
        return slice_costs(x, y, directions, matching).mean(-1)
    if torch.is_grad_enabled() and (x.requires_grad or y.requires_grad):
        return _MeanSliceCost.apply(x, y, directions, matching, solver)
    return _solve_chunks(x, y, directions, matching, solver, (False, False))[0]


@torch.no_grad()
def largest_slice_gap(x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
    """The furthest that any mass moves along any direction, for each pair. Arguments are as for ``slice_costs``."""

    def largest(part: Tensor) -> Tensor:
        return matched_gaps(part @ x.mT, part @ y.mT, matching)[0].abs().amax(-1)

    with full_precision(x.device):
        return in_chunks(largest, directions, _chunk(x, y)).amax(-1)


def _chunk(x: Tensor, y: Tensor) -> int:
    return slices_per_chunk((x.numel() + y.numel()) // x.shape[-1], x.device)


def _solve_chunks(
    x: Tensor, y: Tensor, directions: Tensor, matching: Matching, solver: Solver, needed: tuple[bool, bool]
) -> tuple[Tensor, list[Tensor | None], bool]:
    """The mean cost, L times its gradients where needed, and whether those are still in the projections.

    They are when one chunk holds all slices, which spares the backward pass a copy. A CPU does so only for wide clouds.
    Otherwise each chunk's gradient is summed up as it is found, which equal slice weights allow.
    """
    (count, dim) = directions.shape
    chunk = _chunk(x, y)
    if dim < NARROW and x.is_cpu and (cpu := cpu_kernels()) is not None:
        cost, gradients = cpu.solve_narrow(x, y, directions, matching, needed)
        return cost, gradients, False
    if count <= chunk and (dim >= min(count, WIDE) or not x.is_cpu):
        a = project(directions, x)
        b = project(directions, y)
        cost = solver(a, b, matching, *needed).mean(-1)
        return cost, [a if needed[0] else None, b if needed[1] else None], True
    costs = []
    sums = list[Tensor | None]([None, None])
    for part in directions.split(chunk) if count > chunk else [directions]:
        rows = project_briefly("a", part, x), project_briefly("b", part, y)
        costs.append(solver(rows[0], rows[1], matching, *needed))
        for side, total in enumerate(sums):
            if needed[side]:
                sums[side] = spread_back(rows[side], part, total)
        del rows
    return (torch.cat(costs, dim=-1) if count > chunk else costs[0]).mean(-1), sums, False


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
                lambda x, y: mean_slice_cost(x, y, directions, portable), (x, y), ctx.needs_input_grad[:2], upstream
            )
            return *gradients, None, None, None
        factor = upstream[:, None, None] if upstream.ndim else upstream
        share = 1 / directions.shape[0]
        if ctx.projected:
            with full_precision(x.device):
                scaled = scaled_product(directions, factor, share)
                gradients = [None if slope is None else spread_back(slope, scaled) for slope in slopes]
        else:
            gradients = [None if slope is None else scaled_product(slope, factor, share) for slope in slopes]
        return *gradients, None, None, None
