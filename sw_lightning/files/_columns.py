"""Which columns of a table are features, which is the label, and which are neither."""

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from sw_lightning._common.names import ID_NAME, LABEL_NAME, Names, folded, shortened
from sw_lightning._common.settings import ColumnChoice, listed
from sw_lightning.files._cells import holds_numbers, numbers_of, texts_of

_MAYBE_INDEX_NAME = re.compile(r"(.*[_ .-])?(idx|index|row|no|nr|number|key)\.?|.*id", re.IGNORECASE)
_MAYBE_LABEL_NAME = re.compile(
    r"(.*[_ .-])?(labels?|class|target|category|cluster|group)|(label|class)[_ .-].*|species|diagnosis|outcome|digit",
    re.IGNORECASE,
)
_AXIS_NAME = re.compile(r"[txyz]|.*(time|stamp|date|year|day|step|frame|epoch|second).*", re.IGNORECASE)
_FILE_NAME = re.compile(r".*\w\.[A-Za-z]\w{1,4}")
_JUDGED_ROWS = 1000
_LEAST_ROWS_TO_DOUBT = 10
_MOST_LABELS = 50


class Roles(NamedTuple):
    """Indices of a table's columns. The ``others`` are no features, and the user has not left them out."""

    features: list[int]
    label: int | None
    others: list[int]
    left_out: list[int]


def assign_roles(
    table: pd.DataFrame,
    choice: ColumnChoice,
    needs_label: bool = False,
    lenient: bool = False,
    stated: Mapping[int, bool] | None = None,
) -> Roles:
    """A column that may be an id or a label is refused or, if ``lenient``, taken as a feature with a warning.

    ``stated`` says of some columns whether they are features. If it is given, ``choice.columns`` may also name columns
    that hold no numbers, which are then among the ``others``.
    """
    names = Names(table.columns)
    columns = [column for _, column in table.items()]
    numeric = list(map(holds_numbers, columns))
    ignored = {*names.require("--ignore", listed(choice.ignore, names.names)), *table.attrs.get("row_names", [])}
    label = next(iter(names.require("--label", listed(choice.label, names.names))), None)
    chosen = [
        at for at in names.require("--columns", listed(choice.columns, names.names)) if at not in {*ignored, label}
    ]
    taken = {*ignored, *chosen, label}
    free = [index for index in range(len(columns)) if index not in taken]
    if label is None and needs_label:
        label = _find_label(names, {index: columns[index] for index in free}, numeric)
        free.remove(label)

    def is_feature(index: int) -> bool:
        if stated is not None and index in stated:
            return stated[index]
        if chosen:
            return numeric[index] or stated is None
        return numeric[index] and _is_feature(names, index, columns[index], has_company, lenient)

    has_company = sum(numeric) > 1
    features = list(filter(is_feature, chosen or free))
    if not features:
        raise ValueError(
            "it has no column of features, only an index, labels, constants or text; name some with --columns"
        )
    used = {*features, label}
    left_out = [
        index
        for index, column in enumerate(columns)
        if index not in used and (names.names[index] or "".join(texts_of(column.iloc[:_JUDGED_ROWS])).strip())
    ]
    unused = set(left_out)
    return Roles(features, label, [index for index in chosen or free if index in unused], left_out)


def _find_label(names: Names, free: Mapping[int, pd.Series], numeric: Sequence[bool]) -> int:
    def is_classes(index: int) -> bool:
        if numeric[index]:
            return False
        cells = list(map(folded, texts_of(free[index].iloc[:_JUDGED_ROWS])))
        return len(set(cells)) < len(cells) * 0.75 and any(cells) and not all(map(_FILE_NAME.fullmatch, cells))

    candidates = [index for index in free if LABEL_NAME.fullmatch(names.names[index])] or list(filter(is_classes, free))
    if len(candidates) > 1:
        titles = " or ".join(map(names.title, candidates))
        raise ValueError(f"its labels could be in column {titles}; choose one with --label")
    if not candidates:
        titles = shortened(list(map(names.title, free)))
        raise ValueError(
            f"it has no column named 'labels', or of words that repeat; choose one of {titles} with --label"
        )
    return candidates[0]


def _is_feature(names: Names, index: int, column: pd.Series, has_company: bool, lenient: bool) -> bool:
    """A name alone never makes a column an index: its values must be whole numbers too."""
    name = names.names[index]
    if LABEL_NAME.fullmatch(name):
        return False
    values = numbers_of(column if column.dtype.kind in "biuf" else column.iloc[:_JUDGED_ROWS])[:_JUDGED_ROWS]
    if not len(values := values[np.isfinite(values)]) or (values % 1).any():
        return True
    steps = np.diff(values)
    distinct = len(set(values))
    counts = len(values) > 2 and bool((steps == 1).all())
    maybe_index = (not name and index == 0 and has_company) or _MAYBE_INDEX_NAME.fullmatch(name)
    if ID_NAME.fullmatch(name) or (maybe_index and counts and values[0] in (0, 1)):
        return False
    doubt = None
    if len(values) >= _LEAST_ROWS_TO_DOUBT and has_company and not _AXIS_NAME.fullmatch(name):
        unique = distinct == len(values) and ((steps > 0).all() or (name and values.min() >= 1000))
        if counts or (maybe_index and unique and (name or values.max() < 10**8)):
            doubt = "an id"
    lone_y = name.lower() == "y" and "x" not in map(folded, names.names)
    if (_MAYBE_LABEL_NAME.fullmatch(name) or lone_y) and distinct <= min(_MOST_LABELS, len(values) / 2):
        doubt = "a label"
    title = names.title(index)
    if doubt is not None and lenient:
        warnings.warn(f"column {title} is used as a feature; if it is {doubt}, drop it first", stacklevel=2)
    elif doubt is not None:
        raise ValueError(
            f"column {title} may be {doubt} or a feature; leave it out with --ignore {title}"
            f"{f' or --label {title}' if doubt == 'a label' else ''}, or list the features with --columns"
        )
    return True
