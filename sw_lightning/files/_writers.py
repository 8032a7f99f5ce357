"""Writing rows a chunk at a time. A file appears only once it is whole."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from sw_lightning._atomic import replacing
from sw_lightning._paths import from_extra
from sw_lightning.files import _numbers as numbers
from sw_lightning.files._lines import OPENERS

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_HEADER_BYTES = 128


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
    """A chunk is a list of columns: NumPy arrays of numbers, Arrow arrays, or text."""
    if path.suffix.lower() == ".parquet":
        arrow, titles = (
            from_extra("pyarrow", "parquet", "a Parquet file"),
            [name or str(place + 1) for place, name in enumerate(names)],
        )
        return write_parquet(path, (arrow.record_batch(list(map(arrow.array, one)), names=titles) for one in chunks))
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
                    else list(map(escape, _text_cells(one)))
                    for one in columns
                ]
                writer.writerows(zip(*cells, strict=True))
                rows += len(cells[0])
        return rows


def _number_cells(column: np.ndarray, decimal_commas: bool) -> list[str]:
    cells = column.astype(str).tolist()
    return [cell.replace(".", ",") for cell in cells] if decimal_commas else cells


def _text_cells(column: Any) -> Iterable[str]:
    return (
        column
        if isinstance(column, tuple | list)
        else ("" if cell is None else str(cell) for cell in column.to_pylist())
    )


def write_parquet(path: Path, batches: Iterator[Any]) -> int:
    parquet, first, rows = from_extra("pyarrow.parquet", "parquet", "a Parquet file"), next(batches), 0
    with replacing(path) as partial, parquet.ParquetWriter(partial, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
            rows += len(batch)
    return rows
