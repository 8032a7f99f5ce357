"""A table is a DataFrame whose columns are named by strings, and whose index counts its lines or rows from 1."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sw_lightning._common.names import Names, is_frame, names_of
from sw_lightning._common.paths import FileName, from_extra
from sw_lightning._common.settings import ColumnChoice, named_settings
from sw_lightning.files._arrays import check_size
from sw_lightning.files._cells import is_missing, numbers_of, texts_of, values_of
from sw_lightning.files._text import OPENERS, TextRows

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".vec", ".zip", ".xlsx")
PARQUET_SUFFIXES = (".parquet", ".pq")
_CHUNK_CELLS = 2**19
_JUDGED_ROWS = 1000


def table_suffix(path: Path) -> str:
    """A file's type, less that of its compression."""
    if path.is_dir() and any(path.glob("*.parquet")):  # as Spark writes a table
        return ".parquet"
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    return suffixes[0 if suffixes[-1] in OPENERS and suffixes[-1] != ".zip" else -1]


def is_table(path: Path) -> bool:
    return table_suffix(path) in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES)


def read_table(given: FileName | pd.DataFrame, choice: ColumnChoice | None = None) -> pd.DataFrame:
    """Every column of a text table, a workbook, a Parquet file or folder, or a DataFrame.

    A text file's cells stay text, so that leading zeros survive, except in columns of fractions. A column of equally
    long lists of numbers becomes that many columns, named as ``embedding[0]`` is.

    Raises:
        ValueError: If the file is no table, or its numbers are past ``MAX_ARRAY_BYTES``.
    """
    if is_frame(given):
        return as_table(given)
    path = Path(given).expanduser()
    if table_suffix(path) not in PARQUET_SUFFIXES:
        return _with_fractions_converted(_text_chunks(path, choice or ColumnChoice()))
    file = _parquet(path)
    check_size(4 * file.count_rows() * len(file.schema))
    return as_table(file.to_table().to_pandas(integer_object_nulls=True))


def table_chunks(path: Path, choice: ColumnChoice) -> Iterator[pd.DataFrame]:
    """A file of any size in parts, with every cell as it was saved. ``as_table`` makes a table of each."""
    if table_suffix(path) not in PARQUET_SUFFIXES:
        yield from _text_chunks(path, choice)
        return
    file = _parquet(path)
    first_row = 1
    reader = from_extra("pyarrow.parquet", "parquet", "a Parquet file").ParquetFile
    parts = (reader(name, buffer_size=2**20) for name in file.files)
    for batch in (
        one for part in parts for one in part.iter_batches(max(1, 8 * _CHUNK_CELLS // part.metadata.num_columns))
    ):
        frame = batch.to_pandas(integer_object_nulls=True)
        frame.attrs = {"first_row": first_row}
        first_row += len(frame)
        yield frame


def _parquet(path: Path) -> Any:
    file = from_extra("pyarrow.dataset", "parquet", "a Parquet file").dataset(path)
    if not file.count_rows():
        raise ValueError("it has no rows")
    return file


def _text_chunks(path: Path, choice: ColumnChoice) -> Iterator[pd.DataFrame]:
    text = TextRows(path, choice.encoding, choice.header, _chosen_lines(path, choice))
    rows = iter(text)
    while part := list(islice(rows, max(1, _CHUNK_CELLS // len(text.names)))):
        lines, cells = zip(*part, strict=True)
        frame = pd.DataFrame(np.array(cells, object), pd.Index(lines, name="line"), text.names, object)
        frame.attrs = text.form
        yield frame


def _chosen_lines(path: Path, choice: ColumnChoice) -> range | None:
    chosen = {}
    for name, lines in named_settings(choice.use_lines):
        if not (ends := re.fullmatch(r"([1-9]\d*)-(\d*)", lines.strip())) or int(ends[2] or ends[1]) < int(ends[1]):
            raise ValueError(f"--use-lines has {lines!r}; give a first and a last line, as in 1-101, or 103-")
        if not name or name == path.name or Path(name).expanduser().resolve() == path.resolve():
            chosen[bool(name)] = range(int(ends[1]), int(ends[2]) + 1 if ends[2] else sys.maxsize)
    return chosen.get(True, chosen.get(False))


def _with_fractions_converted(chunks: Iterator[pd.DataFrame]) -> pd.DataFrame:
    """The chunks as one table. As text, a large table of measurements would take ten times the memory."""
    first = next(chunks)
    commas = first.attrs["decimal_commas"]
    sample = first.to_numpy()[:_JUDGED_ROWS]
    is_measured = np.array([_is_measured(cells.tolist(), commas) for cells in sample.T])
    numbers = []
    texts = []
    lines = []
    cells_read = 0
    for chunk in chain([first], chunks):
        check_size(4 * (cells_read := cells_read + chunk.size))
        cells = chunk.to_numpy()
        numbers.append(_converted(cells[:, is_measured], commas))
        texts.append(_shared(cells[:, ~is_measured]))
        lines.append(chunk.index.to_numpy())
    parts = [
        pd.DataFrame(np.concatenate(blocks), columns=np.flatnonzero(mask), copy=False)
        for blocks, mask in ((numbers, is_measured), (texts, ~is_measured))
    ]
    table = pd.concat(parts, axis=1).sort_index(axis=1)
    table.columns = first.columns
    table.index = pd.Index(np.concatenate(lines), name="line")
    table.attrs = first.attrs
    return table


def _is_measured(cells: Sequence[str], decimal_commas: bool) -> bool:
    """Numbers that repeat, or are whole, may be names such as lot 1.10 or zip code 02134."""
    values = values_of(cells[:100], decimal_commas)
    return bool(np.isfinite(values).all() and (values % 1).any()) and len(set(cells)) > max(20, 0.9 * len(cells))


def _converted(cells: np.ndarray, decimal_commas: bool) -> np.ndarray:
    flat = cells.ravel()
    values = values_of(flat.tolist(), decimal_commas)
    if all(map(is_missing, flat[~np.isfinite(values)])):
        return values.reshape(cells.shape)
    return np.where(np.isfinite(values), values.astype(object), flat).reshape(cells.shape)


def _shared(cells: np.ndarray) -> np.ndarray:
    """The same texts, with one string in memory for each that repeats."""
    codes, distinct = pd.factorize(cells.ravel())
    return distinct[codes].reshape(cells.shape)


def as_table(frame: pd.DataFrame) -> pd.DataFrame:
    """A user's DataFrame in the form of ``read_table``'s result."""
    if frame.empty:
        raise ValueError(f"it has shape {frame.shape}, where one row for each point is needed")
    if frame.index.name == "line" and "separator" in frame.attrs:
        return frame
    first_row = frame.attrs.get("first_row", 1)
    table = frame.set_axis(names_of(frame), axis=1).set_axis(
        pd.RangeIndex(first_row, first_row + len(frame), name="row")
    )
    table.attrs = {}
    if not (lengths := list_lengths(table)):
        return table
    parts = []
    lists: list[str] = []
    for index, (name, column) in enumerate(table.items()):
        if index in lengths:
            rows = [cell if is_list(cell, lengths[index]) else np.full(lengths[index], np.nan) for cell in column]
            parts.append(pd.DataFrame(np.array(rows), table.index).add_prefix(f"{name}[").add_suffix("]"))
            lists.append(str(name))
        else:
            parts.append(column)
    table = pd.concat(parts, axis=1)
    table.attrs = {"lists": lists}
    return table


def is_list(cell: object, length: int) -> bool:
    return isinstance(cell, list | tuple | np.ndarray) and np.shape(cell) == (length,)


def list_lengths(frame: pd.DataFrame) -> dict[int, int]:
    """The length of each column whose first cells are equally long lists of numbers, by its index."""
    lengths = {}
    for index, first in enumerate(frame.iloc[0].tolist() if (frame.dtypes == "object").any() else []):
        if isinstance(first, list | tuple | np.ndarray) and np.asarray(first, object).ndim == 1 and len(first):
            cells = frame.iloc[:_JUDGED_ROWS, index]
            if all(is_list(cell, len(first)) and np.asarray(cell).dtype.kind in "iuf" for cell in cells):
                lengths[index] = len(first)
    return lengths


def columns_of(table: pd.DataFrame, indices: Iterable[int]) -> Iterator[pd.Series]:
    return (column for _, column in table.iloc[:, list(indices)].items())


def table_values(table: pd.DataFrame, indices: Sequence[int], may_be_missing: bool = False) -> np.ndarray:
    """Those columns as float64, shape (rows, columns).

    Raises:
        ValueError: Naming the first cell that is no finite number, and is not missing where that is allowed.
    """
    chosen = table.iloc[:, list(indices)]
    if all(dtype.kind in "biuf" for dtype in chosen.dtypes):
        values = chosen.to_numpy(float, na_value=np.nan, copy=True)
    elif "separator" in table.attrs and (chosen.dtypes == "object").all() and not chosen.isna().any(axis=None):
        cells = chosen.to_numpy().ravel()
        is_text = pd.api.types.infer_dtype(cells) == "string"
        values = _by_column(chosen) if not is_text else values_of(cells.tolist(), table.attrs["decimal_commas"])
    else:
        values = _by_column(chosen)
    values = np.ascontiguousarray(values.reshape(chosen.shape))
    faults = []
    for at in np.flatnonzero(~np.isfinite(values).all(0)).tolist():
        rows = np.flatnonzero(~np.isfinite(values[:, at]))
        cells = texts_of(chosen.iloc[rows, at])
        wrong = {cell for cell in set(cells) if not (may_be_missing and is_missing(cell))}
        faults += list(islice(((row, at, cell) for row, cell in zip(rows, cells, strict=True) if cell in wrong), 1))
    if faults:
        row, at, cell = min(faults)
        title = Names(table.columns).title(indices[at])
        more = f"name it with --missing, give --kinds {title}=category, " if may_be_missing else ""
        raise ValueError(
            f"{table.index.name} {table.index[row]} has {repr(cell.strip()) if cell.strip() else 'nothing'} "
            f"in column {title}, where a plain number is needed; mend it, {more}or --ignore the column"
        )
    return values


def _by_column(table: pd.DataFrame) -> np.ndarray:
    return np.stack([numbers_of(column) for _, column in table.items()], axis=1)
