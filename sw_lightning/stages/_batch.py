"""Rows of a source and a target, by name."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._random import derived_generator, sample_rows
from sw_lightning.files import Schema


class Batch(NamedTuple):
    """Rows to move, and unpaired rows that they should come to look like.

    Attributes:
        source: Shape (n, d). A generator's is its noise, and is empty until the generator has drawn that.
        target: Shape (m, d).
        source_weights: Shape (n,), or None for equal weights.
        target_weights: Shape (m,), likewise.
    """

    source: Tensor
    target: Tensor
    source_weights: Tensor | None = None
    target_weights: Tensor | None = None

    def each(
        self, of_source: Callable[[Tensor], Tensor], of_target: Callable[[Tensor], Tensor] | None = None
    ) -> "Batch":
        """Apply one function to all that the source has, and another, or the same, to all that the target has."""
        functions = (of_source, of_target or of_source)
        return Batch._make(None if one is None else functions[place % 2](one) for place, one in enumerate(self))

    def sample(self, most: int, name: str = "rows") -> "Batch":
        """At most this many rows of each cloud. ``name`` chooses which."""
        return self.each(lambda rows: sample_rows(rows, most, derived_generator(name)))

    def without_weightless(self) -> "Batch":
        """The same, less the rows of weight zero."""

        def counted(weights: Tensor | None) -> Callable[[Tensor], Tensor]:
            return lambda rows: rows if weights is None else rows[weights > 0]

        return self.each(counted(self.source_weights), counted(self.target_weights))

    @staticmethod
    def joined(*batches: "Batch") -> "Batch":
        """The rows of all ``batches``, in order."""
        return Batch._make(None if parts[0] is None else torch.cat(parts) for parts in zip(*batches, strict=True))


class Examples(NamedTuple):
    """All rows behind a training loader. A loader that has them as ``examples`` spares a module from reading it.

    Attributes:
        whole: Every row that may be fitted to.
        training: Those that the loader's batches are drawn from.
        validation: The others, or None.
        schema: The rows' columns, if they are known.
    """

    whole: Batch
    training: Batch
    validation: Batch | None = None
    schema: Schema | None = None
