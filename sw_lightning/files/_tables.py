"""A table is a DataFrame whose columns are named by strings, and whose index counts its lines or rows from 1."""

import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sw_lightning._common.names import LABEL_NAME, Names, is_frame, names_of
from sw_lightning._common.paths import FileName, from_extra, split_key
from sw_lightning._common.settings import ColumnChoice, listed, named_settings
from sw_lightning.files._arrays import check_size
from sw_lightning.files._cells import is_missing, numbers_of, texts_of
from sw_lightning.files._text import OPENERS, TextRows

TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".vec", ".zip", ".xlsx")
PARQUET_SUFFIXES = (".parquet", ".pq")
_CHUNK_CELLS = 2**19
_JUDGED_ROWS = 1000


def table_suffix(path: Path) -> str:
    """A file's type, less that of its compression."""
    if path.is_dir() and any(
        any(path.glob(pattern)) for pattern in ("*.parquet", "*=*/**/*.parquet")
    ):  # as Spark writes a table
        return ".parquet"
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    return suffixes[0 if suffixes[-1] in OPENERS and suffixes[-1] != ".zip" else -1]


def is_table(path: Path) -> bool:
    return table_suffix(path) in (*TEXT_SUFFIXES, *PARQUET_SUFFIXES)


def read_table(
    given: FileName | pd.DataFrame, choice: ColumnChoice | None = None, as_text: Sequence[str] = ()
) -> pd.DataFrame:
    """Every column of a text table, a workbook, a Parquet file or folder, or a DataFrame.

    A text file's plain numbers are parsed. Its other cells stay text, as do the labels and the columns ``as_text``,
    where 1.1 and 1.10 may be two classes. A column of equally long lists of numbers becomes that many columns, named as
    ``embedding[0]`` is. ``book.xlsx:name`` picks a sheet.

    Raises:
        ValueError: If the file is no table, or its numbers are past ``MAX_ARRAY_BYTES``.
    """
    if is_frame(given):
        return as_table(given)
    if table_suffix(path := split_key(given)[0]) in PARQUET_SUFFIXES:
        file = parquet_dataset(path)
        check_size(4 * file.count_rows() * len(file.schema))
        return as_table(file.to_table().to_pandas(integer_object_nulls=True))
    choice = choice or ColumnChoice()
    text = _text_rows(given, choice)
    named = (*as_text, *listed(choice.label), *(name for name, _ in named_settings(choice.kinds)))
    unparsed = set(map(Names(text.names).find, named))
    parsed = [at for at in text.plain_numbers if at not in unparsed and not LABEL_NAME.fullmatch(text.names[at])]
    parts = []
    for part in text.frames(_CHUNK_CELLS // 2, parsed):
        parts.append(part)
        check_size(4 * sum(one.size for one in parts))
    return pd.concat(parts)


def table_chunks(name: FileName, choice: ColumnChoice) -> Iterator[pd.DataFrame]:
    """A file of any size in parts, with every cell as it was saved. ``as_table`` makes a table of each."""
    if table_suffix(path := split_key(name)[0]) not in PARQUET_SUFFIXES:
        yield from _text_rows(name, choice).frames(_CHUNK_CELLS)
        return
    first_row = 1
    parquet, dataset = (from_extra(f"pyarrow.{part}", "parquet", "a Parquet file") for part in ("parquet", "dataset"))
    for fragment in parquet_dataset(path).get_fragments():
        part = parquet.ParquetFile(fragment.path, buffer_size=2**20)
        for batch in part.iter_batches(max(1, 8 * _CHUNK_CELLS // part.metadata.num_columns)):
            frame = batch.to_pandas(integer_object_nulls=True)
            frame = frame.assign(**dataset.get_partition_keys(fragment.partition_expression))
            frame.attrs = {"first_row": first_row}
            first_row += len(frame)
            yield frame


def parquet_dataset(path: Path) -> Any:
    partitioning = "hive" if path.is_dir() else None
    file = from_extra("pyarrow.dataset", "parquet", "a Parquet file").dataset(path, partitioning=partitioning)
    if not file.count_rows():
        raise ValueError("it has no rows")
    return file


def _text_rows(given: FileName, choice: ColumnChoice) -> TextRows:
    path, sheet = split_key(given)
    chosen = {}
    for name, lines in named_settings(choice.use_lines):
        if not (ends := re.fullmatch(r"([1-9]\d*)-(\d*)", lines.strip())) or int(ends[2] or ends[1]) < int(ends[1]):
            raise ValueError(f"--use-lines has {lines!r}; give a first and a last line, as in 1-101, or 103-")
        if not name or name == path.name or Path(name).expanduser().resolve() == path.resolve():
            chosen[bool(name)] = range(int(ends[1]), int(ends[2]) + 1 if ends[2] else sys.maxsize)
    return TextRows(path, sheet, choice.encoding, choice.header, chosen.get(True, chosen.get(False)))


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
    table.attrs = attrs = {"row_names": [0] if table.columns[0] == "Unnamed: 0" else []}  # as pandas reads none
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
    table.attrs = attrs | {"lists": lists}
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
    else:
        values = np.stack([numbers_of(column) for _, column in chosen.items()], axis=1)
    values = np.ascontiguousarray(values)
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
