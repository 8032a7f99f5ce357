"""A pandas DataFrame as a ``Table``, so that it is read as its file would be."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sw_lightning.files import _numbers as numbers
from sw_lightning.files._columns import WHOLE_KINDS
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

    def dtypes(self) -> Sequence[str | None]:
        return [str(column.dtype) for column in self._columns]

    def texts(self, column: Any) -> Sequence[str]:
        return ["" if gap else str(cell) for cell, gap in zip(column.tolist(), column.isna().tolist(), strict=True)]

    def numbers(self, column: Any) -> np.ndarray:
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)
        return numbers.values_of(self.texts(column), False)


def in_place_of(given: Any, values: np.ndarray, kind: str) -> Any:
    """The Series ``given`` with new ``values``, but for its gaps, which are NaN among those."""
    import pandas as pd

    gaps, is_nullable = np.isnan(values), isinstance(given.dtype, pd.api.extensions.ExtensionDtype)
    is_whole = kind in WHOLE_KINDS and not (values[~gaps] % 1).any()
    if is_whole and kind == "boolean" and pd.api.types.infer_dtype(given) == "boolean":
        dtype = given.dtype if given.dtype.kind == "b" else bool
    elif is_whole and given.dtype.kind in "biu":
        dtype = "Int64" if is_nullable else np.int64
    else:
        dtype = given.dtype if given.dtype.kind == "f" and given.dtype.itemsize >= 4 else float
    moved = pd.Series(np.where(gaps, 0, values), given.index).astype(dtype)
    if gaps.any():
        is_number = given.dtype.kind in "biuf"
        moved = (
            moved.mask(gaps, given.astype(dtype).array)
            if is_number
            else moved.astype(object).mask(gaps, given.to_numpy(object))
        )
    return moved.array if is_nullable else moved.to_numpy()
