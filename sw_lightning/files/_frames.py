"""A pandas DataFrame as a ``Table``, so that it is read as its file would be."""

import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from sw_lightning.files import _numbers as numbers
from sw_lightning.files._columns import WHOLE_KINDS
from sw_lightning.files._tables import SAMPLE_LINES, Chunk, Table, spread_names, spread_types


def is_frame(given: object) -> bool:
    """Whether this is a pandas DataFrame. It does not import pandas."""
    return "pandas" in sys.modules and isinstance(given, sys.modules["pandas"].DataFrame)


class FrameTable(Table):
    def __init__(self, frame: Any) -> None:
        if frame.empty:
            raise ValueError(f"it has shape {frame.shape}, where one row for each point is needed")
        self._frame, self.has_header, self.row_names = frame, True, []
        self._lengths = [_list_length(column) for _, column in frame.items()]
        self.names = spread_names([str(name).strip() for name in frame.columns], self._lengths)
        self._columns = [
            part
            for (_, column), length in zip(frame.items(), self._lengths, strict=True)
            for part in ([column] if length is None else _spread(column, length))
        ]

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

    def dtypes(self) -> Sequence[Any]:
        return spread_types(self._frame.dtypes, self._lengths)

    def look_past_gaps(self) -> None:
        super().look_past_gaps()
        self.numeric = [
            own and str(dtype) != "category" for own, dtype in zip(self.numeric, self.dtypes(), strict=True)
        ]

    def holds_float32(self, places: Sequence[int]) -> bool:
        return all(self._columns[place].dtype == np.float32 for place in places)

    def with_features(self, places: Sequence[int], values: np.ndarray, kinds: Sequence[str]) -> Any:
        """A copy of the frame with ``values`` (n, d) in those places, but for its gaps, which are NaN among them."""
        moved = {
            place: _in_place_of(self._columns[place], own, kind)
            for place, own, kind in zip(places, values.T, kinds, strict=True)
        }
        frame, start = self._frame.copy(), 0
        for at, length in enumerate(self._lengths):
            own, start = range(start, start + (length or 1)), start + (length or 1)
            if length is None and own[0] in moved:
                frame.isetitem(at, moved[own[0]])
            elif moved.keys() & own:
                rows, lists = (
                    np.stack([moved.get(one, self._columns[one]) for one in own], 1),
                    frame.iloc[:, at].to_numpy(object, copy=True),
                )
                for row in (row for row, cell in enumerate(lists) if _is_list(cell, len(own))):
                    lists[row] = rows[row] if isinstance(lists[row], np.ndarray) else rows[row].tolist()
                frame.isetitem(at, lists)
        return frame

    def texts(self, column: Any) -> Sequence[str]:
        return ["" if gap else str(cell) for cell, gap in zip(column.tolist(), column.isna().tolist(), strict=True)]

    def numbers(self, column: Any) -> np.ndarray:
        if column.dtype.kind in "biuf":
            return column.to_numpy(float, na_value=np.nan)
        return numbers.values_of(self.texts(column), False)


def _is_list(cell: object, length: int) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) and np.shape(cell) == (length,)


def _list_length(column: Any) -> int | None:
    """That of a column whose first cells are equally long lists of numbers."""
    first = column.iloc[:SAMPLE_LINES].tolist() if column.dtype == object else []
    if not (first and isinstance(first[0], list | tuple | np.ndarray) and np.asarray(first[0], object).ndim == 1):
        return None
    is_regular = all(_is_list(cell, len(first[0])) and np.asarray(cell).dtype.kind in "iuf" for cell in first)
    return (len(first[0]) or None) if is_regular else None


def _spread(column: Any, length: int) -> list[Any]:
    import pandas as pd

    rows = np.array([cell if _is_list(cell, length) else np.full(length, np.nan) for cell in column])
    return [pd.Series(part, column.index) for part in rows.T]


def _in_place_of(given: Any, values: np.ndarray, kind: str) -> Any:
    import pandas as pd

    gaps, is_nullable = np.isnan(values), isinstance(given.dtype, pd.api.extensions.ExtensionDtype)
    is_whole = kind in WHOLE_KINDS and not (values[~gaps] % 1).any()
    if is_whole and kind == "boolean" and pd.api.types.infer_dtype(given) == "boolean":
        dtype = given.dtype if given.dtype.kind == "b" else bool
    elif is_whole and given.dtype.kind in "biu":
        known, narrow = values[~gaps], getattr(given.dtype, "numpy_dtype", given.dtype)
        fits = given.dtype.kind != "b" and (known.astype(np.int64).astype(narrow) == known).all()
        dtype = given.dtype if fits else "Int64" if is_nullable else np.int64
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
