"""A flow's distance to its target over time, and frames for an animation."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sw_lightning.callbacks._base import EitherCallback, log_scalars

_MOST_FRAME_ROWS = 1500
_MOST_FRAME_VALUES = 200_000


class FlowMonitor(EitherCallback):
    """Measures a ``ParticleFlow`` or ``DatasetFlow`` at ever longer intervals and at the end. Rank 0 does the work.

    Args:
        measure: Takes the particles, and returns distances by name. They are logged, with their ``_start`` values.
        growth: The factor by which the step count must grow between measurements.

    Attributes:
        curve: The measurements, each with its ``step``.
        frames: Pairs of a step and evenly spaced particles, flattened.
    """

    def __init__(self, measure: Callable[[Tensor], Mapping[str, float]], growth: float = 1.5) -> None:
        super().__init__()
        if not growth >= 1:
            raise ValueError(f"growth must be at least 1, got {growth!r}")
        self._measure = measure
        self._growth = growth
        self.curve: list[dict[str, float]] = []
        self.frames: list[tuple[int, Tensor]] = []

    @staticmethod
    def frame_rows(particles: Tensor) -> slice:
        """The rows that a frame holds."""
        most = min(_MOST_FRAME_ROWS, max(16, _MOST_FRAME_VALUES // particles[0].numel()))
        return slice(None, None, -(-len(particles) // most))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.global_step == 0:
            self.curve = []
            self.frames = []
            self._record(trainer, pl_module, last=False)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: object, batch_idx: int
    ) -> None:
        self._record(trainer, pl_module, last=trainer.should_stop or trainer.global_step == trainer.max_steps)

    def _record(self, trainer: Trainer, pl_module: LightningModule, last: bool) -> None:
        step = trainer.global_step
        particles = pl_module.get_parameter("particles").detach()
        if not particles.isfinite().all():
            return
        if trainer.is_global_zero and (last or not self.frames or step >= 1.15 * self.frames[-1][0]):
            self.frames.append(
                (step, particles[self.frame_rows(particles)].flatten(1).to("cpu", torch.float32, copy=True))
            )
        if last or not self.curve or step >= self._growth * self.curve[-1]["step"]:
            measured = self._measure(particles) if trainer.is_global_zero else {}
            values = trainer.strategy.broadcast({name: float(value) for name, value in measured.items()})
            self.curve.append({"step": step, **values})
            log_scalars(
                trainer, values | {f"{name}_start": self.curve[0][name] for name in values if name in self.curve[0]}
            )

    def state_dict(self) -> dict[str, Any]:
        return {"curve": list(self.curve), "frames": list(self.frames)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.curve = list(state_dict["curve"])
        self.frames = list(state_dict["frames"])
