"""From generated features to whole rows of a table, with its other columns and its gaps."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._trees import draw_classes, fit_forests
from sw_lightning.files._coding import GAP, coded, coding_of, decoded
from sw_lightning.files._columns import PASSING_KINDS, WHOLE_KINDS
from sw_lightning.files._kinds import Column
from sw_lightning.files._numbers import is_missing, is_truth
from sw_lightning.files._points import Sheet


def completion_of(
    sheet: Sheet, others: Sequence[Column], training: Tensor, filled: Tensor
) -> tuple[dict[str, Any], Tensor]:
    """What ``Schema.completion`` holds, and the classes (n, c) of all rows, as ``drawn_classes`` gives them.

    ``training`` (n,) says which rows to learn from, and ``filled`` holds those rows' features, with no gaps.
    """
    assert sheet.table is not None and sheet.roles is not None
    table, rows, gaps = sheet.table, training.numpy(), sheet.rows.points.isnan().numpy()
    names = sheet.rows.columns or [table.names[at] or f"x{place + 1}" for place, at in enumerate(sheet.roles.features)]
    dtypes = table.dtypes()
    columns: dict[int, dict[str, Any]] = {
        at: {"name": name, "feature": place, "is_truth": _is_truth(table.sample[at]), **_typed(dtypes[at])}
        for place, (at, name) in enumerate(zip(sheet.roles.features, names, strict=True))
    }
    classes, ordered = list[np.ndarray](), list[bool]()
    for at, (name, kind, cells, dtype) in zip(sheet.roles.others, others, strict=True):
        if kind not in PASSING_KINDS:
            coding = coding_of(name, kind, cells)
            columns[at] = {"name": name, "coding": coding, "drawn": len(classes), **_typed(dtype)}
            classes.append(coded(cells, coding))
            ordered.append(kind != "category")
    for at, own in zip(sheet.roles.features, gaps.T, strict=True):
        if own.any():
            columns[at]["drawn"] = len(classes)
            classes.append(np.where(own, GAP, 0))
            ordered.append(False)
    # The features stay in the order that --columns gave them.
    order = sorted(columns) if sheet.roles.features == sorted(sheet.roles.features) else list(columns)
    forests = fit_forests(filled.numpy(), [own[rows] for own in classes], ordered) if classes else []
    found = {"columns": [columns[at] for at in order], "forests": forests}
    return found, torch.from_numpy(np.array(classes, np.int64).reshape(len(classes), len(gaps)).T)


def _is_truth(cells: Sequence[str]) -> bool:
    values = [cell for cell in cells if not is_missing(cell)]
    return bool(values) and all(map(is_truth, values))


def _typed(dtype: Any) -> dict[str, Any]:
    """A pandas type as plain values, which a checkpoint can hold."""
    categories = dtype.categories.tolist() if str(dtype) == "category" else []
    if categories and all(type(one) in (str, int, float, bool) for one in categories):
        return {"dtype": "category", "categories": categories, "ordered": bool(dtype.ordered)}
    return {"dtype": None if dtype is None else str(dtype)}


def drawn_classes(completion: Mapping[str, Any], features: Tensor, rng: np.random.Generator) -> np.ndarray:
    """For ``features`` (n, d), the class of each other column and of each feature that has gaps, shape (n, c)."""
    drawn = draw_classes(completion["forests"], features.numpy(), rng)
    return np.array(drawn, np.int64).reshape(len(drawn), len(features)).T


def whole_rows(
    completion: Mapping[str, Any], kinds: Sequence[str], steps: Tensor, features: Tensor, rng: np.random.Generator
) -> Any:
    """A DataFrame whose types do not depend on the rows. ``steps`` (d,) is the last row of the schema's limits."""
    import pandas as pd  # slow to import

    classes, columns = drawn_classes(completion, features, rng), []
    for column in completion["columns"]:
        if "coding" in column:
            values = decoded(classes[:, column["drawn"]], column["coding"], column["dtype"], rng)
        else:
            values, step = pd.Series(features[:, column["feature"]].numpy()), float(steps[column["feature"]])
            if kinds[column["feature"]] in WHOLE_KINDS:
                values = values.astype(
                    "boolean" if column["is_truth"] and kinds[column["feature"]] == "boolean" else "Int64"
                )
            elif step:
                values = values.astype(float).round(round(np.log10(step)))
            values = values.mask(classes[:, column["drawn"]] == GAP) if "drawn" in column else values
        columns.append(values.rename(column["name"]))
    return pd.concat(columns, axis=1)


def as_fitted(frame: Any, completion: Mapping[str, Any]) -> Any:
    """With the types of the DataFrame that was fitted to, or else with those that pandas would read from a file."""
    import pandas as pd

    for place, column in enumerate(completion["columns"]):
        values, dtype = frame.iloc[:, place], column["dtype"]
        if dtype == "category":
            known = column.get("categories") or column.get("coding", {}).get("classes") or values.dropna().unique()
            values = values.astype(object).map({str(one).strip(): one for one in known} | {one: one for one in known})
            values = values.astype(pd.CategoricalDtype(known, column.get("ordered", False)))
        elif dtype in (None, "object", "list") or (values.dtype.kind == "f" and not dtype.lower().startswith("float")):
            if isinstance(values.dtype, pd.api.extensions.ExtensionDtype):
                plain = float if values.hasnans and values.dtype.kind in "iuf" else object
                values = pd.Series(values.to_numpy(plain, na_value=np.nan)).infer_objects()
        else:
            values = values.astype(dtype)
        frame.isetitem(place, values)
    frame = with_lists(frame, completion)
    return (
        frame.set_axis(range(frame.shape[1]), axis=1) if list(frame) == list(map(str, range(frame.shape[1]))) else frame
    )


def with_lists(frame: Any, completion: Mapping[str, Any]) -> Any:
    """With the parts of each column of lists put together again."""
    parts: dict[str, list[str]] = {}
    for column in (one for one in completion["columns"] if one["dtype"] == "list"):
        parts.setdefault(column["name"].rpartition("[")[0], []).append(column["name"])
    for name, own in parts.items():
        lists = frame[own].astype(object).where(frame[own].notna(), None).to_numpy().tolist()
        frame.insert(frame.columns.get_loc(own[0]), name, lists)
        frame = frame.drop(columns=own)
    return frame
