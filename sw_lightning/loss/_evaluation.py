"""From clouds and a slicer to the loss."""

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_tensor
from sw_lightning._common.numerics import full_precision, is_readable, safe_power
from sw_lightning.loss._objectives import PLAIN, Objective
from sw_lightning.loss._record import LossRecord
from sw_lightning.slicers import Clouds, Slicer


def evaluate(
    clouds: Clouds, slicer: Slicer, num_slices: int, root: bool, directions: Array | None, objective: Objective = PLAIN
) -> LossRecord:
    clouds._objective = None if objective.is_plain else objective
    with full_precision(clouds.random.device):
        if directions is None:
            directions = (
                objective.draw(clouds, num_slices)
                if objective.spherical
                else _choose_directions(clouds, slicer, num_slices)
            )
        slices = checked_slices(directions, clouds, objective)
        value, weights = _linear_cost(clouds, slicer, slices)
        has_features, unit = slicer.has_features, None
        adaptive = clouds._was_read or weights is not None or has_features
        if has_features:
            value = value + _feature_cost(clouds, slicer)
        elif root and objective.is_plain and _may_be_out_of_range(value, clouds.p):
            # A p-th power can overflow or vanish where its root would not. In units of the largest gap it cannot.
            unit = clouds._largest_gap(slices)
            unit = torch.where((unit > 0) & unit.isfinite(), unit, 1.0)
            value, weights = _linear_cost(clouds._divided_by(unit[..., None, None]), slicer, slices)
        if root:
            value = safe_power(value, 1 / clouds.p) if unit is None else unit * safe_power(value, 1 / clouds.p)
        slices = (slices[:, -1] if objective.per_pair else slices).detach().flatten(0, -2)
        return LossRecord(*clouds._local, slices, weights, clouds.p, root, value, slicer, adaptive)


def _choose_directions(clouds: Clouds, slicer: Slicer, num_slices: int) -> Tensor:
    if type(slicer).directions is Slicer.directions:
        return slicer.directions(clouds, num_slices)
    # Validation runs in inference mode, where a slicer could not take the gradients of its inner ascent.
    with torch.inference_mode(False), torch.no_grad():
        return slicer.directions(clouds, num_slices).detach()


def checked_slices(given: Array, clouds: Clouds, objective: Objective = PLAIN) -> Tensor:
    slices = as_tensor(given).to(clouds.random.device, clouds.random.dtype)
    wanted = (2, clouds.dim) if objective.spherical else (clouds.dim,)
    if slices.shape[1 + objective.per_pair :] != wanted or slices.shape[0] == 0:
        raise ValueError(
            f"directions must have shape (slices, {', '.join(map(str, wanted))}), or one such set for each pair of a "
            f"batch, got {tuple(slices.shape)}; POT's projections are the transpose of that"
        )
    return slices


def _linear_cost(clouds: Clouds, slicer: Slicer, directions: Tensor) -> tuple[Tensor, Tensor | None]:
    """SW_p^p, and the slices' weights."""
    if type(slicer).slice_weights is Slicer.slice_weights:
        return clouds._attached_mean_cost(directions), None
    costs = clouds._attached_costs(directions)
    weights = slicer.slice_weights(costs, directions, clouds)
    if weights is None:
        return costs.mean(), None
    if weights.shape != costs.shape:
        raise ValueError(
            f"{type(slicer).__name__}.slice_weights returned shape {tuple(weights.shape)}; "
            f"it must return one weight for each slice, shape {tuple(costs.shape)}"
        )
    return (weights * costs).sum(), weights.detach()


def _feature_cost(clouds: Clouds, slicer: Slicer) -> Tensor | float:
    features = slicer.features(clouds._attached_points(), clouds)
    if features is None:
        return 0.0
    if features.ndim != 2 or len(features) != sum(clouds.sizes):
        raise ValueError(
            f"{type(slicer).__name__}.features returned shape {tuple(features.shape)}; "
            f"it must return one row for each point, shape ({sum(clouds.sizes)}, features)"
        )
    return clouds.feature_costs(features.to(clouds.random.dtype)).mean()


def _may_be_out_of_range(powers: Tensor, p: float) -> bool:
    if not is_readable(powers):
        return p > 2
    # With room to spare for the gradient.
    most = torch.finfo(powers.dtype).max ** 0.7
    low, high = (powers.min().item(), powers.max().item()) if powers.ndim else (powers.item(),) * 2
    return p > 1 and not 1 / most < low <= high < most
