"""From generated features to whole rows of a table, with its other columns and its missing values."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.names import Names, folded
from sw_lightning.files import Rows, cells_of, holds_numbers, is_missing, is_truth, texts_of
from sw_lightning.tables._classes import (
    ABSENT,
    binned,
    bins_of,
    coded,
    coding_of,
    decoded,
    drawn_values,
    ordered_values,
)
from sw_lightning.tables._kinds import PASSING_KINDS, WHOLE_KINDS
from sw_lightning.tables._trees import draw_classes, fit_forests

_JUDGED_ROWS = 1000
_JUDGED_COLUMNS = 100
_MANY_CLASSES = 15
_HANDFUL = 5


def fit_sampler(
    rows: Rows, kinds: Mapping[int, str], training: Tensor, filled: Tensor
) -> tuple[dict[str, Any], Tensor]:
    """What ``Schema.category_sampler`` holds, and the classes (n, c) of all rows, as ``drawn_classes`` gives them.

    Args:
        rows: The table.
        kinds: Those of its columns that are no features, by their indices.
        training: Shape (n,). Which rows to learn from.
        filled: Those rows' features, with no missing values.
    """
    table = rows.table
    roles = rows.roles
    assert table is not None and roles is not None
    absent = rows.points.isnan().numpy()
    names = rows.columns or [table.columns[index] or f"x{at + 1}" for at, index in enumerate(roles.features)]
    columns: dict[int, dict[str, Any]] = {}
    for at, (index, name) in enumerate(zip(roles.features, names, strict=True)):
        first = table.iloc[:_JUDGED_ROWS, index]
        columns[index] = {"name": name, "feature": at, "is_truth": _is_truth(first), **_typed(first)}
    classes: list[np.ndarray] = []
    ordered: list[bool] = []
    seen = training.numpy()
    kinds = dict(kinds) | dict.fromkeys(_identifying(table[seen], kinds, filled.numpy()), "id")
    people = _people(table[seen], kinds, filled.numpy())
    texts = {index: cells_of(table.iloc[:, index]) for index, kind in kinds.items() if kind not in PASSING_KINDS}
    titles = Names(table.columns)
    codings = {at: coding_of(titles.title(at), kinds[at], list(compress(cells, seen))) for at, cells in texts.items()}
    times = {index: ordered_values(texts[index], codings[index]) for index in texts if kinds[index] == "time"}
    earlier: list[np.ndarray] = []
    for index in sorted(texts, key=lambda at: np.nanmean(times[at]) if at in times else -np.inf):
        name, kind, coding, column = titles.title(index), kinds[index], codings[index], table.iloc[:, index]
        own = coded(texts[index], coding)
        typed = _typed(column)
        if kind == "time":
            coding, own = _in_order(times[index], earlier, seen, coding)
            earlier.append(times[index])
        if kind == "category":
            coding["classes"], own = _without_handfuls(coding["classes"], own, seen, people, not holds_numbers(column))
            if "categories" in typed:
                known = [one for one in typed["categories"] if str(one).strip() in coding["classes"]]
                typed["categories"] = known + coding["classes"][len(known) :]
        if kind != "category" or coding["classes"]:
            columns[index] = {"name": name, "coding": coding, "drawn": len(classes), **typed}
            classes.append(own)
            ordered.append(kind != "category")
    for index, is_absent in zip(roles.features, absent.T, strict=True):
        if is_absent.any():
            columns[index]["drawn"] = len(classes)
            classes.append(np.where(is_absent, ABSENT, 0))
            ordered.append(False)
    # The features stay in the order that --columns gave them.
    order = sorted(columns) if roles.features == sorted(roles.features) else list(columns)
    forests = fit_forests(filled.numpy(), [one[training.numpy()] for one in classes], ordered) if classes else []
    sampler = {"columns": [columns[index] for index in order], "forests": forests}
    return sampler, torch.from_numpy(np.array(classes, np.int64).reshape(len(classes), len(absent)).T)


def _identifying(table: pd.DataFrame, kinds: Mapping[int, str], features: np.ndarray) -> Iterator[int]:
    """Categories of many classes that are small, or that each fix a measurement, as a person fixes a height."""
    measured = pd.DataFrame(features[:, (features % 1 != 0).any(0)][:, :_JUDGED_COLUMNS])
    for index in (index for index, kind in kinds.items() if kind == "category"):
        groups = measured.groupby(texts_of(table.iloc[:, index]))
        if groups.ngroups > _MANY_CLASSES:
            fixes = (groups.nunique().mean() < 1.2) & (measured.nunique() > groups.ngroups / 2)
            if groups.size().quantile(0.9) < 2 * _HANDFUL or fixes.any():
                yield index


def _people(table: pd.DataFrame, kinds: Mapping[int, str], features: np.ndarray) -> list[np.ndarray]:
    """Ways to number the individuals behind the rows: by distinct rows, and by each identifier."""
    ids = [pd.factorize(table.iloc[:, index].astype(str))[0] for index, kind in kinds.items() if kind == "id"]
    rows = [np.unique(features, axis=0, return_inverse=True)[1].ravel()] if (features % 1).any() else []
    return [np.arange(len(table)), *rows, *(one for one in ids if one.max() > _MANY_CLASSES)]


def _without_handfuls(
    names: Sequence[str], classes: np.ndarray, training: np.ndarray, people: Sequence[np.ndarray], are_words: bool
) -> tuple[list[str], np.ndarray]:
    """The classes of at least five people. The others become "other" or, failing that, are shared out at random."""

    def is_common(members: np.ndarray) -> bool:
        return min(len(set(one[members[training]])) for one in people) >= _HANDFUL

    kept = [index for index in range(len(names)) if is_common(classes == index)]
    new_names = [names[index] for index in kept]
    is_rare = ~np.isin(classes, [*kept, ABSENT])
    renumbered = np.where(classes == ABSENT, ABSENT, np.searchsorted(kept, classes))
    if kept and are_words and is_common(is_rare):
        new_names += ["other"] * ("other" not in map(folded, new_names))
        renumbered[is_rare] = list(map(folded, new_names)).index("other")
    elif kept:
        renumbered[is_rare] = np.random.default_rng(0).choice(renumbered[np.isin(classes, kept)], is_rare.sum())
    return new_names, renumbered


def _in_order(
    times: np.ndarray, earlier: Sequence[np.ndarray], training: np.ndarray, coding: dict[str, Any]
) -> tuple[dict[str, Any], np.ndarray]:
    """A time's coding and bins. It stays "after" those earlier times that it never precedes.

    If its gap from the last of them varies less than it does itself, that gap is drawn, and its "span" is kept aside.
    """
    after = [at for at, other in enumerate(earlier) if (times > other).any() and not (times < other)[training].any()]
    coding = coding | {"after": after}
    if after:
        gaps = times - _latest([earlier[at] for at in after], coding["cuts"][0])
        if np.nanstd(gaps[training]) < np.nanstd(times[training]):
            span = [coding["cuts"][0], coding["cuts"][-1]]
            coding, times = binned(gaps[training], "time", coding) | {"span": span}, gaps
    return coding, bins_of(times, coding)


def _latest(times: Sequence[np.ndarray], otherwise: float) -> np.ndarray:
    return np.nan_to_num(np.fmax.reduce(times), nan=otherwise)


def _is_truth(column: pd.Series) -> bool:
    if column.dtype.kind in "iuf":
        return False
    values = [cell for cell in texts_of(column) if not is_missing(cell)]
    return bool(values) and all(map(is_truth, values))


def _typed(column: pd.Series) -> dict[str, Any]:
    """A pandas type as plain values, which a checkpoint can hold. A text file's columns have none."""
    if "separator" in column.attrs:
        return {"dtype": None}
    if str(column.name).rpartition("[")[0] in column.attrs.get("lists", []):
        return {"dtype": "list"}
    categories = column.dtype.categories.tolist() if column.dtype == "category" else []
    if categories and all(type(category) in (str, int, float, bool) for category in categories):
        return {"dtype": "category", "categories": categories, "ordered": bool(column.dtype.ordered)}
    return {"dtype": str(column.dtype)}


def drawn_classes(sampler: Mapping[str, Any], features: Tensor, rng: np.random.Generator) -> np.ndarray:
    """For ``features`` (n, d), the classes (n, c) of each other column and of each feature that has missing values."""
    drawn = draw_classes(sampler["forests"], features.numpy(), rng)
    return np.array(drawn, np.int64).reshape(len(drawn), len(features)).T


def whole_rows(
    sampler: Mapping[str, Any], kinds: Sequence[str], steps: Tensor, features: Tensor, rng: np.random.Generator
) -> Any:
    """A DataFrame whose types do not depend on the rows. ``steps`` (d,) is the last row of the schema's limits."""

    classes = drawn_classes(sampler, features, rng)
    codings = {one["drawn"]: one["coding"] for one in sampler["columns"] if "coding" in one}
    drawn = {at: drawn_values(classes[:, at], coding, rng) for at, coding in codings.items()}
    times = sorted(at for at, coding in codings.items() if "after" in coding)
    for at in (at for at in times if codings[at]["after"]):
        first, last = codings[at].get("span", [-np.inf, np.inf])
        latest = _latest([drawn[times[other]] for other in codings[at]["after"]], first)
        drawn[at] = np.maximum(np.minimum(drawn[at] + latest, last) if "span" in codings[at] else drawn[at], latest)
    columns = []
    for column in sampler["columns"]:
        if "coding" in column:
            values = decoded(drawn[column["drawn"]], column["coding"], column["dtype"])
        else:
            values = pd.Series(features[:, column["feature"]].numpy())
            step = float(steps[column["feature"]])
            if kinds[column["feature"]] in WHOLE_KINDS:
                values = values.astype(
                    "boolean" if column["is_truth"] and kinds[column["feature"]] == "boolean" else "Int64"
                )
            elif step:
                values = values.astype(float).round(round(np.log10(step)))
            values = values.mask(classes[:, column["drawn"]] == ABSENT) if "drawn" in column else values
        columns.append(values.rename(column["name"]))
    return pd.concat(columns, axis=1)


def as_fitted(frame: Any, sampler: Mapping[str, Any]) -> Any:
    """With the types of the DataFrame that was fitted to, or else with those that pandas would read from a file."""

    for place, column in enumerate(sampler["columns"]):
        values = frame.iloc[:, place]
        dtype = column["dtype"]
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
    frame = with_lists(frame, sampler)
    if list(frame) == list(map(str, range(frame.shape[1]))):
        return frame.set_axis(range(frame.shape[1]), axis=1)
    return frame


def with_lists(frame: Any, sampler: Mapping[str, Any]) -> Any:
    """With the parts of each column of lists put together again."""
    parts: dict[str, list[str]] = {}
    for column in (one for one in sampler["columns"] if one["dtype"] == "list"):
        parts.setdefault(column["name"].rpartition("[")[0], []).append(column["name"])
    for name, own in parts.items():
        lists = frame[own].astype(object).where(frame[own].notna(), None).to_numpy().tolist()
        frame.insert(frame.columns.get_loc(own[0]), name, lists)
        frame = frame.drop(columns=own)
    return frame
