"""How validation rows choose a network's weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from sw_lightning._common.batch import Batch
from sw_lightning._common.random import derived_generator
from sw_lightning.loss import sliced_wasserstein
from sw_lightning.maps import Body
from sw_lightning.stages import Discrepancy


def sliced_distance(rows: Batch, body: Body, discrepancy: Discrepancy) -> float:
    x, y = (
        body.conditions.beside(body.seen(body.standard(cloud, 1)), context)
        for cloud, context in zip(rows[:2], rows[4:], strict=True)
    )
    weights: dict[str, Any] = {"x_weights": rows.source_weights, "y_weights": rows.target_weights}
    return sliced_wasserstein(
        x, y, num_slices=500, root=True, generator=derived_generator("validation"), **weights
    ).item()


def by_discrepancy(rows: Batch, body: Body, discrepancy: Discrepancy) -> float:
    return discrepancy(rows, ties=False)


@dataclass(frozen=True)
class Stopping:
    """How validation rows choose a network's weights. They are scored every 100 steps, and after the last.

    Attributes:
        measure: Scores a ``Batch`` of outputs, given the network's operation and a ``Discrepancy``. Scores are
            positive, and lower is better. By default it is SW2 (rooted).
        logged_as: The score's key in the logs.
        tolerance: The share by which later weights may be behind the best. They have learned what the score cannot see.
        least_gain: The share by which they must beat the start, which the best of many noisy scores would by chance.
        patience: Where no number of steps is given, estimators stop after this many scores with no gain.
    """

    measure: Callable[[Batch, Body, Discrepancy], float] = sliced_distance
    logged_as: str = "val_sw2"
    tolerance: float = 0.02
    least_gain: float = 0.05
    patience: int | None = None
