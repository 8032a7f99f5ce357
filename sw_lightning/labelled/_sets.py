"""A labelled data set, with its rows grouped by class and never copied."""

from collections.abc import Callable, Hashable, Sequence
from copy import copy
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, as_tensor, encode_labels


class LabelledSet:
    """Classes are ordered by size, so that classes of one size can be handled as one batch.

    Attributes:
        points: Shape (n, d), in the user's order.
        row_shape: The shape of one row as it was given.
        names: Each class's label.
        sizes: Each class's number of rows.
        order: The rows, class after class.
        classes: The class number of each place in ``order``.
    """

    def __init__(self, points: Array, labels: Array, names: tuple[str, str] = ("x", "labels")) -> None:
        self.row_shape = tuple(as_tensor(points).shape[1:])
        self.points = as_points(names[0], points)
        codes, found = encode_labels(names[1], labels, len(self.points))
        _check_classes(names[1], found, len(self.points))
        sizes, by_size = codes.bincount().sort(stable=True)
        self.names = [found[code] for code in by_size.tolist()]
        self.sizes = sizes.tolist()
        self.classes, self.order = by_size.argsort()[codes].to(self.points.device).sort(stable=True)

    def moved_to(self, points: Tensor) -> Self:
        """The same classes at other positions."""
        moved = copy(self)
        moved.points = points
        moved.classes = self.classes.to(points.device)
        moved.order = self.order.to(points.device)
        return moved

    @property
    def codes(self) -> Tensor:
        """Each row's class number, in the user's order."""
        return self.classes[self.order.argsort()]

    def rows_of(self, names: Sequence[Hashable]) -> Tensor:
        codes = self.codes
        return torch.isin(codes, codes.new_tensor([self.names.index(name) for name in names])).nonzero()[:, 0]

    def labels(self) -> list[Hashable]:
        return [self.names[code] for code in self.codes.tolist()]

    def per_class(self, summarise: Callable[[Tensor], Tensor], grouped: Tensor) -> Tensor:
        """Apply ``summarise`` to batches of shape (rows, classes, size) cut from ``grouped``, shape (rows, n)."""
        runs = [(len(list(alike)), size) for size, alike in groupby(self.sizes)]
        parts = grouped.split([count * size for count, size in runs], dim=1)
        return torch.cat([summarise(part.unflatten(1, run)) for part, run in zip(parts, runs, strict=True)], dim=1)


def _check_classes(name: str, labels: Sequence[Hashable], rows: int, few: int = 20) -> None:
    """Measurements seldom repeat. Nor do the labels of a set with one row a class, but those count upwards."""
    if len(labels) <= few or 3 * len(labels) <= rows:
        return
    try:
        numbers = np.array(labels, float)
    except (ValueError, TypeError):
        return
    if (numbers % 1).any() or np.ptp(numbers) > 10 * len(labels):
        raise ValueError(
            f"{name} has {len(labels):,} different numbers in {rows:,} rows, such as {labels[0]}, so they are no "
            "classes; cut them into a few bins, or give the column of classes"
        )


def comparable(sets: Sequence[LabelledSet]) -> list[LabelledSet]:
    """Check that the sets can be compared, and bring them to one dtype."""
    first = sets[0].points
    for index, other in enumerate(sets[1:], 2):
        if other.points.shape[1] != first.shape[1]:
            raise ValueError(
                f"set 1 has rows of shape {sets[0].row_shape} and set {index} of shape {other.row_shape}; "
                "all need the same number of features, so resize the images or use one encoder"
            )
        if other.points.device != first.device:
            raise ValueError(f"set 1 is on {first.device} and set {index} on {other.points.device}; use one device")
    dtype = torch.float64 if any(one.points.dtype == torch.float64 for one in sets) else torch.float32
    return [one.moved_to(one.points.to(dtype)) for one in sets]


class Labelled(NamedTuple):
    """float32 rows, and one label for each. Images have shape (N, C, H, W) and values from 0 to 1."""

    points: Tensor
    labels: np.ndarray
