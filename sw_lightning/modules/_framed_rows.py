"""The stages before the network do not change while it trains, so each row need pass through them only once."""

from collections.abc import Callable
from typing import Any

import torch

from sw_lightning._common.numerics import full_precision
from sw_lightning.stages import Batch

_ROWS_AT_ONCE = 16_384


class FramedRows:
    """All rows of a loader as the network sees them. The loader has ``rows``, a ``Batch``, and ``places_of``."""

    def __init__(self, loader: Any, frame: Callable[[Batch], Batch]) -> None:
        self._loader, self._frame = loader, frame
        self._framed: Batch | None = None

    def of(self, batch: Any) -> Batch | None:
        """The framed rows of ``batch``, or None if it is not just as the loader drew it."""
        if (places := self._loader.places_of(batch)) is None:
            return None
        if self._framed is None:
            self._framed = self._all_rows()
        return self._framed.each(*(lambda rows, own=own: rows.index_select(0, own) for own in places))

    def _all_rows(self) -> Batch:
        rows: Batch = self._loader.rows
        # Each part holds some of both clouds, since a stage may not take an empty one.
        sizes = len(rows.source), len(rows.target)
        count = min(*sizes, -(-max(sizes) // _ROWS_AT_ONCE))
        with torch.no_grad(), full_precision(rows.source.device):
            parts = [self._frame(rows.each(lambda own, at=at: own.tensor_split(count)[at])) for at in range(count)]  # type: ignore[misc]
        return Batch.joined(*parts)._replace(source_context=None, target_context=None)
