"""What flows share: many updates in one Lightning step, each with Polyak's rate."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim import Optimizer

from sw_lightning.loss import LossRecord
from sw_lightning.modules._base import SWModule
from sw_lightning.modules._optimizers import UNIT_RATE
from sw_lightning.rates import Observation, innermost

_MOST_UPDATES_PER_BATCH = 50


class Flow(SWModule):
    particles: nn.Parameter
    _observation: Observation | None = None
    _own_rows_key = "w2"  # a flow moves only its own points, so none is held out

    def _start_at(self, points: Tensor) -> None:
        self.automatic_optimization = False
        self.particles = nn.Parameter(points.clone())
        del self.hparams["schedule"]

    def _own_optimizer(self, parameters: list[Tensor]) -> Optimizer:
        return torch.optim.SGD(parameters, UNIT_RATE if isinstance(self.lr, str) else self.lr, momentum=self.momentum)

    def _planned_steps(self) -> float:
        return self.trainer.max_steps if self.trainer.max_steps > 0 else math.inf

    def _observe(self) -> Observation:
        assert self._observation is not None
        return self._observation

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if isinstance(innermost(self.trainer.optimizers[0]), torch.optim.LBFGS):
            raise ValueError("LBFGS needs the same loss twice, and a flow draws new slices each time; use SGD or Adam")
        if any(config.reduce_on_plateau for config in self.trainer.lr_scheduler_configs):
            raise ValueError("a flow cannot step ReduceLROnPlateau; with lr='auto' it lowers its rate by itself")

    def _updates(self, batch: object) -> Iterator[int]:
        """The steps that one batch covers. Lightning's work per batch is spread over up to 50 of them.

        Batches are short at first, when the particles move fastest, so that callbacks see that motion.
        """
        self._prepare(batch)
        self._log_progress(start := self.global_step)
        end = start + min(_MOST_UPDATES_PER_BATCH, 1 + start // 4)
        return iter(range(start, int(min(end, self._session.total_steps))))

    def _descend(self, direction: Tensor, loss: Tensor, descent: Tensor, record: LossRecord | None = None) -> None:
        values = torch.stack([loss.detach().to(descent), descent]).tolist() if self._session.is_auto else (None, None)
        self._observation = Observation(self.global_step, self._session.total_steps, record, *values)
        # Under 16-mixed precision, Lightning's step takes the gradient to be scaled.
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        direction = direction.to(self.particles.dtype).view_as(self.particles)
        self.particles.grad = direction if scaler is None else scaler.scale(direction)
        optimizer = self.optimizers()
        (optimizer[0] if isinstance(optimizer, list) else optimizer).step()
        self._observation = None
        for config in self.trainer.lr_scheduler_configs:
            self.lr_scheduler_step(config.scheduler, None)

    # A flow has nothing to validate, and Lightning would ask for a loader if these were overridden.
    validation_step = LightningModule.validation_step  # type: ignore[assignment]
    test_step = LightningModule.test_step  # type: ignore[assignment]
