"""What ``ESSFCallback`` may do: tell our module its factor, scale a stranger's rate, or scale a term."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning.callbacks import _verdict as verdict
from sw_lightning.callbacks._optimizer_state import Findings, OptimizerState, Policy, is_sgd
from sw_lightning.callbacks._probe import Probe
from sw_lightning.callbacks._terms import Term, reached_leaves, reported_term
from sw_lightning.callbacks._watch import Watch, agreed_terms
from sw_lightning.loss import LossRecord, SlicedWassersteinLoss
from sw_lightning.modules import SWModule
from sw_lightning.rates import innermost

# A young network's curvature changes fastest.
_EARLY_LOOKS = (10, 25)


class Strategy:
    """It is told of each batch, and of the terms in those that are watched.

    Attributes:
        applied: The factor that it last applied, or None if that is simply the estimates' own.
        traces: Whether a watched step is traced, to find terms that do not report themselves.
        watches_every_step: Whether it needs more than the callback's occasional looks.
        needs_curvature: Whether it will take second derivatives of a watched step.
        wants_look: Whether the next step must be watched, though none is due.
    """

    applied: float | None = None
    traces = True
    watches_every_step = False
    needs_curvature = False
    wants_look = False

    def __init__(self, watch: Watch, trainer: Trainer, held: Sequence[SlicedWassersteinLoss]) -> None:
        self.watch = watch
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.held = held

    @property
    def gradient_factor(self) -> float:
        """What it will multiply the term's gradient by, during the backward pass."""
        return 1.0

    def parameters(self) -> list[Tensor]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def start_batch(self, begins_look: bool) -> None: ...

    def on_record(self, record: LossRecord) -> Tensor | None:
        return None

    def on_terms(self, loss: Tensor, terms: list[Term]) -> None: ...

    def before_backward(self, loss: Tensor) -> None: ...

    def before_step(self, optimizer: Optimizer) -> None: ...

    def end_batch(self, last: bool) -> None: ...

    def has_seen_enough(self) -> bool:
        return True

    def early_looks(self) -> Sequence[int]:
        return ()

    def announce(self, has_found: bool, problem: str | None) -> None:
        raise NotImplementedError

    def applied_lr(self) -> float | None:
        if isinstance(self.module, SWModule):
            return self.module.controller.state.applied_lr
        return None

    def states(self) -> list[dict[str, Any]]:
        return []

    def close(self) -> None: ...

    def _measured(self, record: LossRecord) -> Term | None:
        """The term of a loss that the model holds."""
        if not any(loss.slicer is record.slicer and loss.training for loss in self.held):
            return None
        self.watch.measure([term := replace(reported_term(record), source="the model's SlicedWassersteinLoss")])
        return term


class OwnRate(Strategy):
    """Our modules report their one term, and their controller applies the factor."""

    traces = False
    module: SWModule

    def start_batch(self, begins_look: bool) -> None:
        applies = is_sgd(self.trainer.optimizers[0]) and hasattr(self.module, "loss")
        controller = self.module.controller
        controller.multiplier = self.watch.factor() if applies else 1.0
        self.applied = 1.0 if controller.rule is not None and controller.rule.is_effective else controller.multiplier

    def on_record(self, record: LossRecord) -> None:
        if self._measured(record) is not None:
            self.start_batch(False)

    def announce(self, has_found: bool, problem: str | None) -> None:
        optimizer = self.trainer.optimizers[0]
        if has_found and is_sgd(optimizer) and getattr(self.module.controller.rule, "is_effective", False):
            verdict.say_found(self.watch, "The learning rate comes from the measured curvature, and needs no factor.")
        elif has_found and is_sgd(optimizer):
            verdict.say_found(self.watch, f"The rate is multiplied by {self.watch.factor():.3g}.")
        elif has_found:
            verdict.say_found(self.watch, f"{type(optimizer).__name__} cancels that factor, so its rate is left alone.")
        elif not hasattr(self.module, "loss"):
            verdict.say_nothing_found(self.watch.suggestion(self.module.device), problem)


class ReportOnly(Strategy):
    """A sharded model allows no backward pass but its own, so only our losses are seen, and nothing is changed."""

    traces = False
    applied = 1.0

    def on_record(self, record: LossRecord) -> None:
        self.watch.measure([reported_term(record)])

    def announce(self, has_found: bool, problem: str | None) -> None:
        if has_found:
            verdict.say_found(self.watch, verdict.left_alone("The model is sharded", self.watch.factor()))
        else:
            verdict.say_nothing_found(None, "the model is sharded")


class TermScale(Strategy):
    """Multiplies the SW term alone: in the forward pass if the model holds it or calls ``scale``, else by a hook."""

    by_hand = in_forward = False

    @property
    def traces(self) -> bool:  # type: ignore[override]
        return not (isinstance(self.module, SWModule) or self.in_forward)

    @property
    def watches_every_step(self) -> bool:  # type: ignore[override]
        return not self.by_hand

    @property
    def gradient_factor(self) -> float:
        return 1.0 if self.by_hand or self.in_forward else self.watch.factor()

    def scale(self, term: Tensor, probe: Probe | None) -> Tensor:
        if self.in_forward:
            return term
        self.by_hand = True
        if probe is not None and term.requires_grad:
            self.watch.measure(agreed_terms(probe.terms_of(term), term.device))
            self.watch.fall_back()
        return term * self.watch.factor()

    def on_record(self, record: LossRecord) -> Tensor | None:
        if (term := self._measured(record)) is None:
            return None
        self.in_forward = True
        return record.value * self.watch.factor([term.kind])

    def on_terms(self, loss: Tensor, terms: list[Term]) -> None:
        for term in [] if self.by_hand else terms:
            already = self.in_forward and any(held.slicer is term.record.slicer for held in self.held)
            for outlet in [] if already else term.outlets:
                outlet.register_hook(partial(torch.mul, other=self.watch.factor([term.kind])))

    def announce(self, has_found: bool, problem: str | None) -> None:
        if has_found and (self.watch.has_terms or self.by_hand):
            verdict.say_found(self.watch, f"The SW term is multiplied by {self.watch.factor():.3g}.")
        else:
            rank_zero_warn("ESSFCallback(mode='loss') found no SW term; pass yours through the callback's scale().")


class ForeignModuleRate(Strategy):
    """Each optimiser gets a ``OptimizerState``, which knows the terms that reach its parameters."""

    def __init__(
        self,
        watch: Watch,
        trainer: Trainer,
        policy: Policy,
        chosen: int | None,
        saved: Sequence[dict[str, Any]],
    ) -> None:
        super().__init__(watch, trainer, ())
        optimizers = trainer.optimizers
        steps = trainer.estimated_stepping_batches
        steps /= len(optimizers) if steps == trainer.max_steps else 1  # that limit counts every optimiser's updates
        schedulers = {config.scheduler.optimizer: config.scheduler for config in trainer.lr_scheduler_configs}
        self._policy = policy
        self._chosen = chosen
        self._has_spoken = False
        self.applied = 1.0
        self._optimizer_states = [
            OptimizerState(
                one, self.module, policy, self._factor_of, steps if steps > 0 else math.inf, schedulers.get(one)
            )
            for one in (optimizers if chosen is None else [optimizers[chosen]])
        ]
        for state, stored in zip(
            self._optimizer_states, (stored for stored in saved if "found" in stored), strict=False
        ):
            state.load_state_dict(stored)
        watch.looks_rarely = not (watch.uses_batch or policy.automatic)

    @property
    def needs_curvature(self) -> bool:  # type: ignore[override]
        return any(state.needs_curvature(False) for state in self._optimizer_states)

    def start_batch(self, begins_look: bool) -> None:
        for state in self._optimizer_states:
            state.controller.restore_lr()
            state.loss = None
            state.updates_at_look = state.updates if begins_look else state.updates_at_look

    def on_terms(self, loss: Tensor, terms: list[Term]) -> None:
        reach = [(term, reached_leaves(term.outlets)) for term in terms]
        others = reached_leaves([loss], [outlet for term in terms for outlet in term.outlets])
        for state in self._optimizer_states:
            if self.module.automatic_optimization or not state.probe.has_gradients():
                state.pending = Findings()

            def wanted(has_others: bool, state: OptimizerState = state) -> bool:
                return state.needs_curvature(has_others) and (self._policy.automatic or self.watch.factor() > 1)

            state.pending.add(state.probe.examine(self._as_written(loss), reach, others, wanted))

    def _as_written(self, loss: Tensor) -> Tensor:
        """Without the gradient scaler's factor, or the division for accumulated batches."""
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        factor = self.trainer.accumulate_grad_batches / (1.0 if scaler is None else scaler.get_scale())
        return loss if factor == 1 else loss * factor

    def _factor_of(self, state: OptimizerState) -> float | None:
        """Called before each update. With manual optimisation, a batch must be seen whole before the rate is raised."""
        watch = self.watch
        manual = not self.module.automatic_optimization
        if state.found.kinds or (watch.has_terms and self._chosen is not None and self._policy.force):
            if manual and not (self._has_spoken or self._policy.force):
                return None
            return watch.factor(state.found.kinds)
        if watch.has_terms or not watch.uses_batch or (manual and len(self._optimizer_states) > 1):
            return None
        state.found.has_others = False  # with no term in sight, the arguments are all that is known
        watch.fall_back()
        return watch.factor()

    def before_backward(self, loss: Tensor) -> None:
        for state in self._optimizer_states:
            if state.needs_curvature(False):
                state.loss = self._as_written(loss.detach().sum())

    def before_step(self, optimizer: Optimizer) -> None:
        for state in self._optimizer_states:
            if not state.is_sgd and state.optimizer is innermost(optimizer):
                state.commit()
                self._factor_of(state)  # for the report alone
                state.updates += 1

    def end_batch(self, last: bool) -> None:
        for state in self._optimizer_states:
            state.review(last)
        self.applied = self._leading().applied_factor
        self.wants_look = any(state.is_in_doubt for state in self._optimizer_states)

    def _leading(self) -> OptimizerState:
        return max(self._optimizer_states, key=lambda state: (state.applied_factor != 1, bool(state.found.kinds)))

    def has_seen_enough(self) -> bool:
        return all(state.updates > state.updates_at_look for state in self._optimizer_states)

    def early_looks(self) -> Sequence[int]:
        measures = any(state.found.curvature is not None for state in self._optimizer_states)
        if measures:
            return _EARLY_LOOKS if self._policy.automatic else _EARLY_LOOKS[:1]
        return ()

    def announce(self, has_found: bool, problem: str | None) -> None:
        watch = self.watch
        state = self._leading()
        self._has_spoken = True
        if watch.uses_batch and not watch.has_terms and len(self._optimizer_states) > 1:
            raise ValueError(
                f"the model has several optimisers, {verdict.names(self.trainer.optimizers)}, and no SW term was "
                "found; give the index of the one that follows the SW loss, as in ESSFCallback(optimizer=0)"
            )
        if not has_found:
            verdict.say_nothing_found(watch.suggestion(self.module.device), problem)
            return
        if not state.is_sgd and watch.uses_batch:
            rank_zero_warn(f"ESSFCallback leaves the rate of {type(state.optimizer).__name__} alone: it is not SGD.")
        verdict.say_found(watch, verdict.action_on(state, self._policy, watch.factor(state.found.kinds)))

    def applied_lr(self) -> float | None:
        return self._leading().controller.state.applied_lr

    def states(self) -> list[dict[str, Any]]:
        return [state.state_dict() for state in self._optimizer_states]

    def close(self) -> None:
        for state in self._optimizer_states:
            state.controller.detach()
