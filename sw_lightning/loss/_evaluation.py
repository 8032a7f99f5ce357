"""From this process's clouds and a slicer to the loss."""

from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_tensor, check_clouds, normalised_weights, working_dtype
from sw_lightning._common.numerics import full_precision, is_readable, safe_power, tame_padding
from sw_lightning.loss._objectives import PLAIN, GreatCircles, Objective
from sw_lightning.loss._record import LossRecord
from sw_lightning.slicers import Clouds, Slicer
from sw_lightning.transport import Matching, largest_slice_gap


def evaluate(
    clouds: Clouds, slicer: Slicer, num_slices: int, root: bool, directions: Array | None, objective: Objective = PLAIN
) -> LossRecord:
    clouds._objective = None if objective.is_plain else objective
    with full_precision(clouds.random.device):
        if directions is None:
            directions = (
                slicer.circles(clouds, num_slices)
                if isinstance(slicer, GreatCircles)
                else _choose_directions(clouds, slicer, num_slices)
            )
        slices = checked_slices(directions, clouds, objective)
        value, weights = _linear_cost(clouds, slicer, slices)
        has_features = slicer.has_features
        unit = None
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


def is_batch(x: Array, y: Array) -> bool:
    return as_tensor(x).ndim > 2 or as_tensor(y).ndim > 2


def local_clouds(
    x: Array,
    y: Array,
    x_weights: Array | None,
    y_weights: Array | None,
    p: float,
    portable: bool,
    generator: torch.Generator | None,
    objective: Objective = PLAIN,
) -> Clouds:
    x = as_tensor(x)
    y = as_tensor(y)
    check_clouds(x, y, batches=True)
    batch = x.ndim > 2 or y.ndim > 2
    dtype = working_dtype(x, y)
    a = normalised_weights("x_weights", x_weights, x.shape[-2], x.device, batch)
    b = normalised_weights("y_weights", y_weights, y.shape[-2], y.device, batch)
    objective.check_rows("x", x, a)
    if objective.law is None:
        objective.check_rows("y", y, b)
    if x.dtype != dtype or y.dtype != dtype:
        x = x.to(dtype)
        y = y.to(dtype)
    if not batch:
        return Clouds(tame_padding(x, a), tame_padding(y, b), Matching(p, a, b, portable), generator)
    leading = [x.shape[:-2], y.shape[:-2], *(weights.shape[:-1] for weights in (a, b) if weights is not None)]
    try:
        shape = torch.broadcast_shapes(*leading)
    except RuntimeError as error:
        raise ValueError(
            f"the clouds and weights have the batch shapes {[tuple(one) for one in leading]}, which do not broadcast; "
            "give x as (..., n, d), y as (..., m, d), and weights as (..., n) and (..., m)"
        ) from error
    x, y = (cloud.expand(*shape, -1, -1).flatten(0, -3) for cloud in (x, y))
    a, b = (None if weights is None else weights.expand(*shape, -1).flatten(0, -2) for weights in (a, b))
    return _Batch(tame_padding(x, a), tame_padding(y, b), Matching(p, a, b, portable), generator, shape)


def evaluate_any(
    clouds: Clouds, slicer: Slicer, num_slices: int, root: bool, directions: Array | None, objective: Objective = PLAIN
) -> LossRecord:
    """``evaluate``, for a batch too. A slicer that turns out to read the data is given one pair at a time."""
    if not isinstance(clouds, _Batch):
        return evaluate(clouds, slicer, num_slices, root, directions, objective)
    own = None if directions is None else _for_each_pair(as_tensor(directions), clouds.shape, 2 + objective.spherical)
    try:
        given = (directions, objective) if own is None else (own.transpose(0, 1), replace(objective, per_pair=True))
        record = evaluate(clouds, slicer, num_slices, root, *given)
    except _ReadsData:
        records = [
            evaluate(pair, slicer, num_slices, root, directions if own is None else own[index], objective)
            for index, pair in enumerate(clouds.pairs())
        ]
        values = torch.stack([record.value for record in records])
        record = records[-1]._replace(x=clouds._local[0], y=clouds._local[1], value=values)
    return LossRecord(*record[:6], record.value.view(clouds.shape), *record[7:])


def _for_each_pair(directions: Tensor, shape: torch.Size, ndim: int) -> Tensor | None:
    """One set of ``ndim`` dimensions for each pair, or None if the pairs share theirs."""
    if directions.ndim <= ndim:
        return None
    try:
        return directions.expand(*shape, *directions.shape[-ndim:]).flatten(0, len(shape) - 1)
    except RuntimeError as error:
        raise ValueError(
            f"directions has shape {tuple(directions.shape)}, and the clouds the batch shape {tuple(shape)}; "
            "give one set of directions for all pairs, or one for each"
        ) from error


class _ReadsData(Exception):
    pass


class _Batch(Clouds):
    """Pairs that share their directions."""

    def __init__(
        self, x: Tensor, y: Tensor, matching: Matching, generator: torch.Generator | None, shape: torch.Size
    ) -> None:
        super().__init__(x, y, matching, generator)
        self.shape = shape

    def pairs(self) -> list[Clouds]:
        return [
            Clouds(x, y, self._matching.of_pairs(index), self.random.generator)
            for index, (x, y) in enumerate(zip(*self._local, strict=True))
        ]

    def _largest_gap(self, directions: Tensor) -> Tensor:
        return largest_slice_gap(*self._local, directions, self._matching)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _ReadsData

    _whole = _rows = _costs = _attached_points = _weights = _refuse
