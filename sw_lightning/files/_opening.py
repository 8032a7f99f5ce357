"""A DataFrame or a table's file as a ``Table``, read as the user chose."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sw_lightning._common.paths import split_key
from sw_lightning.files._columns import ColumnChoice, as_settings, place_of, shortened
from sw_lightning.files._frames import FrameTable, is_frame
from sw_lightning.files._tables import Table, is_table, open_table


def opened(given: Any, choice: ColumnChoice, limited: bool = True) -> Table | None:
    """None if ``given`` is no table. ``limited`` refuses one that is too large to hold in memory."""
    if is_frame(given):
        table: Table = FrameTable(given)
    elif isinstance(given, str | os.PathLike) and is_table(path := split_key(given)[0]):
        table = open_table(path, choice.encoding, choice.header, limited, _chosen_lines(path, choice))
    else:
        return None
    table.codes = codes_by_place(choice, table.names)
    return table


def codes_by_place(choice: ColumnChoice, names: Sequence[str]) -> dict[int, list[str]]:
    codes: dict[int, list[str]] = {}
    for name, _, code in (setting.rpartition("=") for setting in as_settings(choice.missing)):
        for place in [place_of(name, names)] if name else range(len(names)):
            if place is not None:
                codes.setdefault(place, []).append(code)
    return codes


def check_named_columns(choice: ColumnChoice, tables: Sequence[Sequence[str]]) -> None:
    """Raise unless each column that ``missing`` or ``kinds`` names is among the names of one of the ``tables``."""
    for flag, settings in (("--missing", choice.missing), ("--kinds", choice.kinds)):
        for name in filter(None, (setting.rpartition("=")[0] for setting in as_settings(settings))):
            if all(place_of(name, names) is None for names in tables):
                have = f"the columns are {shortened(tables[0])}" if any(tables[0]) else "the columns have no names"
                raise ValueError(f"{flag} names {name}, but {have}")


def _chosen_lines(path: Path, choice: ColumnChoice) -> range | None:
    chosen = {}
    for name, _, lines in (setting.rpartition("=") for setting in as_settings(choice.use_lines)):
        if not (ends := re.fullmatch(r"([1-9]\d*)-(\d*)", lines.strip())) or int(ends[2] or ends[1]) < int(ends[1]):
            raise ValueError(f"--use-lines has {lines!r}; give a first and a last line, as in 1-101, or 103-")
        if not name or name == path.name or Path(name).expanduser().resolve() == path.resolve():
            chosen[bool(name)] = range(int(ends[1]), int(ends[2]) + 1 if ends[2] else sys.maxsize)
    return chosen.get(True, chosen.get(False))
