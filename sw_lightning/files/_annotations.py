"""Columns that describe a row, such as its batch or its class, and are no features."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.paths import naming, split_key
from sw_lightning.files._anndata import is_anndata, opened_cells
from sw_lightning.files._arrays import read_arrays
from sw_lightning.files._columns import ColumnChoice, place_of, shortened
from sw_lightning.files._numbers import class_key, number_in
from sw_lightning.files._opening import opened
from sw_lightning.files._tables import Table

Cells = Mapping[str, Sequence[str]]
"""Columns by name, each with one text for each row."""

_MOST_CODES, _MOST_CLASSES = 12, 500


def read_annotations(given: Any, names: Sequence[str], choice: ColumnChoice | None = None) -> dict[str, Sequence[str]]:
    """Those of the columns ``names`` that a table, an AnnData's ``obs`` or an .npz file has, as text."""
    choice = choice or ColumnChoice()
    if not names:
        return {}
    if isinstance(given, Mapping):
        return {name: given[name] for name in names if name in given}
    if is_anndata(given):
        return read_annotations(given.obs, names, choice) if given.obs.size else {}
    if not isinstance(given, str | os.PathLike):
        return _of_table(table, names) if (table := opened(given, choice)) else {}
    with naming(path := split_key(given)[0]):
        if table := opened(path, choice):
            return _of_table(table, names)
        if path.suffix.lower() == ".h5ad":
            with opened_cells(path) as cells:
                return read_annotations(cells, names, choice)
        arrays = {} if path.suffix.lower() == ".npy" else read_arrays(path)
        return {name: as_cells(arrays[name.lower()]) for name in names if name.lower() in arrays}


def required_annotations(
    given: Any, by_flag: Mapping[str, Sequence[str]], choice: ColumnChoice | None
) -> dict[str, Sequence[str]]:
    """``read_annotations`` of the columns that these flags name.

    Raises:
        ValueError: If one is not there.
    """
    found = read_annotations(given, [name for names in by_flag.values() for name in names], choice)
    for flag, names in by_flag.items():
        if missing := [name for name in names if name not in found]:
            what = given if isinstance(given, str | os.PathLike) else f"the {type(given).__name__}"
            raise ValueError(
                f"{flag} names {shortened(missing)}, but {what} has no such column; "
                "name one of a table, or of an AnnData's obs"
            )
    return found


def _of_table(table: Table, names: Sequence[str]) -> dict[str, Sequence[str]]:
    places, found = annotation_places(table, names), dict[str, Any]()
    for chunk in table.chunks() if places else []:
        for name, place in places.items():
            found.setdefault(name, []).extend(table.cells(chunk, place))
    return found


def annotation_places(table: Table, names: Sequence[str]) -> dict[str, int]:
    return {name: place for name in names if (place := place_of(name, table.names)) is not None}


def as_cells(values: Iterable[object]) -> list[str]:
    """One text for each entry of a list, an array, a tensor or a Series."""
    entries = np.asarray(values.cpu() if isinstance(values, Tensor) else values, object).ravel().tolist()
    return ["" if entry is None else entry.decode() if isinstance(entry, bytes) else str(entry) for entry in entries]


def classes_of(cells: Iterable[str]) -> list[str]:
    """Each class in its first spelling, in sorted order."""
    spellings = {class_key(cell): cell.strip() for cell in reversed(dict.fromkeys(cells))}
    return [spellings[key] for key in sorted(spellings) if key]


def kept_kinds(names: Sequence[str], *sides: Cells) -> dict[str, list[str] | None]:
    """For each of these columns, a category's classes over all ``sides``, or None for a number.

    Words are a category, and so are up to 12 different whole numbers.
    """
    return {name: _kind_of(name, [cell for side in sides for cell in dict.fromkeys(side[name])]) for name in names}


def _kind_of(name: str, cells: Iterable[str]) -> list[str] | None:
    classes = classes_of(cells)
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


def encoded(cells: Sequence[str], classes: Sequence[str] | None) -> Tensor:
    """Each cell's place among the ``classes``, or its number if those are None. A gap, or a new class, is NaN."""
    places = {class_key(one): float(place) for place, one in enumerate(classes or [])}
    values = {cell: number_in(cell) if classes is None else places.get(class_key(cell), np.nan) for cell in set(cells)}
    return torch.tensor([values[cell] for cell in cells], dtype=torch.float32).nan_to_num(np.nan, np.nan, np.nan)


def as_classes(name: str, *sides: Sequence[str]) -> tuple[list[str], list[Tensor]]:
    """The names of a column's classes, and each side's places among them. A number is cut into its thirds."""
    classes = classes_of(cell for side in sides for cell in side)
    if not classes or len(classes) > _MOST_CLASSES or kept_kinds([name], {name: classes})[name] is None:
        values = [encoded(side, None) for side in sides]
        cuts = torch.cat(values).nanquantile(torch.tensor([1 / 3, 2 / 3]))
        return ["low", "middle", "high"], [
            torch.bucketize(side, cuts).float().where(~side.isnan(), np.nan) for side in values
        ]
    return classes, [encoded(side, classes) for side in sides]
