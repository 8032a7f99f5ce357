"""What kind of value each column of a table holds."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning.files import _numbers as numbers
from sw_lightning.files._columns import LABEL_NAME, WHOLE_KINDS, ColumnChoice, is_id, shortened
from sw_lightning.files._points import Sheet

_JUDGED_ROWS, _MOST_CLASSES, _MOST_CODES, _MOST_DECIMALS = 20_000, 1000, 50, 6


class Column(NamedTuple):
    """A column that is no feature. A gap among its ``cells`` is empty, and ``dtype`` is its pandas type."""

    name: str
    kind: str
    cells: Sequence[str]
    dtype: Any = None


def feature_names(sheet: Sheet) -> list[str]:
    """Features with no names are known by their number in the table."""
    if sheet.rows.columns or sheet.table is None or sheet.roles is None:
        return sheet.rows.columns or [str(place + 1) for place in range(sheet.rows.points[0].numel())]
    return list(map(sheet.table.title, sheet.roles.features))


def feature_kinds(sheet: Sheet, choice: ColumnChoice) -> list[str]:
    """The kind of each feature. An array's are real, unless ``choice`` says otherwise."""
    table, names = sheet.table, feature_names(sheet)
    if table is None:
        given = choice.given_kinds(names)
        return [given.get(place, "real") for place in range(len(names))]
    given, kinds = choice.given_kinds(table.names), []
    # Names that are matched by position find no column here.
    places = {numbers.folded(table.title(place)): place for place in range(len(table.names))}
    for name, values in zip(names, sheet.rows.points.T.numpy(), strict=True):
        place = places.get(numbers.folded(name), -1)
        inferred = (
            _kind_of_numbers(values, table.sample[place] if place >= 0 else []) if choice.infers_kinds else "real"
        )
        kinds.append(given.get(place, inferred))
    return kinds


def _kind_of_numbers(values: np.ndarray, cells: Sequence[str]) -> str:
    if not len(values := values[~np.isnan(values)]):
        return "real"
    low, high, sizes = values.min(), values.max(), np.abs(values)
    # Past 2^22, float32 rounds most fractions away, so the cells must show that there were none.
    is_sure = sizes.min() < 2**22 or all(numbers.is_whole(cell) or numbers.is_missing(cell) for cell in cells or ["?"])
    if (values != values.round()).any() or not is_sure or sizes.max() >= 2**53:
        return "real" if low < 0 else "non-negative"
    return "integer" if low < 0 else "boolean" if high == 1 else "count"


def other_columns(sheet: Sheet, choice: ColumnChoice, whole: bool = True) -> list[Column]:
    """The columns of a table that are neither features nor left out by ``choice``. ``whole`` reads all their rows."""
    if (table := sheet.table) is None or sheet.roles is None or not choice.infers_kinds:
        return []
    cells: dict[int, list[str]] = {place: [] for place in sheet.roles.others}
    for chunk in table.chunks() if cells else []:
        for place, own in cells.items():
            own += table.cells(chunk, place)
        if not whole and len(own) >= _JUDGED_ROWS:
            break
    given, dtypes = choice.given_kinds(table.names), table.dtypes() if cells else []
    return [
        Column(
            table.title(place),
            {"boolean": "category"}.get(given.get(place, ""), given.get(place))
            or _kind_of_cells(table.names[place], own[:_JUDGED_ROWS], table.numeric[place], dtypes[place]),
            own,
            dtypes[place],
        )
        for place, own in cells.items()
    ]


def _kind_of_cells(name: str, cells: Sequence[str], is_numeric: bool, dtype: Any) -> str:
    values = [cell for cell in cells if not numbers.is_missing(cell)]
    distinct = list(dict.fromkeys(values))
    if str(dtype) == "category" and not is_id(name):
        return "category"
    if is_id(name) or (is_numeric and not LABEL_NAME.fullmatch(name)):
        return "id"
    if is_numeric and len(distinct) > _MOST_CODES:
        return _kind_of_numbers(np.array(list(map(numbers.number_in, distinct))), distinct)
    if not is_numeric and time_format(distinct) is not None:
        return "time"
    if len(distinct) <= min(_MOST_CLASSES, len(values) / 2) or is_numeric:
        return "category"
    return "id" if len(distinct) == len(values) and not any(" " in cell for cell in distinct) else "text"


def time_format(cells: Sequence[str]) -> str | None:
    """The one ``strftime`` format in which all these cells are dates or times, "ISO8601", or None."""
    if not (cells and any(map(str.isdigit, cells[0]))):
        return None
    import pandas as pd  # slow to import

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the order of day and month
        guesses = [pd.tseries.api.guess_datetime_format(cells[0].strip(), dayfirst=first) for first in (False, True)]
    for form in [*filter(None, guesses), "ISO8601"]:
        if not np.isnan(seconds_of(cells, form)).any():
            return form
    return None


def seconds_of(cells: Sequence[str], form: str) -> np.ndarray:
    """Times as seconds since 1970, with NaN for a gap."""
    import pandas as pd

    times = pd.to_datetime(pd.Series(cells, dtype=object).str.strip(), format=form, errors="coerce", utc=True)
    return (times - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def decimals_of(values: np.ndarray) -> int | None:
    """The fewest decimals that write all these numbers, if float32 can tell."""
    values = values[~np.isnan(values)][:_JUDGED_ROWS].astype(np.float32)
    for decimals in range(_MOST_DECIMALS + 1):
        if len(values) and np.abs(values).max() * 10**decimals >= 2**22:
            break
        if (values.astype(float).round(decimals).astype(np.float32) == values).all():
            return decimals
    return None


def limits_of(points: Tensor, kinds: Sequence[str], observed: bool) -> Tensor | None:
    """Each feature's least value, its greatest, and its steps to the unit or 0, shape (3, d). None if all are free.

    With ``observed``, they are the bounds and the decimals of ``points`` (n, d), and not just those of their kinds.
    """
    found = np.array(
        [
            [-np.inf if kind in ("real", "integer") else 0, 1 if kind == "boolean" else np.inf, kind in WHOLE_KINDS]
            for kind in kinds
        ],
        np.float32,
    )
    for own, values in zip(found, points.T.numpy(), strict=True) if observed else []:
        if np.isnan(values).all():
            continue
        ends, decimals = np.array([np.nanmin(values), np.nanmax(values)]), 0 if own[2] else decimals_of(values)
        if decimals is None:
            # An end that float32 rounded outwards would lie beyond the table's.
            ends = np.where(ends == ends.round(), ends, np.nextafter(ends, ends[::-1]))
        own[:] = *np.clip(ends.round() if own[2] else ends, *own[:2]), 0 if decimals is None else 10**decimals
    return torch.from_numpy(found.T.copy()) if np.isfinite(found[:, :2]).any() or found[:, 2].any() else None


def limited(rows: Tensor, limits: Tensor | None) -> Tensor:
    """``rows`` (n, d), rounded and held within the ``limits`` that ``limits_of`` gave."""
    if limits is None:
        return rows
    wide = rows.flatten(1).to(torch.promote_types(rows.dtype, torch.float32))
    low, high, steps = limits.to(wide).unbind()
    rounded = torch.where(steps > 0, (wide * steps).round() / steps.clamp_min(1), wide)
    return (torch.minimum(torch.maximum(rounded, low), high) + 0.0).to(rows.dtype).view_as(rows)  # + 0.0 clears -0.0


def kinds_as_text(kinds: dict[str, str]) -> str:
    """One line that lists the columns of each kind."""
    groups = [
        f"{kind}: {shortened([name for name in kinds if kinds[name] == kind])}"
        for kind in dict.fromkeys(kinds.values())
    ]
    return f"The columns' kinds, which --kinds overrides, are {'; '.join(groups)}."
