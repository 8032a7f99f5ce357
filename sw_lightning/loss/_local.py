"""The loss of clouds that one process holds: a pair, or a batch of pairs."""

from dataclasses import replace
from typing import NoReturn

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_tensor, check_clouds, normalised_weights, working_dtype
from sw_lightning._common.numerics import tame_padding
from sw_lightning.loss._evaluation import evaluate
from sw_lightning.loss._objectives import PLAIN, Objective
from sw_lightning.loss._record import LossRecord
from sw_lightning.slicers import Clouds, Slicer
from sw_lightning.transport import Matching, largest_slice_gap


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
    x, y = as_tensor(x), as_tensor(y)
    check_clouds(x, y, batches=True)
    batch, dtype = x.ndim > 2 or y.ndim > 2, working_dtype(x, y)
    a = normalised_weights("x_weights", x_weights, x.shape[-2], x.device, batch)
    b = normalised_weights("y_weights", y_weights, y.shape[-2], y.device, batch)
    objective.check_rows("x", x, a)
    if objective.law is None:
        objective.check_rows("y", y, b)
    if x.dtype != dtype or y.dtype != dtype:
        x, y = x.to(dtype), y.to(dtype)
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
