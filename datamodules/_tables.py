"""CSV and TSV files as spreadsheets save them."""

import csv
import io
import logging
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

MAX_TABLE_BYTES = 200 * 10**6

_INDEX_NAME = re.compile(r"#?|unnamed.*|(.*[_ .])?(id|idx|index|row|no|nr)\.?")
_LABEL_NAME = re.compile(r"labels?|class|target|category")
_MISSING = ("", "nan", "na", "n/a", "#n/a", "null", "none")
_log = logging.getLogger("sw_lightning")


class Table(NamedTuple):
    """The coordinates, and the columns that might be labels, by name."""

    points: np.ndarray
    label_columns: dict[str, np.ndarray]


def read_table(path: Path) -> Table:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise ValueError(f"it is past the limit of {MAX_TABLE_BYTES // 10**6} MB for tables; save it as .npy")
    text = path.read_text(encoding="utf-8-sig", errors="replace").replace("\N{MINUS SIGN}", "-")
    if "\0" in text:
        raise ValueError("it is not UTF-8 text; save it as 'CSV UTF-8'")
    cells, separator = _cells(text)
    numbers = _numbers(cells, separator)
    # Judged on the lower half, clear of any title or header.
    numeric = (numbers.notna()[len(cells) // 2 :].mean() >= 0.5) | (numbers.notna().mean() > 0.5)
    if not numeric.any():
        raise ValueError("it has no column of numbers")
    start = _first_data_row(cells.loc[:, numeric], numbers.loc[:, numeric])
    header = cells.iloc[start - 1] if start else None
    if header is not None and (header != "").sum() < min(2, numeric.sum()) and header.iloc[0]:
        header = None  # a title
    if start:
        _log.warning(f"{path}: the numbers start on line {cells.index[start]}; what is above is read as a header.")
    cells, numbers = cells[start:], numbers[start:]

    coordinates, labels = [], {}
    for place, column in enumerate(cells):
        name = "" if header is None else header[column]
        title = repr(name) if name else f"{column + 1}"
        counts_rows = len(cells) > 2 and any(_counts_from(numbers[column], first) for first in (0, 1))
        if (cells[column] == "").all() and not name:
            continue
        if _LABEL_NAME.fullmatch(name.lower()):
            labels[name.lower()] = cells[column].to_numpy(str)
        elif header is not None and _INDEX_NAME.fullmatch(name.lower()) and (name or place == 0):
            _log.warning(f"{path}: column {title} is an index, and is left out.")
        elif not numeric[column]:
            if numbers[column].notna().any() and cells[column].str.lower().isin(_MISSING).any():
                _refuse_gaps(cells[column], numbers[column], title)
            labels[name or title] = cells[column].to_numpy(str)
        elif counts_rows and header is None and place == 0 and numeric.sum() > 1:
            _log.warning(f"{path}: column 1 counts the rows, and is left out. To keep it, name it in a header.")
        else:
            _refuse_gaps(cells[column], numbers[column], title)
            if counts_rows:
                _log.warning(
                    f"{path}: column {title} counts the rows but is read as a coordinate. Name it 'index' if not."
                )
            coordinates.append(numbers[column].to_numpy(float))
    if not coordinates:
        raise ValueError("it has no column of coordinates, only an index, labels or text")
    return Table(np.stack(coordinates, axis=1), labels)


def _cells(text: str) -> tuple[pd.DataFrame, str]:
    """The stripped cells of the rows that hold any, indexed by line number."""
    lines = [line for line in text.splitlines() if line.strip()]
    if not lines:
        raise ValueError("it is empty")
    tail = lines[-min(20, (len(lines) + 1) // 2) :]
    # Commas come late, as they may be decimal marks.
    separator = next((s for s in "\t;|, " if all(len(row) > 1 for row in csv.reader(tail, delimiter=s))), ",")
    rows = list(csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True))
    width = max(map(len, rows))
    cells = pd.DataFrame([[cell.strip() for cell in row] + [""] * (width - len(row)) for row in rows], dtype=str)
    cells.index += 1
    cells = cells[(cells != "").any(axis=1)]
    if cells.empty:
        raise ValueError("it is empty")
    return cells, separator


def _numbers(cells: pd.DataFrame, separator: str) -> pd.DataFrame:
    numbers = cells.apply(pd.to_numeric, errors="coerce")
    unread = pd.Series(cells.to_numpy()[numbers.isna().to_numpy()], dtype=str)
    with_comma = unread[unread.str.fullmatch(r"[-+]?\d*,\d+([eE][-+]?\d+)?")]
    if with_comma.empty:
        return numbers
    if separator != ";" and with_comma.str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all():
        raise ValueError(f"the comma in {with_comma.iloc[0]!r} may mark decimals or thousands; save plain numbers")
    return cells.apply(lambda column: pd.to_numeric(column.str.replace(",", "."), errors="coerce"))


def _first_data_row(cells: pd.DataFrame, numbers: pd.DataFrame) -> int:
    for row in range(len(cells)):
        text, values = cells.iloc[row], numbers.iloc[row]
        if values.isna().all() and not text.str.lower().isin(_MISSING[1:]).any():
            continue
        # pandas heads unnamed columns 0, 1, 2, and their index with nothing or a word.
        has_index = np.isnan(values.iloc[0])
        names = text.iloc[int(has_index) :]
        counting = any(list(names) == [str(i + first) for i in range(len(names))] for first in (0, 1))
        named_above = row > 0 and (cells.iloc[row - 1] != "").sum() >= min(2, len(text))
        if counting and not named_above and row + 1 < len(cells):
            if has_index or not cells.iloc[row + 1 :].stack().str.fullmatch(r"[-+]?\d+").all():
                return row + 1
            if len(names) > 1 and names.iloc[0] == "0":
                raise ValueError(
                    f"line {cells.index[row]} ({', '.join(names.iloc[:4])}) may be a header or a point; "
                    "put a header of names, such as x, y, at the top"
                )
        return row
    raise ValueError("it has no row of numbers")


def _counts_from(column: pd.Series, first: int) -> bool:
    return bool((column.to_numpy() == np.arange(first, first + len(column))).all())


def _refuse_gaps(cells: pd.Series, numbers: pd.Series, title: str) -> None:
    if numbers.isna().any():
        line = numbers.isna().idxmax()
        found = repr(cells[line]) if cells[line] else "nothing"
        raise ValueError(f"line {line} has {found} in column {title}, where a number is needed; fill or remove it")
