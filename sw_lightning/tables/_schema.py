"""What an estimator knows of its columns."""

import logging
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.checks import as_points
from sw_lightning._common.names import Names, is_frame, meaningful, shortened
from sw_lightning._common.settings import ColumnChoice, as_settings, listed
from sw_lightning.files import (
    Rows,
    aligned,
    assign_roles,
    blaming,
    described,
    is_anndata,
    is_file,
    open_table,
    read_matched,
    table_values,
)
from sw_lightning.tables._classes import annotations, as_cells, classes_of, encoded
from sw_lightning.tables._imputer import Imputer, filled
from sw_lightning.tables._kinds import (
    feature_kinds,
    feature_names,
    infers_kinds,
    kinds_as_text,
    limits_of,
    other_kinds,
)
from sw_lightning.tables._reading import LONG_CODES, ranges_of, stated_features, with_codes_as_nan, without_codes
from sw_lightning.tables._sampler import whole_rows
from sw_lightning.tables._writing import with_features

# Past this, float32 makes a whole number of most values.
_LARGEST_WHOLE = 2**18


class Encoded(NamedTuple):
    """Rows as a model takes them.

    Attributes:
        points: The features, shape (n, d), with NaN for a missing value.
        annotations: Those of the covariates and the batch's column that the rows have, as text.
        indices: Where the features are in the table, if the rows came from one.
    """

    points: Tensor
    annotations: pd.DataFrame
    indices: Sequence[int] = ()


def changed(moved: Tensor, encoded: Encoded) -> np.ndarray:
    """``moved`` (n, d), with NaN where it is as it was. Such a cell is not written anew, and keeps its spelling."""
    return np.where(moved == encoded.points, np.nan, moved.numpy())


@dataclass(frozen=True)
class Schema:
    """The features that a model takes. It turns a table into rows in that order, and rows back into a table.

    Attributes:
        dim: The number of features, d.
        columns: Their names, or None if they have none and are known by position.
        covariates: The columns in which matched rows are alike, each with its classes, or with None for a number.
        batch: The column that names a row's batch, for a harmoniser.
        batches: The batches that it knows.
        key: The matrix of an AnnData that holds the features.
        kinds: The kind of each feature, as ``ColumnChoice`` lists them. If it is empty, all are real.
        other_kinds: The kinds of a generated table's other columns, by name.
        missing: The codes for a missing value, as for ``ColumnChoice``.
        limits: Each feature's least output, its greatest, and its steps to the unit or 0 for any, shape (3, d).
        ranges: The least and the greatest input that training saw, shape (2, d).
        pinned: For a harmoniser, the floor and the ceiling of each feature, or infinity, shape (2, d). A value that is
            at one stays there, and none passes it.
        imputers: What fills a row's missing values while it moves: the source's, or each batch's and then a pooled one.
        category_sampler: What draws the other columns and the missing values of a generator's table.
    """

    dim: int
    columns: list[str] | None = None
    covariates: dict[str, list[str] | None] = field(default_factory=dict)
    batch: str | None = None
    batches: list[str] = field(default_factory=list)
    key: str | None = None
    kinds: list[str] = field(default_factory=list)
    other_kinds: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    limits: Tensor | None = field(default=None, repr=False, compare=False)
    ranges: Tensor | None = field(default=None, repr=False, compare=False)
    pinned: Tensor | None = field(default=None, repr=False, compare=False)
    imputers: list[Imputer] = field(default_factory=list, repr=False, compare=False)
    category_sampler: dict[str, Any] | None = field(default=None, repr=False, compare=False)

    @classmethod
    def fit(cls, inputs: Rows | None, outputs: Rows, choice: ColumnChoice) -> Self:
        """For a map from ``inputs`` to rows like ``outputs``.

        A generator has none, and keeps to the observed bounds.
        """
        first = inputs or outputs
        points = outputs.points.flatten(1)
        kinds = feature_kinds(outputs, choice)
        titles = Names([] if first.table is None else first.table.columns)
        others = {titles.title(index): kind for index, kind in other_kinds(first, choice).items() if inputs is None}
        if (is_inferred := outputs.roles is not None and infers_kinds(choice)) and inputs is None:
            shown = dict(zip(feature_names(outputs), kinds, strict=True)) | others
            logging.getLogger("sw_lightning").info(kinds_as_text(shown))
        return cls(
            points.shape[1],
            first.columns,
            key=first.key,
            kinds=kinds,
            other_kinds=others,
            missing=as_settings((first.choice or choice).missing),
            limits=limits_of(points, kinds, observed=inputs is None and is_inferred),
            ranges=None if inputs is None else ranges_of(inputs.points.flatten(1)),
        )

    @property
    def names(self) -> list[str]:
        """``columns``, or else the features' numbers, counted from 1."""
        return self.columns or [str(index + 1) for index in range(self.dim)]

    @property
    def all_kinds(self) -> dict[str, str]:
        """The kind of every named column."""
        return dict(zip(self.columns or [], self.kinds, strict=False)) | self.other_kinds

    @property
    def levels(self) -> list[int]:
        """The number of classes of each covariate, or 0 for a number."""
        return [len(classes or ()) for classes in self.covariates.values()]

    def encode(self, rows: Any, choice: ColumnChoice | None = None) -> Encoded:
        """The features of a DataFrame, an AnnData, a file or an array.

        Args:
            rows: Named columns are found by name, in any order and letter case. Others go by their position.
            choice: For a table whose features cannot be found by name, or that has more codes for a missing value.

        Raises:
            ValueError: If a feature is not there, or one of its cells is neither a finite number nor missing.
        """
        choice = choice or ColumnChoice()
        choice = replace(choice, missing=[*self.missing, *as_settings(choice.missing)])
        aside = [*self.covariates, *listed(self.batch)]
        if (table := open_table(rows, choice, "the DataFrame", aside)) is not None:
            with blaming(rows, "the DataFrame"):
                return self.encode_table(table, choice)
        if is_file(rows) or is_anndata(rows):
            (read,) = read_matched([rows], choice, roles=["the AnnData"], keys=listed(self.key))
            read = aligned(read, described(rows), Rows(torch.empty(0, self.dim), self.columns), "the model")
        else:
            rows = rows.toarray() if hasattr(rows, "toarray") else rows
            is_boxed = isinstance(rows, np.ndarray) and rows.dtype == object
            read = Rows(as_points("rows", rows.astype(float) if is_boxed else rows))
        return Encoded(with_codes_as_nan(read.points.flatten(1), self.columns, choice), annotations(read.table, aside))

    def encode_table(self, table: pd.DataFrame, choice: ColumnChoice, indices: Sequence[int] = ()) -> Encoded:
        """``encode`` for what ``read_table`` gives. ``indices`` are those that an earlier part of the table had."""
        table = without_codes(table, choice)
        indices = indices or self._indices(table, choice)
        values = table_values(table, indices, may_be_missing=bool(self.imputers))
        if self.imputers and self.ranges is not None and self.kinds:
            # New rows may bring a code for a missing value that the training rows had no need of.
            low, high = self.ranges.cpu().numpy()
            values[np.isin(values, LONG_CODES) & ((values < 2 * low - high) | (values > 2 * high - low))] = np.nan
        return Encoded(torch.from_numpy(values), annotations(table, [*self.covariates, *listed(self.batch)]), indices)

    def _indices(self, table: pd.DataFrame, choice: ColumnChoice) -> list[int]:
        names = Names(table.columns)
        is_named = any(names.names) and meaningful([name for name in names.names if name]) is not None
        if self.columns and is_named and choice.columns is None:
            return names.of_model(self.columns)
        is_plain = table.index.name == "row" and not (choice.columns or choice.ignore or choice.label or choice.kinds)
        if is_plain and len(names.names) == self.dim:
            return list(range(self.dim))
        aside = annotations(table[:1], [*self.covariates, *listed(self.batch)])
        choice = replace(choice, ignore=[*listed(choice.ignore, names.names), *aside])
        indices = assign_roles(table, choice, stated=stated_features(table, choice) or None).features
        if len(indices) != self.dim:
            raise ValueError(
                f"it has the {len(indices)} features {shortened(list(map(names.title, indices)))}, "
                f"and the model takes {self.dim}; choose with --columns or --ignore"
            )
        return indices

    def decode(self, moved: Tensor, encoded: Encoded, like: Any) -> Any:
        """``moved`` rows (n, d) in the form of ``like``, which ``encoded`` was made from.

        A DataFrame keeps its index, its order and its other columns. An AnnData gets them in ``obsm``, under
        its matrix's name with "_sw" added. A tensor keeps its shape and device, and anything else becomes an array.
        Floats keep their type, whole numbers stay integers, and a missing value stays as it was written.
        """
        if isinstance(like, Tensor):
            return moved.to(like.device, like.dtype if like.is_floating_point() else moved.dtype).reshape(like.shape)
        values = (moved.float() if moved.itemsize < 4 else moved).numpy(force=True)
        if is_frame(like):
            values = changed(moved, encoded) if "separator" in like.attrs else values
            return with_features(like, encoded.indices, values, self.kinds or ["real"] * self.dim)
        if is_file(like):
            return values
        if is_anndata(like):
            like.obsm[f"{self.key or 'X'}_sw"] = values
            return like
        like = np.asarray(like)
        return values.astype(like.dtype if like.dtype.kind == "f" else values.dtype).reshape(like.shape)

    def moved(self, rows: Tensor, move: Callable[[Tensor], Tensor], imputer: int = 0) -> Tensor:
        """``move``, which works in float32, of ``rows`` (n, d). Missing values are filled for it, and are NaN after it.

        The change is added to float64 rows, so that they keep their precision. A whole number stays exact.
        """
        absent = rows.isnan()
        single = rows.float()
        has_missing = self.imputers and rows.shape[1:] == (self.dim,) and absent.any()
        moved = (
            move(filled(single, self.imputers[imputer])).masked_fill(absent, torch.nan) if has_missing else move(single)
        )
        if rows.dtype != torch.float64:
            return moved
        is_exact = (moved % 1 == 0) & (moved.abs() < _LARGEST_WHOLE) & (moved != single)
        return torch.where(is_exact, moved.double(), rows + (moved.double() - single.double()))

    def changes(self, before: Tensor, after: Tensor) -> tuple[dict[str, float], str]:
        """Each feature's mean absolute change between these rows (n, d), and a sentence with the largest first."""
        sizes = (after - before).abs().nanmean(0)
        order = (sizes / (before - before.nanmean(0)).abs().nanmean(0)).nan_to_num().argsort(descending=True)
        changes = {self.names[at]: sizes[at].nan_to_num().item() for at in order.tolist()}
        shown = shortened([f"{name} {size:.3g}" for name, size in changes.items()], 30 if self.columns else 5)
        return changes, f"The mean change of each column, in its own units: {shown}."

    def whole_rows(self, features: Tensor, generator: torch.Generator) -> pd.DataFrame:
        """A table of generated ``features`` (n, d), with its other columns and its missing values drawn."""
        assert self.category_sampler is not None and self.limits is not None
        # The generator's state gives the seed, so that its stream stays that of the features.
        rng = np.random.default_rng(zlib.crc32(generator.get_state().numpy().data))
        return whole_rows(self.category_sampler, self.kinds, self.limits[2].cpu(), features.cpu().float(), rng)

    def context(self, cells: pd.DataFrame, count: int) -> Tensor:
        """The covariates, shape (count, k): a number, or a class's index. What is missing or new is NaN."""
        if absent := [name for name in self.covariates if name not in cells]:
            logging.getLogger("sw_lightning").warning(
                f"The rows lack the kept columns {shortened(absent)}, which are predicted."
            )
        columns = [
            encoded(cells[name], classes) if name in cells else torch.full((count,), torch.nan)
            for name, classes in self.covariates.items()
        ]
        return torch.stack(columns, dim=1) if columns else torch.empty(count, 0)

    def batch_cells(self, cells: pd.DataFrame, batch: Iterable[object] | None = None) -> list[str]:
        """Each row's batch as text: ``batch`` itself, or else its column among ``cells``."""
        if batch is not None:
            return as_cells(batch)
        if self.batch not in cells:
            fix = f"them a column {self.batch}" if self.batch else "batch="
            raise ValueError(f"the rows' batches are not known; give {fix}")
        return cells[self.batch].tolist()

    def batch_numbers(self, cells: Sequence[str], count: int, role: str = "a row") -> Tensor:
        """The index in ``batches`` of each of ``count`` rows. ``role`` says in errors who named them."""
        if len(cells) != count:
            raise ValueError(f"there are {count:,} rows and {len(cells):,} batches' names; give one for each row")
        numbers = encoded(cells, self.batches)
        if new := classes_of(cell for cell, unknown in zip(cells, numbers.isnan().tolist(), strict=True) if unknown):
            fix = "; add it with harmonize --extend, or with partial_fit" if role == "a row" else ""
            raise ValueError(
                f"{role} names the batch {shortened(new)}, and only {shortened(self.batches)} are known{fix}"
            )
        if numbers.isnan().any():
            raise ValueError(f"{int(numbers.isnan().sum()):,} row(s) have no batch; fill it in, or remove them")
        return numbers.long()
