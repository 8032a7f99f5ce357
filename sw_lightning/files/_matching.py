"""Several clouds, with their columns matched."""

import os
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import numpy as np

from sw_lightning._common.paths import naming, split_key
from sw_lightning.files._anndata import is_anndata
from sw_lightning.files._columns import ColumnChoice, listed, place_of, shortened
from sw_lightning.files._frames import is_frame
from sw_lightning.files._numbers import folded
from sw_lightning.files._opening import check_named_columns, opened
from sw_lightning.files._points import Points, Rows, Sheet, Use, read_sheet


def read_matched(
    given: Sequence[Points], choice: ColumnChoice | None = None, *, labelled: bool = False, dtype: type = np.float32
) -> list[Rows]:
    """Read several clouds, with all columns in the first one's order: by name, or by position where there are no names.

    A column in ``choice.ignore`` need be in only one of the files. DataFrames that share no name are matched by
    position, with a warning. The other arguments are as for ``read_rows``.

    Raises:
        ValueError: If the names or the numbers of columns differ.
    """
    return [sheet.rows for sheet in read_sheets(given, choice, "points", labelled, dtype)]


def read_sheets(
    given: Sequence[Points], choice: ColumnChoice | None, use: Use, labelled: bool = False, dtype: type = np.float32
) -> list[Sheet]:
    """``read_matched``, with the tables that the rows came from. ``use`` is as for ``read_sheet``."""
    roles, choices = _roles(given), [None] * len(given) if choice is None else _choice_for_each(given, choice)
    sheets = [
        read_sheet(one, own, labelled, role, dtype, use=use)
        for one, own, role in zip(given, choices, roles, strict=True)
    ]
    check_named_columns(choice or ColumnChoice(), list(map(names_in, sheets)))
    first = next((index for index, sheet in enumerate(sheets) if sheet.rows.columns), 0)
    like, matched = sheets[first].rows, []
    for one, sheet, role in zip(given, sheets, roles, strict=True):
        rows, own, wanted = sheet.rows, sheet.rows.columns or [], like.columns or []
        if is_frame(one) and len(own) == len(wanted) > 0 and set(map(folded, own)).isdisjoint(map(folded, wanted)):
            warn_of_position(own, wanted)
            rows = rows._replace(columns=None)
        matched.append(sheet._replace(rows=aligned(rows, role, like, roles[first])))
    return matched


def names_in(sheet: Sheet) -> list[str]:
    return sheet.table.names if sheet.table else sheet.rows.columns or [""] * sheet.rows.points[0].numel()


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
        with naming(split_key(one)[0]) if isinstance(one, str | os.PathLike) else nullcontext():
            if table := opened(one, choice):
                tables[index] = table.names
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
