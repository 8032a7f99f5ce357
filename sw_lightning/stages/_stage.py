"""The interface of a stage."""

from typing import Any

from torch import Tensor, nn

from sw_lightning.stages._batch import Batch

KINDS: dict[str, type["Stage"]] = {}
"""This package's stages, by the names under which checkpoints store them."""


class Stage(nn.Module):
    """One step of a map, from rows to rows. Write ``fit`` and ``forward``, and keep what is fitted in buffers.

    A buffer may start empty and take any shape in ``fit``. Checkpoints restore it at that shape.

    Attributes:
        name: What the report calls it.
    """

    name = "stage"

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("sw_lightning."):
            KINDS[cls.__name__] = cls

    def arguments(self) -> dict[str, Any]:
        """What a checkpoint stores to build this stage again. A stage inside it is given by its class's name."""
        return {}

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
