"""What the callbacks that evaluate a module's outputs share."""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor

from sw_lightning._checks import as_points, as_tensor, working_dtype
from sw_lightning._modes import in_eval_mode, same_randomness
from sw_lightning.callbacks._base import EitherCallback, log_scalars
from sw_lightning.files import read_points
from sw_lightning.loss import LossRecord
from sw_lightning.modules import SWGenerator, SWModule
from sw_lightning.tracing import Convention, Probe, Term

Maker = Callable[..., Any]
"""Makes samples. It is called with the module, or with nothing if it takes no argument."""

_WANTED_ROWS, _MOST_BATCHES, _MOST_PAIRS = 1000, 4, 8


def rows_of(given: Any) -> Any:
    return read_points(given, flatten=False) if isinstance(given, str | os.PathLike) else given


class EvaluatingCallback(EitherCallback):
    """Evaluates before training and after each epoch. Rank 0 does the work, and all ranks get the values.

    What is not given is found: the clouds of the loss's first SW term, in the first batch and in each epoch's last
    ones.
    """

    _NOT_COPIED = ("_probe",)

    def __init__(self, source: Any, target: Any, samples: Maker | None) -> None:
        super().__init__()
        if callable(source):
            source, samples = None, source
        self._maker = samples
        self._source = None if source is None else as_tensor(rows_of(source))
        self._target = None if target is None else as_points("target", rows_of(target))
        self._probe: Probe | None = None
        self._known: dict[int, Convention] = {}
        self._seen: list[tuple[Tensor, Tensor]] = []
        self._seen_in_batch = self._has_started = self._has_warned = False

    def _can_make(self, pl_module: LightningModule) -> bool:
        samples = self._target is not None and callable(getattr(pl_module, "sample", None))
        return self._maker is not None or self._source is not None or samples

    def _outputs(self, pl_module: LightningModule) -> Tensor:
        """The translated source, or samples that always come from the same noise.

        Training's randomness is untouched.
        """
        module: Any = pl_module
        with in_eval_mode(module), same_randomness(module.device):
            torch.default_generator.manual_seed(0)
            if self._maker is not None:
                made = self._maker(module) if _takes_arguments(self._maker) else self._maker()
            elif self._source is not None:
                predicts = callable(getattr(module, "predict", None))
                made = (
                    module.predict(self._source.to(module.device))
                    if predicts
                    else module(self._source.to(module.device, module.dtype))
                )
            else:
                assert self._target is not None
                noise = [torch.Generator().manual_seed(0)] if isinstance(module, SWGenerator) else []
                made = module.sample(len(self._target), *noise)
        return as_tensor(made).detach().flatten(1)

    def _pairs(self, pl_module: LightningModule) -> list[tuple[Tensor, Tensor]]:
        """Outputs and their target: one pair, or a few if the loss compares batches of clouds."""
        made = self._outputs(pl_module) if self._can_make(pl_module) else None
        if made is not None and self._target is not None:
            return [(made, self._target)]
        if not self._seen:
            return []
        if self._seen[-1][0].ndim == 3 and made is None and self._target is None:
            return list(zip(*(clouds[:_MOST_PAIRS] for clouds in self._seen[-1]), strict=False))
        x, y = (torch.cat([cloud.flatten(0, -2) for cloud in side]) for side in zip(*self._seen, strict=True))
        return [(x if made is None else made, y if self._target is None else self._target)]

    def _evaluate(self, trainer: Trainer, pairs: list[tuple[Tensor, Tensor]], is_start: bool) -> dict[str, float]:
        """On rank 0. Returns the values to log."""
        raise NotImplementedError

    def _failed(self) -> dict[str, float]:
        """The values to log when there is nothing finite to evaluate."""
        return {}

    def _report(self, trainer: Trainer, pl_module: LightningModule, is_start: bool) -> None:
        values: dict[str, float] = {}
        if trainer.is_global_zero:
            pairs = [(x.to(working_dtype(x)), y) for x, y in self._pairs(pl_module)]
            if pairs and all(x.isfinite().all() and y.isfinite().all() and len(x) and len(y) for x, y in pairs):
                values = self._evaluate(trainer, pairs, is_start)
            elif pairs:  # weights that have just diverged are the module's to mend
                values = self._failed()
        if values := trainer.strategy.broadcast(values):
            log_scalars(trainer, values)

    def _must_look(self, pl_module: LightningModule) -> bool:
        return self._target is None or not self._can_make(pl_module)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen, self._has_started = [], trainer.global_step > 0
        if not self._must_look(pl_module) and not self._has_started:
            self._report(trainer, pl_module, is_start=True)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._let_go()
        if not self._must_look(pl_module):
            return
        wanted = (
            min(_MOST_BATCHES, -(-_WANTED_ROWS // max(1, self._seen[-1][0].shape[:-1].numel()))) if self._seen else 1
        )
        steps_left = trainer.max_steps - trainer.global_step if trainer.max_steps > 0 else math.inf
        if (
            not self._has_started
            or trainer.is_last_batch
            or min(trainer.num_training_batches - batch_idx, steps_left) <= wanted
            or isinstance(pl_module, SWModule)
        ):
            self._seen_in_batch, self._wanted = False, wanted
            self._probe = Probe(self._see, None if isinstance(pl_module, SWModule) else self._see_terms, self._known)

    def _see(self, record: LossRecord) -> None:
        """Keeps a batch's first term, with the moving cloud first."""
        x, y = (record.y, record.x) if record.y.requires_grad and not record.x.requires_grad else (record.x, record.y)
        if self._seen and self._seen[-1][0].shape[-1] != x.shape[-1]:
            return
        if not self._seen_in_batch:
            self._seen_in_batch = True
            self._seen = [*self._seen, (x.detach().clone(), y.detach())][-self._wanted :]

    def _see_terms(self, loss: Tensor, terms: list[Term]) -> None:
        for term in terms[:1]:
            self._see(term.record)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: object, batch: Any, batch_idx: int
    ) -> None:
        self._let_go()
        if self._must_look(pl_module) and not self._has_started:
            self._has_started = True
            self._report(trainer, pl_module, is_start=True)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._let_go()
        self._report(trainer, pl_module, is_start=False)
        if self._must_look(pl_module) and not self._seen and not self._has_warned:
            self._has_warned = True
            name = type(self).__name__
            rank_zero_warn(
                f"{name} found no SW term in the loss; give it samples=, a function that makes them, and target=."
            )

    def _let_go(self) -> None:
        if self._probe is not None:
            self._probe.close()
        self._probe = None


def _takes_arguments(function: Maker) -> bool:
    return any(one.default is one.empty for one in inspect.signature(function).parameters.values())
