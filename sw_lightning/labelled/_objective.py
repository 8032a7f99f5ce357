"""A data-set distance to a fixed target, as a function of the source's positions."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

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


class _Part(NamedTuple):
    """Classes of the source and the target that are matched only with each other, and their rows."""

    sets: list[LabelledSet]
    rows: list[Tensor]
    weight: float


class DatasetObjective:
    """The square F of ``dataset_distance``, for descending on it. The classes are grouped once, not at every call.

    Args:
        source: Shape (n, d), or images.
        source_labels: One label of any kind for each row.
        target: Shape (m, d). Without it, only the source can be read.
        target_labels: Likewise.
        distance: A method of ``dataset_distance``, or an ``OwnDistance``.
        options: ``slicer``, ``num_slices``, ``projection``, ``reduced_dim`` or ``moment_rates``. See
            ``dataset_distance``.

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
                self._slicing = self._slicing.for_target(self._target)
        self.start = self._source.points.detach().cpu().reshape(-1, *self._source.row_shape)
        self.labels = self._source.labels()
        self.slicer = self._slicing.slicer
        self.pair_by_name(False)

    def pair_by_name(self, wanted: bool) -> None:
        """Whether a class that both sets name goes to its namesake. The distance alone pairs the others."""
        self._parts: list[_Part] = []
        self._shared: list[Hashable] = []
        if not wanted or self._target is None:
            return
        sets = self._source, self._target
        self._shared = [name for name in sets[0].names if name in sets[1].names]
        groups = [([name], [name]) for name in self._shared]
        own, theirs = ([name for name in one.names if name not in self._shared] for one in sets)
        if own and groups:
            groups.append((own, theirs or sets[1].names))
        for names in groups:
            rows = [one.rows_of(chosen) for one, chosen in zip(sets, names, strict=True)]
            parts = [LabelledSet(one.points[own], one.codes[own]) for one, own in zip(sets, rows, strict=True)]
            self._parts.append(_Part(parts, rows, len(names[0]) / len(sets[0].names)))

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
            return self._distance(x, source.codes, y, self._target_codes(target), generator).square()
        slicing = replace(self._slicing, num_slices=-(-self._slicing.num_slices // parts))
        if not self._parts:
            return squared_samples([source, target], self._distance, slicing, generator).mean()
        total = points.new_zeros(())
        for sets, rows, weight in self._parts:
            clouds = zip(sets, (points, target_points), rows, strict=True)
            pair = [one.moved_to(cloud[own.to(cloud.device)]) for one, cloud, own in clouds]
            total = total + weight * squared_samples(pair, self._distance, slicing, generator).mean()
        return total

    def _target_codes(self, target: LabelledSet) -> Tensor:
        """A name that both sets have gets the source's number, and the others get the lowest that are left."""
        numbers = {name: self._source.names.index(name) for name in self._shared}
        free = (number for number in count() if number not in numbers.values())
        table = [numbers[name] if name in numbers else next(free) for name in target.names]
        return torch.tensor(table, device=target.classes.device)[target.codes]

    def largest_step(self) -> float:
        """The longest useful step along ``n grad F``, which few slices in many dimensions limit."""
        if self._distance in METHODS and self._distance not in SLICED_METHODS:
            return _OTDD_STEP
        # Features carry 1/2 of a slice's squared length, or 1/(K + 1) beside K moments.
        parts = len(self._slicing.moment_rates) + 1 if self._distance == "sotdd" else 2
        dim = self._source.points.shape[1]
        if (axes := self._slicing.axes) is not None:  # its directions crowd along the longest of these
            sizes = torch.linalg.svdvals(axes.cpu()).square()
            dim = max(1, int(sizes.sum() / sizes[0]))
        slices = self._slicing.num_slices
        return parts / 2 * dim * slices / (slices + dim - 1)

    def matched_labels(self, points: Tensor, max_per_class: int | None = None) -> list[Hashable]:
        """A target label for each of ``points``, by name, or else as ``match_classes`` pairs them."""
        target = self._given_target()
        labels = {name: name for name in self._shared}
        own = np.array(self.labels, object)
        theirs = np.array(target.labels(), object)
        ours_left, theirs_left = (np.array([name not in labels for name in side]) for side in (own, theirs))
        if ours_left.any():
            theirs_left |= not theirs_left.any()
            sides = points[ours_left], own[ours_left], target.points.cpu()[theirs_left], theirs[theirs_left]
            labels |= match_classes(*sides, max_per_class=max_per_class).labels
        return [labels[label] for label in self.labels]
