"""A law in the place of the second cloud."""

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import Array, as_tensor, check_clouds
from sw_lightning._common.random import Draws
from sw_lightning.loss._laws import Law, check_law, is_law, sample_law
from sw_lightning.loss._objectives import Objective
from sw_lightning.slicers import Slicer


def settled_target(
    x: Array,
    y: Array | Law,
    y_weights: Array | None,
    objective: Objective,
    p: float,
    slicer: Slicer,
    generator: torch.Generator | None,
    is_sharded: bool = False,
) -> tuple[Array, Objective]:
    """The second cloud and the objective. A law gives a placeholder if it has a closed form, and else a sample."""
    if not is_law(y):
        return y, objective  # type: ignore[return-value]
    check_clouds(x := as_tensor(x), x, allow_empty=is_sharded, batches=True)
    check_law(y, x.shape[-1])
    if y_weights is not None:
        raise ValueError("y is a law, which has no points to weight; leave y_weights out")
    if (closed := objective.against(y, x.shape[-1], p, slicer)) is not None:
        return x.new_zeros(1, x.shape[-1]), closed
    seed = Draws(generator, torch.float32, torch.device("cpu")).seed()
    if not is_sharded:
        return sample_law(y, x.shape[:-1].numel(), x, seed).view_as(x), objective
    # Every rank draws the whole sample, so that it is the same for any number of ranks.
    count = sum(size for (size,) in group.gather_integers([len(x)], x.device))
    return sample_law(y, count, x, seed)[group.own_share(count)], objective


def stand_in(law: Law, x: Tensor) -> Tensor:
    """Rows of the law, in the shape of ``x``, for the callbacks that read a loss's clouds."""
    with torch.no_grad():
        return sample_law(law, x.shape[:-1].numel(), x, seed=group.rank()).view_as(x)
