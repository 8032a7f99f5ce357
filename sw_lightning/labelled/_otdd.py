"""Exact transport between labelled sets (Alvarez-Melis and Fusi, 2020), and the pairing of their classes."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, check_count, check_exact_size
from sw_lightning._common.numerics import squared_distances, widest_float
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.transport import covariance_factor, gaussian_cost, optimal_plan

_MOST_CLASS_PAIRS = 250_000


def check_otdd_size(first: LabelledSet, second: LabelledSet) -> None:
    check_exact_size(len(first.points), len(second.points), "use a sample of each set, or the method 'swb1dg'")
    check_class_pairs(first, second)


def check_class_pairs(first: LabelledSet, second: LabelledSet) -> None:
    if len(first.sizes) * len(second.sizes) > _MOST_CLASS_PAIRS:
        raise ValueError(
            f"{len(first.sizes):,} by {len(second.sizes):,} classes are past the limit of {_MOST_CLASS_PAIRS:,} "
            "pairs for exact transport; check that the labels are classes, or keep to a sliced distance"
        )


def squared_otdd(first: LabelledSet, second: LabelledSet, gaussian: bool) -> Tensor:
    x = first.points[first.order]
    y = second.points[second.order]
    costs = squared_distances(x, y)
    label_costs = (_gaussian_costs if gaussian else _exact_costs)(x.split(first.sizes), y.split(second.sizes), costs)
    for block, row in zip(costs.split(first.sizes), label_costs.detach().cpu(), strict=True):
        block += row[second.classes.cpu()]
    rows, columns, masses = plan = optimal_plan(costs)
    label_part = label_costs[first.classes[rows], second.classes[columns]] @ masses.to(label_costs)
    return plan.cost(x, y) + label_part.to(x.dtype)


Classes = tuple[Tensor, ...]


def _table(cost: Callable[[int, int], Tensor], xs: Classes, ys: Classes) -> Tensor:
    return torch.stack([cost(i, j) for i in range(len(xs)) for j in range(len(ys))]).view(len(xs), len(ys))


def _exact_costs(xs: Classes, ys: Classes, costs: Tensor) -> Tensor:
    blocks = [rows.split([len(y) for y in ys], dim=1) for rows in costs.split([len(x) for x in xs])]
    return _table(lambda i, j: optimal_plan(blocks[i][j]).cost(xs[i], ys[j]), xs, ys)


def _gaussian_costs(xs: Classes, ys: Classes, costs: Tensor) -> Tensor:
    def moments(points: Tensor) -> tuple[Tensor, Tensor]:
        points = points.to(widest_float(points.device))
        # The bound of Gelbrich (1990) holds for the rows' own covariance, whose divisor is n.
        return points.mean(0), covariance_factor(points) * (1 - 1 / len(points)) ** 0.5

    left = [moments(x) for x in xs]
    right = [moments(y) for y in ys]
    return _table(lambda i, j: gaussian_cost(*left[i], *right[j]), xs, ys)


def exact_class_costs(first: LabelledSet, second: LabelledSet, most_rows: int | None) -> Tensor:
    """Exact W_2^2 between each class of one set and each class of the other, from evenly spaced rows of large ones."""
    xs, ys = (
        tuple(
            rows[:: -(-len(rows) // (most_rows or len(rows)))]
            for rows in one.points.detach()[one.order].split(one.sizes)
        )
        for one in (first, second)
    )
    check_class_pairs(first, second)
    check_exact_size(max(map(len, xs)), max(map(len, ys)), "give max_per_class")
    return _table(lambda i, j: optimal_plan(squared_distances(xs[i], ys[j])).cost(xs[i], ys[j]), xs, ys)


class ClassMatch(NamedTuple):
    """The result of ``match_classes``.

    Attributes:
        labels: For each label of the first set, a label of the second.
        wow: The Wasserstein-over-Wasserstein distance (rooted): W_2 between the two collections of classes, each
            class having equal weight, with W_2 between classes as the ground distance.
    """

    labels: dict[Hashable, Hashable]
    wow: float


def match_classes(
    x1: Array, labels1: Array, x2: Array, labels2: Array, *, max_per_class: int | None = None
) -> ClassMatch:
    """Pair the classes one to one, at the least total exact W_2^2. Classes left over take their nearest.

    Arguments are as for ``dataset_distance``. ``max_per_class`` uses at most that many rows of each class.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    if max_per_class is not None:
        check_count("max_per_class", max_per_class)
    first, second = comparable(
        [LabelledSet(x1, labels1, ("x1", "labels1")), LabelledSet(x2, labels2, ("x2", "labels2"))]
    )
    costs = exact_class_costs(first, second, max_per_class).cpu().double()
    partners = costs.argmin(1).numpy()
    paired, chosen = linear_sum_assignment(costs.numpy())
    partners[paired] = chosen
    rows, columns, masses = optimal_plan(costs)
    labels = {name: second.names[partner] for name, partner in zip(first.names, partners, strict=True)}
    return ClassMatch(labels, (masses @ costs[rows, columns]).sqrt().item())
