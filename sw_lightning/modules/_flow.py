"""What flows share: many updates in one Lightning step."""

from collections.abc import Iterator

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

_MOST_UPDATES_PER_BATCH = 50
_FINAL_DECAY_SHARE = 0.1


def updates_of_batch(trainer: Trainer) -> Iterator[int]:
    """The steps that one batch covers. Lightning's work per batch is spread over up to 50 of them.

    Batches are short at first, when the particles move fastest, so that callbacks see that motion.
    """
    start = trainer.global_step
    end = start + min(_MOST_UPDATES_PER_BATCH, 1 + start // 4)
    return iter(range(start, min(end, trainer.max_steps) if trainer.max_steps > 0 else end))


def final_decay(step: int, total_steps: int) -> float:
    """1, until it falls to 0 over the last tenth of a run, which removes the slices' noise from the result."""
    return min(1.0, (1 - step / total_steps) / _FINAL_DECAY_SHARE) if total_steps > 0 else 1.0


def log_now(module: LightningModule, name: str, value: Tensor) -> None:
    """Log at the update's own step. ``self.log`` would count batches."""
    module.trainer.callback_metrics[name] = value.detach()
    for logger in module.loggers:
        logger.log_metrics({name: value.item()}, step=module.global_step)
