"""Where a text table's separator, header and first row are, judged from its first lines."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sw_lightning.files import _numbers as numbers
from sw_lightning.files._lines import SPACES, cells_of, records, standard_records

_SEPARATORS = ("\t", ";", "|", ",", SPACES)
_JUDGED_LINES, _JUDGED_CELLS = 40, 20_000
_FAR_SPREADS = 10
_OPEN_CELL = re.compile(r'(^|[\t,;|] *|["\d] +)"([^"]|"")*$')

Record = tuple[int, list[str]]


class Layout(NamedTuple):
    """``names`` is None with no header. ``header_cells`` is the header as it was split, before it was aligned."""

    separator: str
    width: int
    names: list[str] | None
    header_cells: list[str] | None
    first_line: int
    numeric: list[int]
    header_line: int | None
    has_standard_quotes: bool


def is_blank(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def find_layout(lines: Sequence[tuple[int, str]], header: bool | None) -> Layout:
    """``header`` says whether a first row of numbers is one. None decides, or refuses if it is in doubt."""
    lines = [line for line in lines if not line[1].startswith(("sep=", '"sep='))]  # a hint for Excel
    filled = [line for _, line in lines if line.strip(" \t,;|") and not line.startswith("```")]
    if not filled:
        raise ValueError("it is empty")
    if filled[0].lstrip().startswith(("<!", "<html")):
        raise ValueError("it is a web page, probably a failed download's error message; download it again")
    filled = [line for line in filled if not line.startswith("# ")] or filled
    filled = _joined(filled)
    lower = filled[len(filled) // 2 :][:_JUDGED_LINES]
    standard = {one: regular for one in _SEPARATORS[:-1] if (regular := _regular_rows(lines, one))}
    if is_standard := len(standard) == 1:
        ((separator, rows),) = standard.items()
        width = len(rows[0][1])
    else:
        separator, width = _separator(lower)
        rows = [row for row in records(lines, separator, width) if not is_blank(row[1])]
    whole = [cells for _, cells in rows if len(cells) == width][: 2 * max(_JUDGED_LINES, _JUDGED_CELLS // width)]
    columns = zip(*whole[len(whole) // 2 :], strict=True)
    numeric = [place for place, cells in enumerate(columns) if numbers.is_numeric_column(cells)]
    if not numeric:
        raise ValueError("it has no column of numbers")
    start = next(index for index, (_, cells) in enumerate(rows) if _is_data(cells, numeric, width))
    found = _header_above(rows[:start], dict(lines), separator, width, numeric)
    above = [index for index, row in enumerate(rows[:start]) if found is not None and row[1] is found[1]]
    start = _first_row(rows, above[0] + 1 if above else None, start, numeric, width)
    if found is None and start + 1 < len(rows) and header is not False:
        rest = [cells for _, cells in rows[start + 1 : start + 200] if len(cells) == width]
        if header or _is_header_of_numbers(rows[start], rest, numeric):
            found, start = (rows[start][1],) * 2, start + 1
    names, split = found or (None, None)
    header_line = next((number for number, cells in rows[:start] if cells is split), None)
    has_quotes = is_standard and any('"' in line for _, line in lines)
    names = names and [name.strip() for name in names]
    return Layout(separator, width, names, split, rows[start][0], numeric, header_line, has_quotes)


def _regular_rows(lines: Sequence[tuple[int, str]], separator: str) -> list[Record] | None:
    """The records, if standard quoting gives every one of them as many cells, some of which are numbers."""
    rows, texts = list[Record](), dict(lines)
    try:
        for row in standard_records(lines, separator):
            rows += [] if is_blank(row[1]) else [row]
    except ValueError as error:
        if "end of data" not in str(error) or len(rows) < 4:  # the sample may end inside a cell
            return None
    if len(rows) < 2 or len({len(cells) for _, cells in rows}) > 1 or len(rows[0][1]) < 2:
        return None
    for number, cells in rows:
        # Among word vectors a quote is a word, and what it seems to enclose are whole rows.
        inner = texts[number + 1].split(separator) if "\n" in "".join(cells) else []
        if len(inner) == len(cells) and all(map(numbers.looks_numeric, inner[1:])):
            return None
    columns = zip(*(cells for _, cells in rows[-_JUDGED_LINES:]), strict=True)
    return rows if any(map(numbers.is_numeric_column, columns)) else None


def _first_row(rows: Sequence[Record], below_header: int | None, start: int, numeric: Sequence[int], width: int) -> int:
    """Rows with many gaps do not look like data, and yet are. One lone row of words under a header gives its units."""
    whole = [
        index
        for index in range(below_header or 0, start)
        if len(rows[index][1]) == width and not is_comment(rows[index][1], numeric, width)
    ]
    valued = [index for index in whole if any(numbers.looks_numeric(rows[index][1][place]) for place in numeric)]
    return min([start, *(whole if below_header is not None and len(whole) > 1 else valued)])


def is_comment(cells: Sequence[str], numeric: Sequence[int], width: int) -> bool:
    """A row whose name merely starts with a # is none."""
    if not cells[0].startswith(("# ", "```") if len(cells) == width else ("#", "```")):
        return False
    return len(cells) != width or 0 in numeric or not any(numbers.looks_numeric(cells[place]) for place in numeric)


def _joined(lines: Sequence[str]) -> list[str]:
    """With the lines of a short quoted cell put together again."""
    joined, index = [], 0
    while index < len(lines):
        ends = (end for end in range(index + 1, index + 6) if _quotes(lines[index:end]) % 2 == 0)
        end = next(ends, index + 1) if _OPEN_CELL.search(lines[index]) else index + 1
        joined.append("\n".join(lines[index:end]))
        index = end
    return joined


def _quotes(lines: Sequence[str]) -> int:
    return "".join(lines).replace('\\"', "").count('"')


def _separator(lines: Sequence[str]) -> tuple[str, int]:
    """The one that splits most lines alike, into the largest share of numbers."""
    best, best_share = (",", 1), np.mean([numbers.looks_numeric(line) and "," not in line for line in lines]) / 2
    for separator in _SEPARATORS:
        rows = [cells_of(line, separator) for line in lines]
        counts = Counter(map(len, rows))
        width = max(counts, key=lambda length: (counts[length], length))
        if width > 1 and counts[width] >= len(rows) / 2:
            cells = [cell for row in rows for cell in row[:200] if cell.strip()]
            # Spaces also split dates and phrases, so they must do better than the others by far.
            share = np.mean([numbers.looks_numeric(cell) for cell in cells]) / (3 if separator == SPACES else 1)
            if share > best_share:
                best, best_share = (separator, width), share
    return best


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


def _header_above(
    above: Sequence[Record], lines: dict[int, str], separator: str, width: int, numeric: Sequence[int]
) -> tuple[list[str], list[str]] | None:
    """Of the lines just above the data, the one that names each column of numbers."""
    found: dict[int, tuple[list[str], list[str]]] = {}
    for index in reversed(range(len(above))):
        number, cells = above[index]
        if found and lines[number].startswith("#"):
            break
        names = _as_names(cells, lines[number], separator, width)
        if names is not None:
            named = [names[place].strip() for place in numeric if place or width == 1]
            if (all(named) and (len(set(named)) == len(named) or not found)) or (
                sum(map(bool, map(str.strip, names))) > 1 and not found and index == 0
            ):
                found[number] = names, cells
        if found and (names is None or lines[number].startswith("#") or above[index - 1][0] != number - 1):
            break
    if len(found) > 1:
        raise ValueError(f"lines {' and '.join(map(str, sorted(found)))} could each be the header; remove all but one")
    return next(iter(found.values()), None)


def _as_names(cells: list[str], line: str, separator: str, width: int) -> list[str] | None:
    if line.startswith("#") and (cells[0].strip() != "#" or len(cells) != width):  # as NumPy writes a header
        splits = (cells_of(line.lstrip("# "), candidate) for candidate in (separator, ",", SPACES))
        return next((names for names in splits if len(names) == width), None)
    if len(cells) == 2 and all(map(numbers.is_whole, cells)) and int(cells[1]) == width - 1:
        return None
    if len(cells) == width - 1 and (width > 2 or line.startswith('"') or separator != ","):
        return ["", *cells]  # R gives its row names no heading
    return cells[:width] if len(cells) >= width and is_blank(cells[width:]) else None


def _is_header_of_numbers(row: Record, rest: Sequence[list[str]], numeric: Sequence[int]) -> bool:
    """pandas numbers unnamed columns, and spectra name them by their wavelengths."""
    line, cells = row
    places = [place for place in numeric if numbers.looks_numeric(cells[place])]
    values = np.array([numbers.value_of(cells[place], "," in cells[place]) for place in places])
    steps, whole = np.diff(values), all(numbers.is_whole(cells[place]) for place in places)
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
