"""What a model knows of its columns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._checks import as_points, as_tensor
from sw_lightning.files._columns import ColumnChoice, assign_roles, place_of, shortened
from sw_lightning.files._frames import FrameTable, is_frame
from sw_lightning.files._points import Rows, aligned, meaningful, read_matched, read_rows, warn_of_position
from sw_lightning.files._tables import Table


@dataclass(frozen=True)
class Schema:
    """The features that a model takes. It turns a table into rows in that order, and rows back into a table.

    Attributes:
        dim: The number of features, d.
        columns: Their names, or None if they have none and are known by position.
    """

    dim: int
    columns: list[str] | None = None

    def rows(self, given: Any, choice: ColumnChoice | None = None) -> Tensor:
        """The features of a DataFrame or a file, shape (n, d). Arrays and tensors have no names, and stay as they are.

        Args:
            given: A DataFrame's or a file's columns are found by name, in any order and letter case. A DataFrame that
                has none of the names is read by position, with a warning.
            choice: For a table whose features cannot be found by name.

        Raises:
            ValueError: If a feature is missing, or one of its cells is not a finite number.
        """
        if isinstance(given, str | os.PathLike):
            like = Rows(torch.empty(0, self.dim), self.columns)
            return aligned(read_rows(given, choice), str(given), like, "the model").points.flatten(1)
        if not is_frame(given):
            return as_tensor(given)
        try:
            places = self.places(table := FrameTable(given), choice)
            values = torch.from_numpy(table.values(next(table.chunks()), places))
        except ValueError as error:
            raise ValueError(f"cannot use the DataFrame: {error}") from error
        return values.float() if all(given.dtypes.iloc[place] == np.float32 for place in places) else values

    def restore(self, rows: Tensor, like: Any, choice: ColumnChoice | None = None) -> Any:
        """``rows`` (n, d) in the form of ``like``, which they were made from.

        A DataFrame keeps its index, its order and its other columns. A tensor keeps its shape and device, and anything
        else becomes an array. Floats keep their type.
        """
        if isinstance(like, Tensor):
            return rows.to(like.device, like.dtype if like.is_floating_point() else rows.dtype).reshape(like.shape)
        values = rows.float().numpy(force=True) if rows.itemsize < 4 else rows.numpy(force=True)
        if isinstance(like, str | os.PathLike):
            return values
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
        if isinstance(table, FrameTable) and len(table.names) == self.dim and choice in (None, ColumnChoice()):
            return list(range(self.dim))
        places = assign_roles(table, choice or ColumnChoice(), False).features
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
