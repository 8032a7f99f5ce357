"""What a model knows of its columns."""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import as_points, as_tensor
from sw_lightning._common.paths import naming, split_key
from sw_lightning._gaps import Profile, filled
from sw_lightning.files._anndata import is_anndata, result_key
from sw_lightning.files._annotations import Cells, annotation_places, as_cells, classes_of, encoded, read_annotations
from sw_lightning.files._columns import ColumnChoice, assign_roles, listed, place_of, shortened
from sw_lightning.files._frames import FrameTable, is_frame
from sw_lightning.files._matching import aligned, described, read_matched, warn_of_position
from sw_lightning.files._opening import opened
from sw_lightning.files._points import Rows, meaningful, read_rows, with_codes_as_gaps
from sw_lightning.files._tables import Table, is_table
from sw_lightning.files._whole_rows import whole_rows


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
        kinds: The kind of each feature, as ``ColumnChoice`` lists them. It is empty for a model of version 0.2.
        other_kinds: The kinds of a table's other columns, by name.
        missing: The codes that stand for a gap, as for ``ColumnChoice``.
        limits: Each feature's least output, its greatest, and its steps to the unit or 0 for any, shape (3, d).
        ranges: The least and the greatest input that training saw, shape (2, d).
        profiles: What fills a row's gaps while it is moved: one for the source, or one for each batch and one for all.
        completion: What draws the other columns and the gaps of a generator's table.
    """

    dim: int
    columns: list[str] | None = None
    kept: dict[str, list[str] | None] = field(default_factory=dict)
    batch: str | None = None
    batches: list[str] = field(default_factory=list)
    key: str | None = None
    kinds: list[str] = field(default_factory=list)
    other_kinds: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    limits: Tensor | None = field(default=None, repr=False, compare=False)
    ranges: Tensor | None = field(default=None, repr=False, compare=False)
    profiles: list[Profile] = field(default_factory=list, repr=False, compare=False)
    completion: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    @property
    def names(self) -> list[str]:
        """``columns``, or else the features' numbers, counted from 1."""
        return self.columns or [str(place + 1) for place in range(self.dim)]

    @property
    def all_kinds(self) -> dict[str, str]:
        """The kind of every named column."""
        return dict(zip(self.columns or [], self.kinds, strict=False)) | self.other_kinds

    @property
    def levels(self) -> list[int]:
        """The number of classes of each kept column, or 0 for a number."""
        return [len(classes or ()) for classes in self.kept.values()]

    def rows(self, given: Any, choice: ColumnChoice | None = None) -> Tensor:
        """The features of a DataFrame or a file, shape (n, d). Arrays and tensors have no names, and stay as they are.

        A table's gaps are NaN, if the model has ``profiles``.

        Args:
            given: A DataFrame's or a file's columns are found by name, in any order and letter case. A DataFrame that
                has none of the names is read by position, with a warning.
            choice: For a table whose features cannot be found by name.

        Raises:
            ValueError: If a feature is missing, or one of its cells is neither a finite number nor a gap.
        """
        if isinstance(given, str | os.PathLike) or is_anndata(given):
            like = Rows(torch.empty(0, self.dim), self.columns)
            return aligned(self._read(given, self.reading(choice)), described(given), like, "the model").points
        if not is_frame(given):
            return as_tensor(given)
        try:
            return self._of_table(given, self.reading(choice))
        except ValueError as error:
            raise ValueError(f"cannot use the DataFrame: {error}") from error

    def reading(self, choice: ColumnChoice | None) -> ColumnChoice:
        """``choice`` with the codes for a gap that the model was trained with."""
        return (choice or ColumnChoice()).also_missing(self.missing)

    def _read(self, given: Any, choice: ColumnChoice) -> Rows:
        if is_anndata(given) or not is_table(path := split_key(given)[0]):
            return read_rows(given, choice, key=self.key)
        with naming(path):
            return Rows(self._of_table(path, choice))

    def _of_table(self, given: Any, choice: ColumnChoice) -> Tensor:
        table = opened(given, choice)
        assert table is not None
        places = self.places(table, choice)
        parts = [table.values(chunk, places, bool(self.profiles)) for chunk in table.chunks()]
        values = torch.from_numpy(np.concatenate(parts))
        return values.float() if isinstance(table, FrameTable) and table.holds_float32(places) else values

    def new_rows(self, given: Any, choice: ColumnChoice | None = None) -> Tensor:
        """``rows`` as floats (n, d), which are finite but for a table's gaps and the codes for a gap."""
        rows = self.rows(given, choice)
        rows = rows.flatten(1) if is_frame(given) or isinstance(given, str | os.PathLike) else as_points("rows", rows)
        return with_codes_as_gaps(rows, self.columns, self.reading(choice))

    def across_gaps(self, rows: Tensor, move: Callable[[Tensor], Tensor], profile: int = 0) -> Tensor:
        """``move`` of ``rows`` (n, d), whose gaps are filled for it and are gaps again afterwards."""
        if not (self.profiles and rows.shape[1:] == (self.dim,) and (gaps := rows.isnan()).any()):
            return move(rows)
        return move(filled(rows, self.profiles[profile])).masked_fill(gaps, torch.nan)

    def table(self, features: Tensor, rng: np.random.Generator) -> Any:
        """A DataFrame of whole rows from generated ``features`` (n, d), with the other columns and the gaps drawn."""
        if self.completion is None or self.limits is None:
            raise ValueError("this generator was not trained on a table, so it has only its features")
        return whole_rows(self.completion, self.kinds, self.limits[2].cpu(), features.cpu().float(), rng)

    def context(self, given: Any, choice: ColumnChoice | None = None) -> Tensor | None:
        """The kept columns of a DataFrame, an AnnData or a file, as for ``encoded``. None if it has none of them."""
        cells = read_annotations(given, list(self.kept), self.reading(choice))
        return self.encoded(cells, len(next(iter(cells.values())))) if cells else None

    def encoded(self, cells: Cells, count: int) -> Tensor:
        """Shape (count, k): a number, or a class's place. A gap, a new class and a column that is not there are NaN."""
        gaps = torch.full((count,), torch.nan)
        columns = [encoded(cells[name], classes) if name in cells else gaps for name, classes in self.kept.items()]
        return torch.stack(columns, dim=1) if columns else torch.empty(count, 0)

    def batch_cells(
        self, given: Any, batch: Iterable[object] | None = None, choice: ColumnChoice | None = None
    ) -> Sequence[str]:
        """Each row's batch as text: ``batch`` itself, or else the column of ``given``."""
        if batch is not None:
            return as_cells(batch)
        if not (cells := read_annotations(given, listed(self.batch), choice)):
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
        Floats keep their type, whole numbers stay integers, and a gap stays as it was written.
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
        table = FrameTable(like)
        return table.with_features(self.places(table, choice, warn=False), values, self.kinds or ["real"] * self.dim)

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
            and not (choice and (choice.columns or choice.ignore or choice.label or choice.kinds))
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
