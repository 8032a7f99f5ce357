"""A callback base that both of Lightning's import names accept, and what callbacks write to loggers."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import torch

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    EitherCallback = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class EitherCallback(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass


def log_scalars(trainer: Any, scalars: Mapping[str, float]) -> None:
    """Write to every logger at the current step, and make the values available to other callbacks."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in scalars.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=trainer.global_step)


def log_figure(trainer: Any, name: str, draw: Callable[[], Any]) -> None:
    """Send a matplotlib figure to the loggers that take one. Without any, it is never drawn."""
    if trainer.is_global_zero:
        for logger in trainer.loggers:
            if hasattr(logger.experiment, "add_figure"):
                logger.experiment.add_figure(name, draw(), trainer.global_step, close=False)
