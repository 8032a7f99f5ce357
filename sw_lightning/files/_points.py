"""The one reader of users' points, and the matching of several files' columns."""

import logging
import os
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._paths import FileName, naming, split_key
from sw_lightning.files._anndata import is_anndata, matrix_of, opened_cells
from sw_lightning.files._annotations import read_annotations
from sw_lightning.files._arrays import choose_points, read_arrays, to_points
from sw_lightning.files._columns import ColumnChoice, assign_roles, folded, listed, place_of, places_of, shortened
from sw_lightning.files._doubts import refuse_a_total, warn_of_codes
from sw_lightning.files._frames import FrameTable, is_frame
from sw_lightning.files._labels import plain_labels, tidy_labels
from sw_lightning.files._tables import Table, is_table, open_table

Points = FileName | Tensor | np.ndarray
"""A file, or an array, a tensor or a DataFrame that is already in memory."""

_LABEL_ARRAYS = ("labels", "label", "y", "targets", "target", "classes", "class", "category")
_log = logging.getLogger("sw_lightning")


class Rows(NamedTuple):
    """What was read from a file.

    Attributes:
        points: Finite float32, with one row for each point. Images keep their shape.
        columns: The features' names, or None if they have none.
        labels: One for each row, if they were asked for.
        key: The name of the array that held the points, if the file has named arrays.
    """

    points: Tensor
    columns: list[str] | None = None
    labels: np.ndarray | None = None
    key: str | None = None


def read_points(
    name: FileName,
    *,
    flatten: bool = True,
    columns: Sequence[str | int] | None = None,
    ignore: Sequence[str | int] | None = None,
    label: str | int | None = None,
    encoding: str | None = None,
    header: bool | None = None,
) -> Tensor:
    """Read a cloud as float32 of shape (points, features). Values are never rescaled.

    Args:
        name: A .npy, .npz, .pt, .safetensors, .h5ad, Parquet or text file. ``file.npz:key`` picks one of several
            arrays.
        flatten: False keeps the shape of images.

    The other arguments are as for ``ColumnChoice``.

    Raises:
        ValueError: With one line that names the file and the cause.
    """
    points = read_rows(name, ColumnChoice(columns, ignore, label, encoding, header)).points
    return points.flatten(1) if flatten else points


def read_rows(
    given: Points,
    choice: ColumnChoice | None = None,
    *,
    labelled: bool = False,
    role: str = "the array",
    dtype: type = np.float32,
    key: str | None = None,
    embedding_first: bool = False,
) -> Rows:
    """``read_points`` with the columns' names and, if ``labelled``, the labels. ``role`` names an array in errors.

    A DataFrame is read as its file would be, except that with no ``choice`` a doubtful column gets only a warning.
    ``dtype`` is that of a table's points. ``key`` picks an AnnData's matrix. With none it is X or, with
    ``embedding_first``, X_pca if there is one.
    """
    lenient, choice = choice is None, choice or ColumnChoice()
    if isinstance(given, str | os.PathLike):
        path, named = split_key(given)
        with naming(path):
            if path.suffix.lower() == ".h5ad":
                with opened_cells(path) as cells:
                    return _read_cells(cells, named or key, embedding_first, choice, labelled)
            if not is_table(path):
                return _with_plain_labels(_read_binary(path, named, choice, labelled))
            return _read_table(open_table(path, choice.encoding, choice.header), str(path), choice, labelled, dtype)
    try:
        if is_anndata(given):
            return _read_cells(given, key, embedding_first, choice, labelled)
        if is_frame(given):
            return _read_table(FrameTable(given), role, choice, labelled, dtype, lenient)
        array = given.detach().cpu().float().numpy() if isinstance(given, Tensor) else np.asarray(given)
        names = getattr(given, "columns", None)  # another library's frame
        return _chosen(Rows(to_points(array), None if names is None else list(map(str, names))), choice)
    except ValueError as error:
        raise ValueError(f"cannot use {role}: {error}") from error


def _with_plain_labels(rows: Rows) -> Rows:
    return (
        rows if rows.labels is None else rows._replace(labels=plain_labels(tidy_labels(rows.labels, len(rows.points))))
    )


def _read_table(
    table: Table, title: str, choice: ColumnChoice, labelled: bool, dtype: type, lenient: bool = False
) -> Rows:
    features, label, left_out = assign_roles(table, choice, labelled, lenient)
    parts, labels = [], list[str]()
    if dtype is np.float32 and not labelled and (whole := table.all_values(features)) is not None:
        parts.append(to_points(np.ascontiguousarray(whole, dtype)).numpy())
    for chunk in [] if parts else table.chunks():
        parts.append(to_points(table.values(chunk, features), dtype).numpy())
        labels += table.texts(chunk.columns[label]) if labelled and label is not None else []
    others = f"; left out: {shortened(list(map(table.title, left_out)))}" if left_out else ""
    labels_from = "" if label is None else f"; the labels are in {table.title(label)}"
    message = f"{title}: using the columns {shortened(list(map(table.title, features)))}{labels_from}{others}."
    _log.log(logging.WARNING if left_out and choice == ColumnChoice() else logging.INFO, message)
    by_number = (
        choice.columns is not None
        and not set(listed(choice.columns)) & set(table.names)
        and all(map(str.isdecimal, listed(choice.columns)))
    )
    names = None if by_number else meaningful([table.names[place] for place in features])
    points = torch.from_numpy(np.concatenate(parts))
    table.say_what_was_left_out()
    if table.separator is not None:
        refuse_a_total(points)
    warn_of_codes(points, list(map(table.title, features)), title)
    return _with_plain_labels(Rows(points, names, np.array(labels, str) if labelled else None))


def _read_cells(cells: Any, key: str | None, embedding_first: bool, choice: ColumnChoice, labelled: bool) -> Rows:
    labels = None
    if labelled:
        if not (found := read_annotations(cells, listed(choice.label))):
            raise ValueError(f"its labels are not known; name a column of obs with --label, one of {list(cells.obs)}")
        labels = np.array(found[str(choice.label)], str)
    array, names, name = matrix_of(cells, key, embedding_first)
    in_matrix = [one for one in listed(choice.ignore) if not read_annotations(cells, [one])]
    return _with_plain_labels(_chosen(Rows(to_points(array), names, labels, name), replace(choice, ignore=in_matrix)))


def _read_binary(path: Path, key: str | None, choice: ColumnChoice, labelled: bool) -> Rows:
    label = None if choice.label is None else str(choice.label)
    arrays, labels = read_arrays(path), None
    if labelled:
        name = next((name for name in ((label or "").lower(), *_LABEL_ARRAYS) if name in arrays), None)
        if name is None:
            found = f" among {', '.join(arrays)}" if len(arrays) > 1 else ""
            raise ValueError(f"it has no array named 'labels'{found}; save the labels under that name, or give --label")
        labels = arrays.pop(name)
    key = choose_points(arrays, key, path)
    return _chosen(Rows(to_points(arrays[key]), None, labels, key), choice)


def _chosen(rows: Rows, choice: ColumnChoice) -> Rows:
    """Names choose nothing among unnamed columns: such a file is taken to hold just the features."""
    wanted = [*listed(choice.columns), *listed(choice.ignore)]
    if not wanted or (rows.columns is None and not all(map(str.isdecimal, wanted))):
        return rows._replace(columns=meaningful(rows.columns))
    names = rows.columns or [""] * rows.points[0].numel()
    places = places_of("--columns", choice.columns, names) if choice.columns else range(len(names))
    kept = [place for place in places if place not in places_of("--ignore", choice.ignore, names)]
    return rows._replace(points=rows.points.flatten(1)[:, kept], columns=meaningful([names[place] for place in kept]))


def meaningful(names: Sequence[str] | None) -> list[str] | None:
    """None for no names, and for the numbering that pandas and R give to columns that have none."""
    if names is None or not all(names):
        return None
    numberings = ([f"{prefix}{place + first}" for place in range(len(names))] for prefix, first in (("", 0), ("V", 1)))
    return None if list(names) in numberings else list(names)


def read_matched(
    given: Sequence[Points], choice: ColumnChoice | None = None, *, labelled: bool = False, dtype: type = np.float32
) -> list[Rows]:
    """Read several clouds, with all columns in the first one's order: by name, or by position where there are no names.

    A column in ``choice.ignore`` need be in only one of the files. DataFrames that share no name are matched by
    position, with a warning. The other arguments are as for ``read_rows``.

    Raises:
        ValueError: If the names or the numbers of columns differ.
    """
    roles, choices = _roles(given), [None] * len(given) if choice is None else _choice_for_each(given, choice)
    first, *others = (
        read_rows(one, own, labelled=labelled, role=role, dtype=dtype)
        for one, own, role in zip(given, choices, roles, strict=True)
    )
    named = next(
        ((rows, role) for rows, role in zip((first, *others), roles, strict=True) if rows.columns), (first, roles[0])
    )
    matched = []
    for one, rows, role in zip(given, (first, *others), roles, strict=True):
        own, wanted = rows.columns or [], named[0].columns or []
        if is_frame(one) and len(own) == len(wanted) > 0 and set(map(folded, own)).isdisjoint(map(folded, wanted)):
            warn_of_position(own, wanted)
            rows = rows._replace(columns=None)
        matched.append(aligned(rows, role, *named))
    return matched


def warn_of_position(own: Sequence[str], wanted: Sequence[str]) -> None:
    warnings.warn(
        f"the columns {shortened(own)} share no name with {shortened(wanted)}, so they are matched by position",
        stacklevel=3,
    )


def described(*clouds: Points | None) -> str:
    """What a report calls these inputs."""
    kinds = [
        str(one)
        if isinstance(one, str | os.PathLike)
        else "a DataFrame"
        if is_frame(one)
        else "an AnnData"
        if is_anndata(one)
        else "an array"
        for one in clouds
        if one is not None
    ]
    return " to ".join(kinds)


def _roles(given: Sequence[Points]) -> list[str]:
    plain = {1: ["the target"], 2: ["the source", "the target"]}.get(len(given)) or [
        f"set {i + 1}" for i in range(len(given))
    ]
    return [str(one) if isinstance(one, str | os.PathLike) else role for one, role in zip(given, plain, strict=True)]


def _choice_for_each(given: Sequence[Points], choice: ColumnChoice) -> list[ColumnChoice]:
    tables = {}
    for index, one in enumerate(given if choice.ignore else []):
        if is_frame(one):
            tables[index] = FrameTable(one).names
        elif isinstance(one, str | os.PathLike) and is_table(path := split_key(one)[0]):
            with naming(path):
                tables[index] = open_table(path, choice.encoding, choice.header).names
    wanted = listed(choice.ignore, [name for names in tables.values() for name in names])
    somewhere = [name for name in wanted if any(place_of(name, names) is not None for names in tables.values())]
    return [
        replace(
            choice,
            ignore=[name for name in wanted if name not in somewhere or place_of(name, tables[index]) is not None],
        )
        if index in tables
        else choice
        for index in range(len(given))
    ]


def aligned(rows: Rows, role: str, like: Rows, like_role: str) -> Rows:
    """``rows`` with its columns in the order of ``like``. The roles name the two in errors."""
    if rows.columns and like.columns and rows.columns != like.columns:
        own, wanted = ([folded(name) for name in side] for side in (rows.columns, like.columns))
        if len(set(own)) < len(own):
            own, wanted = rows.columns, like.columns
        if sorted(own) != sorted(wanted) or len(set(own)) < len(own):
            sides = ((like.columns, wanted, own, like_role), (rows.columns, own, wanted, role))
            only = [
                (shortened([n for n, key in zip(names, keys, strict=True) if key not in other]), who)
                for names, keys, other, who in sides
            ]
            detail = ", and ".join(f"only {who} has {names}" for names, who in only if names) or "names are repeated"
            raise ValueError(f"the columns do not match: {detail}. Rename them, or choose with --columns or --ignore")
        places = {name: place for place, name in enumerate(own)}
        return rows._replace(points=rows.points[:, [places[name] for name in wanted]], columns=like.columns)
    if rows.points.shape[1:].numel() != like.points.shape[1:].numel():
        raise ValueError(
            f"{like_role} has {like.points[0].numel()} features and {role} has {rows.points[0].numel()}; "
            "both need the same number of features"
        )
    return rows._replace(columns=like.columns)
