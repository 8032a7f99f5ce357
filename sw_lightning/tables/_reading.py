"""Reading tables that may have missing values and columns of words, and doubting what is probably no measurement."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.names import Names, shortened
from sw_lightning._common.settings import ColumnChoice, named_settings
from sw_lightning.files import (
    Points,
    Rows,
    assign_roles,
    holds_numbers,
    number_in,
    numbers_of,
    read_matched,
    table_rows,
    texts_of,
)
from sw_lightning.tables._classes import annotations, class_key
from sw_lightning.tables._kinds import NUMERIC_KINDS, infers_kinds, stated_kinds
from sw_lightning.tables._measurements import Purpose, settled

_log = logging.getLogger("sw_lightning")


def read_clouds(
    given: Sequence[Points],
    choice: ColumnChoice,
    roles: Sequence[str],
    *,
    purpose: Purpose = "move",
    lenient: bool = False,
    keys: Sequence[str] = (),
    aside: Sequence[str] = (),
) -> list[Rows]:
    """``read_matched`` for the estimators and ``compare``. Missing values, and the codes for them, are NaN.

    The columns ``aside`` are no features of any table that has them. Nor are numbers that are no measurements.
    """

    def reader(table: pd.DataFrame, own: ColumnChoice, title: str) -> Rows:
        table = without_codes(table, own)
        own = replace(own, ignore=[*(own.ignore or ()), *annotations(table[:1], aside)])
        columns = assign_roles(table, own, lenient=lenient, stated=stated_features(table, own))
        also_used = columns.others if purpose != "move" and infers_kinds(own) else []
        return table_rows(table, columns, own, title, may_be_missing=True, also_used=also_used)

    settle = partial(settled, purpose=purpose, aside=aside)
    clouds = read_matched(given, choice, roles=roles, keys=keys, reader=reader, settle=settle)
    check_named_columns(choice, [_all_names(rows) for rows in clouds])
    return [
        rows if rows.roles else rows._replace(points=with_codes_as_nan(rows.points, rows.columns, choice))
        for rows in clouds
    ]


def stated_features(table: pd.DataFrame, choice: ColumnChoice) -> dict[int, bool]:
    """Whether each column whose kind is stated is a feature. Words such as yes and no are a category."""
    return {
        index: kind in NUMERIC_KINDS and (kind != "boolean" or holds_numbers(table.iloc[:, index]))
        for index, kind in stated_kinds(choice, Names(table.columns)).items()
    }


def _all_names(rows: Rows) -> list[str]:
    if rows.table is not None and rows.roles is not None:
        return list(rows.table.columns)
    return rows.columns or [""] * rows.points[0].numel()


def check_named_columns(choice: ColumnChoice, tables: Sequence[Sequence[str]]) -> None:
    """Raise unless each column that ``missing`` or ``kinds`` names is among the names of one of the ``tables``."""
    lookups = list(map(Names, tables))
    for flag, settings in (("--missing", choice.missing), ("--kinds", choice.kinds)):
        for name, _ in named_settings(settings):
            if name and all(names.find(name) is None for names in lookups):
                have = f"the columns are {shortened(tables[0])}" if any(tables[0]) else "the columns have no names"
                raise ValueError(f"{flag} names {name}, but {have}")


def _codes_by_column(choice: ColumnChoice, names: Sequence[str]) -> dict[int, list[str]]:
    lookup = Names(names)
    codes: dict[int, list[str]] = {}
    for name, code in named_settings(choice.missing):
        for index in [lookup.find(name)] if name else range(len(names)):
            if index is not None:
                codes.setdefault(index, []).append(code)
    return codes


def without_codes(table: pd.DataFrame, choice: ColumnChoice) -> pd.DataFrame:
    """The table, with NaN for the codes that ``choice.missing`` names."""
    blanked = table.copy(deep=False)
    for index, codes in _codes_by_column(choice, table.columns).items():
        column = table.iloc[:, index]
        is_code = np.isin(numbers_of(column).astype(np.float32), np.array(list(map(number_in, codes)), np.float32))
        if column.dtype.kind not in "biuf":
            cells = texts_of(column)
            keys = set(map(class_key, codes))
            is_code |= pd.Index(cells).isin([cell for cell in set(cells) if class_key(cell) in keys])
        if is_code.any():
            blanked.isetitem(index, column.mask(is_code))
    return blanked


def with_codes_as_nan(points: Tensor, names: Sequence[str] | None, choice: ColumnChoice) -> Tensor:
    """The same for an array's rows."""
    if not choice.missing:
        return points
    flat = points.flatten(1).clone()
    for index, codes in _codes_by_column(choice, names or [""] * flat.shape[1]).items():
        flat[torch.isin(flat[:, index], flat.new_tensor(list(map(number_in, codes)))), index] = torch.nan
    return flat.view_as(points)


class FarRows:
    """Counts the rows that lie further outside the ``ranges`` (2, d) that training saw than those are wide."""

    def __init__(self, ranges: Tensor | None, names: Sequence[str]) -> None:
        self._ranges = ranges
        self._names = names
        self._rows = 0
        self._columns = np.zeros(len(names), bool)

    def see(self, rows: np.ndarray) -> None:
        if self._ranges is None or rows.shape[1:] != self._columns.shape:
            return
        low, high = self._ranges.cpu().numpy()
        width = np.where(high > low, high - low, np.fmax.reduce(high - low))
        far = (rows < low - width) | (rows > high + width)
        self._rows, self._columns = self._rows + int(far.any(1).sum()), self._columns | far.any(0)

    def warn(self) -> None:
        if self._rows:
            names = shortened([name for name, far in zip(self._names, self._columns, strict=True) if far])
            _log.warning(
                f"{self._rows:,} row(s) lie far outside what the run was trained on, in column(s) {names}. Their "
                "results are guesses. Check the units, and name any code for a missing value with --missing."
            )


def ranges_of(points: Tensor) -> Tensor:
    """The least and the greatest value in each column of ``points`` (n, d), missing values aside, shape (2, d)."""
    return torch.from_numpy(np.stack([end.reduce(points.numpy(), axis=0) for end in (np.fmin, np.fmax)]))
