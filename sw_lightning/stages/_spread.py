"""New rows leave a fitted map more spread out than the rows that it was fitted to. This stage mends that."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.gaussians import column_units
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._discrepancy import Discrepancy
from sw_lightning.stages._stage import Stage
from sw_lightning.stages._subspace import Subspace

_ROUNDS = 4
_LEAST_ROWS = 50
_LEAST_PARTS = 8
_MOST_BEND = 0.3
# Corrections are drawn to 0, and are 0 within this many standard errors.
_DOUBT = 1.0


class SpreadStage(Stage):
    """Rescales each row's leading components, and its rest, so that their lengths are distributed as the target's.

    Each length r becomes ``a r^b``. Those four numbers are fitted to validation rows, which earlier stages have not
    seen. A part of under 8 dimensions is left alone, since the other stages see all of it.

    Args:
        then: Builds a stage that follows. It is fitted first, and the lengths are made right after it.
    """

    name = "spread"
    scales: Tensor
    units: Tensor
    laws: Tensor

    def __init__(self, then: Callable[[], Stage] | None = None) -> None:
        super().__init__()
        self.subspace = Subspace()
        self.then = None if then is None else then()
        self.name = self.name if self.then is None else self.then.name
        for name in ("scales", "units", "laws"):
            self.register_buffer(name, torch.empty(0))

    def arguments(self) -> dict[str, Any]:
        return {"then": None if self.then is None else type(self.then).__name__}

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        target = training.unweighted().target
        self.subspace.fit(target)
        self.scales = self.subspace(target).std(0, correction=0).clamp_min(1e-12)
        self.units = column_units(target).float()
        if self.then is not None and self.then.fit(training, validation) is False:
            return False
        self.calibrate(validation)
        return self.then is not None or bool(self.laws[1:].any())

    def calibrate(self, validation: Batch | None) -> None:
        """Fit the four numbers again, to other validation rows."""
        # For the two parts: the usual log length, the change of log length there, and its slope.
        self.laws = torch.zeros(3, 2)
        if validation is None or min(len(validation.source), len(validation.target)) < _LEAST_ROWS:
            return
        source, target = validation.unweighted()[:2]
        count = len(self.scales)
        counts = torch.tensor([count, target.shape[1] - count]) >= _LEAST_PARTS
        middle, width = _middle_and_width(self._log_lengths(target)[0])
        # A rest that is only rounding has no length to speak of.
        counts &= (width > 0) & (middle > (1e-3 * (self.subspace.lift / self.units).norm()).log()).index_fill(
            0, torch.tensor(0), True
        )
        self.laws[0] = _middle_and_width(self._log_lengths(source)[0])[0]
        for _ in range(_ROUNDS):
            own_middle, own_width = _middle_and_width(self._log_lengths(self(source))[0])
            self.laws[1] += torch.where(counts, middle - own_middle, 0.0)
            bend = (1 + self.laws[2]) * width / own_width - 1
            self.laws[2] = torch.where(counts, bend.nan_to_num().clamp(-_MOST_BEND, _MOST_BEND), 0.0)
        error = (1 / len(validation.source) + 1 / len(validation.target)) ** 0.5 * torch.stack([width, torch.ones(2)])
        self.laws[1:] *= (1 - (_DOUBT * error / self.laws[1:]).square()).nan_to_num().clamp_min(0)

    def refit(self, rows: Batch) -> None:
        if self.then is not None:
            self.then.refit(rows)

    def _log_lengths(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.subspace(rows)
        inside = scores @ self.subspace.lift
        rest = rows - self.subspace.centre - inside
        squares = torch.stack([(scores / self.scales).square().sum(1), (rest / self.units).square().sum(1)], dim=1)
        return squares.clamp_min(1e-30).log() / 2, inside, rest

    def forward(self, rows: Tensor) -> Tensor:
        lengths, inside, rest = self._log_lengths(rows)
        change = (self.laws[1] + self.laws[2] * (lengths - self.laws[0])).exp() - 1
        rows = rows + change[:, :1] * inside + change[:, 1:] * rest
        return rows if self.then is None else self.then(rows)

    def inverse(self, rows: Tensor) -> Tensor:
        lengths, inside, rest = self._log_lengths(rows := rows if self.then is None else self.then.inverse(rows))
        change = (-(self.laws[1] + self.laws[2] * (lengths - self.laws[0])) / (1 + self.laws[2])).exp() - 1
        return rows + change[:, :1] * inside + change[:, 1:] * rest


def _middle_and_width(values: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the standard deviation of each column, with its outer twentieths drawn in."""
    bounded = values.clamp(*values.quantile(torch.tensor([0.05, 0.95]), dim=0))
    return bounded.mean(0), bounded.std(0)


def discrepancy_after_spread(training: Batch) -> Callable[[Batch], float]:
    """The ``Discrepancy`` that validation rows would have after a ``SpreadStage``.

    An earlier stage is judged by this, so that it is not blamed for a fault that is mended later.
    For the same reason it overlooks columns with ties, which a ``ColumnStage`` restores.
    """
    discrepancy = Discrepancy(training.typical_target(), ties=False)
    spread = SpreadStage()
    spread.fit(training, None)

    def measure(rows: Batch) -> float:
        if not rows.source.isfinite().all():
            return math.inf
        spread.calibrate(rows := rows.each(lambda part: part.cpu().float()))
        return discrepancy(spread.advance(rows))

    return measure
