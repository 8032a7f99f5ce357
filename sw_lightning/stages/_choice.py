"""A stage that validation rows choose among several."""

from collections.abc import Callable, Sequence

from torch import Tensor

from sw_lightning.stages._batch import Batch
from sw_lightning.stages._chain import Chain, Stage
from sw_lightning.stages._discrepancy import Discrepancy

Candidate = Callable[[], Stage] | None


class BestOf(Stage):
    """Fits each candidate, and keeps the one with the least ``Discrepancy`` on the validation rows.

    Args:
        candidates: Functions that each build a stage, the most trusted first. None stands for doing nothing.
        margin: The share by which a candidate must beat the best of the earlier ones.
    """

    def __init__(self, candidates: Sequence[Candidate], margin: float = 0.15) -> None:
        super().__init__()
        self._candidates, self._margin = list(candidates), margin
        self.choice = Chain(make() for make in candidates if make is not None)

    @property
    def name(self) -> str:  # type: ignore[override]
        return next(iter(self.choice), self.choice.stages[0]).name  # type: ignore[return-value]

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        makers = [make for make in self._candidates if make is not None]
        discrepancy, best, least = Discrepancy(training.typical_target()), None, None
        for make in self._candidates:
            stage = None if make is None else make()
            if stage is not None and stage.fit(training, validation) is False:
                continue
            score = discrepancy(validation if stage is None else stage.advance(validation)) if validation else 1.0
            if least is None or score < (1 - self._margin) * least:
                best, least, chosen = stage, score, make
            if validation is None:
                break
        self.choice = Chain(best if best is not None and make is chosen else make() for make in makers)
        self.choice.in_use = [stage is best for stage in self.choice.stages]
        return best is not None

    def refit(self, rows: Batch) -> None:
        self.choice.refit(rows)

    def forward(self, rows: Tensor) -> Tensor:
        return self.choice(rows)

    def inverse(self, rows: Tensor) -> Tensor:
        return self.choice.inverse(rows)
