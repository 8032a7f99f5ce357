"""A data-set distance to a fixed target, as a function of the source's positions."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import Array, choose
from sw_lightning.labelled._distance import METHODS, check_feasible, squared_samples
from sw_lightning.labelled._otdd import match_classes
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.labelled._sliced import SLICED_METHODS, Slicing

OwnDistance = Callable[[Tensor, Tensor, Tensor, Tensor, torch.Generator], Tensor]
"""A rooted distance, called with points, their class numbers, the target, its class numbers and a generator."""

# OTDD^2 counts a particle's error twice, once as a feature and once in its class, so this step lands on the target.
_OTDD_STEP = 0.25


class DatasetObjective:
    """The square F of ``dataset_distance``, for descending on it. The classes are grouped once, not at every call.

    Args:
        source: Shape (n, d), or images.
        source_labels: One label of any kind for each row.
        target: Shape (m, d). Without it, only the source can be read.
        target_labels: Likewise.
        distance: A method of ``dataset_distance``, or an ``OwnDistance``.
        options: ``num_slices``, ``projection``, ``reduced_dim`` or ``moment_rates``, as for ``dataset_distance``.

    Attributes:
        start: The source's points, in their own shape.
        labels: The source's labels, as plain values.
    """

    def __init__(
        self,
        source: Array,
        source_labels: Array,
        target: Array | None,
        target_labels: Array | None,
        distance: str | OwnDistance = "swb1dg",
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._distance = distance if callable(distance) else choose("distance", distance, METHODS)
        self._slicing = Slicing(**options or {})
        self._source = LabelledSet(source, source_labels, ("source", "source_labels"))
        given = () if target_labels is None else target_labels
        self._target = None if target is None else LabelledSet(target, given, ("target", "target_labels"))
        if self._target is not None:
            sets = comparable([self._source, self._target])
            if isinstance(self._distance, str):
                check_feasible(sets, self._distance, self._slicing)
        self.start = self._source.points.detach().cpu().reshape(-1, *self._source.row_shape)
        self.labels = self._source.labels()

    @property
    def target_points(self) -> Tensor:
        """Shape (m, d)."""
        return self._given_target().points.detach()

    def _given_target(self) -> LabelledSet:
        if self._target is None:
            raise ValueError("this flow has no target; pass target and target_labels, to load_from_checkpoint too")
        return self._target

    def squared(self, points: Tensor, target_points: Tensor, generator: torch.Generator, parts: int = 1) -> Tensor:
        """F for the source's classes at ``points`` (n, d), estimated from one of ``parts`` shares of the slices."""
        source = self._source.moved_to(points)
        target = self._given_target().moved_to(target_points)
        if callable(self._distance):
            x, y = (one.points.view(-1, *one.row_shape) for one in (source, target))
            return self._distance(x, source.codes, y, target.codes, generator).square()
        slicing = replace(self._slicing, num_slices=-(-self._slicing.num_slices // parts))
        return squared_samples([source, target], self._distance, slicing, generator).mean()

    def largest_step(self) -> float:
        """The longest useful step along ``n grad F``, which few slices in many dimensions limit."""
        if self._distance in METHODS and self._distance not in SLICED_METHODS:
            return _OTDD_STEP
        # Features carry 1/2 of a slice's squared length, or 1/(K + 1) beside K moments.
        parts = len(self._slicing.moment_rates) + 1 if self._distance == "sotdd" else 2
        dim = self._source.points.shape[1]
        slices = self._slicing.num_slices
        return parts / 2 * dim * slices / (slices + dim - 1)

    def matched_labels(self, points: Tensor, max_per_class: int | None = None) -> list[Hashable]:
        """A target label for each of ``points``, with the classes paired by ``match_classes``."""
        target = self._given_target()
        own = np.array(self.labels, object)
        theirs = np.array(target.labels(), object)
        match = match_classes(points, own, target.points.cpu(), theirs, max_per_class=max_per_class)
        return [match.labels[label] for label in self.labels]
