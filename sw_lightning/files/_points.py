"""The one reader of users' points."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.names import Names, folded, is_frame, meaningful, shortened
from sw_lightning._common.paths import FileName, naming, split_key
from sw_lightning._common.settings import ColumnChoice, listed, values_of
from sw_lightning.files._arrays import choose_points, is_anndata, matrix_of, opened_cells, read_arrays, to_points
from sw_lightning.files._cells import plain_labels, texts_of, tidy_labels
from sw_lightning.files._columns import Roles, assign_roles
from sw_lightning.files._tables import is_table, read_table, table_values

Points = FileName | Tensor | np.ndarray
"""A file, or an array, a tensor or a DataFrame that is already in memory."""

_LABEL_ARRAYS = ("labels", "label", "y", "targets", "target", "classes", "class", "category")
_LEAST_ROWS_OF_A_TOTAL = 8
_log = logging.getLogger("sw_lightning")


class Rows(NamedTuple):
    """What was read from a file.

    Attributes:
        points: Finite float32, with one row for each point. Images keep their shape.
        columns: The features' names, or None if they have none.
        labels: One for each row, if they were asked for.
        key: The name of the array that held the points, if the file has named arrays.
        table: The whole table, an AnnData's ``obs``, or the vectors that lie beside an array. None if there is none.
        roles: What each column of ``table`` is for, if the points came from it.
        choice: The choice of columns, with whatever was settled for the user.
    """

    points: Tensor
    columns: list[str] | None = None
    labels: np.ndarray | None = None
    key: str | None = None
    table: pd.DataFrame | None = None
    roles: Roles | None = None
    choice: ColumnChoice | None = None


def read_points(name: FileName, *, flatten: bool = True, **choice: Any) -> Tensor:
    """Read a cloud as float32 of shape (points, features). Values are never rescaled.

    Args:
        name: A .npy, .npz, .pt, .safetensors, .h5ad, Parquet or text file. ``file.npz:key`` picks one of several
            arrays.
        flatten: False keeps the shape of images.
        choice: The fields of ``ColumnChoice``.

    Raises:
        ValueError: With one line that names the file and the cause.
    """
    points = read_rows(name, ColumnChoice(**choice)).points
    return points.flatten(1) if flatten else points


def read_rows(
    given: Points, choice: ColumnChoice | None = None, *, labelled: bool = False, role: str = "the array"
) -> Rows:
    """``read_points`` with the columns' names and, if ``labelled``, the labels. ``role`` names an array in errors.

    A DataFrame is read as its file would be, except that with no ``choice`` a doubtful column gets only a warning.
    """
    return read_matched([given], choice, labelled=labelled, roles=[role])[0]


TableReader = Callable[[pd.DataFrame, ColumnChoice, str], Rows]
"""From a table, the user's choice for it and its title, to its rows."""


def read_matched(
    given: Sequence[Points],
    choice: ColumnChoice | None = None,
    *,
    labelled: bool = False,
    roles: Sequence[str] = ("the source", "the target"),
    keys: Sequence[str] = (),
    reader: TableReader | None = None,
    settle: Callable[[list[pd.DataFrame], ColumnChoice], ColumnChoice] | None = None,
    as_text: Sequence[str] = (),
) -> list[Rows]:
    """Read several clouds, with all columns in the first one's order: by name, or by position where there are no names.

    Args:
        given: Files, arrays, DataFrames or AnnData objects.
        choice: Which columns to read. One in ``choice.ignore`` need be in only one of the tables.
        labelled: Read the labels too.
        roles: What errors call those that are no files.
        keys: The matrices of an AnnData to look for, before X.
        reader: Takes the place of the usual choice of a table's features.
        settle: Sees all the tables first, and may add to the choice.
        as_text: As for ``read_table``.

    Raises:
        ValueError: If a file cannot be read, or the names or the numbers of columns differ.
    """
    titles = [
        title_of(one, roles[index] if index < len(roles) else f"set {index + 1}") for index, one in enumerate(given)
    ]
    lenient = choice is None
    choice = choice or ColumnChoice()
    tables = [open_table(one, choice, title, as_text) for one, title in zip(given, titles, strict=True)]
    opened = [table for table in tables if table is not None]
    if settle is not None and opened:
        choice = settle(opened, choice)
    lookups = [Names(table.columns) for table in opened]
    ignored = listed(choice.ignore, [name for names in lookups for name in names.names])
    nowhere = [name for name in ignored if not any(names.matches(name) for names in lookups)]
    clouds = []
    for one, table, title in zip(given, tables, titles, strict=True):
        with blaming(one, title):
            if table is None:
                clouds.append(_array_rows(one, choice, labelled, keys))
                continue
            names = Names(table.columns)
            own = replace(choice, ignore=[name for name in ignored if name in nowhere or names.matches(name)])
            if reader is None:
                columns = assign_roles(table, own, labelled, lenient and is_frame(one))
                clouds.append(table_rows(table, columns, own, title, labelled=labelled))
            else:
                clouds.append(reader(table, own, title))
    first = next((index for index, rows in enumerate(clouds) if rows.columns), 0)
    return [aligned(rows, title, clouds[first], titles[first]) for rows, title in zip(clouds, titles, strict=True)]


def is_file(given: object) -> bool:
    return isinstance(given, str | os.PathLike)


def title_of(given: object, role: str) -> str:
    return str(given) if is_file(given) else role


def described(*clouds: Points | None) -> str:
    """What a report calls these inputs."""

    def kind_of(cloud: object) -> str:
        if is_frame(cloud):
            return "a DataFrame"
        return title_of(cloud, "an AnnData" if is_anndata(cloud) else "an array")

    return " to ".join(kind_of(cloud) for cloud in clouds if cloud is not None)


@contextmanager
def blaming(given: Any, title: str) -> Iterator[None]:
    """Name the file, or else the argument, in whatever goes wrong with it."""
    if is_file(given):
        with naming(split_key(given)[0]):
            yield
        return
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot use {title}: {error}") from error


def open_table(given: Any, choice: ColumnChoice, title: str, as_text: Sequence[str] = ()) -> pd.DataFrame | None:
    """``read_table``, or None if ``given`` is no table."""
    if not (is_frame(given) or (is_file(given) and is_table(split_key(given)[0]))):
        return None
    with blaming(given, title):
        return read_table(given, choice, as_text)


def table_rows(
    table: pd.DataFrame,
    roles: Roles,
    choice: ColumnChoice,
    title: str,
    labelled: bool = False,
    may_be_missing: bool = False,
    also_used: Sequence[int] = (),
) -> Rows:
    """The features that ``roles`` names. It says which columns it used."""
    names = Names(table.columns)
    values = table_values(table, roles.features, may_be_missing)
    refuse_a_total(table, values)
    message = f"{title}: using the columns {shortened(list(map(names.title, sorted([*roles.features, *also_used]))))}"
    if roles.label is not None:
        message += f"; the labels are in {names.title(roles.label)}"
    if left_out := sorted({*roles.left_out} - {*also_used}):
        message += f"; left out: {shortened(list(map(names.title, left_out)))}"
    is_a_surprise = left_out and not any(values_of(choice).values())
    _log.log(logging.WARNING if is_a_surprise else logging.INFO, f"{message}.")

    chosen = listed(choice.columns)
    by_number = chosen and all(map(str.isdecimal, chosen)) and not set(chosen) & set(names.names)
    columns = None if by_number else meaningful([names.names[index] for index in roles.features])
    labels = np.array(texts_of(table.iloc[:, roles.label]), str) if labelled else None
    points = to_points(values, may_be_missing, list(map(names.title, roles.features)))
    return _with_plain_labels(Rows(points, columns, labels, None, table, roles, choice))


def refuse_a_total(table: pd.DataFrame, values: np.ndarray, earlier: np.ndarray | None = None) -> None:
    """A text file's last row that is the sum of the others, and is far from them, was added by a spreadsheet.

    ``earlier`` holds the sums of any rows before these.
    """
    if len(values) <= _LEAST_ROWS_OF_A_TOTAL or not table.attrs.get("runs_to_the_end"):
        return
    present = ~np.isnan(values[-1])
    last = values[-1, present]
    sums = np.nansum(values[:-1], 0) + (0 if earlier is None else earlier)
    if not np.allclose(sums[present], last, rtol=1e-4, atol=0):
        return
    if (np.abs(last) > 3 * np.abs(np.nan_to_num(values[:-1, present]))).all(0).any():
        line = table.index[-1]
        raise ValueError(
            "its last row is the total of the others, and no measurement; remove it, "
            f"or skip it with --use-lines 1-{line - 1}, or keep it with 1-{line}"
        )


def _with_plain_labels(rows: Rows) -> Rows:
    if rows.labels is None:
        return rows
    return rows._replace(labels=plain_labels(tidy_labels(rows.labels, len(rows.points))))


def _array_rows(given: Any, choice: ColumnChoice, labelled: bool, keys: Sequence[str]) -> Rows:
    if is_anndata(given):
        rows = _anndata_rows(given, None, keys, choice, labelled)
    elif not is_file(given):
        array = given.detach().cpu().float().numpy() if isinstance(given, Tensor) else np.asarray(given)
        names = getattr(given, "columns", None)  # another library's frame
        rows = Rows(to_points(array), None if names is None else list(map(str, names)))
    elif (path := split_key(given))[0].suffix.lower() == ".h5ad":
        with opened_cells(path[0]) as cells:
            rows = _anndata_rows(cells, path[1], keys, choice, labelled)
    else:
        rows = _binary_rows(*path, choice, labelled)
    return _with_plain_labels(_chosen(rows, choice))


def _anndata_rows(cells: Any, key: str | None, keys: Sequence[str], choice: ColumnChoice, labelled: bool) -> Rows:
    table = read_table(cells.obs) if cells.obs.size else None
    labels = None
    if labelled:
        if table is None or (index := Names(table.columns).find(str(choice.label))) is None:
            raise ValueError(f"its labels are not known; name a column of obs with --label, one of {list(cells.obs)}")
        labels = np.array(texts_of(table.iloc[:, index]), str)
    array, names, name = matrix_of(cells, key, keys)
    return Rows(to_points(array), names, labels, name, table)


def _binary_rows(path: Path, key: str | None, choice: ColumnChoice, labelled: bool) -> Rows:
    arrays = read_arrays(path)
    labels = None
    if labelled:
        name = next((name for name in (str(choice.label).lower(), *_LABEL_ARRAYS) if name in arrays), None)
        if name is None:
            among = f" among {', '.join(arrays)}" if len(arrays) > 1 else ""
            raise ValueError(f"it has no array named 'labels'{among}; save the labels under that name, or give --label")
        labels = arrays.pop(name)
    points = to_points(arrays.pop(key := choose_points(arrays, key, path)))
    vectors = {
        name: array.ravel().astype(str) if array.dtype.kind == "S" else array.ravel()
        for name, array in arrays.items()
        if array.shape in ((len(points),), (len(points), 1))
    }
    return Rows(points, None, labels, key, read_table(pd.DataFrame(vectors)) if vectors else None)


def _chosen(rows: Rows, choice: ColumnChoice) -> Rows:
    """Names choose nothing among unnamed columns: such a file is taken to hold just the features."""
    beside = Names([] if rows.table is None else rows.table.columns)
    chosen = listed(choice.columns, rows.columns or [])
    ignored = [name for name in listed(choice.ignore, rows.columns or []) if beside.find(name, False) is None]
    if not (chosen or ignored) or (rows.columns is None and not all(map(str.isdecimal, [*chosen, *ignored]))):
        return rows._replace(columns=meaningful(rows.columns))
    names = Names(rows.columns or [""] * rows.points[0].numel())
    left_out = set(names.require("--ignore", ignored))
    indices = [
        index for index in names.require("--columns", chosen) or range(len(names.names)) if index not in left_out
    ]
    return rows._replace(
        points=rows.points.flatten(1)[:, indices], columns=meaningful([names.names[index] for index in indices])
    )


def aligned(rows: Rows, title: str, like: Rows, like_title: str) -> Rows:
    """``rows`` with its columns in the order of ``like``. The titles name the two in errors."""
    if not (rows.columns and like.columns) or rows.columns == like.columns:
        if rows.points.shape[1:].numel() != like.points.shape[1:].numel():
            raise ValueError(
                f"{like_title} has {like.points.shape[1:].numel()} features and {title} has {rows.points[0].numel()}; "
                "both need the same number of features"
            )
        return rows._replace(columns=like.columns)
    key = folded if len(set(map(folded, rows.columns))) == len(rows.columns) else str
    indices = {key(name): index for index, name in enumerate(rows.columns)}
    wanted = set(map(key, like.columns))
    if wanted != set(indices) or not len(wanted) == len(rows.columns) == len(like.columns):
        only = {
            like_title: [name for name in like.columns if key(name) not in indices],
            title: [name for name in rows.columns if key(name) not in wanted],
        }
        detail = ", and ".join(f"only {who} has {shortened(names)}" for who, names in only.items() if names)
        raise ValueError(
            f"the columns do not match: {detail or 'names are repeated'}. Rename them, or choose with --columns or "
            "--ignore"
        )
    order = [indices[key(name)] for name in like.columns]
    roles = rows.roles and rows.roles._replace(features=[rows.roles.features[index] for index in order])
    return rows._replace(points=rows.points[:, torch.tensor(order)], columns=like.columns, roles=roles)
