"""The public base of all modules."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_rate, check_share
from sw_lightning._common.loaders import without_padding
from sw_lightning._common.modes import HALF_TYPES, in_eval_mode, in_float32, is_recomputing, same_randomness
from sw_lightning._common.numerics import full_precision, mean_variance
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.fitting import CloudPair
from sw_lightning.loss import LossRecord, SlicedWassersteinLoss
from sw_lightning.modules import _optimizers as optimizers
from sw_lightning.modules._curve import Curve, wants_curve
from sw_lightning.modules._optimizers import UNIT_RATE, LRSchedulerCallable, OptimizerCallable
from sw_lightning.modules._rows import held_out_batch
from sw_lightning.modules._session import Session
from sw_lightning.modules._stored import StoredModule
from sw_lightning.rates import (
    STABLE_FACTOR,
    ConstantRate,
    CurvatureRate,
    Observation,
    RateRule,
    Schedule,
    WarmUpDecay,
    innermost,
    network_curvature,
)
from sw_lightning.slicers import Slicer, describe_slicer, make_slicer

# A network that starts at zero grows sharper as it learns, and fastest at first.
_EARLY_MEASUREMENTS = (10, 25, 50)
_MEASUREMENT_GAP = 100
# A larger jump is divergence, which is the guard's to mend.
_MOST_SHARPENING = 30


class SWModule(StoredModule):
    """A LightningModule that descends an SW loss. Give it parameters, and write ``clouds``.

    It brings the loss of the global batch, an automatic rate, the divergence guard, and checkpoints that resume
    exactly. With a logger it logs the ``applied_lr``, and the rooted ``w2`` of its validation rows, beside ``w2_start``
    from before training and ``w2_floor`` for real rows. With no held-out rows those keys begin with ``train_``.

    Args:
        slicer: A ``Slicer`` or its name.
        slicer_options: Arguments for a slicer given by name.
        num_slices: L.
        p: The cost's order.
        root: Use the rooted loss. The automatic rate descends SW_p^2, whatever p and ``root`` are.
        lr: "auto", or a number. A number is a base rate under ``ESSFCallback``, and the raw rate without it.
        schedule: Warm up for 50 steps and decay over the second half. None does so for "auto", where a
            scheduler takes the place of the decay.
        momentum: Nesterov momentum for the module's own SGD, from 0 to below 1.
        optimizer: Builds your optimiser from the parameters, as ``partial(torch.optim.Adam, lr=1e-3)`` does. Its rate
            is obeyed. SGD's class, or a partial of it that names no rate, gets ``lr``.
        scheduler: Builds a scheduler from the optimiser. It steps after every update. An automatic rate counts as 1 to
            it, unless it brings a rate of its own, as ``OneCycleLR`` does.
        seed: Chooses the slices and ``noise``. None draws it from the global seed.
        on_divergence: "back_off" to the last good weights and a lower rate, or "stop" with a ``DivergenceError``.

    Attributes:
        loss: The ``SlicedWassersteinLoss``.
        controller: The ``RateController``.
    """

    _own_rows_key = "train_w2"

    def __init__(
        self,
        *,
        slicer: str | Slicer = "sw",
        slicer_options: Mapping[str, Any] | None = None,
        num_slices: int = 50,
        p: float = 2,
        root: bool = False,
        lr: float | str = "auto",
        schedule: bool | None = None,
        momentum: float = 0.0,
        optimizer: OptimizerCallable | None = None,
        scheduler: LRSchedulerCallable | None = None,
        seed: int | None = None,
        on_divergence: str = "back_off",
    ) -> None:
        super().__init__(seed, on_divergence)
        check_share("momentum", momentum)
        optimizers.check_factory("optimizer", optimizer, "partial(torch.optim.Adam, lr=1e-3)")
        optimizers.check_factory("scheduler", scheduler, "partial(StepLR, step_size=100)")
        if momentum and optimizer is not None:
            raise ValueError(f"momentum={momentum} is for the module's own SGD; give it to your optimizer instead")
        self.lr = check_rate(lr)
        self.momentum = momentum
        self._schedule = schedule
        self._make_optimizer = optimizer
        self._make_scheduler = scheduler
        built = make_slicer(slicer, **({} if isinstance(slicer, Slicer) else slicer_options or {}))
        self.loss = SlicedWassersteinLoss(built, num_slices=num_slices, p=p, root=root, seed=self.seed)
        described = (slicer, dict(slicer_options or {})) if isinstance(slicer, str) else describe_slicer(slicer)
        own = {"slicer": described is None, "optimizer": optimizer is not None, "scheduler": scheduler is not None}
        self._own_objects += [name for name, given in own.items() if given]
        if described is not None:  # LightningCLI would put a stored name in place of the user's own slicer
            self._keep_settings(slicer=described[0], slicer_options=described[1])
        self._keep_settings(num_slices=num_slices, p=p, root=root, lr=self.lr)
        self._keep_settings(schedule=schedule, momentum=momentum, on_divergence=on_divergence)
        self._session = Session()

    def clouds(self, batch: Any) -> CloudPair | tuple[Tensor, ...]:
        """Return the two clouds that the loss compares for this rank's ``batch``.

        It is also called to measure the network's curvature, and to check the last update, so it should not log.
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method clouds(batch) that returns (made, wanted)")

    def in_data_units(self, batch: Any, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs and the target as a user knows them, given the clouds that the loss saw for ``batch``.

        Monitors measure these. Override it if ``clouds`` rescales or transforms the rows.
        """
        return x, y

    def noise(self, count: int, dim: int) -> Tensor:
        """Standard normal rows for ``clouds``, shape (count, dim).

        They differ between ranks, and repeat on resuming.
        """
        session = self._session
        if not is_recomputing():
            session.draws.append((count, dim))
            place = len(session.draws) - 1
        elif session.draws.count((count, dim)) == 1:
            place = session.draws.index((count, dim))
        else:
            raise RuntimeError("activation checkpointing cannot tell which noise to repeat; draw it outside the block")
        # A training batch has been counted by the time of its backward pass.
        batches = self._progress.batches - (session.counted and is_recomputing())
        keys: list[int | str] = [self.seed, "noise", self.training, batches, group.rank(), *[place] * bool(place)]
        dtype = next((weight.dtype for weight in self.parameters()), torch.get_default_dtype())
        return Draws(derived_generator(*keys, device=self.device), dtype, self.device).normal(count, dim)

    @property
    def base_lr(self) -> float | None:
        """The latest rate before the schedule and the callback's multiplier. None before training."""
        return self.controller.state.base_lr

    @property
    def effective_lr(self) -> float | None:
        """``base_lr`` times the callback's multiplier."""
        return self.controller.state.effective_lr

    @property
    def back_offs(self) -> int:
        """How often the run began to diverge, and went back to good weights at a lower rate."""
        return self._guard.state.back_offs

    def configure_optimizers(self) -> Any:
        trained = self._trained_parameters()
        if self._make_optimizer is None:
            optimizer = self._own_optimizer(trained)
            automatic = True
        else:
            optimizer, automatic = optimizers.users_optimizer(self._make_optimizer, trained, self.lr)
        self._session.optimizer = optimizer if automatic else None
        if self._make_scheduler is None:
            return optimizer
        scheduler = optimizers.scheduler_config(self._make_scheduler, optimizer, self.automatic_optimization)
        return {"optimizer": optimizer, "lr_scheduler": scheduler}

    def _trained_parameters(self) -> list[Tensor]:
        """Descending a slicer's own weights would only blind it."""
        named = self.named_parameters()
        return [weight for name, weight in named if weight.requires_grad and not name.startswith("loss.slicer.")]

    def _own_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        rate = UNIT_RATE if isinstance(self.lr, str) else self.lr
        return torch.optim.SGD(parameters, rate, momentum=self.momentum, nesterov=self.momentum > 0)

    def on_fit_start(self) -> None:
        super().on_fit_start()
        self._session.controlled = None
        self._session.prepared_at = -1
        self._session.curve = None
        self._session.watches = Session().watches  # another fit may have other rows
        self.controller.multiplier = 1.0
        if hasattr(self, "loss"):
            self.loss.reseed(self.seed)

    def _take_control(self) -> None:
        optimizer = innermost(self.trainer.optimizers[0])
        session = self._session
        ours = optimizer is session.optimizer
        scheduled = bool(self.trainer.lr_scheduler_configs)
        session.is_auto = ours and self.lr == "auto" and not (scheduled and optimizers.scheduler_sets_rate(optimizer))
        session.is_searching = optimizers.is_searching(self.trainer)
        session.total_steps = self._planned_steps()
        session.controlled = self.trainer.optimizers[0]
        rule: RateRule | None = None
        if session.is_auto:
            rule = self._automatic_rule(optimizer)
        elif ours and not scheduled and not isinstance(self.lr, str):
            rule = ConstantRate(self.lr)
        shaped = session.is_auto and not scheduled if self._schedule is None else self._schedule
        schedule = self._automatic_schedule() if shaped and not session.is_searching else None
        if session.is_auto and scheduled and self._schedule is None and self.automatic_optimization:
            schedule = WarmUpDecay(decay=0)  # a network cannot take the automatic rate without its warm-up
        self.controller.use(rule, schedule)
        self.controller.attach(optimizer, self._observe, UNIT_RATE if scheduled else None)

    def _planned_steps(self) -> float:
        steps = self.trainer.estimated_stepping_batches
        return steps if steps > 0 else math.inf

    def _automatic_rule(self, optimizer: Optimizer) -> RateRule:
        # Past the edge of stability, a network needs a whole warm-up to flatten itself, and the decay to settle.
        steps = self._session.total_steps
        decays = steps < math.inf or self.trainer.lr_scheduler_configs
        factor = None if decays and steps >= 2 * WarmUpDecay().warm_up else STABLE_FACTOR
        return CurvatureRate(factor, momentum=optimizers.momentum_of(optimizer))

    def _automatic_schedule(self) -> Schedule:
        return WarmUpDecay()

    def _observe(self) -> Observation:
        return Observation(self.global_step, self._session.total_steps, self.loss.record)

    def _pair(self, batch: Any) -> CloudPair:
        self._session.draws = []
        self._session.counted = False
        return CloudPair(*self.clouds(batch))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self._prepare(batch)

    def _prepare(self, batch: Any) -> None:
        if self._session.controlled is not self.trainer.optimizers[0]:
            self._take_control()
            self._start_curve(batch)
        self.controller.restore_lr()
        self._session.prepared_at = self._progress.batches
        self._session.batch = batch
        rule = self.controller.rule
        if isinstance(rule, CurvatureRate) and (rule.state.network_curvature is None or self._curvature_is_due()):
            # It is never lowered: a high rate flattens a network, and a rate that followed would never stop rising.
            measured = self._measure_curvature(batch)
            known = rule.state.network_curvature
            if known is None and not 0 < measured < math.inf:
                raise ValueError(
                    f"lr='auto' measured a curvature of {measured}: the network's output is not finite, or does not "
                    "respond to its parameters. Check the data and the initialisation, or give a rate"
                )
            self._progress.measured_at = self.global_step
            if known is None or known < measured < _MOST_SHARPENING * known:
                rule.state.network_curvature = measured

    def _own_names(self) -> dict[str, str]:
        return {"slicer": type(self.loss.slicer).__name__} if "slicer" in self._own_objects else {}

    def _start_curve(self, training_batch: Any, held_out: Any = None) -> None:
        if self._session.curve is not None or self._session.is_searching:
            return
        loaded = held_out_batch(self) if self.trainer.loggers else None
        if not wants_curve(self.trainer):
            return
        batch, key = next(
            ((one, "w2") for one in (loaded, held_out) if one is not None), (training_batch, self._own_rows_key)
        )

        def clouds() -> tuple[Tensor, Tensor]:
            with self._measuring(), group.alone(), full_precision(self.device):
                return self._curve_clouds(batch)

        self._session.curve = Curve(clouds, key, self._progress.marks)
        self._log_curve(self.global_step)

    def _curve_clouds(self, batch: Any) -> tuple[Tensor, Tensor]:
        return self.in_data_units(batch, *self._pair(batch)[:2])

    def _log_curve(self, step: int, if_affordable: bool = False) -> None:
        curve = self._session.curve
        values = curve.values() if curve is not None and (curve.is_affordable or not if_affordable) else {}
        for logger in self.loggers if values else ():
            logger.log_metrics(values, step=step)

    def _log_progress(self, step: int) -> None:
        if (rate := self.controller.state.applied_lr) is not None:
            for logger in self.loggers:
                logger.log_metrics({"applied_lr": rate}, step=step)
        self._log_curve(step, if_affordable=True)

    def _curvature_is_due(self) -> bool:
        step = self.global_step
        return step != self._progress.measured_at and (step in _EARLY_MEASUREMENTS or step % _MEASUREMENT_GAP == 0)

    def _measure_curvature(self, batch: Any) -> float:
        batch = apply_to_collection(batch, Tensor, lambda rows: rows.float() if rows.dtype in HALF_TYPES else rows)

        def forward() -> Tensor:
            with self._measuring(evaluating=False):
                return self._trained_rows(batch)

        with in_float32(self, self.device):
            return network_curvature(forward, self._trained_parameters())

    @contextmanager
    def _measuring(self, evaluating: bool = True) -> Iterator[None]:
        """Run the live weights with the same dropout at each call, and leave the random state as it was."""
        self._session.is_measuring = True
        try:
            with in_eval_mode(self) if evaluating else nullcontext(), same_randomness(self.device):
                yield
        finally:
            self._session.is_measuring = False

    def _trained_rows(self, batch: Any) -> Tensor:
        """The rows whose curvature sets the rate. The second cloud's count where they are trained too."""
        x, y = (cloud.flatten(0, -2) for cloud in self._pair(batch)[:2])
        self._session.trains_both |= y.requires_grad
        return 2 * torch.cat([x, y]) if self._session.trains_both else x

    def training_step(self, batch: Any, batch_idx: int) -> Tensor | None:
        if self._session.prepared_at != self._progress.batches:  # a subclass's on_train_batch_start skipped this one's
            self._prepare(batch)
        untouched = {} if self._guard.started else {name: value.clone() for name, value in self._weights().items()}
        pair = self._pair(batch)
        loss = self._training_loss(pair)
        record = self._record()._replace(value=loss)
        self._watch_order(batch, pair)
        self._progress.batches += 1
        self._session.counted = True
        if not self._guard.started:
            self._guard.start(self._shared(record.squared), self._spread(pair.y), untouched)
        self._guard.record(record.squared, self._weights)
        if (self.global_step + 1) % max(1, self.trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
            self.log("loss", loss, batch_size=1)
        objective = record.squared if self._session.is_auto else loss
        return objective if pair.penalty is None else objective + pair.penalty

    def _training_loss(self, pair: CloudPair) -> Tensor:
        """The promise of lockstep holds for this call, and perhaps not for a user's other uses of ``loss``."""
        given = self.loss.lockstep
        self.loss.lockstep = given or (self._session.in_lockstep and type(self).training_step is SWModule.training_step)
        try:
            return self._loss_of(pair)
        finally:
            self.loss.lockstep = given

    def _loss_of(self, pair: CloudPair) -> Tensor:
        labels = {} if pair.x_labels is None else {"x_labels": pair.x_labels, "y_labels": pair.y_labels}
        return self.loss(*pair[:4], **labels)

    def _record(self) -> LossRecord:
        assert self.loss.record is not None
        return self.loss.record

    def _shared(self, value: Tensor) -> float:
        return group.mean_over_ranks(value.detach()).item()

    def _spread(self, target: Tensor) -> float:
        return mean_variance(group.global_sample(target.detach().flatten(0, -2), 2048))

    def _watch_order(self, batch: Any, pair: CloudPair) -> None:
        if pair.y.ndim == 2 and not pair.y.requires_grad:
            self._session.watches["target"].add(pair.y, self._progress.batches)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        step = self.global_step + 1
        if not self._session.is_searching:
            if step % max(1, self.trainer.log_every_n_steps) == 0:  # type: ignore[attr-defined]
                self._log_progress(step)
            self._after_update(step, step == self._session.total_steps or self._is_told_to_stop())

    def _is_told_to_stop(self) -> bool:
        """Lightning goes on until its ``min_epochs`` and ``min_steps``, whatever ``should_stop`` says."""
        return self.trainer.should_stop and self.trainer.fit_loop._can_stop_early

    def _after_update(self, step: int, last: bool) -> None:
        if last and self._guard.started:
            self._session.checked_at = step
            with self._measuring():
                final = self._final_squared(self._session.batch)
            self.controller.review(self._weights(), step, final)
        elif self._guard.window_is_full:
            self.controller.review(self._weights(), step)

    def _final_squared(self, batch: Any) -> Tensor:
        self._loss_of(self._pair(batch))
        return self._record().squared

    def _log_now(self, name: str, value: Tensor, step: int) -> None:
        """Log at the update's own step. ``self.log`` would count batches."""
        self.trainer.callback_metrics[name] = value.detach()
        for logger in self.loggers:
            logger.log_metrics({name: value.item()}, step=step)

    def on_train_end(self) -> None:
        session = self._session
        # A callback may have ended the run between checks.
        if session.checked_at != self.global_step and session.batch is not None and not session.is_searching:
            with self.trainer.precision_plugin.forward_context():
                self._after_update(self.global_step, last=True)
        self._log_curve(self.global_step)
        session.batch = session.controlled = session.curve = None
        self.controller.detach()

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_loss("val_loss", without_padding(batch, batch_idx, self.trainer.val_dataloaders, dataloader_idx))

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._log_loss("test_loss", without_padding(batch, batch_idx, self.trainer.test_dataloaders, dataloader_idx))

    def _log_loss(self, name: str, batch: Any) -> None:
        self.log(name, self._loss_of(self._pair(batch)), batch_size=1, sync_dist=True)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_session": Session()})
