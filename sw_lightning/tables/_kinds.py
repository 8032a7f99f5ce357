"""What kind of value each column of a table holds."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.checks import choose
from sw_lightning._common.names import ID_NAME, LABEL_NAME, Names, folded, shortened
from sw_lightning._common.settings import ColumnChoice, as_settings, named_settings
from sw_lightning.files import Rows, cells_of, columns_of, holds_numbers, numbers_of, texts_of

WHOLE_KINDS = ("count", "integer", "boolean")
NUMERIC_KINDS = ("real", "non-negative", *WHOLE_KINDS)
PASSING_KINDS = ("text", "id")
KINDS = (*NUMERIC_KINDS, "category", "time", *PASSING_KINDS)
_JUDGED_ROWS = 20_000
_MOST_CLASSES = 1000
_MOST_CODES = 50
_MOST_DECIMALS = 6
_MOST_OF_ONE_KIND = 10
_PERSONAL_NAME = re.compile(
    r"((first|last|full|given|family|sur|user|patient|customer|client|person)[_ .-]?)?name"
    r"|(.*[_ .-])?(e-?mail|(tele)?phone|mobile|address|street|ssn|passport|iban|patient|customer|person|user)",
    re.IGNORECASE,
)
_IDENTIFIER_NAME = re.compile(
    r"(.*[_ .-])?(mrn|ssn|nhs|iban|isbn|ean|sku|barcode|serial|account|subject|patient|participant|record|(tele)?phone"
    r"|zip|(zip|post|postal)[_ ]?code|code|key)([_ .-]?(no|nr|number))?"
    r"|(customer|client|person|user|member|case|order|card|invoice|policy)[_ .-]?(no|nr|number)",
    re.IGNORECASE,
)


def infers_kinds(choice: ColumnChoice) -> bool:
    return "none" not in map(folded, as_settings(choice.kinds))


def stated_kinds(choice: ColumnChoice, names: Names) -> dict[int, str]:
    """``choice.kinds``, by the indices of those columns that are among ``names``."""
    kinds = {}
    for name, kind in named_settings(choice.kinds):
        if not name and folded(kind) == "none":
            continue
        if not name:
            raise ValueError(f"--kinds has {kind!r}; give a column and its kind, as in {kind}=category")
        kinds[names.find(name)] = choose(f"kind for {name},", kind.strip(), KINDS)
    return {index: kind for index, kind in kinds.items() if index is not None}


def feature_names(rows: Rows) -> list[str]:
    """Features with no names are known by their number in the table."""
    if rows.columns:
        return rows.columns
    if rows.table is None or rows.roles is None:
        return [str(index + 1) for index in range(rows.points[0].numel())]
    return list(map(Names(rows.table.columns).title, rows.roles.features))


def feature_kinds(rows: Rows, choice: ColumnChoice) -> list[str]:
    """The kind of each feature. An array's are real, unless ``choice`` says otherwise."""
    if rows.table is None or rows.roles is None:
        stated = stated_kinds(choice, Names(feature_names(rows)))
        return [stated.get(index, "real") for index in range(rows.points[0].numel())]
    stated = stated_kinds(choice, Names(rows.table.columns))
    infers = infers_kinds(choice)
    columns = zip(rows.roles.features, columns_of(rows.table, rows.roles.features), strict=True)
    return [stated.get(index) or (_kind_of_numbers(column) if infers else "real") for index, column in columns]


def has_fractions(column: pd.Series) -> bool:
    """Past 2^22, float32 has rounded most fractions away, so it cannot show that there were none."""
    sizes = np.abs(numbers_of(column))
    is_single = column.dtype.kind == "f" and column.dtype.itemsize < 8
    return bool((sizes != np.floor(sizes))[~np.isnan(sizes)].any() or (sizes >= (2**22 if is_single else 2**53)).any())


def is_padded(column: pd.Series) -> bool:
    """Whether digits have leading zeros, as a postcode may and a measurement does not."""
    return column.dtype.kind == "O" and any(re.fullmatch(r" *0\d+ *", cell) for cell in texts_of(column[:_JUDGED_ROWS]))


def generated_kind(column: pd.Series) -> str | None:
    """For a generator, "id" or "category" if a column's whole numbers are no amounts. Only here does a name count."""
    if has_fractions(column):
        return None
    distinct = np.unique((values := numbers_of(column))[~np.isnan(values)])
    is_few = len(distinct) <= min(_MOST_OF_ONE_KIND, len(values) / 4)
    if _IDENTIFIER_NAME.fullmatch(str(column.name)) or is_padded(column):
        return "category" if is_few else "id"
    return "category" if is_few and len(distinct) and np.ptp(distinct) >= len(distinct) else None


def _kind_of_numbers(column: pd.Series) -> str:
    values = numbers_of(column)
    if not len(values := values[~np.isnan(values)]):
        return "real"
    if has_fractions(column):
        return "real" if values.min() < 0 else "non-negative"
    if values.min() < 0:
        return "integer"
    return "boolean" if values.max() == 1 else "count"


def other_kinds(rows: Rows, choice: ColumnChoice) -> dict[int, str]:
    """The kinds of a table's columns that are neither features nor left out by ``choice``, by their indices."""
    if rows.table is None or rows.roles is None or not infers_kinds(choice):
        return {}
    stated = {
        index: "category" if kind == "boolean" else kind
        for index, kind in stated_kinds(rows.choice or choice, Names(rows.table.columns)).items()
    }
    columns = zip(rows.roles.others, columns_of(rows.table[:_JUDGED_ROWS], rows.roles.others), strict=True)
    return {index: stated.get(index) or _kind_of_other(column) for index, column in columns}


def _kind_of_other(column: pd.Series) -> str:
    name = str(column.name)
    is_numeric = holds_numbers(column)
    values = list(filter(None, cells_of(column)))
    distinct = list(dict.fromkeys(values))
    if ID_NAME.fullmatch(name) or (is_numeric and not LABEL_NAME.fullmatch(name)):
        return "id"
    if len(distinct) > _MOST_OF_ONE_KIND and _names_people(name, values):
        return "id"
    if column.dtype == "category":
        return "category"
    if is_numeric:
        return _kind_of_numbers(column) if len(distinct) > _MOST_CODES else "category"
    if time_format(distinct) is not None:
        return "time"
    if len(distinct) <= min(_MOST_CLASSES, len(values) / 2):
        return "category"
    if len(distinct) == len(values) and not any(" " in cell for cell in distinct):
        return "id"
    return "text"


def _names_people(name: str, values: Sequence[str]) -> bool:
    """Such values repeat, as in a table of visits, and would pass for classes."""
    return bool(_PERSONAL_NAME.fullmatch(name)) or all("@" in cell for cell in values)


def time_format(cells: Sequence[str]) -> str | None:
    """The one ``strftime`` format in which all these cells are dates or times, "ISO8601", or None."""
    if not (cells and any(map(str.isdigit, cells[0]))):
        return None

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about the order of day and month
        guesses = [pd.tseries.api.guess_datetime_format(cells[0].strip(), dayfirst=first) for first in (False, True)]
    for form in [*filter(None, guesses), "ISO8601"]:
        if not np.isnan(seconds_of(cells, form)).any():
            return form
    return None


def seconds_of(cells: Sequence[str], form: str) -> np.ndarray:
    """Times as seconds since 1970, with NaN for a missing value."""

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


def safe_ends(values: np.ndarray) -> np.ndarray:
    """The means of the few least and the few greatest values. An end that several rows share thus stays as it is.

    Samples pile up at their bounds, so those must not be one person's values.
    """
    count = int(np.clip(len(values) // 100, 2, 5))
    ordered = np.sort(values).astype(float)
    return np.array([ordered[:count].mean(), ordered[-count:].mean()])


def limits_of(points: Tensor, kinds: Sequence[str], observed: bool) -> Tensor | None:
    """Each feature's least value, its greatest, and its steps to the unit or 0, shape (3, d). None if all are free.

    With ``observed``, they are the ``safe_ends`` and the decimals of ``points`` (n, d), and not just their kinds'.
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
        ends = safe_ends(values[~np.isnan(values)]).astype(np.float32)
        decimals = 0 if own[2] else decimals_of(values)
        if decimals is None:
            # An end that float32 rounded outwards would lie beyond the table's.
            ends = np.where(ends == ends.round(), ends, np.nextafter(ends, ends[::-1]))
        own[:] = (
            *np.clip(ends if decimals is None else ends.astype(float).round(decimals), *own[:2]),
            0 if decimals is None else 10**decimals,
        )
    if np.isfinite(found[:, :2]).any() or found[:, 2].any():
        return torch.from_numpy(found.T.copy())
    return None


def kinds_as_text(kinds: dict[str, str]) -> str:
    """One line that lists the columns of each kind."""
    groups = [
        f"{kind}: {shortened([name for name in kinds if kinds[name] == kind])}"
        for kind in dict.fromkeys(kinds.values())
    ]
    return f"The columns' kinds, which --kinds overrides, are {'; '.join(groups)}."
