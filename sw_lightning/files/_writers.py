"""Writing rows a chunk at a time. A file appears only once it is whole."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sw_lightning._common.paths import from_extra, replacing
from sw_lightning.files import _numbers as numbers
from sw_lightning.files._columns import WHOLE_KINDS
from sw_lightning.files._lines import OPENERS

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_HEADER_BYTES = 128


class Moved(NamedTuple):
    """A feature's new ``values``, with NaN for a gap.

    ``given`` is the column as it was read, and ``codes`` its numbers if some of those stand for a gap, or else NaN.
    """

    values: np.ndarray
    kind: str
    given: Any
    codes: np.ndarray | float

    @property
    def is_whole(self) -> bool:
        return self.kind in WHOLE_KINDS and not (self.values % 1 > 0).any()

    def with_codes(self) -> np.ndarray:
        return np.where(np.isnan(self.values), self.codes, self.values)

    def cells(self, decimal_commas: bool, escape: Callable[[str], Any]) -> list[str]:
        """A gap is written as it was, and so are true and false."""
        gaps = np.isnan(self.values)
        cells = _number_cells(
            np.nan_to_num(self.values).astype(np.int64) if self.is_whole else self.values, decimal_commas
        )
        if not (gaps.any() or self.kind == "boolean"):
            return cells
        return [
            escape(old) if gap else _truth(new == "1", old) if self.kind == "boolean" and numbers.is_truth(old) else new
            for old, new, gap in zip(_text_cells(self.given), cells, gaps, strict=True)
        ]


def _truth(value: bool, like: str) -> str:
    return str(value).upper() if like.isupper() else str(value).lower() if like.islower() else str(value)


def as_text(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula. Numbers are left as they are."""
    runs = isinstance(cell, str) and cell.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if runs and np.isnan(numbers.value_of(str(cell), "," in str(cell))) else cell


def table_suffix(path: Path) -> str:
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    return suffixes[0 if suffixes[-1] in OPENERS and suffixes[-1] != ".zip" else -1]


def check_output(path: Path, source: Path | None = None) -> None:
    """Raise unless the name ends in .npy, .csv, .tsv, .txt or .parquet. Text may be compressed, as .csv.gz is.

    An .h5ad file can be written only for a ``source`` that is one.
    """
    if source is not None and path.suffix.lower() == source.suffix.lower() == ".h5ad":
        return
    if table_suffix(path) not in _SEPARATORS and path.suffix.lower() not in (".npy", ".parquet"):
        raise ValueError(f"cannot write rows to {path}; name a .npy, .csv, .tsv or .parquet file")


def write_array(path: Path, chunks: Iterable[np.ndarray]) -> int:
    """The header is written last, since a table's rows are counted only as they are read."""
    rows, shape = 0, tuple[int, ...]()
    with replacing(path) as partial, partial.open("wb") as file:
        file.seek(_HEADER_BYTES)
        for chunk in chunks:
            file.write(np.ascontiguousarray(chunk, "<f4").data)
            rows, shape = rows + len(chunk), chunk.shape[1:]
        file.seek(0)
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, *shape)})
        if file.tell() != _HEADER_BYTES:
            raise ValueError(f"rows of shape {shape} have too many dimensions to write")
    return rows


def write_table(
    path: Path,
    names: Sequence[str],
    chunks: Iterable[list[Any]],
    raw_text: bool,
    separator: str | None = None,
    decimal_commas: bool = False,
) -> int:
    """A chunk is a list of columns: NumPy arrays of numbers, ``Moved`` features, Arrow arrays, or text."""
    if path.suffix.lower() == ".parquet":
        arrow, titles = (
            from_extra("pyarrow", "parquet", "a Parquet file"),
            [name or str(place + 1) for place, name in enumerate(names)],
        )
        return write_parquet(
            path, (arrow.record_batch([_as_arrow(arrow, own) for own in one], names=titles) for one in chunks)
        )
    with replacing(path) as partial:
        escape, rows = (str if raw_text else as_text), 0
        with io.TextIOWrapper(OPENERS.get(path.suffix.lower(), open)(partial, "wb"), "utf-8", newline="") as file:
            writer = csv.writer(file, delimiter=separator or _SEPARATORS[table_suffix(path)], lineterminator="\n")
            if any(names):
                writer.writerow(map(escape, names))
            for columns in chunks:
                cells = [
                    _number_cells(one, decimal_commas)
                    if isinstance(one, np.ndarray)
                    else one.cells(decimal_commas, escape)
                    if isinstance(one, Moved)
                    else list(map(escape, _text_cells(one)))
                    for one in columns
                ]
                writer.writerows(zip(*cells, strict=True))
                rows += len(cells[0])
        return rows


def _as_arrow(arrow: Any, column: Any) -> Any:
    if not isinstance(column, Moved):
        return arrow.array(column)
    kind = np.int64 if column.is_whole else column.values.dtype
    return arrow.array(np.nan_to_num(column.values).astype(kind), mask=np.isnan(column.values))


def _number_cells(column: np.ndarray, decimal_commas: bool) -> list[str]:
    cells = column.astype(str).tolist()
    return [cell.replace(".", ",") for cell in cells] if decimal_commas else cells


def _text_cells(column: Any) -> Iterable[str]:
    if isinstance(column, tuple | list):
        return column
    return ("" if cell is None else str(cell) for cell in column.to_pylist())


def write_parquet(path: Path, batches: Iterator[Any]) -> int:
    parquet, first, rows = from_extra("pyarrow.parquet", "parquet", "a Parquet file"), next(batches), 0
    with replacing(path) as partial, parquet.ParquetWriter(partial, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            rows += len(batch)
    return rows


def write_frames(path: Path, frames: Iterator[Any], raw_text: bool) -> int:
    """DataFrames with the same columns and types, as one table."""
    check_output(path)
    frames = chain([first := next(frames)], frames)
    if path.suffix.lower() == ".parquet":
        batch = from_extra("pyarrow", "parquet", "a Parquet file").RecordBatch
        return write_parquet(path, (batch.from_pandas(frame, preserve_index=False) for frame in frames))
    chunks = ([own.astype("string").fillna("").tolist() for _, own in frame.items()] for frame in frames)
    return write_table(path, list(first.columns), chunks, raw_text)
