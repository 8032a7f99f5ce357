"""Clouds that are spread over the ranks of a process group.

Each rank projects its own points on all directions. One all-to-all then hands each rank all points' projections on
its share of the directions, which it alone sorts. A second returns the gradients and the costs. Features never travel.
For R ranks, L directions and global sizes n and m, a rank sends about 4 L (2n + m) (R - 1) / R^2 bytes in a step.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, as_tensor, as_weights, check_clouds, normalised_weights, working_dtype
from sw_lightning._common.numerics import (
    full_precision,
    in_chunks,
    scaled_product,
    slices_per_chunk,
    tame_padding,
    widest_float,
)
from sw_lightning.loss._objectives import PLAIN, Objective
from sw_lightning.slicers import Clouds
from sw_lightning.transport import Matching, line_costs_and_slopes


@dataclass
class Agreement:
    """What the ranks last told each other of their shards. It stands for as long as this rank's own stays the same."""

    facts: list[list[int]] = field(default_factory=list)

    def of_all_ranks(self, own: list[int], device: torch.device) -> list[list[int]]:
        if len(self.facts) != group.world_size() or self.facts[group.rank()] != own:
            self.facts = group.gather_integers(own, device)
        return self.facts


class ShardedClouds(Clouds):
    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        matching: Matching,
        generator: torch.Generator | None,
        shards: list[list[int]],
        lockstep: bool,
    ) -> None:
        super().__init__(x, y, matching, generator)
        self._shards = shards
        self._lockstep = lockstep
        self._rows_by_rank = [n + m for n, m in zip(*shards, strict=True)]
        self._gathered: dict[int, Tensor] = {}
        self.sizes = (sum(shards[0]), sum(shards[1]))

    def _whole(self, side: int) -> Tensor:
        if side not in self._gathered:
            self._gathered[side] = group.gather_rows(self._constant(side), self._shards[side])
        return self._gathered[side]

    def _rows(self, side: int, index: Tensor) -> Tensor:
        cloud = self._local[side].detach()
        index = index - sum(self._shards[side][: group.rank()])
        own = (index >= 0) & (index < len(cloud))
        rows = cloud.new_zeros(len(index), self.dim)
        if len(cloud):
            rows = torch.where(own[:, None], cloud[index.clamp(0, len(cloud) - 1)], rows)
        return group.sum_over_ranks(rows)

    def _unmixed(self, both: Tensor, dim: int) -> tuple[Tensor, Tensor]:
        """The two whole clouds, from the ranks' pieces of both in turn."""
        pieces = both.split([size for pair in zip(*self._shards, strict=True) for size in pair], dim)
        return torch.cat(pieces[::2], dim), torch.cat(pieces[1::2], dim)

    def _own_slices(self, rows: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """All points of each cloud on this rank's share of the directions, from its ``rows`` of both."""
        places = (self._objective or PLAIN).project(directions, rows)
        return self._unmixed(group.swap_points_for_slices(places, self._rows_by_rank), 1)

    def _chunk(self) -> int:
        return group.world_size() * slices_per_chunk(sum(self.sizes), self.random.device)

    def _costs(self, x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
        rows = torch.cat([x, y])

        def costs_of(part: Tensor) -> Tensor:
            with full_precision(x.device):
                (a, b) = self._own_slices(rows, part)
                own = part[group.own_share(len(part))]
                # A rank with no slices still takes part in the backward exchange.
                costs = (self._objective or PLAIN).costs(a, b, own, matching) if len(own) else a.sum(1) + b.sum(1)
                if not len(own):
                    costs = costs + sum(one.sum().to(costs) for one in matching[1:3] if one is not None)
                return group.gather_rows(costs, group.even_shares(len(part), group.world_size()))

        return in_chunks(costs_of, group.replicated(directions), self._chunk())

    def _attached_mean_cost(self, directions: Tensor) -> Tensor:
        trained = (one is not None and one.requires_grad for one in (directions, *self._matching[1:3]))
        if self._objective is not None or any(trained):
            return self._attached_costs(directions).mean()
        needed = [torch.is_grad_enabled() and cloud.requires_grad for cloud in self._local]
        return _MeanCost.apply(*self._local, directions, self, needed)

    def _solved(self, rows: Tensor, directions: Tensor, needed: list[bool]) -> Tensor:
        """For each direction, the slopes of this rank's points of the ``needed`` clouds, and then its cost."""
        costs, *slopes = line_costs_and_slopes(*self._own_slices(rows, directions), self._matching, *needed)
        sides = [own.split(sizes, 1) for own, sizes, need in zip(slopes, self._shards, needed, strict=True) if need]
        parts = [torch.cat([*(side[rank] for side in sides), costs[:, None]], 1) for rank in range(group.world_size())]
        return group.swap_slices_for_points(parts, len(directions))

    def _attached_points(self) -> Tensor:
        return torch.cat(self._unmixed(group.gather_rows(torch.cat(self._local), self._rows_by_rank), 0))


class _MeanCost(torch.autograd.Function):
    """The gradients travel back with the costs, so the backward pass has only to scale them."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, directions: Tensor, clouds: ShardedClouds, needed: list[bool]
    ) -> Tensor:
        rows = torch.cat([x, y])
        costs = []
        total = None
        for part in directions.split(clouds._chunk()):
            solved = clouds._solved(rows, part, needed)
            costs.append(solved[:, -1])
            total = solved[:, :-1].T @ part if total is None else total.addmm_(solved[:, :-1].T, part)
        ctx.lockstep = clouds._lockstep
        ctx.needed = needed
        ctx.count = len(directions)
        ctx.sizes = [len(x) * needed[0], len(y) * needed[1]]
        ctx.save_for_backward(total)
        return (torch.cat(costs) if len(costs) > 1 else costs[0]).mean()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        group.refuse_second_derivative()
        shared = upstream if ctx.lockstep else group.mean_over_ranks(upstream)
        gradients = scaled_product(ctx.saved_tensors[0], shared, group.world_size() / ctx.count).split(ctx.sizes)
        return *(part if need else None for part, need in zip(gradients, ctx.needed, strict=True)), None, None, None


def sharded_clouds(
    x: Array,
    y: Array,
    x_weights: Tensor | None,
    y_weights: Tensor | None,
    p: float,
    portable: bool,
    generator: torch.Generator | None,
    agreement: Agreement | None,
    objective: Objective = PLAIN,
) -> ShardedClouds:
    """Agree with the other ranks on sizes, dtype and gradients. Bad input on any rank raises on all."""
    clouds = [as_tensor(x), as_tensor(y)]
    device = clouds[0].device
    weights = list[Tensor | None]((None, None))
    problem = ""
    try:
        check_clouds(clouds[0], clouds[1], allow_empty=True)
        for side, name in enumerate("xy"):
            if (raw := (x_weights, y_weights)[side]) is not None:
                weights[side] = as_weights(f"{name}_weights", raw, len(clouds[side]), device)
            if side == 0 or objective.law is None:
                objective.check_rows(name, clouds[side], weights[side])
        facts = [0, clouds[0].shape[1], working_dtype(*clouds) == torch.float64]
        for cloud, cloud_weights in zip(clouds, weights, strict=True):
            weighted = cloud_weights is not None
            facts += [
                len(cloud),
                cloud.requires_grad,
                weighted,
                cloud_weights is not None and cloud_weights.requires_grad,
            ]
    except ValueError as error:
        facts = [1] + [0] * 10
        problem = str(error)
    failed, dims, doubles, *sides = zip(*(agreement or Agreement()).of_all_ranks(facts, device), strict=True)
    if any(failed):
        problems: list[str | None] = [None] * len(failed)
        dist.all_gather_object(problems, problem)
        raise ValueError(f"on rank {failed.index(1)}: {problems[failed.index(1)]}")
    if len(set(dims)) > 1:
        raise ValueError(f"the ranks' clouds have {list(dims)} features; all need the same dimension")

    dtype = torch.float64 if any(doubles) else torch.float32
    shards = []
    for side, name in enumerate("xy"):
        sizes, needs_gradient, given, weights_need_gradient = sides[4 * side : 4 * side + 4]
        if sum(sizes) == 0:
            raise ValueError(f"{name} is empty on every rank; a cloud needs at least one point")
        shards.append(list(sizes))
        clouds[side] = _joining_backward(clouds[side].to(dtype), any(needs_gradient))
        if any(given):
            if any(size and not has_weights for size, has_weights in zip(sizes, given, strict=True)):
                raise ValueError(f"{name}_weights is given on some ranks only; give it on all or on none")
            if (own := weights[side]) is None:
                own = torch.zeros(0, dtype=widest_float(device), device=device)
            gathered = group.gather_rows(_joining_backward(own, any(weights_need_gradient)), sizes)
            weights[side] = normalised_weights(f"{name}_weights", gathered, sum(sizes), device)
            if not gathered.all():
                clouds[side] = tame_padding(clouds[side], own / gathered.sum(), group.sum_over_ranks)
    matching = Matching(p, weights[0], weights[1], portable)
    return ShardedClouds(clouds[0], clouds[1], matching, generator, shards, agreement is not None)


def _joining_backward(shard: Tensor, some_rank_needs_gradient: bool) -> Tensor:
    """A rank that skipped a backward exchange, say because its shard is a constant, would leave the others waiting."""
    if some_rank_needs_gradient and not shard.requires_grad:
        return shard.detach().requires_grad_()
    return shard
