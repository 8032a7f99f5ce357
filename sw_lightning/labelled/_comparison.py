"""The floor and the p-value of a labelled distance, and which classes differ."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, check_count, choose
from sw_lightning._common.numerics import unit
from sw_lightning._common.random import derived_generator
from sw_lightning.labelled._distance import METHODS, check_feasible, sampled, squared_samples
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.labelled._sliced import SLICED_METHODS, Slicing
from sw_lightning.loss import sliced_wasserstein

_TESTED_SLICES = 100
_FLOOR_DIVISIONS = 4
_CLASS_SLICES = 200
_QUANTILES = 16


class ClassDifference(NamedTuple):
    """How a class of the first set differs from its counterpart in the second.

    Attributes:
        label: The class's label in the first set.
        counterpart: The second set's class of the same label or, where the sets use other labels, its match.
        excess: SW_2 between the two, less that between a random division of their rows.
        share: The class's share of the first set.
        other_share: The counterpart's share of the second.
    """

    label: Hashable
    counterpart: Hashable
    excess: float
    share: float
    other_share: float


class LabelledComparison(NamedTuple):
    """The result of ``compare_labelled``.

    Attributes:
        distance: ``dataset_distance`` (rooted).
        floor: Its mean between random divisions of the pooled rows, at the same two sizes.
        p_value: The chance of so large a distance, were both drawn from one distribution. It is at least 1 /
            (permutations + 1).
        classes: The classes that have a counterpart, the most different first.
        nearest: For each label of the first set, the label of the second set's nearest class in SW_2.
        nearest_back: The same from the second set to the first.
    """

    distance: float
    floor: float
    p_value: float
    classes: list[ClassDifference]
    nearest: dict[Hashable, Hashable]
    nearest_back: dict[Hashable, Hashable]

    @property
    def excess(self) -> float:
        """``distance - floor``, which is near 0 for equal distributions at any sizes. It may be negative."""
        return self.distance - self.floor


def compare_labelled(
    x1: Array,
    labels1: Array,
    x2: Array,
    labels2: Array,
    *,
    method: str = "swb1dg",
    permutations: int = 99,
    max_samples: int | None = None,
    seed: int = 0,
    **slicing: Any,
) -> LabelledComparison:
    """``dataset_distance``, with the floor and the p-value from dividing the pooled rows at random, labels and all.

    Every division recomputes the class terms, so the test uses at most 100 of the slices. Rows are pooled by label if
    the sets share most of their labels, and then the test is exact. Otherwise classes are first paired by their
    distances, and the test is approximate.

    Args:
        x1: Shape (n, d), or images.
        labels1: One label of any kind for each row.
        x2: Shape (m, d).
        labels2: Likewise.
        method: As for ``dataset_distance``.
        permutations: The number of random divisions.
        max_samples: Use at most this many random rows of each set.
        seed: Chooses the slices and the divisions.
        slicing: ``num_slices``, ``projection``, ``reduced_dim`` or ``moment_rates``, as for ``dataset_distance``.
    """
    check_count("permutations", permutations)
    method = choose("method", method, METHODS)
    whole = Slicing(**slicing)
    sets = comparable([LabelledSet(x1, labels1, ("x1", "labels1")), LabelledSet(x2, labels2, ("x2", "labels2"))])
    first, second = (one if max_samples is None else sampled(one, max_samples, seed) for one in sets)
    check_feasible([first, second], method, whole)
    costs = _class_costs(first, second, seed)
    partners = _partners(first, second, costs)
    points = torch.cat([first.points, second.points]).detach()
    n = len(first.points)
    own_codes = [partners.get(code, len(second.names) + code) for code in first.codes.tolist()]
    codes = torch.cat([torch.tensor(own_codes), second.codes.cpu()])
    few = Slicing(**{**slicing, "num_slices": min(whole.num_slices, _TESTED_SLICES)})

    def distance(division: int, chosen: Slicing) -> float:
        rows = (
            torch.randperm(len(points), generator=derived_generator(seed, division))
            if division
            else torch.arange(len(points))
        )
        halves = [LabelledSet(points[part].view(-1, *first.row_shape), codes[part]) for part in (rows[:n], rows[n:])]
        return squared_samples(halves, method, chosen, torch.Generator().manual_seed(seed)).mean().sqrt().item()

    tested = [distance(division, few) for division in range(permutations + 1)]
    again = method in SLICED_METHODS and few != whole
    value, *floors = [distance(division, whole) for division in range(_FLOOR_DIVISIONS + 1)] if again else tested
    return LabelledComparison(
        value,
        sum(floors) / len(floors),
        sum(other >= tested[0] * (1 - 1e-6) for other in tested) / len(tested),
        sorted((_difference(first, second, *pair, seed) for pair in partners.items()), key=lambda one: -one.excess),
        {name: second.names[code] for name, code in zip(first.names, costs.argmin(1).tolist(), strict=True)},
        {name: first.names[code] for name, code in zip(second.names, costs.argmin(0).tolist(), strict=True)},
    )


def _directions(like: Tensor, seed: int) -> Tensor:
    return unit(torch.randn(_CLASS_SLICES, like.shape[1], generator=derived_generator(seed, "classes"))).to(like)


def _class_costs(first: LabelledSet, second: LabelledSet, seed: int) -> Tensor:
    """Close to SW_2 between each two classes: the distance between their quantiles along shared slices."""
    levels = (torch.arange(_QUANTILES) + 0.5) / _QUANTILES
    directions = _directions(first.points, seed)

    def quantiles(one: LabelledSet) -> Tensor:
        parts = (directions @ one.points.detach().T)[:, one.order].split(one.sizes, dim=1)
        return torch.stack([part.sort().values[:, (levels * part.shape[1]).long()].flatten() for part in parts]).cpu()

    return torch.cdist(quantiles(first), quantiles(second))


def _partners(first: LabelledSet, second: LabelledSet, costs: Tensor) -> dict[int, int]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    codes = {name: code for code, name in enumerate(second.names)}
    by_name = {code: codes[name] for code, name in enumerate(first.names) if name in codes}
    if 2 * len(by_name) > min(costs.shape):
        return by_name
    return dict(zip(*(side.tolist() for side in linear_sum_assignment(costs.square().numpy())), strict=True))


def _difference(first: LabelledSet, second: LabelledSet, own: int, other: int, seed: int) -> ClassDifference:
    x, y = (one.points.detach()[one.order[one.classes == code]] for one, code in ((first, own), (second, other)))
    mixed = torch.cat([x, y])[torch.randperm(len(x) + len(y), generator=derived_generator(seed, "class floor"))]
    directions = _directions(x, seed)
    apart, floor = (
        sliced_wasserstein(a, b, directions=directions, root=True).item()
        for a, b in ((x, y), (mixed[: len(x)], mixed[len(x) :]))
    )
    return ClassDifference(
        first.names[own], second.names[other], apart - floor, len(x) / len(first.points), len(y) / len(second.points)
    )
