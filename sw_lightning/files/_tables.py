"""Tables, as text or Parquet, read in chunks of named columns."""

import csv
import json
import logging
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import dropwhile, islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sw_lightning._common.paths import from_extra
from sw_lightning.files import _numbers as numbers
from sw_lightning.files._arrays import check_size
from sw_lightning.files._layout import find_layout, is_blank, is_comment
from sw_lightning.files._lines import OPENERS, find_encoding, numbered_lines, records, standard_records

_TEXT_SUFFIXES, _PARQUET_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".dat", ".vec"), (".parquet", ".pq")
_CHUNK_CELLS = 2**18
_LARGE_BYTES = 10**6
_log = logging.getLogger("sw_lightning")
SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 2**19


class Chunk(NamedTuple):
    """Some rows of a ``Table``.

    Attributes:
        lines: Each row's line in a text file, or its number in Parquet, counted from 1.
        columns: The cells, as text or as Arrow arrays.
        batch: The Arrow batch that those came from.
    """

    lines: Sequence[int]
    columns: list[Any]
    batch: Any = None


class Table:
    """An open table.

    Attributes:
        path: The file.
        names: Each column's name. It is empty where there is none.
        has_header: Whether the file names its columns.
        sample: Each column's first cells, as text.
        numeric: Whether each column holds numbers or booleans.
        row_names: The places of the columns that the file marks as an index.
        separator: What separates a text file's cells. None for Parquet.
        codes: By a column's place, the texts that stand for a gap in it.
        lines: The lines of a text file that the user chose, or None.
    """

    path: Path
    names: list[str]
    has_header: bool
    sample: list[Sequence[str]]
    numeric: list[bool]
    row_names: list[int]
    separator: str | None = None
    header_cells: list[str] | None = None
    decimal_commas: bool = False
    codes: Mapping[int, Collection[str]] = {}
    lines: range | None = None
    holds_text = True

    def chunks(self) -> Iterator[Chunk]:
        """All rows, in order, a bounded number at a time."""
        raise NotImplementedError

    def all_values(self, places: Sequence[int]) -> np.ndarray | None:
        """``values`` of all rows at once, to float32's precision, if the file is large and plain enough for pandas."""
        return None

    def say_what_was_left_out(self) -> None:
        """Log the lines that were no rows, once all rows have been read."""

    def texts(self, column: Any) -> Sequence[str]:
        """A chunk's column as text."""
        return column

    def cells(self, chunk: Chunk, place: int) -> Sequence[str]:
        """A chunk's column as text, in which the codes for a gap are empty."""
        return self.without_codes(self.texts(chunk.columns[place]), place)

    def without_codes(self, cells: Sequence[str], place: int) -> Sequence[str]:
        if not (codes := set(map(numbers.class_key, self.codes.get(place, ())))):
            return cells
        coded = {cell for cell in set(cells) if numbers.class_key(cell) in codes}
        return ["" if cell in coded else cell for cell in cells]

    def numbers(self, column: Any) -> np.ndarray:
        """A chunk's column as float64, with NaN for all that is no number."""
        return numbers.values_of(column, self.decimal_commas)

    def dtypes(self) -> Sequence[Any]:
        """Each column's pandas type, where the table has types. A part of a column of lists has "list"."""
        return [None] * len(self.names)

    def look_past_gaps(self) -> None:
        """Judge columns by their first values, however many gaps come before those."""
        seen = [self.without_codes(cells[:200], place) for place, cells in enumerate(self.sample)]
        empty = {place for place, cells in enumerate(seen) if all(map(numbers.is_missing, cells))}
        for place in {*self.codes} - empty:
            self.numeric[place] |= self.holds_text and numbers.is_numeric_column(seen[place])
        empty = {place for place in empty if self.holds_text and self.names[place] and not self.numeric[place]}
        for chunk in self.chunks() if empty else []:
            for place in [*empty]:
                if found := [cell for cell in dict.fromkeys(self.cells(chunk, place)) if not numbers.is_missing(cell)]:
                    self.numeric[place] = numbers.is_numeric_column(found[:200])
                    empty.remove(place)
            if not empty:
                return

    def title(self, place: int) -> str:
        """A column's name, or its number if it has none."""
        return self.names[place] or str(place + 1)

    def values(self, chunk: Chunk, places: Sequence[int], gaps: bool = False) -> np.ndarray:
        """Those columns as float64, shape (rows, columns). With ``gaps``, a gap or a code for one is NaN.

        Raises:
            ValueError: Naming the first cell that is anything else but a finite number.
        """
        values = np.stack([self.numbers(chunk.columns[place]) for place in places], axis=1)
        for own, place in zip(values.T, places, strict=True):
            if codes := self.codes.get(place):
                own[np.isin(own.astype(np.float32), np.array(list(map(numbers.number_in, codes)), np.float32))] = np.nan
        faults = list[tuple[int, int, str]]()
        for at in np.flatnonzero(~np.isfinite(values).all(0)).tolist():
            column, rows = chunk.columns[places[at]], np.flatnonzero(~np.isfinite(values[:, at]))
            cells = [column[row] for row in rows] if isinstance(column, tuple) else self.texts(column.take(rows))
            plain = self.without_codes(cells, places[at]) if gaps else cells
            wrong = {cell for cell in set(plain) if not (gaps and numbers.is_missing(cell))}
            faults += islice(((int(row), at, cell) for row, cell in zip(rows, plain, strict=True) if cell in wrong), 1)
        if faults:
            row, at, cell = min(faults)
            more = f"name it with --missing, give --kinds {self.title(places[at])}=category, " * gaps
            raise ValueError(
                f"{'line' if self.separator else 'row'} {chunk.lines[row]} has "
                f"{repr(cell.strip()) if cell.strip() else 'nothing'} in column {self.title(places[at])}, "
                f"where a plain number is needed; mend it, {more}or --ignore the column"
            )
        return values


def spread_names(names: Sequence[str], lengths: Sequence[int | None]) -> list[str]:
    """A column of lists of some length counts as that many columns."""
    pairs = zip(names, lengths, strict=True)
    return [name if length is None else f"{name}[{place}]" for name, length in pairs for place in range(length or 1)]


def spread_types(dtypes: Sequence[Any], lengths: Sequence[int | None]) -> list[Any]:
    return [own for dtype, length in zip(dtypes, lengths, strict=True) for own in (["list"] * (length or 0) or [dtype])]


def is_table(path: Path) -> bool:
    """Whether the file's name ends as a text or Parquet table's does."""
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    return suffixes[0 if suffixes[-1] in OPENERS else -1] in (*_TEXT_SUFFIXES, *_PARQUET_SUFFIXES, ".zip")


def open_table(
    path: Path,
    encoding: str | None = None,
    header: bool | None = None,
    limited: bool = True,
    lines: range | None = None,
) -> Table:
    """Find a table's columns from its first rows.

    Args:
        path: A text table, compressed or not, or a Parquet file.
        encoding: A text file's. None recognises it.
        header: Whether a first row of numbers names the columns. None decides, or refuses if that is in doubt.
        limited: Refuse a table that is too large to hold in memory.
        lines: The numbers of the only lines of a text file to read.
    """
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return ParquetTable(path, limited)
    return _TextTable(path, encoding, header, limited, lines)


def _either_table(line: int) -> str:
    return f"choose a table with --use-lines 1-{line - 1} or --use-lines {line}-"


class _TextTable(Table):
    def __init__(
        self, path: Path, encoding: str | None, header: bool | None, limited: bool, chosen: range | None
    ) -> None:
        self.path, self._encoding, self.lines = path, find_encoding(path, encoding, limited), chosen
        lines, size = [], 0
        for line in self._lines_from(chosen.start if chosen else 1):
            lines.append(line)
            if len(lines) >= SAMPLE_LINES or ((size := size + len(line[1])) > _SAMPLE_CHARACTERS and len(lines) > 40):
                break
        self._layout = layout = find_layout(lines, header)
        self.separator, self.header_cells = layout.separator, layout.header_cells
        self.has_header, self.names = layout.names is not None, layout.names or [""] * layout.width
        self.sample = list(zip(*(cells for _, cells in islice(self._rows(), len(lines))), strict=True))
        self.numeric = [numbers.is_numeric_column(cells[:200]) for cells in self.sample]
        self.row_names = [0] if self.has_header and not self.names[0] else []
        cells = [cell for column, kept in zip(self.sample, self.numeric, strict=True) if kept for cell in column[:200]]
        self.decimal_commas = numbers.has_decimal_commas(cells, layout.separator)

    def _lines_from(self, first: int) -> Iterator[tuple[int, str]]:
        lines, stop = numbered_lines(self.path, self._encoding), self.lines.stop if self.lines else sys.maxsize
        return takewhile(lambda line: line[0] < stop, dropwhile(lambda line: line[0] < first, lines))

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        layout, width = self._layout, self._layout.width
        lines = self._lines_from(layout.first_line)
        read = (
            standard_records(lines, layout.separator)
            if layout.has_standard_quotes
            else records(lines, layout.separator, width)
        )
        self._skipped, follows_gap = list[int](), False
        for number, cells in read:
            if is_blank(cells) or is_comment(cells, layout.numeric, width):
                self._skipped.append(number)
                follows_gap = True
                continue
            if len(cells) < width or not is_blank(cells[width:]):
                other = f". If a second table starts there, {_either_table(number)}" * follows_gap
                raise ValueError(
                    f"line {number} has {len(cells)} cells, and the other rows {width}; mend or remove it{other}"
                )
            if follows_gap and self.names[0] and cells[0].strip() == self.names[0]:
                raise ValueError(f"line {number} is the header of a second table; {_either_table(number)}")
            follows_gap = False
            yield number, cells[:width]

    def all_values(self, places: Sequence[int]) -> np.ndarray | None:
        layout = self._layout
        if self.path.stat().st_size < _LARGE_BYTES or self.path.suffix.lower() in OPENERS or self.decimal_commas:
            return None
        if self.codes or self.lines:
            return None
        import pandas as pd

        try:
            frame = pd.read_csv(
                self.path,
                sep=layout.separator,
                encoding=self._encoding,
                header=None,
                skiprows=layout.first_line - 1,
                dtype=dict.fromkeys(range(layout.width), str) | dict.fromkeys(places, float),
                na_filter=False,
                skip_blank_lines=False,
                quoting=csv.QUOTE_MINIMAL if layout.has_standard_quotes else csv.QUOTE_NONE,
            )
        except ValueError:  # reading row by row will find the cause, or cope with it
            return None
        self._skipped = []
        values = frame[list(places)].to_numpy() if frame.shape[1] == layout.width else None
        return values if values is not None and np.isfinite(values).all() else None

    def say_what_was_left_out(self) -> None:
        first, layout = self.lines.start if self.lines else 1, self._layout
        above = [number for number in range(first, layout.first_line) if number != layout.header_line]
        if self.lines:
            _log.info(f"{self.path}: read only the lines that --use-lines names.")
        if lines := [*above, *self._skipped]:
            shown = ", ".join(map(str, lines)) if len(lines) <= 6 else f"from {lines[0]} to {lines[-1]}"
            _log.log(
                logging.WARNING if len(above) > 3 else logging.INFO,
                f"{self.path}: left out {len(lines):,} empty, comment or title line(s): {shown}."
                + f" If lines {first} to {above[-1] if above else 0} are a table, --use-lines reads it."
                * (len(above) > 3),
            )

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        while part := list(islice(rows, max(1, _CHUNK_CELLS // len(self.names)))):
            yield Chunk([number for number, _ in part], list(zip(*(cells for _, cells in part), strict=True)))


class ParquetTable(Table):
    """A column of equally long lists of numbers, as embeddings are saved, counts as that many columns."""

    holds_text = False

    def __init__(self, path: Path, limited: bool) -> None:
        self._arrow = from_extra("pyarrow", "parquet", "a Parquet file")
        self._file = from_extra("pyarrow.parquet", "parquet", "a Parquet file").ParquetFile(path, buffer_size=2**20)
        self.path, self.has_header, types = path, True, self._arrow.types
        first = next(self._file.iter_batches(SAMPLE_LINES), None)
        if first is None:
            raise ValueError("it has no rows")
        self._lengths = [self._list_length(column) for column in first.columns]
        self.names = spread_names(first.schema.names, self._lengths)
        if limited:
            check_size(4 * self._file.metadata.num_rows * len(self.names))
        columns = self._spread(first)
        self.sample = [self.texts(column[:200]) for column in columns]
        tests = (types.is_integer, types.is_floating, types.is_boolean, types.is_decimal)
        self.numeric = [any(test(column.type) for test in tests) for column in columns]
        index = (self._file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
        self.row_names = [place for place, name in enumerate(self.names) if name in index]

    def _list_length(self, column: Any) -> int | None:
        types, inner = self._arrow.types, getattr(column.type, "value_type", None)
        if (
            inner is None
            or types.is_dictionary(column.type)
            or not (types.is_floating(inner) or types.is_integer(inner))
        ):
            return None
        lengths = set(column.value_lengths().to_pylist())
        return (lengths.pop() or None) if len(lengths) == 1 else None

    def _spread(self, batch: Any) -> list[Any]:
        columns = []
        for column, length in zip(batch.columns, self._lengths, strict=True):
            if length is None:
                columns.append(column)
                continue
            # A list of another length is a gap, which matters only if the column is a feature.
            whole = column.value_lengths().fill_null(0).to_numpy() == length
            found = column.filter(whole).flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
            values = np.zeros((len(column), length), found.dtype)
            values[whole] = found
            columns += [self._arrow.array(part, mask=~whole) for part in values.T]
        return columns

    def chunks(self) -> Iterator[Chunk]:
        first = 1
        for batch in self._file.iter_batches(max(1, 16 * _CHUNK_CELLS // len(self.names))):
            yield Chunk(range(first, first := first + len(batch)), self._spread(batch), batch)

    def rebuilt(self, chunk: Chunk) -> Any:
        """The chunk's batch, changed only where its columns have been replaced by ``Moved`` ones."""
        arrow, columns, names, start = self._arrow, chunk.batch.columns, chunk.batch.schema.names, 0
        metadata, changed = dict(self._file.schema_arrow.metadata or {}), dict[str, str]()
        for place, length in enumerate(self._lengths):
            own, start = chunk.columns[start : start + (length or 1)], start + (length or 1)
            if all(isinstance(one, arrow.Array) for one in own):
                continue
            given = columns[place].type if length is None else columns[place].type.value_type
            is_whole = all(not isinstance(one, arrow.Array) and one.is_whole for one in own)
            kind = (
                given
                if given == arrow.float32() or (is_whole and given == arrow.bool_() and own[0].kind == "boolean")
                else arrow.float64()
            )
            kind = arrow.int64() if is_whole and arrow.types.is_integer(given) else kind
            parts = [self.numbers(one) if isinstance(one, arrow.Array) else one.with_codes() for one in own]
            values = arrow.array(np.stack(parts, 1).ravel(), from_pandas=True).cast(kind, safe=False)
            if length is None:
                columns[place] = values
                changed |= {} if kind == given else {names[place]: np.dtype(kind.to_pandas_dtype()).name}
            else:
                starts = np.arange(0, len(values) + 1, length, dtype=np.int32)
                columns[place] = arrow.ListArray.from_arrays(starts, values, mask=columns[place].is_null())
        if (described := self._file.schema_arrow.pandas_metadata) is not None:
            for column in (one for one in described["columns"] if one["field_name"] in changed):
                name = column["pandas_type"] = changed[column["field_name"]]
                column["numpy_type"] = "Int64" if name == "int64" and column["numpy_type"][0].isupper() else name
            metadata[b"pandas"] = json.dumps(described).encode()
        return arrow.record_batch(columns, names=names, metadata=metadata)

    def texts(self, column: Any) -> Sequence[str]:
        return ["" if value is None else str(value) for value in column.to_pylist()]

    def numbers(self, column: Any) -> np.ndarray:
        return column.cast(self._arrow.float64(), safe=False).to_numpy(zero_copy_only=False)

    def dtypes(self) -> Sequence[Any]:
        types = self._file.schema_arrow.empty_table().to_pandas().dtypes
        return spread_types([types.get(name) for name in self._file.schema_arrow.names], self._lengths)
