"""The callback that undoes what slicing in R^d does to the learning rate."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info, rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning import _distributed as group
from sw_lightning._checks import check_count, check_order, check_positive, check_share, choose
from sw_lightning._figures import spectrum_figure
from sw_lightning._migration import FORMAT, migrated_callback_state
from sw_lightning._random import derived_seed
from sw_lightning.callbacks import _verdict as verdict
from sw_lightning.callbacks._base import EitherCallback, log_figure, log_scalars
from sw_lightning.callbacks._discovery import Samples, find_samples, held_losses
from sw_lightning.callbacks._estimates import UNASSIGNED, Estimate, Estimates, fixed_clouds
from sw_lightning.callbacks._findings import Findings
from sw_lightning.callbacks._lane import Lane, Policy, is_sgd
from sw_lightning.loss import LossRecord, SlicedWassersteinLoss
from sw_lightning.modules import SWModule
from sw_lightning.rates import innermost
from sw_lightning.theory import DimensionEstimator, make_estimator
from sw_lightning.tracing import Convention, Probe, Term, reached_leaves, reported_term

_INTERVAL, _LONGEST_INTERVAL = 50, 800
# A young network's curvature changes fastest.
_EARLY_LOOKS = (10, 25)
# An optimiser that steps only now and then is waited for, for this many batches.
_LONGEST_LOOK = 10


class ESSFCallback(EitherCallback):
    """Multiplies SGD's rate by C_d / C_k for SW_p^p, or by its p-th root for the rooted SW_p. For p = 2 that is d / k.

    It watches a training step now and then, to find the clouds that the SW term compares, its p and root, and whether
    the loss has other terms. In someone else's module, it raises the rate no further than the measured curvature
    allows. With Adam, with other terms, or with no SW term found, it changes nothing unless an argument says so. It
    works under ``lightning.pytorch`` and ``pytorch_lightning``.

    Args:
        effective_dim: A fixed k, applied with no limit. None estimates it.
        ambient_dim: d. None reads it from the clouds.
        p: The loss's order. None finds it, and takes 2 if it cannot.
        root: Whether the loss takes the p-th root, as POT's does. None finds out, and takes False if it cannot.
        estimator: "participation", which None stands for, "variance", "rank", or a callable on a ``Spectrum``.
        mode: "rate" scales the optimiser's rate, even if the loss has other terms. "loss" scales the SW term alone,
            with any optimiser. None scales the rate if SW is the whole loss.
        lr: "auto" replaces SGD's rate by one from the measured curvature, with a schedule and the divergence guard.
        limit: False applies the whole factor, whatever the curvature and the other terms.
        samples: Estimate k from the batch: a key or index of it, or a function of it.
        loss: The one ``SlicedWassersteinLoss`` to follow, or its attribute name.
        optimizer: The index of the one optimiser to scale. None takes those that an SW term drives.
        interval: Batches between estimates. None is 50, and with no other argument it grows to 800.
        smoothing: The share of the old estimate that a new one keeps.
        max_samples: The most rows of a cloud, over all ranks, that an estimate uses.

    Raises:
        ValueError: If an argument names something that is not there, or leaves the samples or the optimiser in doubt.
    """

    _NOT_COPIED = ("_probe", "_lanes", "_batch", "_trainer", "_held")

    def __init__(
        self,
        effective_dim: float | None = None,
        ambient_dim: int | None = None,
        p: float | None = None,
        root: bool | None = None,
        *,
        estimator: str | DimensionEstimator | None = None,
        mode: str | None = None,
        lr: str | None = None,
        limit: bool = True,
        samples: Samples | None = None,
        loss: SlicedWassersteinLoss | str | None = None,
        optimizer: int | None = None,
        interval: int | None = None,
        smoothing: float = 0.7,
        max_samples: int = 1024,
    ) -> None:
        super().__init__()
        check_count("max_samples", max_samples, 2)
        check_share("smoothing", smoothing)
        if p is not None:
            check_order(p)
        if effective_dim is not None:
            check_positive("effective_dim", effective_dim)
        for name, count, least in (
            ("ambient_dim", ambient_dim, 1),
            ("optimizer", optimizer, 0),
            ("interval", interval, 1),
        ):
            if count is not None:
                check_count(name, count, least)
        self.mode = choose("mode", mode or "rate", ("rate", "loss"))
        if lr is not None and choose("lr", lr, ("auto",)) and self.mode == "loss":
            raise ValueError("lr='auto' sets the rate, and mode='loss' leaves it alone; give one of them")
        unlimited = effective_dim is not None or not limit
        self._policy = Policy(automatic=lr is not None, insists=unlimited or mode is not None, limited=not unlimited)
        described = (ambient_dim, p, root, estimator, samples, optimizer)
        self._uses_batch = self._policy.insists or any(value is not None for value in described)
        self._estimates = Estimates(
            effective_dim, ambient_dim, p, root, make_estimator(estimator or "participation"), smoothing, max_samples
        )
        self._samples, self._chosen_loss, self._chosen_optimizer, self._interval = samples, loss, optimizer, interval
        self._probe: Probe | None = None
        self._lanes: list[Lane] | None = None
        self._reset()

    def _reset(self) -> None:
        self._estimates.reset()
        self._known: dict[int, Convention] = {}
        self._saved_lanes: list[dict[str, Any]] = []
        self._batches = self._look_at = 0
        self._look_began: int | None = None
        self._batch: object = None
        self._applied: float | None = None
        self._said: str | None = None
        self._has_terms = self._scaled_by_hand = self._scaled_forward = self._drawn = False

    @property
    def effective_dim(self) -> float | None:
        """The current k, or None before the first estimate. Of several terms, that of the least factor."""
        leading = self._estimates.leading
        return self._estimates.fixed_k if leading is None else leading.effective_dim

    @property
    def ambient_dim(self) -> int | None:
        """That term's d."""
        leading = self._estimates.leading
        return self._estimates.fixed_d if leading is None else leading.ambient_dim

    @property
    def p(self) -> float | None:
        """That term's order."""
        return None if (leading := self._estimates.leading) is None else leading.p

    @property
    def root(self) -> bool | None:
        """Whether that term takes the p-th root."""
        return None if (leading := self._estimates.leading) is None else leading.root

    @property
    def multiplier(self) -> float:
        """The factor that is applied, the same on every rank. It is 1 while nothing is changed."""
        return self._factor() if self._applied is None else self._applied

    def _factor(self, kinds: Sequence[str] = ()) -> float:
        by_kind = self._estimates.by_kind
        return min((by_kind[kind].factor for kind in kinds or by_kind if kind in by_kind), default=1.0)

    def scale(self, term: Tensor) -> Tensor:
        """In ``mode="loss"``, multiply an SW term by hand. The callback then scales no term by itself."""
        if self.mode != "loss":
            raise ValueError("scale() would apply the multiplier twice; it is for mode='loss'")
        if self._scaled_forward:
            return term
        self._scaled_by_hand = True
        if self._probe is not None and term.requires_grad:
            self._measure(self._agreed(self._probe.terms_of(term), term.device))
            self._fall_back()
        return term * self.multiplier

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        self._reset()  # a checkpoint's state is loaded after this
        if self._acts_on_rate(pl_module) and any(hasattr(callback, "lr_find") for callback in trainer.callbacks):  # type: ignore[attr-defined]
            rank_zero_warn(
                "Lightning's rate finder runs without ESSFCallback, so it suggests an effective rate. "
                "Divide that by the callback's multiplier, or train without the callback."
            )

    def _acts_on_rate(self, pl_module: LightningModule) -> bool:
        return self.mode == "rate" and (isinstance(pl_module, SWModule) or not self._policy.limited)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._let_go()
        self._trainer, self._held = trainer, held_losses(pl_module, self._chosen_loss)
        optimizers, chosen = trainer.optimizers, self._chosen_optimizer
        if chosen is not None and chosen >= len(optimizers):
            raise ValueError(f"optimizer={chosen} is out of range; the model's optimisers are {_names(optimizers)}")
        if isinstance(pl_module, SWModule):
            if self.mode == "loss" and pl_module.lr == "auto" and is_sgd(optimizers[0]):
                raise ValueError("this module's loss has one term, so lr='auto' needs ESSFCallback(mode='rate')")
            if self._policy.automatic and pl_module.lr != "auto":
                raise ValueError(f"ESSFCallback(lr='auto') contradicts the module's lr={pl_module.lr}; give only one")
        elif self.mode == "rate":
            steps = trainer.estimated_stepping_batches
            steps /= len(optimizers) if steps == trainer.max_steps else 1  # that limit counts every optimiser's updates
            scheduled = [config.scheduler.optimizer for config in trainer.lr_scheduler_configs]
            self._lanes = [
                Lane(
                    one, pl_module, self._policy, self._lane_factor, steps if steps > 0 else math.inf, one in scheduled
                )
                for one in (optimizers if chosen is None else [optimizers[chosen]])
            ]
            for lane, state in zip(self._lanes, self._saved_lanes, strict=False):
                lane.load_state_dict(state)
            self._applied = 1.0

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._close_probe()
        self._batch = batch
        for lane in self._lanes or []:
            lane.controller.settle()
            lane.loss = None
        self._pass_on(pl_module)
        # Our own modules report their one term, and so do the losses that a model holds.
        traces = not isinstance(pl_module, SWModule) and not (self.mode == "loss" and self._scaled_forward)
        if self._batches >= self._look_at or (self.mode == "loss" and not self._scaled_by_hand):
            if self._look_began is None and self._batches >= self._look_at:
                self._look_began = self._batches
                for lane in self._lanes or []:
                    lane.updates_at_look = lane.updates
            self._probe = Probe(self._on_record, self._on_backward if traces else None, self._known)

    def _pass_on(self, pl_module: LightningModule) -> None:
        if isinstance(pl_module, SWModule) and self.mode == "rate":
            applies = is_sgd(self._trainer.optimizers[0]) and hasattr(pl_module, "loss")
            self._applied = pl_module.controller.multiplier = self._factor() if applies else 1.0

    def _on_record(self, record: LossRecord) -> Tensor | None:
        module = self._trainer.lightning_module
        is_held = any(loss.slicer is record.slicer and loss.training for loss in self._held)
        if not (is_held and (isinstance(module, SWModule) or self.mode == "loss")):
            return None
        self._measure([term := replace(reported_term(record), source="the model's SlicedWassersteinLoss")])
        self._pass_on(module)
        if self.mode == "rate":
            return None
        self._scaled_forward = True
        return record.value * self._factor([term.kind])

    def _on_backward(self, loss: Tensor, terms: list[Term]) -> None:
        if self._chosen_loss is not None:
            terms = [term for term in terms if term.record.slicer is self._held[0].slicer]
        self._measure(terms := self._agreed(terms, loss.device))
        if self.mode == "loss":
            for term in [] if self._scaled_by_hand else terms:
                already = self._scaled_forward and any(held.slicer is term.record.slicer for held in self._held)
                for outlet in [] if already else term.outlets:
                    outlet.register_hook(partial(torch.mul, other=self._factor([term.kind])))
            return
        reach = [(term, reached_leaves(term.outlets)) for term in terms]
        others = reached_leaves([loss], [outlet for term in terms for outlet in term.outlets])
        automatic = self._trainer.lightning_module.automatic_optimization
        for lane in self._lanes or []:
            if automatic or not lane.examiner.has_gradients():
                lane.pending = Findings()

            def wanted(has_others: bool, lane: Lane = lane) -> bool:
                return lane.needs_curvature(has_others) and (self._policy.automatic or self._factor() > 1)

            lane.pending.add(lane.examiner.examine(self._as_written(loss), reach, others, wanted))

    def _as_written(self, loss: Tensor) -> Tensor:
        """Without the gradient scaler's factor, or the division for accumulated batches."""
        scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        factor = self._trainer.accumulate_grad_batches / (1.0 if scaler is None else scaler.get_scale())
        return loss if factor == 1 else loss * factor

    def _agreed(self, terms: list[Term], device: torch.device) -> list[Term]:
        """Ranks must measure the same kinds of term, or their collectives would cross."""
        seen = group.gather_integers([derived_seed(*dict.fromkeys(term.kind for term in terms))], device)
        return terms if all(found == seen[0] for found in seen) else []

    def _measure(self, terms: Sequence[Term]) -> None:
        for kind, term in {term.kind: term for term in reversed(terms)}.items():
            self._has_terms = True
            if self._estimates.is_due(kind, self._batches):
                clouds, source = (
                    (fixed_clouds(term.record), term.source) if self._samples is None else self._batch_clouds()
                )
                self._estimates.refresh(kind, clouds, term.record, source, self._batches + self._gap())

    def _batch_clouds(self) -> tuple[list[Tensor], str]:
        with torch.no_grad():
            clouds = find_samples(self._batch, self._samples, self._estimates.fixed_d)
        return list(clouds.values()), " and ".join(clouds)

    def _fall_back(self) -> None:
        """Where no term was found, arguments let the batch stand in for the clouds."""
        estimates = self._estimates
        given = self._samples is None and None not in (estimates.fixed_k, estimates.fixed_d)
        if not (self._has_terms or given) and estimates.is_due(UNASSIGNED, self._batches):
            clouds, source = self._batch_clouds()
            estimates.refresh(UNASSIGNED, clouds, None, source, self._batches + self._gap())

    def _gap(self) -> int:
        steady = self._uses_batch or self._policy.automatic or self._lanes is None
        return self._interval or (_INTERVAL if steady else min(max(_INTERVAL, 2 * self._batches), _LONGEST_INTERVAL))

    def _lane_factor(self, lane: Lane) -> float | None:
        """Called before each update. With manual optimisation, a batch must be seen whole before the rate is raised."""
        lanes, manual = self._lanes or [], not self._trainer.lightning_module.automatic_optimization
        if lane.found.kinds or (self._has_terms and self._chosen_optimizer is not None and self._policy.insists):
            return (
                None if manual and self._said is None and not self._policy.insists else self._factor(lane.found.kinds)
            )
        if self._has_terms or not self._uses_batch or (manual and len(lanes) > 1):
            return None
        lane.found.has_others = False  # with no term in sight, the arguments are all that is known
        self._fall_back()
        return self._factor()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        for lane in self._lanes or []:
            if lane.is_sgd and lane.needs_curvature(False):
                lane.loss = self._as_written(loss.detach().sum())

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        for lane in self._lanes or []:
            if not lane.is_sgd and lane.optimizer is innermost(optimizer):
                lane.commit()
                self._lane_factor(lane)  # for the report alone
                lane.updates += 1

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Any, batch_idx: int
    ) -> None:
        problem = None if self._probe is None else self._probe.problem
        self._close_probe()
        lanes = self._lanes or []
        for lane in lanes:
            lane.review(last=trainer.global_step == trainer.max_steps or trainer.should_stop)
        if lanes:
            self._applied = self._leading_lane().applied_factor
        if self._look_began is not None and self._has_seen_enough():
            self._announce(pl_module, problem)
            self._plan_next_look()
        self._batches, self._batch = self._batches + 1, None
        if self._batches == 1 or self._batches % max(1, trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            self._log(trainer)
            if not self._drawn:
                self._draw(trainer)

    def _leading_lane(self) -> Lane:
        assert self._lanes
        return max(self._lanes, key=lambda lane: (lane.applied_factor != 1, bool(lane.found.kinds)))

    def _has_seen_enough(self) -> bool:
        waited = self._batches + 1 - (self._look_began or 0)
        return waited >= _LONGEST_LOOK or all(lane.updates > lane.updates_at_look for lane in self._lanes or [])

    def _plan_next_look(self) -> None:
        dues = [estimate.due_at for estimate in self._estimates.by_kind.values() if estimate.due_at > self._batches]
        self._look_at = self._batches + 1 if self._estimates.failed else min(dues, default=self._batches + self._gap())
        self._estimates.failed = False
        if any(lane.found.curvature is not None for lane in self._lanes or []):
            early = _EARLY_LOOKS if self._policy.automatic else _EARLY_LOOKS[:1]
            self._look_at = min([self._look_at, *(look for look in early if look > self._batches)])
        self._look_began = None

    def _announce(self, pl_module: LightningModule, problem: str | None) -> None:
        state = "found" if self._has_terms or (self._uses_batch and self._estimates.by_kind) else "nothing"
        if self._said in ("found", state) or (self._has_terms and not self._estimates.by_kind):
            return
        self._said, lanes, factor = state, self._lanes or [], self._factor()
        if self._uses_batch and not self._has_terms and len(lanes) > 1:
            raise ValueError(
                f"the model has several optimisers, {_names(self._trainer.optimizers)}, and no SW term was found; give "
                "the index of the one that follows the SW loss, as in ESSFCallback(optimizer=0)"
            )
        if state == "nothing" or (self.mode == "loss" and not (self._has_terms or self._scaled_by_hand)):
            self._applied = 1.0 if self.mode == "rate" else None
            if self.mode == "loss":
                rank_zero_warn("ESSFCallback(mode='loss') found no SW term; pass yours through the callback's scale().")
            elif not isinstance(pl_module, SWModule) or not hasattr(pl_module, "loss"):
                rank_zero_info(verdict.nothing_found(self._suggestion(), problem))
            return
        if self.mode == "loss":
            action = f"The SW term is multiplied by {factor:.3g}."
        elif lanes:
            action = verdict.action_on(lane := self._leading_lane(), self._policy, self._factor(lane.found.kinds))
            if not lane.is_sgd:
                rank_zero_warn(f"ESSFCallback leaves the rate of {type(lane.optimizer).__name__} alone: it is not SGD.")
        elif is_sgd(self._trainer.optimizers[0]):
            action = f"The rate is multiplied by {factor:.3g}."
        else:
            action = f"{_names(self._trainer.optimizers)[0]} cancels that factor, so its rate is left alone."
        rank_zero_info(verdict.found(list(self._estimates.by_kind.values()), action))

    def _suggestion(self) -> Estimate | None:
        """For the report alone, so a batch that cannot be read is no error. Ranks may hold different batches."""
        try:
            clouds, source = self._batch_clouds()
        except ValueError:
            clouds, source = [], ""
        device = self._trainer.lightning_module.device
        widths = group.gather_integers([len(clouds), clouds[0].shape[1] if clouds else 0], device)
        if clouds and all(width == widths[0] for width in widths):
            self._estimates.refresh(UNASSIGNED, [cloud.to(device) for cloud in clouds], None, source, 0)
        return self._estimates.leading

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._close_probe()  # a module can skip the rest of an epoch, and with it the batch's end

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for lane in self._lanes or []:
            lane.review(last=True)
        if self._look_began is not None:
            self._announce(pl_module, None)
        self._log(trainer)
        self._draw(trainer)
        self._let_go()

    def _close_probe(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self._probe = None

    def _let_go(self) -> None:
        self._close_probe()
        for lane in self._lanes or []:
            lane.controller.detach()
        self._saved_lanes = [lane.state_dict() for lane in self._lanes] if self._lanes else self._saved_lanes
        self._lanes = self._batch = None

    def _log(self, trainer: Trainer) -> None:
        if (leading := self._estimates.leading) is None:
            return
        scalars = {"essf/k": leading.effective_dim, "essf/factor": leading.scaling, "essf/multiplier": self.multiplier}
        holder = self._leading_lane() if self._lanes else trainer.lightning_module
        if isinstance(holder, Lane | SWModule) and holder.controller.state.applied_lr is not None:
            scalars["essf/effective_lr"] = holder.controller.state.applied_lr
        log_scalars(trainer, scalars)

    def _draw(self, trainer: Trainer) -> None:
        spectrum, k = self._estimates.spectrum, self.effective_dim
        if spectrum is not None and k is not None and 0 < spectrum.trace < math.inf:
            self._drawn = True
            log_figure(trainer, "essf/spectrum", lambda: spectrum_figure(spectrum.eigenvalues, k))

    def state_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "batches": self._batches,
            "look_at": self._look_at,
            "applied": self._applied,
            "has_terms": self._has_terms,
            "estimates": {kind: asdict(estimate) for kind, estimate in self._estimates.by_kind.items()},
            "lanes": [lane.state_dict() for lane in self._lanes] if self._lanes else self._saved_lanes,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        estimates = self._estimates
        state = migrated_callback_state(state_dict, *estimates.convention(None))
        self._batches, self._applied, self._saved_lanes = state["batches"], state["applied"], state["lanes"]
        saved = {kind: Estimate(**values) for kind, values in state["estimates"].items()}
        # Dimensions that the user has changed since the checkpoint win over it.
        if saved and all(
            estimates.fixed_k in (None, one.effective_dim) and estimates.fixed_d in (None, one.ambient_dim)
            for one in saved.values()
        ):
            estimates.by_kind, self._look_at, self._has_terms = saved, state["look_at"], state["has_terms"]


def _names(optimizers: Sequence[Optimizer]) -> list[str]:
    return [type(optimizer).__name__ for optimizer in optimizers]
