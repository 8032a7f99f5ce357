"""The loss of clouds that one process holds: a pair, or a batch of pairs."""

from typing import NoReturn

import torch
from torch import Tensor

from sw_lightning._checks import Array, as_tensor, check_clouds, normalised_weights, working_dtype
from sw_lightning._numerics import tame_padding
from sw_lightning.loss._evaluation import evaluate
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
) -> Clouds:
    x, y = as_tensor(x), as_tensor(y)
    check_clouds(x, y, batches=True)
    batch, dtype = x.ndim > 2 or y.ndim > 2, working_dtype(x, y)
    a = normalised_weights("x_weights", x_weights, x.shape[-2], x.device, batch)
    b = normalised_weights("y_weights", y_weights, y.shape[-2], y.device, batch)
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


def evaluate_any(clouds: Clouds, slicer: Slicer, num_slices: int, root: bool, directions: Array | None) -> LossRecord:
    """``evaluate``, for a batch too. A slicer that turns out to read the data is given one pair at a time."""
    if not isinstance(clouds, _Batch):
        return evaluate(clouds, slicer, num_slices, root, directions)
    try:
        record = evaluate(clouds, slicer, num_slices, root, directions)
    except _ReadsData:
        records = [evaluate(pair, slicer, num_slices, root, directions) for pair in clouds.pairs()]
        values = torch.stack([record.value for record in records])
        record = records[-1]._replace(x=clouds._local[0], y=clouds._local[1], value=values)
    return LossRecord(*record[:6], record.value.view(clouds.shape), *record[7:])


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
