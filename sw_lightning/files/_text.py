"""Text tables. This finds their layout and checks which lines are rows, and pandas reads those."""

import bz2
import csv
import gzip
import io
import logging
import lzma
import math
import re
import sys
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice, product, repeat
from operator import length_hint
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
from charset_normalizer import from_bytes

from sw_lightning.files import _cells as numbers
from sw_lightning.files._workbooks import sheet_of

Record = tuple[int, list[str]]
"""The number of a record's first line, and its cells."""

# In order of preference: a comma or a space may also stand inside a number or a phrase.
_SEPARATORS = ("\t", ";", "|", ",", " ")
# As Excel doubles quotes, as R escapes them, and as word vectors have them among their words.
_QUOTINGS: tuple[dict[str, Any], ...] = ({}, {"escapechar": "\\"}, {"quoting": csv.QUOTE_NONE})
# What Excel writes: Unicode, or the code page of a Western, Central European, Cyrillic or East Asian Windows.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "cp1250", "cp1251", "cp932", "gb18030"]
_ENCODING_BYTES = 2**26
_SAMPLE_LINES = 1000
_SAMPLE_CHARACTERS = 2**19
_JUDGED_ROWS = 40
_FAR_SPREADS = 10
_BLOCK_LINES = 500
_NO_PLAIN_NUMBER = re.compile(r"\n *(0\d|\d{16})")
_log = logging.getLogger("sw_lightning")


def _open_zip(path: Path) -> IO[bytes]:
    archive = zipfile.ZipFile(path)
    names = [name for name in archive.namelist() if not name.startswith("__MACOSX") and not name.endswith("/")]
    if len(names) != 1:
        raise ValueError(f"it holds {len(names)} files, where one table is needed; unpack it")
    return archive.open(names[0])


OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zip": _open_zip}


def _open(path: Path, sheet: str | None) -> IO[bytes]:
    if path.suffix.lower() == ".xlsx":
        return io.BytesIO(sheet_of(path, sheet).text)
    if opener := OPENERS.get(path.suffix.lower()):
        return opener(path)
    return path.open("rb")


def _encoding_of(path: Path, sheet: str | None) -> str:
    with _open(path, sheet) as file:
        data = file.read(_ENCODING_BYTES)
    if len(data) == _ENCODING_BYTES:
        data = data.rstrip(bytes(range(128, 256)))  # a character that was cut in two
    matches = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False)
    if not matches:
        raise ValueError("it is not text in an encoding that can be recognised; name it with --encoding")
    # Tables hold too few words for the library's ranking to outweigh being valid UTF-8.
    if any("utf_8" in match.could_be_from_charset for match in matches):
        return "utf_8_sig" if data.startswith(b"\xef\xbb\xbf") else "utf_8"
    return matches[0].encoding


def _records(lines: Iterable[str], first: int, dialect: dict[str, Any]) -> Iterator[Record]:
    if dialect["delimiter"] == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, strict=True, **{"skipinitialspace": True, **dialect})
    number = first
    try:
        for cells in reader:
            yield number, cells or [""]
            number = first + reader.line_num
    except csv.Error as error:
        raise ValueError(f"the quotes from line {number} on are not in order ({error}); mend them") from error


def _is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


class _Reading(NamedTuple):
    """The first records of a file under one dialect, with their usual width and their columns of numbers."""

    dialect: dict[str, Any]
    records: list[Record]
    width: int
    numeric: list[int]
    regularity: float


def _reading(lines: Sequence[str], first: int, dialect: dict[str, Any], is_whole: bool) -> _Reading | None:
    records: list[Record] = []
    try:
        records.extend(record for record in _records(lines, first, dialect) if not _is_blank(record[1]))
    except ValueError as error:
        if is_whole or "end of data" not in str(error):  # a sample may end inside a cell
            return None
    rows = [
        cells
        for _, cells in records
        if not cells[0].startswith(("#", "```", "sep=")) or any(map(numbers.looks_numeric, cells[1:]))
    ]
    counts = Counter(map(len, rows[len(rows) // 2 :]))
    width = max(counts, key=lambda length: (counts[length], length), default=0)
    regular = [cells for cells in rows if len(cells) == width]
    for cell in (cell for cells in rows for cell in cells[:1] if "\n" in cell):
        inner = cell.split("\n")[0].split(dialect["delimiter"])
        if len(inner) >= max(2, width) and all(map(numbers.looks_numeric, inner[1:])):
            return None  # what these quotes seem to enclose are whole rows
    columns = zip(*regular[len(regular) // 2 :][-_JUDGED_ROWS:], strict=True)
    numeric = [index for index, cells in enumerate(columns) if numbers.is_numeric_column(cells)]
    return _Reading(dialect, records, width, numeric, len(regular) / max(1, len(rows)))


def _best_reading(lines: Sequence[str], first: int, is_whole: bool) -> _Reading:
    """The one in which most records have the same width, and some column holds numbers."""
    readings: dict[str, _Reading] = {}
    text = "".join(lines)
    for separator, quoting in product([one for one in _SEPARATORS if one in text or one == _SEPARATORS[0]], _QUOTINGS):
        if separator not in readings and (
            found := _reading(lines, first, {"delimiter": separator, **quoting}, is_whole)
        ):
            readings[separator] = found

    def merit(reading: _Reading) -> float:
        doubts = (reading.dialect["delimiter"] == " ") + ("quoting" in reading.dialect) + 2 * (reading.width == 1)
        return reading.regularity * 0.7**doubts

    if not any(reading.records for reading in readings.values()):
        raise ValueError("it is empty")
    if not (usable := [reading for reading in readings.values() if reading.numeric]):
        if "".join(lines[:3]).lstrip().startswith(("<!", "<html")):
            raise ValueError("it is a web page, probably a failed download's error message; download it again")
        raise ValueError("it has no column of numbers")
    return max(usable, key=merit)


class TextRows:
    """The rows of a text table. Titles, comments and empty lines are left out, and counted.

    Attributes:
        names: Each column's name, which is empty where there is none.
        form: How the file is written, so that an output can be written alike.
        plain_numbers: The columns whose first cells are numbers that lose nothing by being parsed.
    """

    def __init__(
        self, path: Path, sheet: str | None, encoding: str | None, header: bool | None, lines: range | None
    ) -> None:
        self._path, self._sheet = path, sheet
        self._encoding = encoding or _encoding_of(path, sheet)
        self._lines = lines or range(1, sys.maxsize)
        sample: list[str] = []
        size = 0
        for line in islice(self._text(self._lines.start), _SAMPLE_LINES):
            sample.append(line)
            if (size := size + len(line)) > _SAMPLE_CHARACTERS and len(sample) > _JUDGED_ROWS:
                break
        is_whole = len(sample) < _SAMPLE_LINES and size <= _SAMPLE_CHARACTERS
        self._reading = reading = _best_reading(sample, self._lines.start, is_whole)
        names, self._header_line, self._first_line = _header(reading, header)
        self.names = [name.strip() for name in names or [""] * reading.width]

        rows = [
            cells for number, cells in reading.records if number >= self._first_line and len(cells) == reading.width
        ]
        cells = [row[index] for row in rows[: 5 * _JUDGED_ROWS] for index in reading.numeric]
        columns = list(zip(*rows, strict=True)) or [()] * reading.width
        self.plain_numbers = [
            at for at in reading.numeric if not _NO_PLAIN_NUMBER.search("\n".join(["", *columns[at]]))
        ]
        separator = reading.dialect["delimiter"]
        # A cell keeps its leading spaces, unless the file has spaces between a separator and a quote.
        skips_spaces = separator == " " or f'{separator} "' in "".join(sample)
        self._dialect = reading.dialect | {"skipinitialspace": skips_spaces}
        self.form = {
            "separator": separator,
            "encoding": self._encoding,
            "decimal_commas": numbers.has_decimal_commas(cells, separator),
            "row_names": [0] if names and not self.names[0] else [],
            "runs_to_the_end": self._lines.stop == sys.maxsize,
        }

    def _text(self, first: int) -> Iterator[str]:
        return islice(chain.from_iterable(self._decoded()), first - 1, self._lines.stop - 1)

    def _decoded(self) -> Iterator[list[str]]:
        try:
            with io.TextIOWrapper(_open(self._path, self._sheet), self._encoding) as text:
                yield [line.removeprefix("\ufeff") for line in islice(text, 1)]
                yield from iter(lambda: text.readlines(2**16), [])
        except UnicodeError as error:
            raise ValueError(f"it is not {self._encoding} text ({error}); name its encoding with --encoding") from error
        except LookupError as error:
            raise ValueError(f"--encoding {self._encoding} is unknown; give one such as utf-8 or cp1252") from error

    def frames(self, most_cells: int, parsed: Sequence[int] = ()) -> Iterator[pd.DataFrame]:
        """Parts of the table, indexed by line. Cells are text, but in the ``parsed`` columns."""
        blocks = self._blocks(max(1, min(_BLOCK_LINES, most_cells // len(self.names))))
        while part := list(islice(blocks, max(1, most_cells // (_BLOCK_LINES * len(self.names))))):
            frame = pd.read_csv(
                io.BytesIO("".join(text for _, text in part).encode()),
                sep=self.form["separator"],
                decimal="," if self.form["decimal_commas"] and self.form["separator"] != "," else ".",
                names=range(len(self.names)),
                dtype=dict.fromkeys(set(range(len(self.names))) - set(parsed), object) if parsed else object,
                na_values=dict.fromkeys(parsed, numbers.USUAL_MISSING),
                keep_default_na=False,
                skip_blank_lines=False,
                low_memory=False,
            )
            frame.columns, frame.index = self.names, pd.Index(np.concatenate([own for own, _ in part]), name="line")
            frame.attrs = self.form
            yield frame

    def _blocks(self, size: int) -> Iterator[tuple[np.ndarray, str]]:
        """The numbers and the text of the lines that are rows. Only a block with something odd is looked at closely."""
        separator = self.form["separator"]
        odd = ['"', "\\", "#", "`", *[separator + " "] * self._dialect["skipinitialspace"], *"\t" * (separator == " ")]
        blank = re.compile(rf"\n[\s{separator}]*\n" if separator != " " else r"\n\s|\s\n")
        lines = self._text(first := self._first_line)
        skipped: list[int] = []
        while block := list(islice(lines, size)):
            text = "".join(block)
            is_even = set(map(str.count, block, repeat(separator))) == {len(self.names) - 1}
            has_gap = first - 1 in skipped[-1:] or blank.search(f"\n{text.removesuffix(chr(10))}\n")
            if is_even and not has_gap and not any(mark in text for mark in odd):
                yield np.arange(first, first + len(block)), text
            elif rows := list(self._rows(block, lines, first, skipped)):
                writer = csv.writer(tidy := io.StringIO(), delimiter=separator, lineterminator="\n")
                writer.writerows(cells for _, cells in rows)
                yield np.array([number for number, _ in rows]), tidy.getvalue()
            first += len(block)
        self._say_what_was_left_out(skipped)

    def _rows(self, block: list[str], later: Iterator[str], first: int, skipped: list[int]) -> Iterator[Record]:
        """If the last record runs on, ``block`` gets its ``later`` lines too."""
        _, _, width, numeric, _ = self._reading
        unread = iter(block.copy())

        def lines() -> Iterator[str]:
            yield from unread
            for line in later:
                block.append(line)
                yield line

        for number, cells in _records(lines(), first, self._dialect):
            follows_skipped = number - 1 in skipped[-1:]
            if _is_blank(cells) or _is_comment(cells, numeric, width):
                skipped.append(number)
            elif len(cells) < width or not _is_blank(cells[width:]):
                other = f". If a second table starts there, {_either_table(number)}" if follows_skipped else ""
                raise ValueError(
                    f"line {number} has {len(cells)} cells, and the other rows {width}; mend or remove it{other}"
                )
            elif follows_skipped and self.names[0] and cells[0].strip() == self.names[0]:
                raise ValueError(f"line {number} is the header of a second table; {_either_table(number)}")
            else:
                yield number, cells[:width]
            if not length_hint(unread):
                return

    def _say_what_was_left_out(self, skipped: Sequence[int]) -> None:
        above = [number for number in range(self._lines.start, self._first_line) if number != self._header_line]
        if not (lines := [*above, *skipped]):
            return
        shown = ", ".join(map(str, lines)) if len(lines) <= 6 else f"from {lines[0]} to {lines[-1]}"
        message = f"{self._path}: left out {len(lines):,} empty, comment or title line(s): {shown}."
        titles = [cells for number, cells in self._reading.records if number in above and len(cells) > 1]
        if len(titles) > 1 and any(numbers.looks_numeric(cell) for cells in titles for cell in cells):
            _log.warning(f"{message} If lines {above[0]} to {above[-1]} are a table, --use-lines reads it.")
        else:
            _log.info(message)


def _either_table(line: int) -> str:
    return f"choose a table with --use-lines 1-{line - 1} or --use-lines {line}-"


def _header(reading: _Reading, header: bool | None) -> tuple[list[str] | None, int | None, int]:
    """The columns' names and their line, if there are any, and the line of the first row."""
    _, records, width, numeric, _ = reading
    start = next((index for index, (_, cells) in enumerate(records) if _is_data(cells, numeric, width)), 0)
    above, names = _names_above(reading, start)
    # Rows with many missing values do not look like data, and yet are.
    between = [
        index
        for index in range(0 if above is None else above + 1, start)
        if len(records[index][1]) == width and not _is_comment(records[index][1], numeric, width)
    ]
    if above is None:
        between = [index for index in between if any(numbers.looks_numeric(records[index][1][at]) for at in numeric)]
    start = min([start, *between])
    if above is not None:
        return names, records[above][0], records[start][0]
    if header is not False and start + 1 < len(records):
        below = [cells for _, cells in records[start + 1 : start + 200] if len(cells) == width]
        if header or _is_header_of_numbers(records[start], below, numeric):
            return records[start][1], records[start][0], records[start + 1][0]
    return None, None, records[start][0]


def _is_comment(cells: Sequence[str], numeric: Sequence[int], width: int) -> bool:
    """A row whose name merely starts with a # is none."""
    if len(cells) != width:
        return cells[0].startswith(("#", "```"))
    has_numbers = any(numbers.looks_numeric(cells[index]) for index in numeric)
    if cells[0] == "#":
        return not has_numbers
    return cells[0].startswith(("# ", "```")) and (0 in numeric or not has_numbers)


def _is_data(cells: Sequence[str], numeric: Sequence[int], width: int) -> bool:
    if numbers.SPREADSHEET_ERROR.fullmatch(cells[0]):
        return True
    if cells[0].startswith("#") and (len(cells) != width or 0 in numeric):
        return False
    if len(cells) != width:
        # A ragged first row is data, to be refused later. The count of rows and columns above word vectors is not.
        return len(cells) > 2 and len(cells) != width - 1 and all(map(numbers.looks_numeric, cells))
    given = [cells[place] for place in numeric]
    found = sum(map(numbers.looks_numeric, given))
    return found >= len(given) / 2 or all(numbers.is_missing(cell) and cell.strip() for cell in given)


def _names_above(reading: _Reading, start: int) -> tuple[int | None, list[str] | None]:
    """Of the records just above the data, the one that names each column of numbers, and its names."""
    records = reading.records
    headers: dict[int, list[str]] = {}
    for index in reversed(range(start)):
        number, cells = records[index]
        is_comment = cells[0].startswith("#")
        if headers and is_comment:
            break
        names = _as_names(cells, reading)
        if names is not None:
            named = [names[at].strip() for at in reading.numeric if at or reading.width == 1]
            names_all = all(named) and (len(set(named)) == len(named) or not headers)
            names_some = sum(bool(name.strip()) for name in names) > 1 and not headers and index == 0
            if names_all or names_some:
                headers[index] = names
        if headers and (names is None or is_comment or records[index - 1][0] != number - 1):
            break
    if len(headers) > 1:
        lines = " and ".join(str(records[index][0]) for index in sorted(headers))
        raise ValueError(f"lines {lines} could each be the header; remove all but one")
    return next(iter(headers.items()), (None, None))


def _as_names(cells: list[str], reading: _Reading) -> list[str] | None:
    width = reading.width
    separator = reading.dialect["delimiter"]
    if cells[0].startswith("sep="):  # a hint for Excel
        return None
    if cells[0].startswith("#") and (cells[0].strip() != "#" or len(cells) != width):  # as NumPy writes a header
        line = separator.join(cells).lstrip("# ")
        return next(
            (names for names in (line.split(separator), line.split(","), line.split()) if len(names) == width), None
        )
    if len(cells) == 2 and all(map(numbers.is_whole, cells)) and int(cells[1]) == width - 1:
        return None  # the count of rows and columns above word vectors
    if len(cells) == width - 1 and (width > 2 or separator != ","):
        return ["", *cells]  # R gives its row names no heading
    if len(cells) >= width and _is_blank(cells[width:]):
        return cells[:width]
    return None


def _is_header_of_numbers(row: Record, rest: Sequence[list[str]], numeric: Sequence[int]) -> bool:
    """pandas numbers unnamed columns, and spectra name them by their wavelengths."""
    line, cells = row
    places = [place for place in numeric if numbers.looks_numeric(cells[place])]
    values = np.array([numbers.value_of(cells[place], "," in cells[place]) for place in places])
    steps = np.diff(values)
    whole = all(numbers.is_whole(cells[place]) for place in places)
    if not (rest and places and ((steps > 0).all() or (steps < 0).all())):
        return False
    counts = whole and values[0] in (0, 1) and (steps == 1).all()
    words = [place for place in numeric if place not in places and (not numbers.is_missing(cells[place]) or not place)]
    if words and (counts or (cells[words[0]].strip() and (whole or len(places) > 2))):
        return True
    fractions = [not any(numbers.is_whole(other[place]) for other in rest) for place in places]
    if counts and not all(numbers.is_whole(other[place]) for other in rest for place in places):
        return True
    below = np.array([[numbers.value_of(other[place], "," in other[place]) for place in places] for other in rest])
    far = len(rest) > 4 and (abs(values - below.mean(0)) > _FAR_SPREADS * below.std(0)).all()
    if far and len(places) > 2:
        return True
    even = len(places) > 3 and whole and len(set(steps)) == 1
    if len(places) > 1 and (far or even or (whole and all(fractions)) or (counts and values[0] == 0)):
        raise ValueError(
            f"line {line} ({', '.join(cells[:4])}) may be a header or a point; say which with --header true or false"
        )
    return False
