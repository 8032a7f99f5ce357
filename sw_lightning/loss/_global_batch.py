"""Clouds that are spread over the ranks of a process group.

Each rank projects its own points on all directions. One all-to-all then hands each rank all points' projections on
its share of the directions, which it alone sorts. Features never travel.
"""

import torch
import torch.distributed as dist
from torch import Tensor

from sw_lightning import _distributed as group
from sw_lightning._checks import Array, as_tensor, as_weights, check_clouds, normalised_weights, working_dtype
from sw_lightning._chunks import in_chunks, slices_per_chunk
from sw_lightning._numerics import full_precision, tame_padding, widest_float
from sw_lightning.slicers import Clouds
from sw_lightning.transport import Matching, line_costs


class ShardedClouds(Clouds):
    def __init__(
        self, x: Tensor, y: Tensor, matching: Matching, generator: torch.Generator | None, shards: list[list[int]]
    ) -> None:
        super().__init__(x, y, matching, generator)
        self._shards = shards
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
        rows[own] = cloud[index[own]]
        return group.sum_over_ranks(rows)

    def _costs(self, x: Tensor, y: Tensor, directions: Tensor, matching: Matching) -> Tensor:
        ranks = group.world_size()

        def costs_of(part: Tensor) -> Tensor:
            with full_precision(x.device):
                a = group.swap_points_for_slices(part @ x.T, self._shards[0])
                b = group.swap_points_for_slices(part @ y.T, self._shards[1])
                return group.gather_rows(line_costs(a, b, matching), group.even_shares(len(part), ranks))

        chunk = ranks * slices_per_chunk(sum(self.sizes), x.device)
        return in_chunks(costs_of, group.replicated(directions), chunk)

    def _attached_mean_cost(self, directions: Tensor) -> Tensor:
        return self._attached_costs(directions).mean()

    def _attached_points(self) -> Tensor:
        return torch.cat([group.gather_rows(*shards) for shards in zip(self._local, self._shards, strict=True)])


def sharded_clouds(
    x: Array,
    y: Array,
    x_weights: Tensor | None,
    y_weights: Tensor | None,
    p: float,
    portable: bool,
    generator: torch.Generator | None,
) -> ShardedClouds:
    """Agree with the other ranks on sizes, dtype and gradients. Bad input on any rank raises on all."""
    clouds = [as_tensor(x), as_tensor(y)]
    device = clouds[0].device
    weights, problem = list[Tensor | None]((None, None)), ""
    try:
        check_clouds(clouds[0], clouds[1], allow_empty=True)
        for side, name in enumerate("xy"):
            if (raw := (x_weights, y_weights)[side]) is not None:
                weights[side] = as_weights(f"{name}_weights", raw, len(clouds[side]), device)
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
        facts, problem = [1] + [0] * 10, str(error)
    failed, dims, doubles, *sides = zip(*group.gather_integers(facts, device), strict=True)
    if any(failed):
        problems: list[str | None] = [None] * len(failed)
        dist.all_gather_object(problems, problem)
        raise ValueError(f"on rank {failed.index(1)}: {problems[failed.index(1)]}")
    if len(set(dims)) > 1:
        raise ValueError(f"the ranks' clouds have {list(dims)} features; all need the same dimension")

    dtype, shards = torch.float64 if any(doubles) else torch.float32, []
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
    return ShardedClouds(clouds[0], clouds[1], Matching(p, weights[0], weights[1], portable), generator, shards)


def _joining_backward(shard: Tensor, some_rank_needs_gradient: bool) -> Tensor:
    """A rank that skipped a backward exchange, say because its shard is a constant, would leave the others waiting."""
    return shard.detach().requires_grad_() if some_rank_needs_gradient and not shard.requires_grad else shard
