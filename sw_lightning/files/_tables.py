"""Tables, as text or Parquet, read in chunks of named columns."""

import csv
import json
import logging
from collections.abc import Iterator, Sequence
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sw_lightning._paths import from_extra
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

    def _values(self, column: Any) -> np.ndarray:
        return numbers.values_of(column, self.decimal_commas)

    def title(self, place: int) -> str:
        """A column's name, or its number if it has none."""
        return self.names[place] or str(place + 1)

    def values(self, chunk: Chunk, places: Sequence[int]) -> np.ndarray:
        """Those columns as float64, shape (rows, columns).

        Raises:
            ValueError: Naming the first cell that is not a finite number.
        """
        values = np.stack([self._values(chunk.columns[place]) for place in places], axis=1)
        if not np.isfinite(values).all():
            row, column = np.argwhere(~np.isfinite(values))[0]
            cell = self.texts(chunk.columns[places[column]])[row].strip()
            raise ValueError(
                f"{'line' if self.separator else 'row'} {chunk.lines[row]} has {repr(cell) if cell else 'nothing'} in "
                f"column {self.title(places[column])}, where a plain number is needed; mend it, or --ignore the column"
            )
        return values


def is_table(path: Path) -> bool:
    """Whether the file's name ends as a text or Parquet table's does."""
    suffixes = [suffix.lower() for suffix in path.suffixes[-2:]] or [""]
    return suffixes[0 if suffixes[-1] in OPENERS else -1] in (*_TEXT_SUFFIXES, *_PARQUET_SUFFIXES, ".zip")


def open_table(path: Path, encoding: str | None = None, header: bool | None = None, limited: bool = True) -> Table:
    """Find a table's columns from its first rows.

    Args:
        path: A text table, compressed or not, or a Parquet file.
        encoding: A text file's. None recognises it.
        header: Whether a first row of numbers names the columns. None decides, or refuses if that is in doubt.
        limited: Refuse a table that is too large to hold in memory.
    """
    if path.suffix.lower() in _PARQUET_SUFFIXES:
        return ParquetTable(path, limited)
    return _TextTable(path, encoding, header, limited)


class _TextTable(Table):
    def __init__(self, path: Path, encoding: str | None, header: bool | None, limited: bool) -> None:
        self.path, self._encoding = path, find_encoding(path, encoding, limited)
        lines, size = [], 0
        for line in numbered_lines(path, self._encoding):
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

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        layout, width = self._layout, self._layout.width
        lines = dropwhile(lambda line: line[0] < layout.first_line, numbered_lines(self.path, self._encoding))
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
                raise ValueError(f"line {number} has {len(cells)} cells, and the other rows {width}; mend or remove it")
            if follows_gap and self.names[0] and cells[0].strip() == self.names[0]:
                raise ValueError(f"line {number} is the header of a second table; save each table in a file of its own")
            follows_gap = False
            yield number, cells[:width]

    def all_values(self, places: Sequence[int]) -> np.ndarray | None:
        layout = self._layout
        if self.path.stat().st_size < _LARGE_BYTES or self.path.suffix.lower() in OPENERS or self.decimal_commas:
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
        above = [number for number in range(1, self._layout.first_line) if number != self._layout.header_line]
        if lines := [*above, *self._skipped]:
            shown = ", ".join(map(str, lines)) if len(lines) <= 6 else f"from {lines[0]} to {lines[-1]}"
            _log.log(
                logging.WARNING if len(above) > 3 else logging.INFO,
                f"{self.path}: left out {len(lines):,} empty, comment or title line(s): {shown}.",
            )

    def chunks(self) -> Iterator[Chunk]:
        rows = self._rows()
        while part := list(islice(rows, max(1, _CHUNK_CELLS // len(self.names)))):
            yield Chunk([number for number, _ in part], list(zip(*(cells for _, cells in part), strict=True)))


class ParquetTable(Table):
    """A column of equally long lists of numbers, as embeddings are saved, counts as that many columns."""

    def __init__(self, path: Path, limited: bool) -> None:
        self._arrow = from_extra("pyarrow", "parquet", "a Parquet file")
        self._file = from_extra("pyarrow.parquet", "parquet", "a Parquet file").ParquetFile(path, buffer_size=2**20)
        self.path, self.has_header, types = path, True, self._arrow.types
        first = next(self._file.iter_batches(SAMPLE_LINES), None)
        if first is None:
            raise ValueError("it has no rows")
        self._lengths = [self._list_length(column) for column in first.columns]
        self.names = [
            name if length is None else f"{name}[{place}]"
            for name, length in zip(first.schema.names, self._lengths, strict=True)
            for place in range(length or 1)
        ]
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
        """The chunk's batch, changed only where its columns have been replaced by NumPy arrays."""
        arrow, columns, names, start = self._arrow, chunk.batch.columns, chunk.batch.schema.names, 0
        metadata, changed = dict(self._file.schema_arrow.metadata or {}), dict[str, str]()
        for place, length in enumerate(self._lengths):
            own, start = chunk.columns[start : start + (length or 1)], start + (length or 1)
            if not any(isinstance(one, np.ndarray) for one in own):
                continue
            given = columns[place].type if length is None else columns[place].type.value_type
            kind = np.dtype(np.float32 if given == arrow.float32() else np.float64)
            values = np.stack([np.asarray(one, kind) for one in own], 1).ravel()
            if length is None:
                columns[place], changed[names[place]] = arrow.array(values), kind.name
            else:
                columns[place] = arrow.ListArray.from_arrays(
                    np.arange(0, len(values) + 1, length, dtype=np.int32), values
                )
        if (described := self._file.schema_arrow.pandas_metadata) is not None:
            for column in (one for one in described["columns"] if one["field_name"] in changed):
                column["pandas_type"] = column["numpy_type"] = changed[column["field_name"]]
            metadata[b"pandas"] = json.dumps(described).encode()
        return arrow.record_batch(columns, names=names, metadata=metadata)

    def texts(self, column: Any) -> Sequence[str]:
        return ["" if value is None else str(value) for value in column.to_pylist()]

    def _values(self, column: Any) -> np.ndarray:
        return column.cast(self._arrow.float64(), safe=False).to_numpy(zero_copy_only=False)
