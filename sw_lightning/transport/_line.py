"""The one 1-D transport kernel, and the choice of solver behind it."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.checks import as_tensor, check_order, normalised_weights, wants_portable, working_dtype
from sw_lightning._common.numerics import is_readable, tame_padding
from sw_lightning.transport._portable import DUST, Matching, matched_ranks, portable_costs, warn_of_fallback

Solver = Callable[[Tensor, Tensor, Matching, bool, bool], Tensor]


def wasserstein_1d(
    a: Tensor,
    b: Tensor,
    *,
    p: float = 2,
    a_weights: Tensor | None = None,
    b_weights: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """W_p^p (no root) between points on a line: the integral over u of ``|F_a^-1(u) - F_b^-1(u)|^p``.

    Args:
        a: Shape (n,), or (L, n) for L problems at once.
        b: Shape (m,) or (L, m).
        p: The cost's order, at least 1.
        a_weights: Shape (n,), shared by all rows and normalised here. None means equal weights.
        b_weights: Shape (m,), likewise.
        backend: "auto" for the device's tuned solver, or "portable" for plain torch.

    Returns:
        A scalar, or shape (L,). Differentiable in the points and the weights.
    """
    a = as_tensor(a)
    b = as_tensor(b)
    check_order(p)
    if a.ndim not in (1, 2) or a.ndim != b.ndim or a.shape[:-1] != b.shape[:-1] or 0 in (a.shape[-1], b.shape[-1]):
        raise ValueError(
            f"a and b must be non-empty, of shapes (n,) and (m,) or (L, n) and (L, m); "
            f"got {tuple(a.shape)} and {tuple(b.shape)}"
        )
    a_weights = normalised_weights("a_weights", a_weights, a.shape[-1], a.device)
    b_weights = normalised_weights("b_weights", b_weights, b.shape[-1], b.device)
    dtype = working_dtype(a, b)
    left, right = (
        tame_padding(torch.atleast_2d(rows).to(dtype).T, weights).T
        for rows, weights in ((a, a_weights), (b, b_weights))
    )
    return line_costs(left, right, Matching(p, a_weights, b_weights, wants_portable(backend))).reshape(a.shape[:-1])


def line_costs(a: Tensor, b: Tensor, matching: Matching) -> Tensor:
    """W_p^p (no root) between the rows of ``a`` (L, n) and ``b`` (L, m): ``wasserstein_1d`` without its checks.

    A batch has the shapes (pairs, L, n) and (pairs, L, m). The result has one value for each row.
    """
    solver = tuned_solver(a, matching)
    if solver is None:
        return portable_costs(a, b, matching)
    if not torch.is_grad_enabled():
        a = a.detach()
        b = b.detach()
    return _LineCosts.apply(a, b, matching, solver)


def line_costs_and_slopes(
    a: Tensor, b: Tensor, matching: Matching, a_gradient: bool, b_gradient: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """``line_costs``, with no graph, and each row's gradients where they are asked for.

    ``a`` and ``b`` must be contiguous, and may be overwritten. A gradient that was not asked for holds anything.
    """
    if (solver := tuned_solver(a, matching)) is not None:
        return solver(a, b, matching, a_gradient, b_gradient), a, b
    if not (a_gradient or b_gradient):
        return portable_costs(a, b, matching), a, b
    with torch.enable_grad():
        costs = portable_costs(a.requires_grad_(), b.requires_grad_(), matching)
        of_a, of_b = torch.autograd.grad(costs.sum(), (a, b))
    return costs.detach(), of_a, of_b


def sorted_rows(values: Tensor) -> Tensor:
    """Sort along the last dimension, differentiably, with the kernel's own sort where that is faster."""
    if (cpu := _sorter_for(values)) is None or (values.requires_grad and torch.is_grad_enabled()):
        return ranked(values)[0]
    return cpu.sorted_rows(values)


def ranked(values: Tensor) -> tuple[Tensor, Tensor]:
    """``sorted_rows``, and their stable order."""
    if (cpu := _sorter_for(values)) is None:
        ascending, order = values.sort(stable=True)
        return ascending, order
    return values.gather(-1, order := cpu.row_orders(values)), order


def _sorter_for(values: Tensor) -> ModuleType | None:
    return cpu_kernels() if is_readable(values) and values.itemsize >= 4 else None


def matched_places(a: Tensor, b: Tensor, matching: Matching) -> tuple[Tensor, Tensor, Tensor]:
    """The optimal plan of each row of ``a`` (L, n) and ``b`` (L, m), as places in each and masses, all (L, pieces)."""
    a_order = ranked(a)[1]
    b_order = ranked(b)[1]
    if matching.is_one_to_one(a, b):
        return a_order, b_order, torch.full_like(a, 1 / a.shape[-1])
    a_ranks, b_ranks, masses = matched_ranks(a_order, b_order, matching)
    masses = (masses * (masses > DUST)).to(a.dtype).expand_as(a_ranks)
    return a_order.gather(-1, a_ranks), b_order.gather(-1, b_ranks), masses


def tuned_solver(like: Tensor, matching: Matching) -> Solver | None:
    """The solver with closed-form gradients for this problem, or None where only plain torch will do."""
    if matching.portable or torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return None
    for weights in (matching.a_weights, matching.b_weights):
        if weights is not None and weights.requires_grad:
            return None
    return _solver_for(like.device.type)


@cache
def cpu_kernels() -> ModuleType | None:
    """Numba is slow to import, which other devices should not pay for. The kernels use its internals, so are tried."""
    try:
        cpu = import_module("sw_lightning.transport._cpu")
        cpu.try_out()
    except Exception as error:
        warn_of_fallback("The compiled CPU kernel", error)
        return None
    return cpu


@cache
def _solver_for(device_type: str) -> Solver | None:
    if device_type == "cpu":
        return None if (cpu := cpu_kernels()) is None else cpu.solve_in_place
    if device_type == "cuda" and find_spec("triton") is not None:
        try:
            cuda = import_module("sw_lightning.transport._cuda")
            cuda.try_out()
        except Exception as error:
            warn_of_fallback("Triton, which needs a C compiler and Python's headers,", error)
        else:
            return cuda.solve_in_place
    return None


def differentiable_gradients(
    function: Callable[..., Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """A backward pass that can itself be differentiated, which a stored closed-form gradient cannot."""
    # Fresh views keep the partial derivatives apart when one input is, or was computed from, the other.
    inputs = [tensor.view_as(tensor) for tensor in inputs]
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=True) if need]
    gradients = iter(torch.autograd.grad(function(*inputs), wanted, upstream, create_graph=True))
    return [next(gradients) if need else None for need in needed]


class _LineCosts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, matching: Matching, solver: Solver) -> Tensor:
        needed = ctx.needs_input_grad[:2]
        slopes = [rows.detach().clone(memory_format=torch.contiguous_format) for rows in (a, b)]
        costs = solver(slopes[0], slopes[1], matching, needed[0], needed[1])
        ctx.matching = matching
        ctx.save_for_backward(a, b, *(slope if need else None for slope, need in zip(slopes, needed, strict=True)))
        return costs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        a, b, *slopes = ctx.saved_tensors
        if torch.is_grad_enabled():
            gradients = differentiable_gradients(
                lambda a, b: portable_costs(a, b, ctx.matching), (a, b), ctx.needs_input_grad[:2], upstream
            )
        else:
            gradients = [None if slope is None else slope * upstream[..., None] for slope in slopes]
        return *gradients, None, None
