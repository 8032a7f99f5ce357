"""Collectives over the default process group that allow uneven and empty shards.

Each backward pass is the exact adjoint of its forward pass. When all ranks compute one global loss, a rank's
inputs therefore receive world-size times their gradient, which DDP's averaging undoes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from sw_lightning._common.numerics import widest_float

T = TypeVar("T")
_SMALL = 1024


_local = SimpleNamespace(is_alone=False)  # torch.compile could not trace a context variable


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _local.is_alone else 1


@contextmanager
def alone() -> Iterator[None]:
    """Inside the block, this process works as if it were in no group."""
    before = _local.is_alone
    _local.is_alone = True
    try:
        yield
    finally:
        _local.is_alone = before


def from_first_rank(work: Callable[[], T]) -> T:
    """What ``work`` returns on the first rank, which does it alone and with the waiting ranks' cores."""
    if world_size() == 1:
        return work()
    import cloudpickle  # it also carries classes that a notebook defined

    from sw_lightning._common.cores import usable_cores  # a loss alone need not import joblib

    shared = [b""]
    if rank() == 0:
        threads = torch.get_num_threads()
        torch.set_num_threads(max(threads, min(usable_cores(), threads * world_size())))
        try:
            with alone():
                shared = [cloudpickle.dumps(work())]
        finally:
            torch.set_num_threads(threads)
    dist.broadcast_object_list(shared, 0)
    return cloudpickle.loads(shared[0])


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def even_shares(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def own_share(total: int) -> slice:
    """The rows that fall to this rank. In rank order, the shares make up the whole."""
    shares = even_shares(total, world_size())
    return slice(sum(shares[: rank()]), sum(shares[: rank() + 1]))


def gather_integers(values: Sequence[int], device: torch.device) -> list[list[int]]:
    """Return every rank's ``values``, in rank order."""
    if world_size() == 1:
        return [[int(value) for value in values]]
    local = torch.tensor([values], dtype=torch.int64, device=device)
    return gather_rows(local, [1] * world_size()).tolist()


def gather_rows(rows: Tensor, sizes: Sequence[int] | None = None) -> Tensor:
    """Concatenate every rank's rows, differentiably."""
    if world_size() == 1:
        return rows
    if sizes is None:
        sizes = [size for (size,) in gather_integers([len(rows)], rows.device)]
    return _GatherRows.apply(rows, list(sizes))


def global_sample(rows: Tensor, most: int) -> Tensor:
    """At most ``most`` evenly spaced rows of the global batch: the same ones however it is sharded."""
    sizes = [size for (size,) in gather_integers([len(rows)], rows.device)]
    if sum(sizes) > most:
        index = torch.arange(most) * sum(sizes) // most - sum(sizes[: rank()])
        rows = rows[index[(index >= 0) & (index < len(rows))].to(rows.device)]
    return gather_rows(rows)


def sum_over_ranks(value: Tensor) -> Tensor:
    if world_size() == 1:
        return value
    if value.numel() <= _SMALL:
        return _gather_small(value.detach()[None], [1] * world_size()).sum(0)
    value = value.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(value)
    return value


def agreed(value: float, device: torch.device) -> float:
    """Return rank 0's number on every rank, so that rounding cannot make ranks part ways."""
    if world_size() == 1:
        return value
    shared = torch.tensor(value, dtype=widest_float(device), device=device)
    dist.broadcast(shared, 0)
    return shared.item()


def swap_points_for_slices(projections: Tensor, sizes: Sequence[int]) -> Tensor:
    """Turn (all slices, own points) into (own share of the slices, all points)."""
    return _SwapPointsForSlices.apply(projections, list(sizes))


def swap_slices_for_points(parts: Sequence[Tensor], slices: int) -> Tensor:
    """The way back, with no gradient: from each rank's (own share of the slices, its points) to (all, own points)."""
    width = parts[rank()].shape[1]
    receive = [share * width for share in even_shares(slices, len(parts))]
    outgoing = torch.cat([part.flatten() for part in parts])
    return _all_to_all(outgoing, [part.numel() for part in parts], receive).view(slices, width)


def replicated(value: Tensor) -> Tensor:
    """Mark a tensor that all ranks hold alike, so that each gets its whole gradient."""
    return _Replicated.apply(value) if value.requires_grad else value


@contextmanager
def first_ranks_random_state(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Let a generator draw rank 0's numbers. Ranks that were seeded apart stay apart afterwards."""
    own = generator.get_state()
    shared = own.to(device, copy=True)
    dist.broadcast(shared, 0)
    generator.set_state(shared.cpu())
    try:
        yield
    finally:
        if not torch.equal(own, shared.cpu()):
            generator.set_state(own)


def mean_over_ranks(value: Tensor) -> Tensor:
    return sum_over_ranks(value) / world_size()


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("the global-batch loss has no second derivative; use sync=False with create_graph=True")


class _GatherRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sizes: list[int]) -> Tensor:
        ctx.sizes = sizes
        if max(sizes) * rows.shape[1:].numel() <= _SMALL:
            return _gather_small(rows, sizes)
        padded = rows.new_zeros(max(sizes), *rows.shape[1:])
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in sizes]
        dist.all_gather(parts, padded)
        return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        return sum_over_ranks(gradient).split(ctx.sizes)[rank()], None


def _all_to_all(outgoing: Tensor, send: list[int], receive: list[int]) -> Tensor:
    incoming = outgoing.new_empty(sum(receive))
    dist.all_to_all_single(incoming, outgoing.flatten().contiguous(), receive, send)
    return incoming


def _gather_small(rows: Tensor, sizes: Sequence[int]) -> Tensor:
    """Small messages are bound by latency. An all-to-all takes one hop, where a ring takes one for each rank."""
    width = rows.shape[1:].numel()
    gathered = _all_to_all(
        rows.flatten().repeat(len(sizes)), [rows.numel()] * len(sizes), [size * width for size in sizes]
    )
    return gathered.view(sum(sizes), *rows.shape[1:])


class _SwapPointsForSlices(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projections: Tensor, sizes: list[int]) -> Tensor:
        shares = even_shares(len(projections), len(sizes))
        own_slices = shares[rank()]
        ctx.shape = projections.shape
        ctx.sizes = sizes
        ctx.send = [share * sizes[rank()] for share in shares]
        ctx.receive = [own_slices * size for size in sizes]
        parts = _all_to_all(projections, ctx.send, ctx.receive).split(ctx.receive)
        return torch.cat([part.view(own_slices, size) for part, size in zip(parts, sizes, strict=True)], dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        refuse_second_derivative()
        outgoing = torch.cat([part.flatten() for part in gradient.split(ctx.sizes, dim=1)])
        return _all_to_all(outgoing, ctx.receive, ctx.send).view(ctx.shape), None


class _Replicated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        refuse_second_derivative()
        return sum_over_ranks(gradient) / world_size()
