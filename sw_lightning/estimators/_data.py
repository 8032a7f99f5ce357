"""The rows of a translator's or a generator's fit: read once, split, and with their missing values filled."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.random import derived_generator
from sw_lightning._common.settings import ColumnChoice, converted, listed
from sw_lightning.datamodules import CloudsDataModule, Split, held_out_mask
from sw_lightning.files import Points, described, title_of
from sw_lightning.settings import NetworkSettings
from sw_lightning.tables import (
    Schema,
    annotations,
    as_classes,
    covariate_classes,
    encoded,
    filled,
    fit_imputer,
    fit_sampler,
    infers_kinds,
    limits_of,
    named_to_keep,
    other_kinds,
    read_clouds,
    required_annotations,
)


@dataclass
class TrainingData:
    """Each mapping has a "target" and, for a translator, a "source".

    Attributes:
        name: What the data is, for reports.
        schema: Its columns.
        splits: Each cloud's training and held-out rows. Missing values are filled.
        held_out_rows: Which rows of each file were held out, counted from 0.
        cells: Each cloud's covariates and labels as text, with the training rows first.
        label: The name of the labels' column, if there is one.
        missing: For each cloud that has missing values, where they are.
        other_classes: For a generator's table, the classes of its other columns, as its schema draws them.
    """

    name: str
    schema: Schema
    splits: dict[str, Split]
    held_out_rows: dict[str, Tensor]
    cells: dict[str, pd.DataFrame]
    label: list[str]
    missing: dict[str, Split] = field(default_factory=dict)
    other_classes: Split | None = None
    is_demo: bool = False

    @classmethod
    def read(cls, clouds: dict[str, Points], settings: NetworkSettings) -> Self:
        keep = named_to_keep(getattr(settings, "keep", None))
        choice = converted(settings, ColumnChoice)
        roles = [f"the {side}" for side in clouds]
        is_generator = "source" not in clouds
        read = dict(
            zip(
                clouds,
                read_clouds(
                    list(clouds.values()), choice, roles, purpose="generate" if is_generator else "move", aside=keep
                ),
                strict=True,
            )
        )
        schema = Schema.fit(read.get("source"), read["target"], choice)
        data = cls(described(*clouds.values()), schema, {}, {}, {}, listed(choice.label))
        masks = {side: held_out_mask(len(rows.points), settings.held_out, side) for side, rows in read.items()}
        for side, rows in read.items():
            is_held_out = masks[side]
            data.splits[side] = Split.by_mask(rows.points.flatten(1), is_held_out)
            data.held_out_rows[side] = is_held_out.nonzero()[:, 0]
            required_annotations(rows.table, "--keep", keep, title_of(clouds[side], f"the {side}"))
            cells = annotations(rows.table, [*data.label, *keep])
            data.cells[side] = cells.iloc[is_held_out.argsort(stable=True).numpy()] if len(cells) else cells
        data._fill_missing()
        data._take_covariates(keep)
        if is_generator and rows.roles is not None and infers_kinds(choice):
            sampler, classes = fit_sampler(rows, other_kinds(rows, choice), ~is_held_out, data.target.train)
            data.other_classes = Split.by_mask(classes, is_held_out)
            limits = limits_of(rows.points.flatten(1)[~is_held_out], schema.kinds, observed=True)
            data.schema = replace(data.schema, category_sampler=sampler, limits=limits)
        return data

    @classmethod
    def of_datamodule(cls, module: CloudsDataModule, settings: NetworkSettings) -> Self:
        keep = named_to_keep(getattr(settings, "keep", None))
        module.setup()
        splits = {side: split for side in ("source", "target") if (split := getattr(module, side)) is not None}
        label = listed(settings.label)
        cells = {side: pd.DataFrame(module.annotations(side, [*label, *keep])) for side in splits}
        required_annotations(cells["target"], "--keep", keep, module.name)
        schema = Schema(module.target.train.shape[1], module.columns)
        data = cls(
            module.name, schema, splits, module.held_out_rows, cells, label, is_demo=getattr(module, "is_demo", False)
        )
        data._take_covariates(keep)
        return data

    @property
    def source(self) -> Split | None:
        return self.splits.get("source")

    @property
    def target(self) -> Split:
        return self.splits["target"]

    def datamodule(self, **settings: Any) -> CloudsDataModule:
        contexts = [self.context(side) for side in self.splits] if self.schema.covariates else []
        return CloudsDataModule(self.source, self.target, contexts=contexts, **settings)

    def context(self, side: str) -> Split:
        """The covariates of the "source" or the "target", as ``Schema.context`` gives them."""
        sizes = list(map(len, self.splits[side]))
        return Split(*self.schema.context(self.cells[side], sum(sizes)).split(sizes))

    def classes(self) -> tuple[str, list[str], list[Split]] | None:
        """The labels or else a covariate: its name, its classes, and each cloud's indices among those."""
        covariates = sorted(self.schema.covariates, key=lambda name: self.schema.covariates[name] is None)
        for name in (*self.label, *covariates):
            if all(name in cells for cells in self.cells.values()):
                names, indices = as_classes(name, *(cells[name] for cells in self.cells.values()))
                sizes = [list(map(len, split)) for split in self.splits.values()]
                return name, names, [Split(*side.split(size)) for side, size in zip(indices, sizes, strict=True)]
        return None

    def _take_covariates(self, keep: Sequence[str]) -> None:
        self.schema = replace(self.schema, covariates=covariate_classes(keep, *self.cells.values()))
        for name, classes in self.schema.covariates.items():
            x, y = (
                values[~values.isnan()] for values in (encoded(cells[name], classes) for cells in self.cells.values())
            )
            overlaps = len(x) and len(y) and max(x.min(), y.min()) <= min(x.max(), y.max())
            if not overlaps or (classes and not torch.isin(x, y).any()):
                raise ValueError(
                    f"the source and the target have no value of {name} in common, so no rows are alike in it; "
                    "leave it out of --keep"
                )

    def _fill_missing(self) -> None:
        """They are drawn, since one typical value would put a spike into the distribution."""
        masks = {side: Split(*(rows.isnan() for rows in split)) for side, split in self.splits.items()}
        self.missing = {side: mask for side, mask in masks.items() if mask.train.any() or mask.held_out.any()}
        pooled = fit_imputer(torch.cat([split.train for split in self.splits.values()])) if self.missing else None
        for side, split in list(self.splits.items()):
            if side in self.missing or side == "source":
                imputer = fit_imputer(split.train, pooled)
            if side == "source":
                self.schema = replace(self.schema, imputers=[imputer])
            if side in self.missing:
                generator = derived_generator("gaps", side)
                self.splits[side] = Split(*(filled(rows, imputer, generator) for rows in split))
