"""Which class of one data set corresponds to which class of another."""

from collections.abc import Hashable
from typing import NamedTuple

from sw_lightning._common.checks import Array, check_count
from sw_lightning.labelled._otdd import exact_class_costs
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.transport import optimal_plan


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
