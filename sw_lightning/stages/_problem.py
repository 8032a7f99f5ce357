"""What a step is fitted to."""

from collections.abc import Iterable
from typing import NamedTuple

from sw_lightning._common.batch import Batch
from sw_lightning.maps import Map, Operation
from sw_lightning.stages._discrepancy import Discrepancy


class Problem(NamedTuple):
    """Rows as the earlier operations leave them, in float32 on the CPU, and the measure that compares maps.

    Attributes:
        training: The rows to learn from.
        validation: Other rows, for any choice that a step has to make. None if there are too few.
        discrepancy: It also holds the target's principal ``subspace``, which is found once, when first needed.
    """

    training: Batch
    validation: Batch | None
    discrepancy: Discrepancy

    @classmethod
    def of(cls, training: Batch, validation: Batch | None = None) -> "Problem":
        return cls(training, validation, Discrepancy(training.typical_target()))

    def after(self, operations: Iterable[Operation]) -> "Problem":
        advance = Map(operations).advance
        return Problem(advance(self.training), self.validation and advance(self.validation), self.discrepancy)
