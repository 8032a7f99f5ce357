"""The interface of a stage, and the chain that fits, applies and stores several."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common.numerics import full_precision
from sw_lightning.stages._batch import Batch


class Stage(nn.Module):
    """One step of a map, from rows to rows. Write ``fit`` and ``forward``, and keep what is fitted in buffers.

    A buffer may start empty and take any shape in ``fit``. Checkpoints restore it at that shape.

    Attributes:
        name: What the report calls it.
    """

    name = "stage"

    def fit(self, training: Batch, validation: Batch | None) -> bool | None:
        """Learn to move ``training.source``, which earlier stages have moved already, towards ``training.target``.

        Rows are float32 and on the CPU. ``validation`` holds other rows, for any choice that the stage has to make.
        Return False to be left out of the chain.
        """
        raise NotImplementedError

    def refit(self, rows: Batch) -> None:
        """Keep the choices that ``fit`` made, and learn the rest again from these rows, the validation rows among them.

        It is called once all stages and the network have been fitted. By default it does nothing.
        """

    def inverse(self, rows: Tensor) -> Tensor:
        """The rows that ``forward`` takes to these, if the stage can tell."""
        raise NotImplementedError(f"the stage {self.name!r} has no inverse")

    def forward(self, rows: Tensor) -> Tensor:
        """Move rows of shape (n, d), each without regard to the others."""
        raise NotImplementedError

    def given(self, rows: Tensor, context: Tensor | None) -> Tensor:
        """``forward``, for rows whose kept columns (n, k) may be known. Most stages have no use for those."""
        return self(rows)

    def advance(self, batch: Batch) -> Batch:
        """What the next stage gets: the batch with its source moved. A stage may also change the weights."""
        return batch._replace(source=self.given(batch.source, batch.source_context))

    def trace(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        """The moved rows by the stage's name. A stage of several parts gives the rows after each."""
        return {self.name: self.given(rows, context)}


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
        self.register_load_state_dict_pre_hook(take_saved_shapes)

    def __iter__(self) -> Iterator[Any]:
        return (stage for stage, used in zip(self.stages, self.in_use, strict=True) if used)

    def forget(self) -> None:
        """Leave rows as they are, until the next ``fit``."""
        self.in_use = [False] * len(self.stages)

    def fit(self, training: Batch, validation: Batch | None = None) -> dict[str, float]:
        """Fit each stage on what the earlier ones leave, and return the seconds that each took, by its name.

        Rows that hold one of the ``far_values`` are left out.
        """
        self.cpu().float().forget()
        training, validation, seconds = (
            training.without_far_values(),
            validation and validation.without_far_values(),
            {},
        )
        for place, stage in enumerate(self.stages):
            assert isinstance(stage, Stage)
            started = time.perf_counter()
            if stage.fit(training, validation) is not False:
                self.in_use[place], training, validation = (
                    True,
                    stage.advance(training),
                    validation and stage.advance(validation),
                )
            seconds[stage.name] = time.perf_counter() - started
        return seconds

    def refit(self, rows: Batch) -> dict[str, float]:
        """The same for each stage's ``refit``."""
        rows, seconds = rows.without_far_values(), {}
        for stage in self.cpu().float():
            started = time.perf_counter()
            stage.refit(rows)
            rows, seconds[stage.name] = stage.advance(rows), time.perf_counter() - started
        return seconds

    def inverse(self, rows: Tensor) -> Tensor:
        """The rows that ``forward`` takes to these, if every stage in use has an inverse."""
        for stage in reversed(list(self)):
            rows = stage.inverse(rows)
        return rows

    def forward(self, rows: Tensor, context: Tensor | None = None) -> Tensor:
        """Move rows (n, d) through the stages in use. ``context`` holds their kept columns, if those are known."""
        for stage in self:
            rows = stage.given(rows, context)
        return rows

    def advance(self, batch: Batch) -> Batch:
        """The batch as the stages in use leave it."""
        with full_precision(batch.target.device):
            for stage in self:
                batch = stage.advance(batch)
        return batch

    def trace(self, rows: Tensor, context: Tensor | None = None) -> dict[str, Tensor]:
        """The rows after each stage in use, by its name."""
        found: dict[str, Tensor] = {}
        for stage in self:
            found |= (parts := stage.trace(rows, context))
            *_, rows = parts.values()
        return found

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.in_use, dtype=torch.int64)

    def set_extra_state(self, state: Tensor) -> None:
        self.in_use = state.bool().tolist()


def take_saved_shapes(chain: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for path, module in chain.named_modules(prefix=prefix.rstrip(".")):
        for name, buffer in module._buffers.items():
            if (saved := state.get(f"{path}.{name}".lstrip("."))) is not None and (
                buffer is None or buffer.shape != saved.shape
            ):
                module._buffers[name] = torch.empty_like(saved) if buffer is None else buffer.new_empty(saved.shape)
