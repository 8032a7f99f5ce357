"""Removing the differences between any number of batches, as an estimator."""

import io
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.checks import check_count, check_share
from sw_lightning._common.random import derived_generator
from sw_lightning._runs._files import CHECKPOINT
from sw_lightning.estimators._batch_report import batch_report, confounded
from sw_lightning.estimators._report import POINTS
from sw_lightning.estimators._stored import StoredEstimator, kind_of
from sw_lightning.estimators._translator import ColumnsAsGiven
from sw_lightning.files import (
    as_cells,
    as_classes,
    check_named_columns,
    classes_of,
    described,
    encoded,
    is_frame,
    kept_kinds,
    listed,
    names_in,
    other_columns,
    read_annotations,
    read_sheet,
    required_annotations,
    surveyed,
)
from sw_lightning.formats import CHECKPOINT_KEY, FORMAT
from sw_lightning.stages import HarmonizingMap

_MOST_BATCHES, _LEAST_SPLIT_ROWS = 500, 30


@dataclass(kw_only=True, eq=False, repr=False)
class Harmonizer(ColumnsAsGiven, StoredEstimator):
    """Removes the differences between batches, such as labs or days, and keeps who each row is.

    It is the command ``harmonize`` as an object. Groups of rows may have different shares in each batch.

    Args:
        batch: The column that names each row's batch. For an AnnData it is one of ``obs``.
        keep: Columns of categories or numbers. Rows are matched only with rows alike in them, so their effects stay.
        reference: The batch that stays as it is. None moves all to a common centre.
        label: A column of classes that the fit never sees. The report says how many rows kept theirs.
        key: An AnnData's matrix. None takes "X_pca" if there is one, and else "X". Results go to ``obsm[key + "_sw"]``.
        held_out: The share of each batch of 30 rows or more that only the report sees. With 0 there is no report.
        columns: A table's features. This, ``ignore``, ``encoding``, ``header``, ``use_lines``, ``missing`` and
            ``kinds`` are as for ``ColumnChoice``.
        seed: Chooses everything that is random, apart from the held-out rows.
        progress: Show a progress bar.

    Attributes:
        module_: After ``fit``, the ``HarmonizingMap``.
        batches_: The batches' names.
        report_: A ``Report`` on the held-out rows.
    """

    recipe, outputs = "harmonize", ("batches.png", POINTS)

    batch: str | None = None
    keep: Sequence[str] | None = None
    reference: object = None
    label: str | None = None
    key: str | None = None
    held_out: float = 1 / 7
    columns: Sequence[str | int] | None = None
    ignore: Sequence[str | int] | None = None
    encoding: str | None = None
    header: bool | None = None
    use_lines: Sequence[str] | None = None
    missing: Sequence[str | float] | Mapping[str, object] | None = None
    kinds: Sequence[str] | Mapping[str, str] | None = None
    seed: int = 0
    progress: bool = True

    @property
    def batches_(self) -> list[str]:
        return list(self.module_.schema.batches)

    def fit(self, rows: Any, y: object = None, batch: Iterable[object] | None = None, **command: Any) -> Self:
        """Fit one map for each batch.

        Args:
            rows: A DataFrame, an AnnData or a file. An array or a tensor, of shape (n, d), needs ``batch``.
            y: Ignored, so that a ``Pipeline`` leaks no outcome into the features.
            batch: Each row's batch, in place of a column.
            command: What only the command passes: its folder.
        """
        check_count("--seed", self.seed, 0)
        check_share("--held-out", self.held_out)
        if self.batch is None and batch is None:
            raise ValueError("the batches are not known; name their column with --batch, or give fit(rows, batch=...)")
        keep, choice = listed(self.keep), self._choice()
        named = required_annotations(
            rows,
            {"--batch": listed(self.batch if batch is None else None), "--keep": keep, "--label": listed(self.label)},
            choice,
        )
        aside = [*listed(choice.ignore), *keep, *read_annotations(rows, listed(self.batch), choice)]
        choice = replace(choice, ignore=aside or None)
        sheet = read_sheet(rows, choice, role="the rows", key=self.key, embedding_first=True, use="features")
        check_named_columns(choice, [names_in(sheet)])
        read, points = sheet.rows, sheet.rows.points.flatten(1)
        batches = classes_of(as_cells(batch) if batch is not None else named[str(self.batch)])
        if not 2 <= len(batches) <= _MOST_BATCHES:
            raise ValueError(
                f"there are {len(batches):,} batch(es), where 2 to {_MOST_BATCHES} are needed; check --batch"
            )
        schema = surveyed(sheet, sheet, other_columns(sheet, choice, whole=False), choice)
        schema = replace(schema, kept=kept_kinds(keep, named), batch=self.batch, batches=batches)
        numbers, context = (
            schema.numbered_batches(as_cells(batch) if batch is not None else named[str(self.batch)], len(points)),
            schema.encoded(named, len(points)),
        )
        reference = (
            None if self.reference is None else int(schema.numbered_batches([str(self.reference)], 1, "--reference"))
        )
        notes = confounded(schema, numbers, context)
        for note in notes if "run" not in command else []:  # a command prints them with the report
            warnings.warn(note, stacklevel=2)
        held, module = self._held_out(numbers), HarmonizingMap(schema, self.seed)
        with self._running(command.get("run")) as run:
            run.record.columns, run.record.kind = read.columns, None if command else kind_of(rows)
            run.settle(self._as_flags())
            run.begin()
            points = module.without_gaps(points, numbers, ~held)
            with tqdm(total=2 * (len(batches) - 1), unit="fit", disable=not self.progress, delay=1) as bar:
                module.fit(points[~held], numbers[~held], context[~held], reference, bar)
            with run.writing(CHECKPOINT) as partial:
                partial.write_bytes(_checkpoint(module))
            classes = None
            for name in (*listed(self.label), *sorted(keep, key=lambda name: schema.kept[name] is None))[:1]:
                names, (places,) = as_classes(name, named[name])
                classes = name, places, names
            report = batch_report(module, points, numbers, context, classes, held, reference, notes)
            run.save_arrays(POINTS, **report.points)
            run.save_figure("batches.png", report.plot())
            run.finish(
                described(rows),
                {
                    "batches": dict(zip(batches, numbers.bincount().tolist(), strict=True)),
                    "kinds": schema.all_kinds,
                    **report.summary(),
                },
                str(report),
            )
            self._take(run.folder, module.eval())
        self._note_columns(rows.columns if is_frame(rows) else read.columns, schema.dim)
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
        check_is_fitted(self)
        rows, schema = self._as_named(rows), self.module_.schema
        points, choice = self._new_rows(rows)
        return schema.restore(
            self.module_.moved(
                points,
                schema.numbered_batches(schema.batch_cells(rows, batch, choice), len(points)),
                schema.context(rows, choice),
            ),
            rows,
            choice,
        )

    def fit_transform(self, rows: Any, y: object = None, batch: Iterable[object] | None = None) -> Any:
        """``fit``, and then ``transform`` of the same rows."""
        return self.fit(rows, y, batch).transform(rows, batch)

    def partial_fit(self, rows: Any, y: object = None, batch: Iterable[object] | None = None) -> Self:
        """Fit each new batch among ``rows`` to the stored centre. The known batches and the report stay."""
        if not hasattr(self, "module_"):
            return self.fit(rows, y, batch)
        schema = self.module_.schema
        points = schema.new_rows(rows, choice := self._choice_for_new_rows(schema)).cpu().float()
        cells, context = schema.batch_cells(rows, batch, choice), schema.context(rows, choice)
        context = schema.encoded({}, len(points)) if context is None else context
        wider = replace(
            schema,
            batches=[*schema.batches, *(name for name in classes_of(cells) if encoded([name], schema.batches).isnan())],
        )
        numbers = wider.numbered_batches(cells, len(points))
        for number in range(len(schema.batches), len(wider.batches)):
            self.module_.add(wider.batches[number], points[numbers == number], context[numbers == number])
        self._files[CHECKPOINT] = _checkpoint(self.module_)
        return self

    def _take(self, folder: Path, module: Any) -> None:
        super()._take(folder, module)
        self._note_columns(module.schema.columns, module.dim)


def _checkpoint(module: HarmonizingMap) -> bytes:
    settings: Mapping[str, object] = {"schema": asdict(module.schema), "seed": module.seed}
    torch.save(
        {"hyper_parameters": settings, "state_dict": module.state_dict(), CHECKPOINT_KEY: {"format": FORMAT}},
        packed := io.BytesIO(),
    )
    return packed.getvalue()
