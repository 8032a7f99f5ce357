"""What ``ESSFCallback`` does to the rate of one optimiser in someone else's module."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning.callbacks._findings import Examiner, Findings
from sw_lightning.rates import (
    WINDOW,
    CurvatureRate,
    DivergenceGuard,
    Observation,
    RateController,
    WarmUpDecay,
    innermost,
    leading_group,
)

# A raised rate stays this far below the one at which a linear model would be on the edge of stability.
_LIMIT_FACTOR = 0.7
# Sorting softens the loss, so a rate may pass that edge if it decays at the end. The curvature here is never lowered.
_AUTOMATIC_FACTOR, _WARM_UP, _DECAY = 2.6, 30, 0.4
# A rate within this factor of the limit may have been tuned to the gradient's noise, so the run ends on it.
_MAYBE_TUNED = 12


def is_sgd(optimizer: Optimizer) -> bool:
    return isinstance(innermost(optimizer), torch.optim.SGD | torch.optim.ASGD)


@dataclass(frozen=True)
class Policy:
    """What the callback's arguments ask for.

    Attributes:
        automatic: Set the rate from the curvature.
        insists: Scale the rate even if the loss has other terms.
        limited: Raise it no further than the curvature allows.
    """

    automatic: bool
    insists: bool
    limited: bool


class Lane:
    """``factor`` is called before each update, and gives ESSF's factor for the kinds of term that were found."""

    def __init__(
        self,
        optimizer: Optimizer,
        module: nn.Module,
        policy: Policy,
        factor: Callable[["Lane"], float | None],
        total_steps: float,
        scheduler: object,
    ) -> None:
        self.optimizer, self.is_sgd, self.examiner = (
            innermost(optimizer),
            is_sgd(optimizer),
            Examiner(optimizer, policy.automatic),
        )
        self._module, self._policy, self._factor = module, policy, factor
        self._total_steps, self._is_scheduled = total_steps, scheduler is not None
        self._peaks = getattr(scheduler, "max_lrs", None)
        self.found, self.pending = Findings(), Findings()
        self.updates, self.updates_at_look, self.gave_up = 0, 0, False
        self.loss: Tensor | None = None
        self._top_rate, self._first_curvature, self._own_rate = 0.0, 0.0, self._unit_rate()
        self._guard, self._raised = DivergenceGuard(), False
        self._rule = CurvatureRate(_AUTOMATIC_FACTOR, momentum=self._setting("momentum"))
        self.controller = RateController(guard=self._guard if policy.automatic else None)
        if self.is_sgd:
            self.controller.attach(optimizer, self._observe, self._own_rate)

    @property
    def applied_factor(self) -> float:
        """What the user's own rate was last multiplied by, the automatic rate's schedule aside."""
        rate = self.controller.state.effective_lr
        return (
            self.controller.multiplier
            if self.controller.rule is None or rate is None
            else rate / (self._own_rate or 1.0)
        )

    def _setting(self, name: str) -> float:
        return float(leading_group(self.optimizer).get(name, 0.0))

    def _unit_rate(self) -> float | None:
        """Schedulers note the rate that they started from, or their peak."""
        if self._peaks is not None:
            return next(
                peak
                for peak, own in zip(self._peaks, self.optimizer.param_groups, strict=True)
                if own is leading_group(self.optimizer)
            )
        return self._setting("max_lr") or self._setting("initial_lr") or self._setting("lr") or None

    def needs_curvature(self, has_others: bool) -> bool:
        if not self.is_sgd or self._policy.automatic:
            return self.is_sgd
        return self._policy.limited and not (has_others or self.found.has_others or self.gave_up)

    def commit(self) -> None:
        """An update shows which of the backward passes were meant for this optimiser.

        Other terms are never forgotten.
        """
        found, pending, self.pending = self.found, self.pending, Findings()
        found.has_others |= pending.has_others
        found.kinds, found.problem = pending.kinds or found.kinds, pending.problem or found.problem
        if pending.curvature is not None:
            # It is never taken as lower than at first: a high rate flattens a network, and would then rise for ever.
            to_squared = abs(pending.loss or 1.0) ** (2 / pending.degree - 1)
            self._first_curvature = self._first_curvature or pending.curvature * to_squared
            found.curvature, found.loss = max(pending.curvature, self._first_curvature / to_squared), pending.loss
            found.degree, found.spread = pending.degree, pending.spread

    def _observe(self) -> Observation:
        self.commit()
        factor, found = self._factor(self), self.found
        self.controller.multiplier = 1.0
        if self._policy.automatic and found.curvature is not None:
            if self.controller.rule is None:
                self.controller.use(self._rule, WarmUpDecay(_WARM_UP, 0.0 if self._is_scheduled else _DECAY))
            self._rule.state.network_curvature = self._curvature_now(rising_only=False)
        elif factor is not None and not self._policy.automatic:
            self.controller.multiplier = self._allowed(factor)
        self._raised |= self._is_guarded()
        if self._is_guarded() and self.loss is not None:
            self._show_guard(self.loss)
        self.updates += 1
        return Observation(self.updates - 1, self._total_steps)

    def _allowed(self, factor: float) -> float:
        found, policy = self.found, self._policy
        if found.has_others:
            return factor if policy.insists else 1.0
        if not (policy.limited and found.kinds):
            return factor
        # Against the highest rate so far, so that a scheduler's decay is not undone.
        self._top_rate = max(self._top_rate, self._setting("lr"), self._unit_rate() or 0.0)
        if self.gave_up or found.curvature is None or not self._top_rate:
            return 1.0
        curvature = self._curvature_now(rising_only=True) + self._setting("weight_decay")
        limit = _LIMIT_FACTOR * (1 - self._setting("momentum")) / curvature / self._top_rate
        fading = WarmUpDecay(warm_up=0).share(Observation(self.updates, self._total_steps)) ** 2
        return 1 + (min(factor, max(1.0, limit)) - 1) * (fading if limit < _MAYBE_TUNED else 1.0)

    def _curvature_now(self, rising_only: bool) -> float:
        """A loss of degree q is a multiple of ``(SW^2)^(q / 2)``, so its curvature follows its value."""
        found = self.found
        assert found.curvature is not None
        if found.degree == 2 or self.loss is None:
            return found.curvature
        ratio = abs(group.mean_over_ranks(self.loss.float()).item() / (found.loss or math.nan))
        growth = ratio ** (1 - 2 / found.degree) if 0 < ratio < math.inf else 1.0
        return found.curvature * (max(1.0, growth) if rising_only else growth)

    def _is_guarded(self) -> bool:
        if self._policy.automatic:
            return self.controller.rule is not None
        return self._policy.limited and self.found.curvature is not None and self.controller.multiplier > 1

    def _weights(self) -> dict[str, Tensor]:
        weights = {str(place): weight.detach() for place, weight in enumerate(self.examiner.parameters())}
        return weights | {name: buffer for name, buffer in self._module.named_buffers() if buffer.is_floating_point()}

    def _show_guard(self, loss: Tensor) -> None:
        squared = loss.float().abs() ** (2 / self.found.degree)
        if not self._guard.started:
            if not math.isfinite(first := group.mean_over_ranks(squared).item()):
                return
            self._guard.start(first, first * self.found.spread, self._weights())
        self._guard.record(squared, self._weights)

    def review(self, last: bool) -> None:
        """After a batch. A raised rate that diverges once is given up, so the run is then the user's own."""
        if not (
            self._raised and (last or self._guard.window_is_full or (self.loss is None and self.updates % WINDOW == 0))
        ):
            return
        self._raised, weights = False, self._weights()
        if not (self._guard.check(weights, self.updates) and self._guard.mend(weights, self.updates)):
            self.optimizer.state.clear()
            self.gave_up = not self._policy.automatic
            if self.gave_up:
                rank_zero_info("ESSFCallback leaves the rate as you set it from here on.")

    def state_dict(self) -> dict[str, Any]:
        return {
            "found": asdict(self.found),
            "own": [self.updates, self.gave_up, self._top_rate, self._first_curvature],
            "eigenvectors": {name: list(vector) for name, vector in self.examiner.vectors.items()},
            "own_rate": self._own_rate,
            "guard": vars(self._guard.state) | {"window": list(self._guard.state.window)},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.found = Findings(**state["found"])
        self.updates, self.gave_up, self._top_rate, self._first_curvature = state["own"]
        device = self.examiner.parameters()[0].device
        self.examiner.vectors = {
            name: [part.to(device) for part in own] for name, own in state.get("eigenvectors", {}).items()
        }
        # A plateau's scheduler lowers the optimiser's rate, and leaves no note of what it was.
        self._own_rate = state.get("own_rate", self._own_rate)
        if self.is_sgd:
            self.controller.attach(self.optimizer, self._observe, self._own_rate)
        vars(self._guard.state).update(state["guard"])
