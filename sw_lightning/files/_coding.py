"""Columns that are no features, as the numbers of classes and back. Times and numbers are cut into bins."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from sw_lightning.files._annotations import classes_of
from sw_lightning.files._columns import WHOLE_KINDS
from sw_lightning.files._kinds import decimals_of, seconds_of, time_format
from sw_lightning.files._numbers import class_key, is_missing, number_in

Coding = Mapping[str, Any]
"""A category's "classes", or else the "cuts" between bins, the "step" of the values, and a time's "format"."""

GAP = -1
_CUTS, _TIME_STEPS = 33, (86_400, 3600, 60, 1)


def coding_of(name: str, kind: str, cells: Sequence[str]) -> dict[str, Any]:
    if kind == "category":
        return {"classes": classes_of(cells)}
    coding: dict[str, Any] = {"format": None}
    if kind == "time":
        values = [cell for cell in dict.fromkeys(cells) if not is_missing(cell)]
        if (form := time_format(values)) is None:
            raise ValueError(
                f"the column {name} holds no times of one format; write them as 2025-01-31, or use --kinds"
            )
        coding["format"] = form
    known = (found := _ordered(cells, coding))[~np.isnan(found)]
    if kind == "time":
        step = next((step for step in _TIME_STEPS if not (known % step).any()), 1e-3)
    else:
        step = 1 if kind in WHOLE_KINDS else 10.0 ** -(9 if (decimals := decimals_of(known)) is None else decimals)
    return coding | {
        "cuts": np.unique(np.quantile(known, np.linspace(0, 1, _CUTS), method="nearest")).tolist(),
        "step": step,
    }


def _ordered(cells: Sequence[str], coding: Coding) -> np.ndarray:
    return seconds_of(cells, coding["format"]) if coding["format"] else np.array(list(map(number_in, cells)))


def coded(cells: Sequence[str], coding: Coding) -> np.ndarray:
    """Each cell's class, or ``GAP``. A cut is a class of its own, an odd one, so that a common value stays exact."""
    if "classes" in coding:
        places = {class_key(one): place for place, one in enumerate(coding["classes"])}
        found = {cell: places.get(class_key(cell), GAP) for cell in set(cells)}
        return np.array([found[cell] for cell in cells], np.int64)
    values = _ordered(cells, coding)
    return np.where(
        np.isnan(values), GAP, sum(np.searchsorted(coding["cuts"], values, side) for side in ("left", "right"))
    )


def decoded(classes: np.ndarray, coding: Coding, dtype: str | None, rng: np.random.Generator) -> Any:
    """A pandas Series with a value of each class. Its type is ``dtype``, where that was known."""
    import pandas as pd  # slow to import

    if "classes" in coding:
        names = pd.Series(coding["classes"], dtype="string")
        if dtype in ("bool", "boolean"):
            names = names.str.lower() == "true"
        elif (dtype or "").lower().startswith(("int", "uint", "float")):
            names = pd.to_numeric(names)
        return names.reindex(classes).reset_index(drop=True)
    cuts, step = np.array(coding["cuts"]), coding["step"]
    low, high = (cuts[np.clip(place, 0, len(cuts) - 1)] for place in ((classes - 1) // 2, classes // 2))
    values = pd.Series(((rng.uniform(low, high) / step).round() * step).round(9).clip(low, high)).mask(classes == GAP)
    if coding["format"] is None:
        return values.astype("Int64") if step == 1 else values
    times = pd.to_datetime(values, unit="s", utc=True).dt.round("ms")
    if dtype is not None and dtype.startswith("datetime"):
        return times if "," in dtype else times.dt.tz_localize(None)
    return times.dt.strftime("%Y-%m-%d %H:%M:%S" if coding["format"] == "ISO8601" else coding["format"]).astype(
        "string"
    )
