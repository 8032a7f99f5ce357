"""Putting moved features back into a table, and writing rows a chunk at a time.

A file appears only once it is whole.
"""

import csv
import io
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sw_lightning._common.paths import FileName, from_extra, replacing, split_key
from sw_lightning.files import (
    OPENERS,
    PARQUET_SUFFIXES,
    as_table,
    columns_of,
    is_list,
    is_truth,
    list_lengths,
    number_in,
    parquet_dataset,
    sheet_of,
    table_suffix,
    texts_of,
)
from sw_lightning.tables._kinds import WHOLE_KINDS

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".tab": "\t", ".txt": "\t"}
_NPY_HEADER_BYTES = 128
_SHEET_LIMITS = (2**20 - 1, 2**14)
# After a sign or an @, it takes a call, a command, a cell's name or arithmetic to do anything. A word, a space and
# plain words in brackets are a remark.
_FORMULA = re.compile(
    r"\s*(=.|[-+@].*?([a-z_]\w*(\(|\s+\((?![a-z][a-z\d ]*\)))|[|!=]|\b[a-z]{1,3}\$?\d+\b|\d\s*[+*^]\s*\d))", re.I | re.S
)


def with_features(frame: pd.DataFrame, indices: Sequence[int], values: np.ndarray, kinds: Sequence[str]) -> Any:
    """A copy of ``frame`` with ``values`` (n, d) in those columns of its table.

    Where they are NaN, it stays as it is.
    """
    table = as_table(frame)
    if table is frame:
        return _with_cells(frame, indices, values, kinds)
    moved = {
        index: _in_place_of(column, new, kind)
        for index, column, new, kind in zip(indices, columns_of(table, indices), values.T, kinds, strict=True)
    }
    lengths = list_lengths(frame)
    columns = {}
    start = 0
    for at, (_, column) in enumerate(frame.items()):
        parts = range(start, start + lengths.get(at, 1))
        start = parts.stop
        if not any(index in moved for index in parts):
            columns[at] = pd.Series(column.array, dtype=column.dtype)
        elif at in lengths:
            columns[at] = _as_lists(np.stack([moved.get(index, table.iloc[:, index]) for index in parts], 1), column)
        else:
            columns[at] = moved[parts.start]
    return pd.DataFrame(columns).set_axis(frame.columns, axis=1).set_axis(frame.index).__finalize__(frame)


def _as_lists(rows: np.ndarray, like: pd.Series) -> np.ndarray:
    lists = like.to_numpy(object, copy=True)
    for row, cell in enumerate(lists):
        if is_list(cell, rows.shape[1]):
            lists[row] = rows[row] if isinstance(cell, np.ndarray) else rows[row].tolist()
    return lists


def _in_place_of(column: Any, values: np.ndarray, kind: str) -> Any:
    absent = np.isnan(values)
    is_nullable = isinstance(column.dtype, pd.api.extensions.ExtensionDtype)
    is_whole = kind in WHOLE_KINDS and not (values[~absent] % 1).any()
    if is_whole and kind == "boolean" and pd.api.types.infer_dtype(column) == "boolean":
        dtype = column.dtype if column.dtype.kind == "b" else bool
    elif is_whole and column.dtype.kind in "biu":
        known = values[~absent]
        narrow = getattr(column.dtype, "numpy_dtype", column.dtype)
        fits = column.dtype.kind != "b" and (known.astype(np.int64).astype(narrow) == known).all()
        dtype = column.dtype if fits else "Int64" if is_nullable else np.int64
    else:
        dtype = column.dtype if column.dtype.kind == "f" and column.dtype.itemsize >= 4 else float
    moved = pd.Series(np.where(absent, 0, values), column.index).astype(dtype)
    if absent.any():
        is_number = column.dtype.kind in "biuf"
        moved = (
            moved.mask(absent, column.astype(dtype).array)
            if is_number
            else moved.astype(object).mask(absent, column.to_numpy(object))
        )
    return moved.array if is_nullable else moved.to_numpy()


def _with_cells(text: pd.DataFrame, indices: Sequence[int], values: np.ndarray, kinds: Sequence[str]) -> pd.DataFrame:
    """The same for the cells of a text file. True and false keep their spelling."""
    cells = text.to_numpy(object, copy=True)
    for index, new, kind in zip(indices, values.T, kinds, strict=True):
        rows = np.flatnonzero(~np.isnan(new))
        is_whole = kind in WHOLE_KINDS and not (new[rows] % 1).any()
        written = (new[rows].astype(np.int64) if is_whole else new[rows]).astype(str).tolist()
        if kind == "boolean" and is_whole:
            written = [_spelt_like(old, cell) for old, cell in zip(cells[rows, index], written, strict=True)]
        elif text.attrs["decimal_commas"]:
            written = [cell.replace(".", ",") for cell in written]
        cells[rows, index] = written
    return pd.DataFrame(cells, text.index, text.columns, object).__finalize__(text)


def _spelt_like(old: str, cell: str) -> str:
    if not is_truth(old):
        return cell
    truth = str(cell == "1")
    if old.isupper():
        return truth.upper()
    return truth.lower() if old.islower() else truth


def as_text(cell: object) -> object:
    """Put an apostrophe before text that a spreadsheet could run as a formula. Signs and telephone numbers stay."""
    runs = isinstance(cell, str) and _FORMULA.match(cell) and np.isnan(number_in(cell))
    return f"'{cell}" if runs else cell


def check_output(path: Path, source: Path | None = None) -> None:
    """Raise unless rows can be written to such a file. An .h5ad file needs a ``source`` that is one."""
    if source is not None and path.suffix.lower() == source.suffix.lower() == ".h5ad":
        return
    if table_suffix(path) not in _SEPARATORS and path.suffix.lower() not in (".npy", ".parquet", ".xlsx"):
        raise ValueError(f"cannot write rows to {path}; name a .npy, .csv, .tsv, .xlsx or .parquet file")


def write_rows(path: FileName, chunks: Iterable[np.ndarray], columns: Sequence[str] | None = None) -> int:
    """Write chunks of rows (n, d) as one .npy file or table, and return their number."""
    check_output(path := Path(path))
    if path.suffix.lower() != ".npy":
        flat = (chunk.reshape(len(chunk), -1) for chunk in chunks)
        frames = (pd.DataFrame(rows, columns=columns or [f"x{at + 1}" for at in range(rows.shape[1])]) for rows in flat)
        return write_table(path, frames)
    # The header is written last, since a table's rows are counted only as they are read.
    count = 0
    with replacing(path) as partial, partial.open("wb") as file:
        file.seek(_NPY_HEADER_BYTES)
        for chunk in chunks:
            dtype = "<f8" if chunk.dtype == np.float64 else "<f4"
            file.write(np.ascontiguousarray(chunk, dtype).data)
            count += len(chunk)
        file.seek(0)
        header = {"descr": dtype, "fortran_order": False, "shape": (count, *chunk.shape[1:])}
        np.lib.format.write_array_header_1_0(file, header)
        if file.tell() != _NPY_HEADER_BYTES:
            raise ValueError(f"rows of shape {chunk.shape[1:]} have too many dimensions to write")
    return count


def write_table(path: Path, frames: Iterator[pd.DataFrame], raw_text: bool = False, like: Path | None = None) -> int:
    """Write DataFrames with the same columns as one table, and return the number of rows.

    A file of the same type as ``like``, which they were read from, keeps its dialect or its columns' types. Text keeps
    the encoding in which it was read.
    """
    check_output(path)
    first = next(frames)
    is_alike = like is not None and table_suffix(like) == table_suffix(path)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _write_parquet(path, first, frames, like if is_alike else None)
    if path.suffix.lower() == ".xlsx":
        return _write_workbook(path, pd.concat([first, *frames]))
    separator = first.attrs["separator"] if is_alike and first.attrs["separator"] != " " else None
    encoding = first.attrs.get("encoding", "utf-8")
    escape = str if raw_text else as_text
    count = 0
    with (
        replacing(path) as partial,
        io.TextIOWrapper(OPENERS.get(path.suffix.lower(), open)(partial, "wb"), encoding, newline="") as file,
    ):
        writer = csv.writer(file, delimiter=separator or _SEPARATORS[table_suffix(path)], lineterminator="\n")
        for frame in chain([first], frames):
            table = _with_index(frame)
            if count == 0 and any(table.columns):
                writer.writerow(map(escape, table.columns))
            writer.writerows(zip(*(_cells(column, escape) for _, column in table.items()), strict=True))
            count += len(frame)
    return count


def _cells(column: pd.Series, escape: Any) -> Iterable[str]:
    if column.dtype.kind in "iuf" and not column.hasnans:
        return column.to_numpy().astype(str).tolist()
    cells = column.astype("string").fillna("").tolist() if column.dtype.kind in "fM" else texts_of(column)
    return map(escape, cells) if re.search(r"[^-\d.,\n]", "\n".join(cells).replace("e-", "")) else cells


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    is_plain = isinstance(frame.index, pd.RangeIndex) or "separator" in frame.attrs
    return as_table(frame if is_plain else frame.reset_index())


def _write_workbook(path: Path, frame: pd.DataFrame) -> int:
    illegal = from_extra("openpyxl.cell.cell", "excel", "an .xlsx file").ILLEGAL_CHARACTERS_RE
    table = _with_index(frame)
    if any(size > most for size, most in zip(table.shape, _SHEET_LIMITS, strict=True)):
        raise ValueError(f"a sheet holds at most {_SHEET_LIMITS} rows and columns, not {table.shape}; name a .csv file")
    for at, (name, column) in enumerate(table.items()):
        if any(
            len(cell) >= 2**15 or illegal.search(cell) for cell in (name, *column.tolist()) if isinstance(cell, str)
        ):
            raise ValueError(
                f"column {name} has text that is too long for a sheet, or a control character; name a .csv file"
            )
        if column.dtype.kind in "iuO":
            table.isetitem(at, pd.Series([_typed_cell(cell, table.attrs) for cell in column], table.index, object))
    with replacing(path) as partial, pd.ExcelWriter(partial, engine="openpyxl") as workbook:
        table.to_excel(workbook, index=False, header=any(table.columns))
        for cell in (cell for row in workbook.book.active for cell in row if cell.data_type == "f"):
            cell.data_type = "s"  # the library takes text that starts with = for a formula
    return len(table)


def _typed_cell(cell: object, form: Mapping[Any, Any]) -> object:
    """A text file's cell becomes a number only if a sheet would show it as it was written. A long integer is text."""
    if isinstance(cell, str) and "separator" in form:
        plain = cell.replace(",", ".") if form["decimal_commas"] else cell
        value = number_in(plain)
        return value if abs(value) < 1e15 and plain in (repr(value), f"{value:.15g}") else cell
    return str(cell) if isinstance(cell, int | np.integer) and abs(int(cell)) >= 10**15 else cell


def patch_workbook(
    source: FileName, path: Path, changes: Iterable[tuple[Sequence[int], Sequence[int], np.ndarray]]
) -> int:
    """Copy a workbook with new values (n, d) at some lines and columns of its table. NaN leaves a cell as it is."""
    given, key = split_key(source)
    name, _, rows = sheet_of(given, key)
    workbook = from_extra("openpyxl", "excel", "an .xlsx file").load_workbook(given, rich_text=True)
    count = 0
    for lines, indices, values in changes:
        for row, at in zip(*np.nonzero(~np.isnan(values)), strict=True):
            cell = workbook[name].cell(rows[lines[row]], indices[at] + 1)
            cell.value = bool(values[row, at]) if isinstance(cell.value, bool) else float(values[row, at])
        count += len(lines)
    with replacing(path) as partial:
        workbook.save(partial)
    return count


def _write_parquet(path: Path, first: pd.DataFrame, rest: Iterator[pd.DataFrame], like: Path | None) -> int:
    arrow = from_extra("pyarrow", "parquet", "a Parquet file")
    parquet = from_extra("pyarrow.parquet", "parquet", "a Parquet file")
    has_index = like is not None and not isinstance(first.index, pd.RangeIndex)

    def as_arrow(frame: pd.DataFrame, schema: Any = None) -> Any:
        frame = frame.set_axis([name or str(at + 1) for at, name in enumerate(map(str, frame.columns))], axis=1)
        frame.attrs = {}
        return arrow.Table.from_pandas(frame, schema, preserve_index=has_index)

    schema = as_arrow(first).schema
    # The first rows may not show a column's type, as when they are all missing.
    for saved in [] if like is None else parquet_dataset(like).schema:
        if (at := schema.get_field_index(saved.name)) >= 0 and saved.name not in first.attrs.get("moved", ()):
            schema = schema.set(at, saved)
    count = 0
    with replacing(path) as partial, parquet.ParquetWriter(partial, schema) as writer:
        for frame in chain([first], rest):
            writer.write_table(as_arrow(frame, schema))
            count += len(frame)
    return count


def write_with_matrix(source: Path, output: Path, key: str, values: np.ndarray) -> None:
    """Copy an .h5ad file as it is, with one more matrix in ``obsm``."""
    anndata, h5py = (from_extra(name, "anndata", "an .h5ad file") for name in ("anndata", "h5py"))
    with replacing(output) as partial:
        shutil.copyfile(source, partial)
        with h5py.File(partial, "r+") as file:
            if "obsm" not in file:
                anndata.io.write_elem(file, "obsm", {})
            anndata.io.write_elem(file["obsm"], key, values)
