"""Which of a table's numbers are no measurements: identifiers, times, codes, and codes for a missing value."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd

from sw_lightning._common.names import ID_NAME, LABEL_NAME, Names, folded, shortened
from sw_lightning._common.settings import ColumnChoice, as_settings, listed, named_settings
from sw_lightning.files import holds_numbers, numbers_of, texts_of
from sw_lightning.tables._kinds import infers_kinds

Purpose = Literal["move", "generate", "compare"]

LONG_CODES = (-99.0, *(sign * code for code in (999, 9999, 99999, 999999, 999.9, 9999.9) for sign in (-1, 1)))
_SHORT_CODES = (0, -1, -9, 99)
_IDENTIFIER_NAME = re.compile(
    r"(.*[_ .-])?(mrn|ssn|nhs|iban|isbn|ean|sku|barcode|serial|account|subject|patient|participant|record|(tele)?phone"
    r"|zip|(zip|post|postal)[_ ]?code|code|no|nr|number|key)",
    re.IGNORECASE,
)
_TIME_NAME = re.compile(r"(.*[_ .-])?(timestamp|date|datetime|epoch|year|time|ts|at)", re.IGNORECASE)
# Years, dates as 20250131, and Unix times in seconds and milliseconds. Only the last two need no telling name.
_TIME_RANGES = ((1800, 2200), (18000101, 22001231), (6e8, 2.2e9), (6e11, 2.2e12))
_LEADING_ZERO = re.compile(r"0\d+")
_LIST_PART = re.compile(r".*\[\d+\]")
_JUDGED_ROWS = 2000
_MOST_CODES = 10
_ROWS_PER_CODE = 4
_LEAST_BLOCK = 8
_LEAST_VALUES = 20
_log = logging.getLogger("sw_lightning")


def settled(
    tables: Sequence[pd.DataFrame], choice: ColumnChoice, purpose: Purpose, aside: Sequence[str]
) -> ColumnChoice:
    """``choice``, with the kinds and the codes that these tables call for. What the user has stated stays."""
    if not infers_kinds(choice):
        return choice
    columns = _numeric_columns(tables, choice, aside)
    values = {name: np.concatenate([numbers_of(column) for column in parts]) for name, parts in columns.items()}
    values = {name: own[np.isfinite(own)] for name, own in values.items()}
    coded = {folded(name) for name, _ in named_settings(choice.missing)}
    missing = [
        f"{name}={code:g}"
        for name, own in values.items()
        if folded(name) not in coded
        for code in _missing_codes(own, purpose == "move")
    ]
    if missing:
        _log.warning(f"Taken as codes for a missing value: {shortened(missing)}. --kinds none reads them as numbers.")
    stated = {folded(name) for name, _ in named_settings(choice.kinds)}
    whole = [name for name, own in values.items() if len(own) and not (own % 1).any()]
    stems = Counter(map(_stem, whole))
    is_counts = len(whole) >= max(4 * _LEAST_BLOCK, 0.8 * len(values))
    kinds = {}
    for name in [] if choice.columns else whole:
        # Pixels, genes, a list's parts and a questionnaire's items come in blocks, and are counts however few their
        # values.
        in_block = is_counts or stems[_stem(name)] >= _LEAST_BLOCK or _LIST_PART.fullmatch(name)
        if folded(name) not in stated and not in_block and (kind := _kind(name, columns[name], values[name], purpose)):
            kinds[name] = kind
    if len(kinds) == len(values) and "category" in kinds.values():
        if purpose == "move":
            raise ValueError(
                f"the columns {shortened(list(kinds))} hold only a few whole numbers, so they may be codes or counts; "
                "list those that are measurements with --columns"
            )
        kinds = {name: kind for name, kind in kinds.items() if kind != "category"}
    if kinds and purpose == "move":
        _log.warning(
            f"Copied, since they seem to be codes, identifiers or times: {shortened(list(kinds))}. "
            f"To move one, give its kind, as in --kinds {next(iter(kinds))}=count."
        )
    added = [f"{name}={kind}" for name, kind in kinds.items()]
    return replace(choice, kinds=[*as_settings(choice.kinds), *added], missing=[*as_settings(choice.missing), *missing])


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _numeric_columns(
    tables: Sequence[pd.DataFrame], choice: ColumnChoice, aside: Sequence[str]
) -> dict[str, list[pd.Series]]:
    """By name, each table's named column of numbers that could become a feature."""
    columns = defaultdict(list)
    spellings: dict[str, str] = {}
    for table in tables:
        names = Names(table.columns)
        taken = {names.find(name) for name in (*listed(choice.ignore, names.names), *listed(choice.label), *aside)}
        chosen = {names.find(name) for name in listed(choice.columns, names.names)}
        repeats = Counter(map(folded, names.names))
        for index, (name, column) in enumerate(zip(names.names, (one for _, one in table.items()), strict=True)):
            is_free = index not in taken and (index in chosen or not chosen) and repeats[folded(name)] == 1
            is_named = name and not name.isdecimal() and not (ID_NAME.fullmatch(name) or LABEL_NAME.fullmatch(name))
            if is_free and is_named and "=" not in name and holds_numbers(column):
                columns[spellings.setdefault(folded(name), name)].append(column.iloc[:: -(-len(column) // 10**5)])
    return columns


def _missing_codes(values: np.ndarray, short_too: bool) -> Iterator[float]:
    """A value such as -9999 that stands apart at an end.

    A short one such as 0 may be real, so it is only ever copied.
    """
    for end in {values.min(), values.max()} if len(values) else ():
        is_long = end in LONG_CODES
        if not (is_long or (short_too and end in _SHORT_CODES)) or len(rest := values[values != end]) < _LEAST_BLOCK:
            continue
        gap = np.abs(rest - end).min()
        low, high = np.quantile(rest, [0.25, 0.75])
        stands_apart = gap > high - low > 0 and len(np.unique(rest)) > _LEAST_VALUES
        if stands_apart or (is_long and (gap > 2 * np.ptp(rest) or end < 0 <= rest.min())):
            yield end


def _repeats_often(column: pd.Series) -> bool:
    values = numbers_of(column.iloc[:_JUDGED_ROWS])
    values = values[np.isfinite(values)]
    return len(values) > 0 and len(np.unique(values)) <= min(len(values) / 2, np.ptp(values) / 20)


def _kind(name: str, parts: Sequence[pd.Series], values: np.ndarray, purpose: Purpose) -> str | None:
    """Of a column of whole numbers, or None if it is a measurement."""
    distinct = np.unique(values[~np.isin(values, LONG_CODES)])
    if not len(distinct):
        return None
    is_few = len(distinct) <= min(_MOST_CODES, len(values) / _ROWS_PER_CODE)
    cells = (cell.strip() for column in parts for cell in texts_of(column.iloc[:_JUDGED_ROWS]))
    # A measurement of five or more digits would hardly ever be the same twice in one table.
    repeats = distinct[0] >= 10**4 and (distinct % 10).any() and any(map(_repeats_often, parts))
    is_named = _IDENTIFIER_NAME.fullmatch(name) and (is_few or distinct[-1] >= 100 or np.ptp(distinct) < len(distinct))
    if any(
        low <= distinct[0] and distinct[-1] <= high
        for low, high in _TIME_RANGES[0 if _TIME_NAME.fullmatch(name) else 2 :]
    ):
        return None if purpose == "generate" else "id"
    if is_named or repeats or any(map(_LEADING_ZERO.fullmatch, cells)):
        return "category" if is_few else "id"
    has_holes = np.ptp(distinct) >= len(distinct)
    return "category" if is_few and (purpose == "move" or (purpose == "generate" and has_holes)) else None
