"""Holding the SW term's gradient at a stated ratio to that of the other terms.

This is an experiment, and no part of the package, since one ratio did not carry over to all projects.
"""

import math
from collections.abc import Sequence
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from sw_lightning.callbacks import ESSFCallback
from sw_lightning.callbacks import _readouts as readouts
from sw_lightning.callbacks import _verdict as verdict
from sw_lightning.callbacks._strategies import Strategy
from sw_lightning.callbacks._terms import Term
from sw_lightning.callbacks._watch import Watch
from sw_lightning.loss import LossRecord, SlicedWassersteinLoss
from sw_lightning.slicers import Slicer

_FIRST_STEPS, _GAP, _SMOOTHING, _LEAST_SHARE = 5, 10, 0.7, 0.2


class Balance(Strategy):
    """It measures both gradients every tenth batch. Our own losses are weighted in between with no tracing."""

    watches_every_step = True

    def __init__(
        self, watch: Watch, trainer: Trainer, ratio: float, followed: Slicer | None, saved: Sequence[dict[str, Any]]
    ) -> None:
        super().__init__(watch, trainer, ())
        self._ratio, self._followed, self._must_trace = ratio, followed, True
        self._state: dict[str, float] = dict(saved[0]) if saved and "log_weight" in saved[0] else {}
        self._is_due, watch.looks_rarely = True, True

    @property
    def applied(self) -> float:  # type: ignore[override]
        if not self._state:
            return 1.0
        # At its floor the term's gradient is mostly noise, which must not be raised to the size of the others'.
        share = min(1.0, max(_LEAST_SHARE, self._state["over_floor"] - 1))
        return self._ratio * share * math.exp(self._state["log_weight"])

    gradient_factor = applied

    def start_batch(self, begins_look: bool) -> None:
        batches = self.watch.batches
        self._is_due = batches < _FIRST_STEPS or batches % _GAP == 0
        self.traces = self._is_due or self._must_trace or batches >= self.watch.look_at

    def on_record(self, record: LossRecord) -> None:
        if not self.traces and self._followed in (None, record.slicer):
            record.value.register_hook(self._weighted)

    def on_terms(self, loss: Tensor, terms: list[Term]) -> None:
        if not terms:
            return
        self._must_trace = any(term.sorts is not None for term in terms)
        if self._is_due:
            self._measure(loss, terms)
        for outlet in (outlet for term in terms for outlet in term.outlets):
            outlet.register_hook(self._weighted)

    def _weighted(self, gradient: Tensor) -> Tensor:
        return gradient * self.applied

    def _measure(self, loss: Tensor, terms: list[Term]) -> None:
        found = readouts.read(loss, terms, self.parameters(), with_noise=False)
        if not (math.isfinite(found.angle) and math.isfinite(found.log_ratio)):
            return
        new = {"log_weight": -found.log_ratio, "over_floor": found.over_floor if found.over_floor >= 0 else 2.0}
        self._state = {name: value + _SMOOTHING * (self._state.get(name, value) - value) for name, value in new.items()}

    def announce(self, has_found: bool, problem: str | None) -> None:
        if self.watch.has_terms:
            verdict.say_found(self.watch, f"The SW term's gradient is held at {self._ratio:g} times the other terms'.")
        else:
            rank_zero_warn("BalancingCallback found no SW term, and changes nothing; use sliced_wasserstein.")

    def states(self) -> list[dict[str, Any]]:
        return [dict(self._state)]


class BalancingCallback(ESSFCallback):
    """Weights the SW term so that its gradient is ``ratio`` times as long as the others', and less near its floor."""

    def __init__(self, ratio: float) -> None:
        super().__init__()
        self.ratio = ratio

    def _strategy_for(self, trainer: Trainer, module: LightningModule, held: list[SlicedWassersteinLoss]) -> Strategy:
        return Balance(self._watch, trainer, self.ratio, self._followed, self._saved["lanes"])
