"""The interface of a stage, and the chain that fits, applies and stores several."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._numerics import full_precision
from sw_lightning.stages._batch import Batch


class Stage(nn.Module):
    """One step of a map, from rows to rows. Write ``fit`` and ``forward``, and keep what is fitted in buffers.

    A buffer may start empty and take any shape in ``fit``. Checkpoints restore it at that shape.

    Attributes:
        name: What the report calls it.
    """

    name = "stage"

    def fit(self, training: Batch, validation: Batch | None) -> None:
        """Learn to move ``training.source``, which earlier stages have moved already, towards ``training.target``.

        Rows are float32 and on the CPU. ``validation`` holds other rows, for any choice that the stage has to make.
        """
        raise NotImplementedError

    def forward(self, rows: Tensor) -> Tensor:
        """Move rows of shape (n, d), each without regard to the others."""
        raise NotImplementedError

    def advance(self, batch: Batch) -> Batch:
        """What the next stage gets: the batch with its source moved."""
        return batch._replace(source=self(batch.source))

    def trace(self, rows: Tensor) -> dict[str, Tensor]:
        """The moved rows by the stage's name. A stage of several parts gives the rows after each."""
        return {self.name: self(rows)}


class Chain(nn.Module):
    """Stages in order. Until it is fitted, it leaves rows as they are.

    Attributes:
        stages: All that were given.
        in_use: For each, whether it is applied.
    """

    def __init__(self, stages: Iterable[Stage] = (), *, fitted: bool = False) -> None:
        super().__init__()
        self.stages = nn.ModuleList(stages)
        self.in_use = [fitted] * len(self.stages)
        self.register_load_state_dict_pre_hook(_take_saved_shapes)

    def __iter__(self) -> Iterator[Any]:
        return (stage for stage, used in zip(self.stages, self.in_use, strict=True) if used)

    def forget(self) -> None:
        """Leave rows as they are, until the next ``fit``."""
        self.in_use = [False] * len(self.stages)

    def fit(self, training: Batch, validation: Batch | None = None) -> dict[str, float]:
        """Fit each stage on what the earlier ones leave, and return the seconds that each took, by its name."""
        self.cpu().float().forget()
        seconds = {}
        for place, stage in enumerate(self.stages):
            assert isinstance(stage, Stage)
            started = time.perf_counter()
            stage.fit(training, validation)
            training, validation = stage.advance(training), validation and stage.advance(validation)
            self.in_use[place], seconds[stage.name] = True, time.perf_counter() - started
        return seconds

    def forward(self, rows: Tensor) -> Tensor:
        """Move rows of shape (n, d) through the stages in use."""
        for stage in self:
            rows = stage(rows)
        return rows

    def advance(self, batch: Batch) -> Batch:
        """The batch as the stages in use leave it."""
        with full_precision(batch.target.device):
            for stage in self:
                batch = stage.advance(batch)
        return batch

    def trace(self, rows: Tensor) -> dict[str, Tensor]:
        """The rows after each stage in use, by its name."""
        found: dict[str, Tensor] = {}
        for stage in self:
            found |= (parts := stage.trace(rows))
            *_, rows = parts.values()
        return found

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.in_use, dtype=torch.int64)

    def set_extra_state(self, state: Tensor) -> None:
        self.in_use = state.bool().tolist()


def _take_saved_shapes(chain: Chain, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name, buffer in list(chain.named_buffers()):
        if (saved := state.get(prefix + name)) is not None and saved.shape != buffer.shape:
            owner, _dot, own_name = name.rpartition(".")
            setattr(chain.get_submodule(owner), own_name, buffer.new_empty(saved.shape))
