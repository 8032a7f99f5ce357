"""A source and a target cloud, each split for training and evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_count, check_share
from sw_lightning._common.loaders import Repeated
from sw_lightning._common.random import derived_generator
from sw_lightning._gaps import Profile, filled, profile_of
from sw_lightning.datamodules._stream import RandomBatches
from sw_lightning.files import (
    Cells,
    ColumnChoice,
    Points,
    Schema,
    Use,
    as_classes,
    completion_of,
    described,
    encoded,
    kept_kinds,
    listed,
    other_columns,
    read_annotations,
    read_sheets,
    required_annotations,
    surveyed,
)

_LEAST_ROWS = 4


class Split(NamedTuple):
    """A cloud's training and held-out rows."""

    train: Tensor
    held_out: Tensor


class CloudsDataModule(LightningDataModule):
    """Independent random batches of the user's own clouds: ``(source, target)``, or ``(target,)`` with no source.

    Args:
        source: A file or an array of shape (n, d). None for a generator.
        target: A file or an array of shape (m, d).
        batch_size: The global batch, which the ranks share out.
        held_out: The share of each cloud kept for evaluation. It is a fixed random subset, in the original order.
        steps_per_epoch: None makes an epoch as many rows as the larger cloud.
        seed: Chooses the batches.
        validation: The share of the training rows that no batch holds, so that a module can choose its weights on them.
            None gives what the module asks for: a tenth with a preset, and else none.
        choice: Which columns of tables to read. The target's are matched to the source's by name.
        keep: Columns that are no features, and in which matched rows must be alike. Batches are then ``Batch`` values.

    Attributes:
        name: What the data is, for reports.
        source: After ``setup``, the source's ``train`` and ``held_out`` rows, or None.
        target: The same for the target.
        columns: After ``setup``, the features' names, or None if they have none.
        held_out_rows: For "source" and "target", which rows of the file were held out, counted from 0.
        annotations: For each of those, the kept columns and the labels as text, with the training rows first.
        gaps: For each of those whose table has gaps, where they are. In ``source`` and ``target`` they are filled.
        other_classes: For a generator's table, the classes of its other columns, as ``Schema.completion`` draws them.
    """

    name: str
    source: Split | None
    target: Split

    def __init__(
        self,
        source: Points | None = None,
        target: Points | None = None,
        *,
        batch_size: int = 256,
        held_out: float = 1 / 7,
        steps_per_epoch: int | None = None,
        seed: int = 0,
        validation: float | None = None,
        choice: ColumnChoice | None = None,
        keep: Sequence[str] | None = None,
    ) -> None:
        super().__init__()
        check_count("batch_size", batch_size, 2)
        check_count("seed", seed, 0)
        if steps_per_epoch is not None:
            check_count("steps_per_epoch", steps_per_epoch)
        if not 0 < held_out < 1:
            raise ValueError(f"held_out must be a share between 0 and 1, got {held_out!r}")
        self.batch_size, self.held_out, self.steps_per_epoch, self.seed = batch_size, held_out, steps_per_epoch, seed
        if validation is not None:
            check_share("validation", validation)
        self.validation = validation
        self._given, self._choice = (source, target), choice
        self.columns: list[str] | None = None
        self.held_out_rows: dict[str, Tensor] = {}
        self.keep, self.annotations = listed(keep), dict[str, Cells]()
        self._label = listed(choice.label if choice else None)
        self._kept: dict[str, list[str] | None] = {}
        self._schema: Schema | None = None
        self.gaps: dict[str, Split] = {}
        self.other_classes: Split | None = None
        self.name = described(source, target)

    @property
    def schema(self) -> Schema:
        """The features, as a ``Schema``."""
        dim = self._splits()[-1].train.shape[1]
        return replace(self._schema or Schema(dim), columns=self.columns, kept=self._kept)

    def setup(self, stage: str | None = None) -> None:
        if not hasattr(self, "target"):
            splits = self._load()
            self._kept = kept_kinds(self.keep, *self.annotations.values())
            self._check_kept()
            self.source, self.target = splits

    def _check_kept(self) -> None:
        for name, classes in self._kept.items():
            x, y = (
                values[~values.isnan()]
                for values in (encoded(side[name], classes) for side in self.annotations.values())
            )
            if not (
                len(x)
                and len(y)
                and (torch.isin(x, y).any() if classes else max(x.min(), y.min()) <= min(x.max(), y.max()))
            ):
                raise ValueError(
                    f"the source and the target have no value of {name} in common, so no rows are alike in it; "
                    "leave it out of --keep"
                )

    def _note(self, side: str, cells: Cells, train: Tensor, held: Tensor) -> None:
        self.held_out_rows[side] = held.nonzero()[:, 0]
        order = torch.cat([train.nonzero(), held.nonzero()])[:, 0].numpy()
        self.annotations[side] = {name: np.asarray(own, object)[order].tolist() for name, own in cells.items()}

    def context(self, side: str) -> Split:
        """The kept columns of the "source" or the "target", as ``Schema.encoded`` gives them."""
        rows = getattr(self, side)
        return Split(*self.schema.encoded(self.annotations[side], sum(map(len, rows))).split(list(map(len, rows))))

    def classes(self) -> tuple[str, list[str], list[Split]] | None:
        """The labels or else a kept column: its name, its classes, and each cloud's places among those."""
        splits, kept = self._splits(), sorted(self.keep, key=lambda name: self._kept[name] is None)
        for name in (*self._label, *kept):
            if all(name in side for side in self.annotations.values()):
                names, places = as_classes(name, *(side[name] for side in self.annotations.values()))
                return (
                    name,
                    names,
                    [Split(*own.split(list(map(len, rows)))) for own, rows in zip(places, splits, strict=True)],
                )
        return None

    def _load(self) -> tuple[Split | None, Split]:
        if self._given[1] is None:
            raise ValueError("a target is needed; give it as a file or an array")
        given = {name: one for name, one in zip(("source", "target"), self._given, strict=True) if one is not None}
        choice = self._choice
        if self.keep:
            choice = replace(choice or ColumnChoice(), ignore=[*listed(choice.ignore if choice else None), *self.keep])
        cells = {
            name: read_annotations(one, self._label, choice) | required_annotations(one, {"--keep": self.keep}, choice)
            for name, one in given.items()
        }
        use: Use = "features" if "source" in given else "all columns"
        sheets = dict(zip(given, read_sheets(list(given.values()), choice, use), strict=True))
        first, choice = next(iter(sheets.values())), choice or ColumnChoice()
        others = other_columns(first, choice, whole=use == "all columns")
        schema = surveyed(sheets.get("source"), sheets["target"], others, choice)
        splits = {name: self._split(one.rows.points.flatten(1), name, cells[name]) for name, one in sheets.items()}
        profiles = self._fill_gaps(splits)
        self.columns, self._schema = schema.columns, replace(schema, profiles=profiles)
        if "source" not in sheets and first.table is not None and choice.infers_kinds:
            training = torch.ones(len(first.rows.points), dtype=torch.bool).index_fill(
                0, self.held_out_rows["target"], False
            )
            completion, classes = completion_of(first, others, training, splits["target"].train)
            self.other_classes = Split(classes[training], classes[~training])
            self._schema = replace(self._schema, completion=completion)
        return splits.get("source"), splits["target"]

    def _fill_gaps(self, splits: dict[str, Split]) -> list[Profile]:
        """Returns the source's profile. Gaps are drawn, since one typical value would put a spike into the law."""
        gaps = {name: Split(*(rows.isnan() for rows in split)) for name, split in splits.items()}
        self.gaps = {name: own for name, own in gaps.items() if own.train.any() or own.held_out.any()}
        pooled = profile_of(torch.cat([split.train for split in splits.values()])) if self.gaps else None
        profiles = {
            name: profile_of(split.train, pooled)
            for name, split in splits.items()
            if name in self.gaps or name == "source"
        }
        for name in self.gaps:
            generator = derived_generator("gaps", name)
            splits[name] = Split(*(filled(rows, profiles[name], generator) for rows in splits[name]))
        return [profiles["source"]] if "source" in profiles else []

    def _split(self, points: Tensor, name: str, cells: Cells) -> Split:
        if len(points) < _LEAST_ROWS:
            raise ValueError(f"the {name} has {len(points)} rows; training and evaluation need at least {_LEAST_ROWS}")
        count = min(max(2, round(self.held_out * len(points))), len(points) - 2)
        held = torch.randperm(len(points), generator=derived_generator("held out")) < count
        self._note(name, cells, ~held, held)
        return Split(points[~held], points[held])

    def _splits(self) -> list[Split]:
        self.setup()
        return [split for split in (self.source, self.target) if split is not None]

    def train_dataloader(self) -> RandomBatches:
        clouds = [split.train for split in self._splits()]
        length = self.steps_per_epoch or -(-max(map(len, clouds)) // self.batch_size)
        device = torch.device("cpu") if self.trainer is None else self.trainer.strategy.root_device
        module = None if self.trainer is None else self.trainer.lightning_module
        share = getattr(module, "validation_share", 0.0) if self.validation is None else self.validation
        contexts = [self.context(side).train for side in self.annotations] if self.keep else []
        return RandomBatches(clouds, self.batch_size, length, self.seed, device, share, self.schema, contexts)

    def val_dataloader(self) -> Repeated:
        """This rank's share of all held-out rows, as one batch."""
        clouds = [split.held_out for split in self._splits()]
        return Repeated(tuple(rows[group.own_share(len(rows))] for rows in clouds))

    def test_dataloader(self) -> Repeated:
        return self.val_dataloader()

    def predict_dataloader(self) -> Repeated:
        return self.val_dataloader()
