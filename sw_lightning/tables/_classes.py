"""Columns that describe a row, such as its batch or its class, as the numbers of classes and back."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.names import Names, folded, shortened
from sw_lightning._common.settings import listed
from sw_lightning.files import cells_of, common_spellings, number_in
from sw_lightning.tables._kinds import WHOLE_KINDS, decimals_of, safe_ends, seconds_of, time_format

Coding = Mapping[str, Any]
"""A category's "classes", or else the "cuts" between bins, the "step" of the values, and a time's "format"."""

ABSENT = -1
"""The class of a missing value."""

_MOST_CODES = 12
_MOST_CLASSES = 500
_CUTS = 33
_TIME_STEPS = (86_400, 3600, 60, 1)


def named_to_keep(keep: Sequence[str] | None) -> list[str]:
    """The columns that ``keep`` names. "none" names none."""
    return [name for name in listed(keep) if folded(name) != "none"]


def annotations(table: pd.DataFrame | None, names: Iterable[str]) -> pd.DataFrame:
    """Those of the columns ``names`` that the table has, as text and under those very names."""
    if table is None:
        return pd.DataFrame()
    known = Names(table.columns)
    indices = {name: known.find(name) for name in names}
    cells = {name: cells_of(table.iloc[:, index]) for name, index in indices.items() if index is not None}
    return pd.DataFrame(cells, dtype=object)


def required_annotations(table: pd.DataFrame | None, flag: str, names: Sequence[str], title: str) -> pd.DataFrame:
    found = annotations(table, names)
    if absent := [name for name in names if name not in found]:
        raise ValueError(
            f"{flag} names {shortened(absent)}, but {title} has no such column; "
            "name one of a table, or of an AnnData's obs"
        )
    return found


def class_key(cell: str) -> str:
    """Equal for two spellings of one class, such as "Lab A" and "lab a ", or "1" and "1.0". A missing one is empty."""
    key = folded(cell)
    return repr(number_in(key)) if len(key) < 16 and np.isfinite(number_in(key)) else key


def as_cells(values: Iterable[object]) -> list[str]:
    """One text for each entry of a list, an array, a tensor or a Series."""
    entries = np.asarray(values.cpu() if isinstance(values, Tensor) else values, object).ravel().tolist()
    return ["" if pd.isna(entry) else entry.decode() if isinstance(entry, bytes) else str(entry) for entry in entries]


def classes_of(*sides: Iterable[str]) -> list[str]:
    """Each class in its first spelling, in sorted order. Spellings that are each common in one side stay apart."""
    counts = [Counter(map(str.strip, cells)) for cells in sides]
    # Software writes 1 as 1.0 by itself, so that is never a difference.
    distinct = {one for side in counts for one in common_spellings(side, class_key) if not number_in(one).is_integer()}
    spellings = {class_key(cell): cell for side in reversed(counts) for cell in reversed(side)}
    for key in set(map(class_key, distinct)):
        del spellings[key]
    return sorted(filter(class_key, {*spellings.values(), *distinct}), key=lambda one: (class_key(one), one))


def _indices(cells: Any, classes: Sequence[str]) -> dict[str, int]:
    """Of each distinct cell, found by its spelling or else by its ``class_key``."""
    exact = {one: index for index, one in enumerate(classes)}
    alike = {class_key(one): index for one, index in exact.items()}
    return {cell: exact.get(cell.strip(), alike.get(class_key(cell), ABSENT)) for cell in set(cells)}


def covariate_classes(names: Sequence[str], *sides: Any) -> dict[str, list[str] | None]:
    """For each of these columns, a category's classes over all ``sides``, or None for a number.

    Words are a category, and so are up to 12 different whole numbers.
    """
    return {name: _kind_of(name, classes_of(*(side[name] for side in sides))) for name in names}


def _kind_of(name: str, classes: list[str]) -> list[str] | None:
    values = np.array([number_in(one) for one in classes])
    if not classes:
        raise ValueError(f"the column {name} is empty; fill in some of it, or leave it out")
    if np.isfinite(values).all() and (len(classes) > _MOST_CODES or (values % 1).any()):
        return None
    if len(classes) > _MOST_CLASSES:
        odd = [one for one, value in zip(classes, values, strict=True) if not np.isfinite(value)]
        raise ValueError(
            f"the column {name} has {len(classes):,} different values, past the limit of {_MOST_CLASSES} classes, "
            f"and is no number, since it holds {shortened(odd, 4)}; choose another column"
        )
    return classes


def encoded(cells: Any, classes: Sequence[str] | None) -> Tensor:
    """Each cell's place among the ``classes``, or its number if those are None. A missing value, or a new class, is
    NaN.
    """
    if classes is None:
        values = {cell: number_in(cell) for cell in set(cells)}
    else:
        values = {cell: np.nan if index == ABSENT else index for cell, index in _indices(cells, classes).items()}
    return torch.tensor([values[cell] for cell in cells], dtype=torch.float32).nan_to_num(np.nan, np.nan, np.nan)


def as_classes(name: str, *sides: Any) -> tuple[list[str], list[Tensor]]:
    """The names of a column's classes, and each side's places among them. A number is cut into its thirds."""
    classes = classes_of(*sides)
    if not classes or len(classes) > _MOST_CLASSES or _kind_of(name, classes) is None:
        values = [encoded(side, None) for side in sides]
        cuts = torch.cat(values).nanquantile(torch.tensor([1 / 3, 2 / 3]))
        return ["low", "middle", "high"], [
            torch.bucketize(side, cuts).float().where(~side.isnan(), np.nan) for side in values
        ]
    return classes, [encoded(side, classes) for side in sides]


def coding_of(name: str, kind: str, cells: Sequence[str]) -> dict[str, Any]:
    if kind == "category":
        return {"classes": classes_of(cells)}
    coding: dict[str, Any] = {"format": None}
    if kind == "time":
        values = [cell for cell in dict.fromkeys(cells) if cell.strip()]
        if (form := time_format(values)) is None:
            raise ValueError(
                f"the column {name} holds no times of one format; write them as 2025-01-31, or use --kinds"
            )
        coding["format"] = form
    return binned(ordered_values(cells, coding), kind, coding)


def binned(values: np.ndarray, kind: str, coding: Coding) -> dict[str, Any]:
    """``coding``, with the cuts and the step for these numbers or seconds."""
    known = values[~np.isnan(values)]
    if kind == "time":
        step = next((step for step in _TIME_STEPS if not (known % step).any()), 1e-3)
    else:
        step = 1 if kind in WHOLE_KINDS else 10.0 ** -(9 if (decimals := decimals_of(known)) is None else decimals)
    inside = known.clip(*(safe_ends(known) / step).round() * step)
    cuts = np.unique(np.quantile(inside, np.linspace(0, 1, _CUTS), method="nearest")).tolist()
    return {**coding, "cuts": cuts, "step": step}


def ordered_values(cells: Sequence[str], coding: Coding) -> np.ndarray:
    if coding["format"]:
        return seconds_of(cells, coding["format"])
    return np.array(list(map(number_in, cells)))


def coded(cells: Sequence[str], coding: Coding) -> np.ndarray:
    """Each cell's class, or ``ABSENT``. A cut is a class of its own, an odd one, so that a common value stays exact."""
    if "classes" in coding:
        found = _indices(cells, coding["classes"])
        return np.array([found[cell] for cell in cells], np.int64)
    return bins_of(ordered_values(cells, coding), coding)


def bins_of(values: np.ndarray, coding: Coding) -> np.ndarray:
    return np.where(
        np.isnan(values), ABSENT, sum(np.searchsorted(coding["cuts"], values, side) for side in ("left", "right"))
    )


def drawn_values(classes: np.ndarray, coding: Coding, rng: np.random.Generator) -> np.ndarray:
    """A number from each of these bins, or NaN. A category's classes stay as they are."""
    if "classes" in coding:
        return classes
    cuts, step = np.array(coding["cuts"]), coding["step"]
    low, high = (cuts[np.clip(place, 0, len(cuts) - 1)] for place in ((classes - 1) // 2, classes // 2))
    return np.where(
        classes == ABSENT, np.nan, ((rng.uniform(low, high) / step).round() * step).round(9).clip(low, high)
    )


def decoded(drawn: np.ndarray, coding: Coding, dtype: str | None) -> Any:
    """``drawn_values`` as a pandas Series. Its type is ``dtype``, where that was known."""
    if "classes" in coding:
        names = pd.Series(coding["classes"], dtype="string")
        if dtype in ("bool", "boolean"):
            names = names.str.lower() == "true"
        elif (dtype or "").lower().startswith(("int", "uint", "float")):
            names = pd.to_numeric(names)
        return names.reindex(drawn).reset_index(drop=True)
    values = pd.Series(drawn)
    if coding["format"] is None:
        return values.astype("Int64") if coding["step"] == 1 else values
    times = pd.to_datetime(values, unit="s", utc=True).dt.round("ms")
    if dtype is not None and dtype.startswith("datetime"):
        return times if "," in dtype else times.dt.tz_localize(None)
    return times.dt.strftime("%Y-%m-%d %H:%M:%S" if coding["format"] == "ISO8601" else coding["format"]).astype(
        "string"
    )
