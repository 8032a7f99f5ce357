"""Reading tables that may have missing values and columns of words."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.names import Names, folded, shortened
from sw_lightning._common.settings import ColumnChoice, as_settings, named_settings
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
from sw_lightning.tables._kinds import NUMERIC_KINDS, generated_kind, infers_kinds, stated_kinds
from sw_lightning.tables._roles import Columns, compared_columns, free_columns, moved_columns

LONG_CODES = (-99.0, *(sign * code for code in (999, 9999, 99999, 999999, 999.9, 9999.9) for sign in (-1, 1)))
_log = logging.getLogger("sw_lightning")


def read_clouds(
    given: Sequence[Points],
    choice: ColumnChoice,
    roles: Sequence[str],
    *,
    purpose: Literal["move", "generate", "compare"] = "move",
    keys: Sequence[str] = (),
    aside: Sequence[str] = (),
) -> list[Rows]:
    """``read_matched`` for the estimators and ``compare``. Missing values, and the codes for them, are NaN.

    The columns ``aside`` are no features of any table that has them.
    """
    is_feature: dict[str, bool] = {}

    def settle(tables: list[pd.DataFrame], choice: ColumnChoice) -> ColumnChoice:
        check_named_columns(choice, [table.columns.tolist() for table in tables])
        columns = free_columns(tables, choice, aside) if infers_kinds(choice) else {}
        choice = replace(choice, missing=[*as_settings(choice.missing), *_evident_codes(columns, choice)])
        tables = [without_codes(table, choice) for table in tables]
        if purpose == "move":
            is_feature.update({folded(name): moves for name, moves in moved_columns(tables, choice, aside).items()})
        elif purpose == "compare":
            kinds = compared_columns(tables, choice, aside)
            is_feature.update({folded(name): kind in NUMERIC_KINDS for name, kind in kinds.items()})
        elif columns and not choice.columns:
            choice = replace(
                choice, kinds=[*_codes_and_ids(free_columns(tables, choice, aside)), *as_settings(choice.kinds)]
            )
        return choice

    def reader(table: pd.DataFrame, own: ColumnChoice, title: str) -> Rows:
        table = without_codes(table, own)
        own = replace(own, ignore=[*(own.ignore or ()), *annotations(table[:1], aside)])
        titles = map(Names(table.columns).title, range(table.shape[1]))
        stated = {index: is_feature.get(folded(name), False) for index, name in enumerate(titles)}
        columns = assign_roles(table, own, stated=stated_features(table, own) if purpose == "generate" else stated)
        also_used = columns.others if purpose != "move" and infers_kinds(own) else []
        return table_rows(table, columns, own, title, may_be_missing=True, also_used=also_used)

    clouds = read_matched(given, choice, roles=roles, keys=keys, reader=reader, settle=settle, as_text=aside)
    check_named_columns(choice, [_all_names(rows) for rows in clouds])
    return [
        rows if rows.roles else rows._replace(points=with_codes_as_nan(rows.points, rows.columns, choice))
        for rows in clouds
    ]


def _evident_codes(columns: Columns, choice: ColumnChoice) -> list[str]:
    """Values such as -9999 that stand apart at an end of their column, as settings of ``--missing``."""
    coded = {folded(name) for name, _ in named_settings(choice.missing)}
    found = []
    for name, parts in columns.items():
        if folded(name) in coded or not all(map(holds_numbers, parts)):
            continue
        values = np.concatenate(list(map(numbers_of, parts)))
        for end in {np.fmin.reduce(values), np.fmax.reduce(values)}.intersection(LONG_CODES):
            if len(rest := values[np.isfinite(values) & (values != end)]) >= 8:
                gap = np.abs(rest - end).min()
                found += [f"{name}={end:g}"] * bool(gap > np.ptp(rest) / 2 or end < 0 <= rest.min())
    if found:
        _log.warning(f"Taken as codes for a missing value: {shortened(found)}. --kinds none reads them as numbers.")
    return found


def _codes_and_ids(columns: Columns) -> Iterator[str]:
    for name, (column, *_) in columns.items():
        if holds_numbers(column) and "[" not in name and (kind := generated_kind(column)):
            yield f"{name}={kind}"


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
