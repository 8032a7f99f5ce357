"""A callback base that both of Lightning's import names accept, and what callbacks write to loggers."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import lightning.pytorch
import torch
from lightning.pytorch import LightningModule, Trainer

from sw_lightning._common.spawned import ReturnsResults
from sw_lightning.modules import SWModule

if TYPE_CHECKING:
    from matplotlib.figure import Figure

if TYPE_CHECKING or find_spec("pytorch_lightning") is None:
    _Either = lightning.pytorch.Callback
else:
    import pytorch_lightning

    class _Either(lightning.pytorch.Callback, pytorch_lightning.Callback):
        pass


class EitherCallback(_Either, ReturnsResults):
    """Its state reaches the parent process after ``ddp_spawn`` or ``ddp_notebook``, and a copy holds no hooks."""

    _NOT_COPIED: tuple[str, ...] = ()

    def __init__(self) -> None:
        self._expect_results()

    def _let_go(self) -> None:
        """Remove whatever was attached for training."""

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._let_go()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._let_go()
        if stage == "fit":
            self._send_results(trainer, self.state_dict)

    def _take_results(self, results: dict[str, Any]) -> None:
        if results:
            self.load_state_dict(results)

    def __getstate__(self) -> dict[str, Any]:
        # Lightning lends each callback the module's logging methods.
        own = {name: value for name, value in vars(self).items() if name not in ("log", "log_dict")}
        return self._with_origin(own | dict.fromkeys(self._NOT_COPIED))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._expect_results()


def can_trace(trainer: Trainer, batches: int) -> bool:
    """DDP records a static graph in its first backward pass, and would take a probe's for that one."""
    return batches > 0 or not getattr(trainer.strategy.model, "static_graph", False)


def logged_step(trainer: Trainer) -> int:
    """The axis of ``self.log``, where ``global_step`` counts each optimiser's updates. A flow counts its own."""
    if isinstance(trainer.lightning_module, SWModule):
        return trainer.global_step
    stepped = trainer.fit_loop.epoch_loop._batches_that_stepped  # it does not yet count the present batch
    return trainer.global_step if trainer.global_step <= stepped + 1 else stepped


def log_scalars(trainer: Trainer, scalars: Mapping[str, float]) -> None:
    """Write to every logger at the current step, and make the values available to other callbacks."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in scalars.items()})
    for logger in trainer.loggers:
        logger.log_metrics(dict(scalars), step=logged_step(trainer))


def log_figure(trainer: Trainer, name: str, draw: Callable[[], "Figure"]) -> None:
    """Send a matplotlib figure to the loggers that take one. Without any, it is never drawn."""
    if trainer.is_global_zero:
        for writer in writers(trainer, "add_figure"):
            writer.add_figure(name, draw(), logged_step(trainer), close=False)


def writers(trainer: Trainer, method: str) -> list[Any]:
    """The loggers' own writers that have this method, as TensorBoard's does."""
    found = [getattr(logger, "experiment", None) for logger in trainer.loggers]
    return [writer for writer in found if hasattr(writer, method)]
