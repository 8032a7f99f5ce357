"""One part of a map."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from sw_lightning._common.batch import Batch

KINDS: dict[str, type["Operation"]] = {}
"""This package's operations, by the names under which checkpoints store them."""


class Tensors(nn.Module):
    """A module whose buffers are named in ``holds``. Those that are not given start empty, and may take any shape."""

    holds: ClassVar[str] = ""

    def __init__(self, **tensors: Tensor) -> None:
        super().__init__()
        for name in self.holds.split():
            self.register_buffer(name, tensors.get(name, torch.empty(0)))

    def __getattr__(self, name: str) -> Any:
        return super().__getattr__(name)


class Operation(Tensors):
    """Moves rows of shape (n, d), each without regard to the others. It keeps all that it needs in buffers.

    Attributes:
        name: What the report calls it.
    """

    name = "operation"

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("sw_lightning.maps."):
            KINDS[cls.__name__] = cls

    def arguments(self) -> dict[str, Any]:
        """The plain values that build this operation again, before its buffers are loaded."""
        return {}

    def given(self, rows: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The moved rows, and the context (n, k) for the next operation. Most operations only pass it on."""
        return self(rows), context

    def advance(self, batch: Batch) -> Batch:
        """The batch with its source moved. An operation may also change the weights."""
        source, context = self.given(batch.source, batch.source_context)
        return batch._replace(source=source, source_context=context)

    def restored(self, rows: Tensor, given: Tensor) -> Tensor:
        """Its outputs, once it has seen the rows as the whole map was ``given`` them."""
        return rows

    def inverse(self, rows: Tensor) -> Tensor:
        """The rows that this operation takes to these, if it can tell."""
        raise NotImplementedError(f"the {self.name} cannot be undone")
