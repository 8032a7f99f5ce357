"""The one reader of users' points."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.paths import FileName, naming, split_key
from sw_lightning.files._anndata import is_anndata, matrix_of, opened_cells
from sw_lightning.files._annotations import read_annotations
from sw_lightning.files._arrays import choose_points, read_arrays, to_points
from sw_lightning.files._columns import ColumnChoice, Roles, assign_roles, listed, places_of, shortened
from sw_lightning.files._doubts import refuse_a_total, warn_of_codes
from sw_lightning.files._labels import plain_labels, tidy_labels
from sw_lightning.files._numbers import number_in
from sw_lightning.files._opening import codes_by_place, opened
from sw_lightning.files._tables import Table

Points = FileName | Tensor | np.ndarray
"""A file, or an array, a tensor or a DataFrame that is already in memory."""

Use = Literal["points", "features", "all columns"]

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


class Sheet(NamedTuple):
    """``Rows`` and, if they came from a table, that table and what each of its columns is for."""

    rows: Rows
    table: Table | None = None
    roles: Roles | None = None


def read_points(
    name: FileName,
    *,
    flatten: bool = True,
    columns: Sequence[str | int] | None = None,
    ignore: Sequence[str | int] | None = None,
    label: str | int | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    use_lines: Sequence[str] | None = None,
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
    points = read_rows(name, ColumnChoice(columns, ignore, label, encoding, header, use_lines)).points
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
    return read_sheet(given, choice, labelled, role, dtype, key, embedding_first).rows


def read_sheet(
    given: Points,
    choice: ColumnChoice | None = None,
    labelled: bool = False,
    role: str = "the array",
    dtype: type = np.float32,
    key: str | None = None,
    embedding_first: bool = False,
    use: Use = "points",
) -> Sheet:
    """``read_rows``, with the table that they came from. Unless the ``use`` is "points", a table's gaps are NaN."""
    lenient, choice = choice is None, choice or ColumnChoice()
    if isinstance(given, str | os.PathLike):
        path, named = split_key(given)
        with naming(path):
            if table := opened(path, choice):
                return _read_table(table, str(path), choice, labelled, dtype, use)
            if path.suffix.lower() == ".h5ad":
                with opened_cells(path) as cells:
                    rows = _read_cells(cells, named or key, embedding_first, choice, labelled)
            else:
                rows = _with_plain_labels(_read_binary(path, named, choice, labelled))
    else:
        try:
            if table := opened(given, choice):
                return _read_table(table, role, choice, labelled, dtype, use, lenient)
            if is_anndata(given):
                rows = _read_cells(given, key, embedding_first, choice, labelled)
            else:
                array = given.detach().cpu().float().numpy() if isinstance(given, Tensor) else np.asarray(given)
                names = getattr(given, "columns", None)  # another library's frame
                rows = _chosen(Rows(to_points(array), None if names is None else list(map(str, names))), choice)
        except ValueError as error:
            raise ValueError(f"cannot use {role}: {error}") from error
    return Sheet(
        rows._replace(points=with_codes_as_gaps(rows.points, rows.columns, choice)) if use != "points" else rows
    )


def with_codes_as_gaps(points: Tensor, names: Sequence[str] | None, choice: ColumnChoice) -> Tensor:
    """An array's rows, with NaN for the codes that ``choice.missing`` names."""
    if not choice.missing:
        return points
    flat = points.flatten(1).clone()
    for place, codes in codes_by_place(choice, names or [""] * flat.shape[1]).items():
        flat[torch.isin(flat[:, place], flat.new_tensor(list(map(number_in, codes)))), place] = torch.nan
    return flat.view_as(points)


def _with_plain_labels(rows: Rows) -> Rows:
    return (
        rows if rows.labels is None else rows._replace(labels=plain_labels(tidy_labels(rows.labels, len(rows.points))))
    )


def _read_table(
    table: Table, title: str, choice: ColumnChoice, labelled: bool, dtype: type, use: Use, lenient: bool = False
) -> Sheet:
    if (gaps := use != "points") and choice.infers_kinds:
        table.look_past_gaps()
    features, label, left_out, others = roles = assign_roles(table, choice, labelled, lenient, gaps)
    parts, labels, last_line = [], list[str](), None
    if dtype is np.float32 and not labelled and (whole := table.all_values(features)) is not None:
        parts.append(to_points(np.ascontiguousarray(whole, dtype)).numpy())
    for chunk in [] if parts else table.chunks():
        parts.append(to_points(table.values(chunk, features, gaps), dtype, gaps).numpy())
        labels += table.texts(chunk.columns[label]) if labelled and label is not None else []
        last_line = chunk.lines[-1]
    used = sorted([*features, *others]) if use == "all columns" and choice.infers_kinds else features
    left_out = [place for place in left_out if place not in used]
    unused = f"; left out: {shortened(list(map(table.title, left_out)))}" if left_out else ""
    labels_from = "" if label is None else f"; the labels are in {table.title(label)}"
    message = f"{title}: using the columns {shortened(list(map(table.title, used)))}{labels_from}{unused}."
    _log.log(logging.WARNING if left_out and choice == ColumnChoice() else logging.INFO, message)
    by_number = (
        choice.columns is not None
        and not set(listed(choice.columns)) & set(table.names)
        and all(map(str.isdecimal, listed(choice.columns)))
    )
    names = None if by_number else meaningful([table.names[place] for place in features])
    points = torch.from_numpy(np.concatenate(parts))
    table.say_what_was_left_out()
    if table.separator is not None and (table.lines is None or table.lines.stop == sys.maxsize):
        refuse_a_total(points, last_line)
    warn_of_codes(points, list(map(table.title, features)), title)
    return Sheet(_with_plain_labels(Rows(points, names, np.array(labels, str) if labelled else None)), table, roles)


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
