"""A pandas DataFrame as a ``Table``, so that it is read as its file would be."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sw_lightning.files import _numbers as numbers
from sw_lightning.files._tables import SAMPLE_LINES, Chunk, Table


def is_frame(given: object) -> bool:
    """Whether this is a pandas DataFrame. It does not import pandas."""
    return "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame)


class FrameTable(Table):
    def __init__(self, frame: Any) -> None:
        if frame.empty:
            raise ValueError(f"it has shape {frame.shape}, where one row for each point is needed")
        self.names, self.has_header, self.row_names = [str(name).strip() for name in frame.columns], True, []
        self._columns = [column for _, column in frame.items()]

    @cached_property
    def sample(self) -> list[Sequence[str]]:  # type: ignore[override]
        return [self.texts(column.iloc[:SAMPLE_LINES]) for column in self._columns]

    @cached_property
    def numeric(self) -> list[bool]:  # type: ignore[override]
        return [
            (column.dtype.kind in "biuf" and column.notna().any()) or numbers.is_numeric_column(cells[:200])
            for column, cells in zip(self._columns, self.sample, strict=True)
        ]

    def chunks(self) -> Iterator[Chunk]:
        yield Chunk(range(1, len(self._columns[0]) + 1), self._columns)

    def texts(self, column: Any) -> Sequence[str]:
        return ["" if gap else str(cell) for cell, gap in zip(column.tolist(), column.isna().tolist(), strict=True)]

    def _values(self, column: Any) -> np.ndarray:
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)
        return numbers.values_of(self.texts(column), False)
