"""What the callbacks that evaluate a module's outputs share, and when they are due."""

import inspect
import math
import os
import random
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from sw_lightning._common.checks import as_points, as_tensor, check_count, working_dtype
from sw_lightning._common.modes import in_eval_mode, is_sharded, same_randomness
from sw_lightning._common.numerics import widest_float
from sw_lightning._common.random import derived_seed
from sw_lightning.callbacks._base import EitherCallback, can_trace, log_scalars
from sw_lightning.callbacks._probe import Probe
from sw_lightning.callbacks._terms import Convention
from sw_lightning.loss import LossRecord, is_law, sample_law
from sw_lightning.modules import NetworkModule, SWGenerator, SWModule

_SHARE_OF_TIME = 0.025


@dataclass
class Schedule:
    every_n_epochs: int | None
    every_n_steps: int | None
    began: float = field(default_factory=time.perf_counter)
    spent: float = 0.0
    latest: float = 0.0
    is_read: bool = False

    def __post_init__(self) -> None:
        for name in ("every_n_epochs", "every_n_steps"):
            if (count := getattr(self, name)) is not None:
                check_count(name, count)

    def start(self, trainer: Trainer, keys: Collection[str]) -> None:
        """Find the callbacks that read one of ``keys``, as ``EarlyStopping`` and ``ModelCheckpoint`` do."""
        self.began = time.perf_counter()
        self.spent = 0.0
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        readers = [one for one in callbacks if isinstance(key := getattr(one, "monitor", None), str) and key in keys]
        self.is_read = bool(readers) or any(config.monitor in keys for config in trainer.lr_scheduler_configs)
        self._step_gaps = [
            gap for gap in (self.every_n_steps, *(getattr(one, "_every_n_train_steps", 0) for one in readers)) if gap
        ]
        self._timed = [one for one in readers if getattr(one, "_train_time_interval", None)]

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_timed": []}

    def count(self, seconds: float) -> None:
        self.spent = self.spent + seconds
        self.latest = seconds

    def wants_epoch(self, trainer: Trainer, batch: int) -> bool:
        """Whether to evaluate at the end of this epoch. All ranks must ask, and all get the first's answer."""
        steps_left = (trainer.num_training_batches - batch) / trainer.accumulate_grad_batches
        is_last = trainer.current_epoch + 1 == trainer.max_epochs or _steps_to_end(trainer) <= math.ceil(
            min(steps_left, 1e18)
        )
        if is_last or self.is_read:
            return True
        if self.every_n_epochs or self.every_n_steps:
            return bool(self.every_n_epochs) and (trainer.current_epoch + 1) % (self.every_n_epochs or 1) == 0
        return trainer.strategy.broadcast(
            self.spent + self.latest <= _SHARE_OF_TIME * (time.perf_counter() - self.began)
        )

    def is_near_a_check(self, trainer: Trainer, batch: int, within: int) -> bool:
        """Whether values may be needed inside the epoch, before that many more batches have passed."""
        if self._timed or any(-(trainer.global_step + 1) % gap < within for gap in self._step_gaps):
            return True
        if not (self.is_read and trainer.enable_validation):
            return False
        passed = batch if trainer.check_val_every_n_epoch is not None else trainer.fit_loop.epoch_loop.total_batch_idx
        gap = trainer.val_check_batch
        return not isinstance(gap, int) or -(passed + 1) % gap < within

    def wants_step(self, trainer: Trainer) -> bool:
        """Whether to evaluate after the update that was just made. All ranks must ask."""
        if any(trainer.global_step % gap == 0 for gap in self._step_gaps):
            return True
        # A timed checkpoint looks at its clock just after this, so the margin covers the time in between.
        waits = [
            one._train_time_interval.total_seconds() - time.monotonic() + (one._last_time_checked or math.inf)
            for one in self._timed
        ]
        return bool(waits) and trainer.strategy.broadcast(min(waits) < 0.1)


def _steps_to_end(trainer: Trainer) -> float:
    return trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf


def is_near_the_end(trainer: Trainer, batch: int, within: int) -> bool:
    """Of the epoch, or of the run."""
    left = min(trainer.num_training_batches - batch, _steps_to_end(trainer) * trainer.accumulate_grad_batches)
    return trainer.is_last_batch or left <= within


Maker = Callable[..., Any]
"""Makes samples. It is called with the module, or with nothing if it takes no argument."""

_WANTED_ROWS = 1000
_MOST_BATCHES = 4
_MOST_PAIRS = 8


def _placed(rows: Tensor, device: torch.device) -> Tensor:
    """Apple's MPS has no float64."""
    return rows.to(widest_float(device)).to(device) if rows.dtype == torch.float64 else rows.to(device)


def rows_of(given: Any) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given
    from sw_lightning.files import read_points  # it loads pandas, which most users of a callback do not need

    return read_points(given, flatten=False)


class EvaluatingCallback(EitherCallback):
    """Evaluates before training, and then by its ``Schedule``. Rank 0 does the work, and all ranks get the values.

    What is not given is found: the clouds of the loss's first SW term, in the first batch and in the last ones
    before each evaluation.
    """

    _NOT_COPIED = ("_probe",)
    _KEYS: tuple[str, ...] = ()

    def __init__(self, source: Any, target: Any, samples: Maker | None, schedule: Schedule) -> None:
        super().__init__()
        self._schedule = schedule
        if callable(source):
            source, samples = None, source
        self._maker = samples
        self._source = None if source is None else as_tensor(rows_of(source))
        self._law = target if is_law(target) else None
        rows = None if target is None or is_law(target) else as_tensor(rows_of(target))
        self._target = None if rows is None else as_points("target", rows)
        self._row_shape: tuple[int, ...] = () if rows is None else rows.shape[1:]
        self._probe: Probe | None = None
        self._known: dict[int, Convention] = {}
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._has_started = self._has_warned = False
        self._wants_epoch: bool | None = None
        self._reported_at = -1

    @property
    def _has_target(self) -> bool:
        return self._target is not None or self._law is not None

    def _target_for(self, outputs: Tensor, seen: Tensor | None = None) -> Any:
        if self._law is not None:
            return sample_law(self._law, len(outputs), outputs, derived_seed("target")).detach()
        return seen if self._target is None else self._target

    def _can_make(self, pl_module: LightningModule) -> bool:
        samples = self._has_target and callable(getattr(pl_module, "sample", None))
        return self._maker is not None or self._source is not None or samples

    def _outputs(self, pl_module: LightningModule) -> Tensor:
        """The translated source, or samples that always come from the same noise.

        Training's randomness is untouched.
        """
        module: Any = pl_module
        with in_eval_mode(module), same_randomness(module.device, seed=0), _same_host_randomness():
            if self._maker is not None:
                made = self._maker(module) if _takes_arguments(self._maker) else self._maker()
            elif self._source is not None:
                source = _placed(self._source, module.device)
                predicts = callable(getattr(module, "predict", None))
                made = module.predict(source) if predicts else module(source.to(module.dtype))
            else:
                noise = [torch.Generator().manual_seed(0)] if isinstance(module, SWGenerator) else []
                made = module.sample(_WANTED_ROWS if self._target is None else len(self._target), *noise)
        self._row_shape = as_tensor(made).shape[1:]
        return as_tensor(made).detach().flatten(1)

    def _pairs(self, pl_module: LightningModule) -> list[tuple[Tensor, Tensor]]:
        """Outputs and their target: one pair, or a few if the loss compares batches of clouds."""
        made = self._outputs(pl_module) if self._can_make(pl_module) else None
        if made is not None and self._has_target:
            return [(made, self._target_for(made))]
        if not self._seen:
            return []
        if self._seen[-1][0].ndim == 3 and made is None and not self._has_target:
            return list(zip(*(clouds[:_MOST_PAIRS] for clouds in self._seen[-1]), strict=False))
        x, y = (torch.cat([cloud.flatten(0, -2) for cloud in side]) for side in zip(*self._seen, strict=True))
        outputs = x if made is None else made
        return [(outputs, self._target_for(outputs, y))]

    def _evaluate(self, trainer: Trainer, pairs: list[tuple[Tensor, Tensor]], is_start: bool) -> dict[str, float]:
        """On rank 0. Returns the values to log."""
        raise NotImplementedError

    def _failed(self) -> dict[str, float]:
        """The values to log when there is nothing finite to evaluate."""
        return {}

    def _report(self, trainer: Trainer, pl_module: LightningModule, is_start: bool) -> None:
        """Once for each batch at most, and only from clouds that are as new as the weights."""
        if self._reported_at == self._batches:
            return
        self._reported_at = self._batches
        values = dict[str, float]()
        started = time.perf_counter()
        takes_part = trainer.is_global_zero or is_sharded(trainer.strategy.model or pl_module)
        if takes_part and (self._seen_at == self._batches or not self._must_look(pl_module)):
            with torch.inference_mode(False):
                pairs = [(x.to(working_dtype(x)), y) for x, y in self._pairs(pl_module) if trainer.is_global_zero]
                if pairs and all(x.isfinite().all() and y.isfinite().all() and len(x) and len(y) for x, y in pairs):
                    values = self._evaluate(trainer, pairs, is_start)
                elif pairs:  # weights that have just diverged are the module's to mend
                    values = self._failed()
        if values := trainer.strategy.broadcast(values):
            log_scalars(trainer, values)
        self._schedule.count(time.perf_counter() - started)

    def _must_look(self, pl_module: LightningModule) -> bool:
        return not self._has_target or not self._can_make(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = []
        self._has_started = trainer.global_step > 0
        self._wants_epoch = None
        self._batches = 0
        self._seen_at = -1
        self._reported_at = -1
        self._step = trainer.global_step
        self._schedule.start(trainer, self._KEYS)
        if not self._must_look(pl_module) and not self._has_started:
            self._report(trainer, pl_module, is_start=True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._let_go()
        self._batches += 1
        # A flow makes many updates in one batch, so its end cannot be foreseen.
        is_flow = isinstance(pl_module, SWModule) and not pl_module.automatic_optimization
        if self._wants_epoch is None and is_near_the_end(trainer, batch_idx, _MOST_BATCHES):
            self._wants_epoch = self._schedule.wants_epoch(trainer, batch_idx)
        wanted = self._wants_epoch or is_flow or self._schedule.is_near_a_check(trainer, batch_idx, _MOST_BATCHES)
        if self._must_look(pl_module) and (wanted or not self._has_started) and can_trace(trainer, self._batches - 1):
            ours = isinstance(pl_module, SWModule)
            see = partial(self._see, pl_module, batch)
            self._probe = Probe(see, None if ours else lambda _, terms: terms and see(terms[0].record), self._known)

    def _see(self, pl_module: LightningModule, batch: Any, record: LossRecord) -> None:
        """Keeps a batch's first term, with the moving cloud first."""
        if self._seen_at == self._batches:
            return
        x, y = (record.y, record.x) if record.y.requires_grad and not record.x.requires_grad else (record.x, record.y)
        if isinstance(pl_module, SWModule):
            x, y = pl_module.in_data_units(batch, x.detach(), y.detach())
        if isinstance(pl_module, NetworkModule):
            self._row_shape, x, y = x.shape[1:], x.flatten(1), y.flatten(1)
        if isinstance(pl_module, NetworkModule) and not self._has_started:  # by now it has fitted its start
            x = pl_module.untranslated(batch, x)
        if self._seen and self._seen[-1][0].shape[-1] != x.shape[-1]:
            return
        earlier = self._seen if self._seen_at == self._batches - 1 else []
        wanted = min(_MOST_BATCHES, -(-_WANTED_ROWS // max(1, x.shape[:-1].numel())))
        self._seen = [*earlier, (x.detach().clone(), y.detach())][-wanted:]
        self._seen_at = self._batches

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Any, batch_idx: int
    ) -> None:
        has_looked = self._probe is not None
        has_stepped = trainer.global_step != self._step
        self._step = trainer.global_step
        self._let_go()
        if has_looked and not self._has_started:
            self._has_started = True
            self._report(trainer, pl_module, is_start=True)
        elif has_stepped and self._schedule.wants_step(trainer):
            self._report(trainer, pl_module, is_start=False)

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit" and not trainer.sanity_checking and self._schedule.is_read:
            self._report(trainer, pl_module, is_start=False)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._let_go()
        # A run that something stops early was not foreseen to end.
        is_last = trainer.should_stop or trainer.global_step == trainer.max_steps
        if self._wants_epoch or is_last or self._schedule.is_read:
            self._report(trainer, pl_module, is_start=False)
        self._wants_epoch = None
        if (
            self._must_look(pl_module)
            and self._has_started
            and self._reported_at > 0
            and not (self._seen or self._has_warned)
        ):
            self._has_warned = True
            name = type(self).__name__
            rank_zero_warn(
                f"{name} found no SW term in the loss; give it samples=, a function that makes them, and target=."
            )

    def _let_go(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self._probe = None


@contextmanager
def _same_host_randomness() -> Iterator[None]:
    """A user's sampler may draw from NumPy or from Python."""
    states = np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


def _takes_arguments(function: Maker) -> bool:
    return any(one.default is one.empty for one in inspect.signature(function).parameters.values())
