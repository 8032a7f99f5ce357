"""From clouds and a slicer to the loss."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from sw_lightning._checks import as_tensor, check_clouds, normalised_weights, working_dtype
from sw_lightning._numerics import full_precision
from sw_lightning.slicers import Clouds, Slicer
from sw_lightning.transport._matching import Matching


class Slices(NamedTuple):
    """The detached directions (L, d) of one call, and their weights (L,) or None for equal ones."""

    directions: Tensor
    weights: Tensor | None


def local_clouds(
    x: Any, y: Any, x_weights: Any, y_weights: Any, p: float, portable: bool, generator: torch.Generator | None
) -> Clouds:
    x, y = as_tensor(x), as_tensor(y)
    check_clouds(x, y)
    dtype = working_dtype(x, y)
    matching = Matching(
        p,
        normalised_weights("x_weights", x_weights, x.shape[0], x.device),
        normalised_weights("y_weights", y_weights, y.shape[0], y.device),
        portable,
    )
    if x.dtype != dtype or y.dtype != dtype:
        x, y = x.to(dtype), y.to(dtype)
    return Clouds(x, y, matching, generator)


def evaluate(clouds: Clouds, slicer: Slicer, num_slices: int, directions: Any = None) -> tuple[Tensor, Slices]:
    """Return SW_p^p, and the slices behind it."""
    with full_precision(clouds.random.device):
        if directions is None:
            directions = _choose_directions(clouds, slicer, num_slices)
        directions = as_tensor(directions).to(clouds.random.device, clouds.random.dtype)
        if directions.ndim != 2 or directions.shape[0] == 0 or directions.shape[1] != clouds.dim:
            raise ValueError(
                f"directions must have shape (slices, {clouds.dim}), got {tuple(directions.shape)}; "
                "POT's projections are the transpose of that"
            )
        if type(slicer).slice_weights is Slicer.slice_weights:
            return clouds._attached_mean_cost(directions), Slices(directions.detach(), None)
        costs = clouds._attached_costs(directions)
        weights = slicer.slice_weights(costs, directions, clouds)
        if weights is None:
            return costs.mean(), Slices(directions.detach(), None)
        if weights.shape != costs.shape:
            raise ValueError(
                f"{type(slicer).__name__}.slice_weights returned shape {tuple(weights.shape)}; "
                f"it must return one weight for each slice, shape {tuple(costs.shape)}"
            )
        return (weights * costs).sum(), Slices(directions.detach(), weights.detach())


def _choose_directions(clouds: Clouds, slicer: Slicer, num_slices: int) -> Tensor:
    if type(slicer).directions is Slicer.directions:
        return slicer.directions(clouds, num_slices)
    # Validation runs in inference mode, where a slicer could not take the gradients of its inner ascent.
    with torch.inference_mode(False), torch.no_grad():
        return slicer.directions(clouds, num_slices).detach()
