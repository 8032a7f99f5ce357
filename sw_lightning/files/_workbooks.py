"""A workbook's table. A sheet may have a title and empty rows as a CSV file may, so it is read as one."""

import csv
import io
from contextlib import closing
from datetime import datetime, time
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from sw_lightning._common.paths import from_extra


class Sheet(NamedTuple):
    """A sheet's name, its cells as a CSV file, and the sheet's row that starts on each line of that file."""

    name: str
    text: bytes
    rows: dict[int, int]


def sheet_of(path: Path, name: str | None) -> Sheet:
    """The sheet of that name, or else the only one that has numbers."""
    return _sheet(path.resolve(), name, path.stat().st_mtime_ns)


@lru_cache(maxsize=1)
def _sheet(path: Path, name: str | None, changed_at: int) -> Sheet:
    load = from_extra("openpyxl", "excel", "an .xlsx file").load_workbook
    with closing(load(path, read_only=True, data_only=True)) as values, closing(load(path, read_only=True)) as formulas:
        found = {
            one.title: _cells(one, formulas) for one in values if name is None or one.title.lower() == name.lower()
        }
        tables = [one for one in found if any(type(cell) in (int, float) for row in found[one] for cell in row)]
        if len(tables := tables or [one for one in found if any(map(any, found[one]))]) != 1:
            names = tables or values.sheetnames
            raise ValueError(f"its table could be in the sheets {names}; choose one, as in {path.name}:{names[0]}")
    cells = found[tables[0]]
    width = max(at + 1 for row in cells for at, cell in enumerate(row) if cell is not None)
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    rows = {}
    line = 1
    for number, row in enumerate(cells, 1):
        writer.writerow((row + [None] * width)[:width])
        rows[line] = number
        line += 1 + sum(len(f"{cell}.".encode().splitlines()) - 1 for cell in row if isinstance(cell, str))
    return Sheet(tables[0], text.getvalue().encode(), rows)


def _cells(sheet: Any, formulas: Any) -> list[list[Any]]:
    """A formula that has no stored value stays a formula, where it would otherwise pass for an empty cell."""
    sheet.reset_dimensions()  # some programs store wrong ones
    rows = [list(row) for row in sheet.rows]
    if any(cell.value is None and cell.data_type == "n" and hasattr(cell, "row") for row in rows for cell in row):
        formulas[sheet.title].reset_dimensions()
        pairs = (zip(*both, strict=True) for both in zip(rows, formulas[sheet.title].rows, strict=True))
        rows = [[other if (one.value, one.data_type) == (None, "n") else one for one, other in row] for row in pairs]
    values = ((cell.value for cell in row) for row in rows)
    return [
        [one.date() if isinstance(one, datetime) and one.time() == time() else one for one in row] for row in values
    ]
