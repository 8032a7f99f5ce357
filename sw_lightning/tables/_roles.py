"""What each column of a table is for. Values and flags decide that, and a doubt stops the work with a question."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatch

import numpy as np
import pandas as pd

from sw_lightning._common.names import Names, folded, shortened
from sw_lightning._common.settings import ColumnChoice, listed
from sw_lightning.files import cells_of, holds_numbers, numbers_of
from sw_lightning.tables._kinds import NUMERIC_KINDS, has_fractions, infers_kinds, is_padded, stated_kinds, time_format

Columns = Mapping[str, Sequence[pd.Series]]
"""By its title, a column of each table that has it."""

FRACTIONS, COUNTS, WHOLE, CONSTANT = NUMBERS = ("numbers with fractions", "counts", "whole numbers", "one number")
WORDS, TIMES, UNIQUE = "words that repeat", "times", "text that never repeats"


def free_columns(tables: Sequence[pd.DataFrame], choice: ColumnChoice, aside: Sequence[str]) -> Columns:
    """Those that hold something, and are neither row names nor left out by a flag."""
    columns = defaultdict(list)
    spellings: dict[str, str] = {}
    for table in tables:
        names = Names(table.columns)
        named = (*listed(choice.ignore, names.names), *listed(choice.label), *aside)
        taken = {*table.attrs.get("row_names", []), *(index for name in named for index in names.matches(name))}
        chosen = [index for name in listed(choice.columns, names.names) for index in names.matches(name)]
        for index in chosen or range(table.shape[1]):
            column, title = table.iloc[:, index], names.title(index)
            if index not in taken and (holds_numbers(column) or any(cells_of(column))):
                columns[spellings.setdefault(folded(title), title)].append(column)
    return columns


def sort_of(parts: Sequence[pd.Series]) -> str:
    """One of ``NUMBERS``, or ``WORDS``, ``TIMES`` or ``UNIQUE``. Digits with leading zeros are words."""
    if any(map(holds_numbers, parts)) and not any(map(is_padded, parts)):
        values = np.concatenate(list(map(numbers_of, parts)))
        if not len(values := values[~np.isnan(values)]) or any(map(has_fractions, parts)):
            return FRACTIONS
        return CONSTANT if np.ptp(values) == 0 else COUNTS if values.min() >= 0 else WHOLE
    sides = [list(filter(None, cells_of(column))) for column in parts]
    if all(len(set(cells)) == len(cells) for cells in sides):
        return UNIQUE
    return WORDS if time_format(list(dict.fromkeys(sides[0]))) is None else TIMES


def moved_columns(tables: Sequence[pd.DataFrame], choice: ColumnChoice, aside: Sequence[str]) -> dict[str, bool]:
    """Whether ``harmonize`` and ``translate`` move each free column.

    Raises:
        ValueError: Unless the user chose them, or they are all numbers with fractions, or all counts.
    """
    columns = free_columns(tables, choice, aside)
    stated = _stated(tables, choice)
    if choice.columns:
        return {name: stated.get(folded(name), "real") in NUMERIC_KINDS for name in columns}
    sorts = {name: sort_of(parts) for name, parts in columns.items()}
    unsettled = {name: sort for name, sort in sorts.items() if folded(name) not in stated and sort != UNIQUE}
    if not infers_kinds(choice):
        unsettled = {name: FRACTIONS for name, sort in unsettled.items() if sort in NUMBERS}
    if set(unsettled.values()) - {CONSTANT} in ({FRACTIONS}, {COUNTS}, set()):
        return {name: name in unsettled or stated.get(folded(name)) in NUMERIC_KINDS for name in columns}
    by_sort = {sort: [name for name in unsettled if unsettled[name] == sort] for sort in unsettled.values()}
    listing = "; ".join(f"{sort}: {shortened(names, 30)}" for sort, names in by_sort.items())
    candidates = [name for name, sort in unsettled.items() if sort in (WORDS, COUNTS, WHOLE)]
    raise ValueError(
        f"the table does not show which columns are measurements. It has {listing}. Name those to move, as in "
        f"{_as_flag('columns', by_sort.get(FRACTIONS, ['NAME']), tables[0].columns)}, and take out any fact about the "
        f"person, such as age. --keep NAME matches rows only with rows that are alike in that column, and could name "
        f"{shortened(candidates or list(unsettled), 30)}. An outcome that is kept must not be predicted afterwards"
    )


def compared_columns(tables: Sequence[pd.DataFrame], choice: ColumnChoice, aside: Sequence[str]) -> dict[str, str]:
    """Whether ``compare`` takes each free column as "real", "category" or "time", or leaves it out as "text".

    Raises:
        ValueError: If a column of whole numbers or words that the user did not name has no value in both tables.
    """
    stated = _stated(tables, choice)
    kinds = {}
    doubted = []
    for name, parts in free_columns(tables, choice, aside).items():
        sort = sort_of(parts)
        kinds[name] = "real" if sort in NUMBERS else "category" if sort == WORDS else "text"
        if folded(name) in stated or choice.columns:
            kinds[name] = stated.get(folded(name)) or {TIMES: "time"}.get(sort, kinds[name])
        elif len(parts) == 2 and kinds[name] != "text":
            first, second = (_values(column, sort) for column in parts)
            if len(first) <= 1 >= len(second) and len(first) == len(second):
                kinds[name] = "text"
            elif sort != FRACTIONS and first and second and first.isdisjoint(second):
                doubted.append(name)
    if doubted:
        tested = [name for name, kind in kinds.items() if kind != "text"]
        raise ValueError(
            f"the sets have no value of {shortened(doubted)} in common, so it may be a person's id or a large change. "
            f"Give {_as_flag('group', doubted[0])} if rows that share a value belong together, or "
            f"{_as_flag('columns', tested, tables[0].columns)} to test it, or {_as_flag('ignore', doubted)}"
        )
    return kinds


def _values(column: pd.Series, sort: str) -> set[str] | set[float]:
    if sort == WORDS:
        return set(map(folded, set(cells_of(column)))) - {""}
    values = pd.unique(numbers_of(column))
    return set(values[~np.isnan(values)][: 2 if sort == FRACTIONS else None].tolist())


def _stated(tables: Sequence[pd.DataFrame], choice: ColumnChoice) -> dict[str, str]:
    lookups = [Names(table.columns) for table in tables]
    return {folded(names.title(at)): kind for names in lookups for at, kind in stated_kinds(choice, names).items()}


def _as_flag(flag: str, given: str | Sequence[str], among: Iterable[str] = ()) -> str:
    """For a command and for Python. Many numbered names become a pattern, where that matches no other column."""
    names = [given] if isinstance(given, str) else list(given)
    for pattern in {re.sub(r"\[?\d+\]?$", "*", name) for name in names[5:]} - {"*", *names}:
        if (matched := {name for name in among if fnmatch(folded(name), folded(pattern))}) <= set(names):
            names = list(dict.fromkeys(pattern if name in matched else name for name in names))
    return f"--{flag} {shlex.join(names)} (in Python, {flag}={(given if isinstance(given, str) else names)!r})"
