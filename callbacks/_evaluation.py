"""What the callbacks that evaluate a translator or a generator share."""

from typing import Any

import torch
from torch import Tensor

from sw_lightning._checks import as_points
from sw_lightning.callbacks._base import EitherCallback


class EvaluatingCallback(EitherCallback):
    """Evaluates before training and after each epoch, on rank 0 alone and with no collective."""

    def __init__(self, source: Any, target: Any) -> None:
        self._source = None if source is None else torch.as_tensor(source)
        self._target = as_points("target", target)

    def _outputs(self, pl_module: Any) -> Tensor:
        """The translated source, or as many samples as there are target rows, always from the same noise."""
        if self._source is not None:
            return pl_module.predict(self._source.to(pl_module.device)).flatten(1)
        return pl_module.sample(len(self._target), torch.Generator().manual_seed(0)).flatten(1)

    def _evaluate(self, trainer: Any, pl_module: Any, outputs: Tensor) -> None:
        raise NotImplementedError

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.global_step == 0:
            self.on_train_epoch_end(trainer, pl_module)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        # Weights that have just diverged are the module's to mend.
        if trainer.is_global_zero and (outputs := self._outputs(pl_module)).isfinite().all():
            self._evaluate(trainer, pl_module, outputs)
