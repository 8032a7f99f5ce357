"""Which columns of a text table the runs of format 1 were trained on. They kept no record of it."""

import re
import shlex
from collections.abc import Sequence

import numpy as np

from sw_lightning._common.paths import FileName, naming, split_key
from sw_lightning.files import _numbers as numbers
from sw_lightning.files._columns import LABEL_NAME, ColumnChoice, assign_roles
from sw_lightning.files._numbers import folded
from sw_lightning.files._points import meaningful
from sw_lightning.files._tables import Table, is_table, open_table

_INDEX_NAME = re.compile(r"#?|unnamed.*|(.*[_ .])?(id|idx|index|row|no|nr)\.?", re.IGNORECASE)


def columns_of_format_1(table: Table) -> list[int]:
    """The places of the columns that format 1 took for features.

    It judged by the name alone, lined headers up from the left, and took booleans for text.
    """
    places = []
    for place, cells in enumerate(table.sample):
        name = [*(table.header_cells or []), *[""] * len(table.names)][place].strip()
        if not table.numeric[place] or any(map(numbers.is_truth, cells)) or LABEL_NAME.fullmatch(name):
            continue
        values = numbers.values_of(cells, table.decimal_commas)
        counts = len(cells) > 2 and values[0] in (0, 1) and (np.diff(values) == 1).all()
        if table.has_header:
            is_index = _INDEX_NAME.fullmatch(name) and (name or place == 0)
        else:
            is_index = counts and place == 0 and sum(table.numeric) > 1
        places += [] if is_index else [place]
    return places


def names_read_in_format_1(file: FileName) -> list[str] | None:
    """The features of a run of format 1, from its source table. None if that is gone, is no table, or has no names."""
    if not (is_table(path := split_key(file)[0]) and path.exists()):
        return None
    with naming(path):
        table = open_table(path)
    return meaningful([table.names[place] for place in columns_of_format_1(table)])


def check_read_as_in_format_1(files: Sequence[FileName], choice: ColumnChoice) -> None:
    """Raise if a run of format 1 saw other columns of its tables than ``choice`` gives, or in another order."""
    then, now = [], []
    for path in (split_key(name)[0] for name in files):
        if is_table(path):
            with naming(path):
                table = open_table(path, choice.encoding, choice.header)
            then.append((table, columns_of_format_1(table)))
            try:
                now.append(assign_roles(table, choice, False).features)
            except ValueError:
                now.append([])
    names = [[table.names[place] for place in places] for table, places in then]
    keys = [list(map(folded, one)) for one in names]
    in_order = all(one == keys[0] or not all(one) or not all(keys[0]) for one in keys)
    by_number = choice.columns is not None and all(str(name).isdecimal() for name in choice.columns)
    if now == [places for _, places in then] and (in_order or by_number):
        return
    seen = "; ".join(f"{table.path}: {', '.join(map(table.title, places))}" for table, places in then)
    if in_order and all(map(all, names)):
        fix = f"add --columns {' '.join(map(shlex.quote, names[0]))}"
    elif all(places == then[0][1] for _, places in then):
        fix = f"add --columns {' '.join(str(place + 1) for place in then[0][1])}"
    else:
        fix = "save the tables with just those columns, under the same names"
    raise ValueError(
        f"this run was made by version 0.1, whose reader misread its tables. It matched these columns by position: "
        f"{seen}. To go on with the same ones, {fix}; otherwise start a new run"
    )
