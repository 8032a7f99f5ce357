"""One map for each batch, which brings it to a common centre."""

from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common.numerics import clipped, full_precision
from sw_lightning.formats import CHECKPOINT_KEY, FORMAT, migrate_map
from sw_lightning.maps import Map, take_saved_shapes
from sw_lightning.tables import Encoded, Schema

_ROWS_AT_ONCE = 16_384


class HarmonizingMap(nn.Module):
    """What a ``Harmonizer`` fits. Each batch has a linear map and, if they help, sliced steps.

    Args:
        schema: The features, the kept columns and the batches.
        seed: Chooses all that is random in a fit.

    Attributes:
        chains: A ``Map`` for each of ``schema.batches``.
        anchor: The number of the batch that the centre grew from, or -1 if none was moved.
    """

    anchor: Tensor
    centre: Tensor
    centre_weights: Tensor
    centre_context: Tensor

    def __init__(self, schema: Schema, seed: int = 0) -> None:
        super().__init__()
        self.schema = schema
        self.dim = schema.dim
        self.seed = seed
        self.chains = nn.ModuleList(Map() for _ in schema.batches)
        self.common = Map()
        for name in ("centre", "centre_weights", "centre_context", "anchor"):
            self.register_buffer(name, torch.empty(0))
        self.register_load_state_dict_pre_hook(_take_stored)

    def forward(self, rows: Tensor, batches: Tensor) -> Tensor:
        """Harmonise ``rows`` (n, d), given each one's place in ``schema.batches`` (n,). This is what is exported."""
        moved = rows
        for number, chain in enumerate(self.chains):
            moved = torch.where(batches[:, None] == number, chain(rows), moved)
        return self._finished(moved, rows)

    def _finished(self, moved: Tensor, rows: Tensor) -> Tensor:
        """A yes or no says who a row is, and is no measurement that a batch shifts. So it is copied."""
        moved = clipped(self.common(moved), self.schema.limits)
        if self.schema.pinned is not None:
            floors, ceilings = self.schema.pinned.to(rows)
            moved = torch.where((rows == floors) | (rows == ceilings), rows, moved.maximum(floors).minimum(ceilings))
        copied = [kind == "boolean" for kind in self.schema.kinds]
        if any(copied):
            return torch.where(torch.tensor(copied, device=rows.device), rows, moved)
        return moved

    @torch.no_grad()
    def moved(self, rows: Tensor, batches: Tensor, context: Tensor | None = None) -> Tensor:
        """The same, but quicker, using the kept columns (n, k) where they are not NaN. A missing value stays NaN."""
        device = self.centre.device
        moved = rows.to(device, torch.promote_types(rows.dtype, torch.float32), copy=True)
        with full_precision(device):
            for number in batches.unique().tolist():
                for own in (batches == number).nonzero()[:, 0].split(_ROWS_AT_ONCE):
                    given = None if context is None else context[own].to(device)
                    moved[own] = self.schema.moved(moved[own], partial(self._of_batch, number, given), number)
        return moved.to(rows.device)

    def _of_batch(self, number: int, context: Tensor | None, rows: Tensor) -> Tensor:
        return self._finished(self.chains[number](rows, context), rows)

    def move(self, rows: Encoded, batch: Iterable[object] | None = None) -> Tensor:
        """``moved``, with the batches and the covariates that the rows bring, or with each row's ``batch``."""
        count = len(rows.points)
        numbers = self.schema.batch_numbers(self.schema.batch_cells(rows.annotations, batch), count)
        return self.moved(rows.points, numbers, self.schema.context(rows.annotations, count))

    def predict(self, rows: Any, batch: Iterable[object] | None = None) -> Tensor:
        """Harmonise a DataFrame, an AnnData or a file, or an array (n, d) with each row's ``batch``."""
        return self.move(self.schema.encode(rows), batch)

    def as_checkpoint(self) -> dict[str, Any]:
        return {
            "hyper_parameters": {"seed": self.seed},
            "state_dict": self.state_dict(),
            CHECKPOINT_KEY: {"format": FORMAT, "schema": asdict(self.schema)},
        }


def _take_stored(model: HarmonizingMap, state: dict[str, Any], prefix: str, *_: object) -> None:
    for name in ("common", *(f"chains.{number}" for number in range(len(model.chains)))):
        migrate_map(state, f"{prefix}{name}.", model.schema.levels)
    take_saved_shapes(model, state, prefix)
