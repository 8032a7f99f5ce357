"""When a callback that evaluates is due: as often as its share of the time allows, and whenever its values are read."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from lightning.pytorch import Trainer

from sw_lightning._common.checks import check_count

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
        self.began, self.spent = time.perf_counter(), 0.0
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
        self.spent, self.latest = self.spent + seconds, seconds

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
