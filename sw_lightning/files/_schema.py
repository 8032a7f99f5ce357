"""What a model knows of its columns."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._checks import as_points, as_tensor
from sw_lightning._paths import naming, split_key
from sw_lightning.files._anndata import is_anndata, result_key
from sw_lightning.files._annotations import Cells, annotation_places, as_cells, classes_of, encoded, read_annotations
from sw_lightning.files._columns import ColumnChoice, assign_roles, listed, place_of, shortened
from sw_lightning.files._frames import FrameTable, is_frame
from sw_lightning.files._points import Rows, aligned, described, meaningful, read_matched, read_rows, warn_of_position
from sw_lightning.files._tables import Table, is_table, open_table


@dataclass(frozen=True)
class Schema:
    """The features that a model takes. It turns a table into rows in that order, and rows back into a table.

    Attributes:
        dim: The number of features, d.
        columns: Their names, or None if they have none and are known by position.
        kept: The columns in which matched rows are alike, each with its classes, or with None if it is a number.
        batch: The column that names a row's batch, for a harmoniser.
        batches: The batches that it knows.
        key: The matrix of an AnnData that holds the features.
    """

    dim: int
    columns: list[str] | None = None
    kept: dict[str, list[str] | None] = field(default_factory=dict)
    batch: str | None = None
    batches: list[str] = field(default_factory=list)
    key: str | None = None

    @property
    def levels(self) -> list[int]:
        """The number of classes of each kept column, or 0 for a number."""
        return [len(classes or ()) for classes in self.kept.values()]

    def rows(self, given: Any, choice: ColumnChoice | None = None) -> Tensor:
        """The features of a DataFrame or a file, shape (n, d). Arrays and tensors have no names, and stay as they are.

        Args:
            given: A DataFrame's or a file's columns are found by name, in any order and letter case. A DataFrame that
                has none of the names is read by position, with a warning.
            choice: For a table whose features cannot be found by name.

        Raises:
            ValueError: If a feature is missing, or one of its cells is not a finite number.
        """
        if isinstance(given, str | os.PathLike) or is_anndata(given):
            like = Rows(torch.empty(0, self.dim), self.columns)
            return aligned(self._read(given, choice), described(given), like, "the model").points
        if not is_frame(given):
            return as_tensor(given)
        try:
            places = self.places(table := FrameTable(given), choice)
            values = torch.from_numpy(table.values(next(table.chunks()), places))
        except ValueError as error:
            raise ValueError(f"cannot use the DataFrame: {error}") from error
        return values.float() if all(given.dtypes.iloc[place] == np.float32 for place in places) else values

    def _read(self, given: Any, choice: ColumnChoice | None) -> Rows:
        if is_anndata(given) or not is_table(path := split_key(given)[0]):
            return read_rows(given, choice, key=self.key)
        choice = choice or ColumnChoice()
        with naming(path):
            places = self.places(table := open_table(path, choice.encoding, choice.header), choice)
            return Rows(torch.from_numpy(np.concatenate([table.values(chunk, places) for chunk in table.chunks()])))

    def context(self, given: Any) -> Tensor | None:
        """The kept columns of a DataFrame, an AnnData or a file, as for ``encoded``. None if it has none of them."""
        cells = read_annotations(given, list(self.kept))
        return self.encoded(cells, len(next(iter(cells.values())))) if cells else None

    def encoded(self, cells: Cells, count: int) -> Tensor:
        """Shape (count, k): a number, or a class's place. A gap, a new class and a column that is not there are NaN."""
        gaps = torch.full((count,), torch.nan)
        columns = [encoded(cells[name], classes) if name in cells else gaps for name, classes in self.kept.items()]
        return torch.stack(columns, dim=1) if columns else torch.empty(count, 0)

    def batch_cells(self, given: Any, batch: Iterable[object] | None = None) -> Sequence[str]:
        """Each row's batch as text: ``batch`` itself, or else the column of ``given``."""
        if batch is not None:
            return as_cells(batch)
        if not (cells := read_annotations(given, listed(self.batch))):
            raise ValueError(
                f"the rows' batches are not known; give {f'them a column {self.batch}' if self.batch else 'batch='}"
            )
        return cells[str(self.batch)]

    def numbered_batches(self, cells: Sequence[str], count: int, role: str = "a row") -> Tensor:
        """The place in ``batches`` of each of ``count`` rows. ``role`` says in errors who named them."""
        if len(cells) != count:
            raise ValueError(f"there are {count:,} rows and {len(cells):,} batches' names; give one for each row")
        numbers = encoded(cells, self.batches)
        if new := classes_of(cell for cell, gap in zip(cells, numbers.isnan().tolist(), strict=True) if gap):
            fix = "; add it with harmonize --extend, or with partial_fit" * (role == "a row")
            raise ValueError(
                f"{role} names the batch {shortened(new)}, and only {shortened(self.batches)} are known{fix}"
            )
        if numbers.isnan().any():
            raise ValueError(f"{int(numbers.isnan().sum()):,} row(s) have no batch; fill it in, or remove them")
        return numbers.long()

    def restore(self, rows: Tensor, like: Any, choice: ColumnChoice | None = None) -> Any:
        """``rows`` (n, d) in the form of ``like``, which they were made from.

        A DataFrame keeps its index, its order and its other columns. An AnnData gets them in ``obsm``, under
        its matrix's name with "_sw" added. A tensor keeps its shape and device, and anything else becomes an array.
        Floats keep their type.
        """
        if isinstance(like, Tensor):
            return rows.to(like.device, like.dtype if like.is_floating_point() else rows.dtype).reshape(like.shape)
        values = rows.float().numpy(force=True) if rows.itemsize < 4 else rows.numpy(force=True)
        if isinstance(like, str | os.PathLike):
            return values
        if is_anndata(like):
            like.obsm[result_key(self.key)] = values
            return like
        if not is_frame(like):
            like = np.asarray(like)
            return values.astype(like.dtype if like.dtype.kind == "f" else values.dtype).reshape(like.shape)
        frame = like.copy()
        for place, column in zip(self.places(FrameTable(like), choice, warn=False), values.T, strict=True):
            frame.isetitem(place, column.astype(np.float32 if like.dtypes.iloc[place] == np.float32 else float))
        return frame

    def places(self, table: Table, choice: ColumnChoice | None = None, warn: bool = True) -> list[int]:
        """Where each feature is in an open table, counted from 0."""
        named = table.has_header and meaningful([name for name in table.names if name]) is not None
        if self.columns and named and (choice is None or choice.columns is None):
            found = {name: place_of(name, table.names, by_number=False) for name in self.columns}
            if not (missing := [name for name, place in found.items() if place is None]):
                return [place for place in found.values() if place is not None]
            if len(missing) < len(found) or not isinstance(table, FrameTable):
                raise ValueError(
                    f"it lacks the model's columns {shortened(missing)}, and has {shortened(table.names)}; rename "
                    "them, or give its own in the model's order with --columns"
                )
            if warn:
                warn_of_position(table.names, self.columns)
        if (
            isinstance(table, FrameTable)
            and len(table.names) == self.dim
            and not (choice and (choice.columns or choice.ignore or choice.label))
        ):
            return list(range(self.dim))
        choice, aside = choice or ColumnChoice(), annotation_places(table, [*self.kept, *listed(self.batch)])
        places = assign_roles(
            table, replace(choice, ignore=[*listed(choice.ignore, table.names), *aside]), False
        ).features
        if len(places) != self.dim:
            raise ValueError(
                f"it has the {len(places)} features {shortened(list(map(table.title, places)))}, "
                f"and the model takes {self.dim}; choose with --columns or --ignore"
            )
        return places


def matched_clouds(**given: Any) -> tuple[Schema, Sequence[Tensor]]:
    """Clouds in memory as rows (n, d) with the same columns, and their ``Schema``. The keywords name them in errors.

    DataFrames are read as their files would be. Arrays and tensors keep their precision and their device.
    """
    frames = {name: one for name, one in given.items() if is_frame(one)}
    read = dict(zip(frames, read_matched(list(frames.values()), dtype=np.float64), strict=True)) if frames else {}
    clouds = [read[name].points if name in read else as_points(name, one) for name, one in given.items()]
    return Schema(clouds[0].shape[1], next((rows.columns for rows in read.values()), None)), clouds
