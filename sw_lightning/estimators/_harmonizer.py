"""Removing the differences between any number of batches, as an estimator."""

import time
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.checks import check_count, check_share
from sw_lightning._common.names import is_frame
from sw_lightning._common.random import derived_generator
from sw_lightning._common.settings import ColumnChoice, converted, listed
from sw_lightning._runs._run import summary_of
from sw_lightning.estimators._base import Transformer, kind_of
from sw_lightning.files import described, title_of
from sw_lightning.harmonize import (
    HarmonizingMap,
    add_batch,
    batch_report,
    confounded,
    fit_batches,
    floors_and_ceilings,
    without_missing,
)
from sw_lightning.reports import POINTS
from sw_lightning.settings import HarmonizerSettings
from sw_lightning.tables import (
    Schema,
    annotations,
    as_classes,
    classes_of,
    covariate_classes,
    encoded,
    infers_kinds,
    named_to_keep,
    read_clouds,
    required_annotations,
)

_MOST_BATCHES = 500
_LEAST_SPLIT_ROWS = 30


@dataclass(kw_only=True, eq=False, repr=False)
class Harmonizer(HarmonizerSettings, Transformer):
    """Removes the differences between batches, such as labs or days, and leaves those between groups of rows.

    It is the command ``harmonize`` as an object, and its arguments are those of ``HarmonizerSettings``. Groups of rows
    may have different proportions in each batch.

    Attributes:
        module_: After ``fit``, the ``HarmonizingMap``.
        batches_: The batches' names.
        report_: A ``Report`` on the held-out rows.
    """

    recipe = "harmonize"
    picture = "batches.png"
    outputs = (picture, POINTS)

    @property
    def batches_(self) -> list[str]:
        return list(self.schema_.batches)

    def fit(self, rows: Any, y: object = None, batch: Iterable[object] | None = None) -> Self:
        """Fit one map for each batch. It writes no file.

        Args:
            rows: A DataFrame, an AnnData or a file. An array or a tensor, of shape (n, d), needs ``batch``.
            y: Ignored, so that a ``Pipeline`` leaks no outcome into the features.
            batch: Each row's batch, in place of a column.
        """
        started = time.perf_counter()
        check_count("--seed", self.seed, 0)
        check_share("--held-out", self.held_out)
        if self.batch is None and batch is None:
            raise ValueError("the batches are not known; name their column with --batch, or give fit(rows, batch=...)")
        keep = named_to_keep(self.keep)
        choice = converted(self, ColumnChoice)
        keys = listed(self.key) or ["X_pca"]
        (read,) = read_clouds([rows], choice, ["the rows"], keys=keys, aside=[*keep, *listed(self.batch)])
        if self.key is not None and (read.key or "").lower() != self.key.lower() and read.roles is None:
            raise ValueError(f"the rows have no matrix {self.key!r}; check key=")
        needed = {"--batch": listed(self.batch) if batch is None else [], "--keep": keep, "--label": listed(self.label)}
        for flag, names in needed.items():
            required_annotations(read.table, flag, names, title_of(rows, f"the {type(rows).__name__}"))
        cells = annotations(read.table, [name for names in needed.values() for name in names])
        points = read.points.flatten(1)

        schema = replace(Schema.fit(read, read, choice), batch=self.batch)
        batch_cells = schema.batch_cells(cells, batch)
        schema = replace(schema, batches=classes_of(batch_cells))
        if not 2 <= len(schema.batches) <= _MOST_BATCHES:
            raise ValueError(
                f"there are {len(schema.batches):,} batch(es), where 2 to {_MOST_BATCHES} are needed; check --batch"
            )
        numbers = schema.batch_numbers(batch_cells, len(points))
        held = self._held_out(numbers)
        schema = replace(schema, covariates=covariate_classes(keep, cells))
        context = schema.context(cells, len(points))
        reference = None
        if self.reference is not None:
            reference = int(schema.batch_numbers([str(self.reference)], 1, "--reference"))
        notes = confounded(schema, numbers, context)
        for note in notes:
            warnings.warn(note, stacklevel=2)
        classes = None
        for name in [*listed(self.label), *sorted(keep, key=lambda name: schema.covariates[name] is None)][:1]:
            names, (indices,) = as_classes(name, cells[name])
            classes = name, indices, names

        pinned = floors_and_ceilings(points[~held], numbers[~held]) if infers_kinds(choice) else None
        module = HarmonizingMap(replace(schema, pinned=pinned), self.seed)
        with self._leaving_no_trace():
            points = without_missing(module, points, numbers, ~held)
            with tqdm(total=2 * (len(schema.batches) - 1), unit="fit", disable=not self.progress, delay=1) as bar:
                fit_batches(module, points[~held], numbers[~held], context[~held], reference, bar)
            self.report_ = batch_report(module, points, numbers, context, classes, held, reference, notes)
        self.module_ = module.eval()
        sizes = dict(zip(schema.batches, numbers.bincount().tolist(), strict=True))
        results = {"batches": sizes, "kinds": schema.all_kinds, **self.report_.summary()}
        self.summary_ = summary_of(self.recipe, described(rows), results, schema.columns, started, self.flags())
        self._fitted_to = kind_of(rows)
        self._note_columns(rows.columns if is_frame(rows) else schema.columns)
        return self

    def _held_out(self, numbers: Tensor) -> Tensor:
        held = torch.zeros(len(numbers), dtype=torch.bool)
        for number, size in enumerate(numbers.bincount().tolist()):
            if size >= _LEAST_SPLIT_ROWS:
                held[numbers == number] = torch.randperm(size, generator=derived_generator("held out")) < min(
                    round(self.held_out * size), size - 2
                )
        return held

    def transform(self, rows: Any, batch: Iterable[object] | None = None) -> Any:
        """Harmonise rows of known batches. They come back as the same kind, in order, with their other columns.

        An AnnData gets the result in ``obsm``, and is returned. Kept columns are used where the rows have them.

        Raises:
            ValueError: If a row's batch is missing, or was never seen. ``partial_fit`` adds a batch.
        """
        new = self._encoded(rows := self._in_fitted_order(rows))
        return self.schema_.decode(self.module_.move(new, batch), new, rows)

    def fit_transform(self, rows: Any, y: object = None, batch: Iterable[object] | None = None) -> Any:
        """``fit``, and then ``transform`` of the same rows."""
        return self.fit(rows, y, batch).transform(rows, batch)

    def partial_fit(self, rows: Any, y: object = None, batch: Iterable[object] | None = None) -> Self:
        """Fit each new batch among ``rows`` to the stored centre. The known batches and the report stay."""
        if not hasattr(self, "module_"):
            return self.fit(rows, y, batch)
        schema = self.schema_
        new = self._encoded(rows)
        points = new.points.cpu().float()
        cells = schema.batch_cells(new.annotations, batch)
        context = schema.context(new.annotations, len(points))
        added = [name for name in classes_of(cells) if encoded([name], schema.batches).isnan()]
        numbers = replace(schema, batches=[*schema.batches, *added]).batch_numbers(cells, len(points))
        for number, name in enumerate(added, len(schema.batches)):
            add_batch(self.module_, name, points[numbers == number], context[numbers == number])
            self.summary_["batches"][name] = int((numbers == number).sum())
        return self
