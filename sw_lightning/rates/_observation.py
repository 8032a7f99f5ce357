"""What the pieces of a controller are told of an update."""

import math
from dataclasses import dataclass

from sw_lightning.loss import LossRecord


@dataclass(frozen=True)
class Observation:
    """What is known of an update that is about to be made.

    Attributes:
        step: The number of updates before it.
        total_steps: The run's length, or infinity if that is not known.
        record: What the SW loss saw, if there is one.
        loss: The value that is being descended, if the owner has read it.
        descent: How fast the update lowers that value for each unit of rate. For plain SGD it is ``|gradient|^2``.
    """

    step: int
    total_steps: float = math.inf
    record: LossRecord | None = None
    loss: float | None = None
    descent: float | None = None
