"""The two clouds of a particle flow."""

from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from sw_lightning._common.checks import check_count, normalised_weights
from sw_lightning._common.loaders import Repeated, flow_target_loader
from sw_lightning._common.random import derived_generator
from sw_lightning.datamodules._labelled import LabelledDataModule
from sw_lightning.files import ColumnChoice, Points, described, read_matched, read_rows


class FlowDataModule(LightningDataModule):
    """Holds a flow's clouds, and serves each rank its share of the target. Build the flow from ``source``.

    Args:
        source: A file or an array of shape (n, d), or of images.
        target: The same, with m rows.
        source_weights: A file or an array of n weights. None means equal weights.
        target_weights: Likewise.
        choice: Which columns of tables to read. The target's are matched to the source's by name.

    Attributes:
        name: What the data is, for reports.
        source: Shape (n, d).
        target: Shape (m, d).
        source_weights: Shape (n,), summing to one, or None.
        target_weights: Likewise.
        row_shape: The shape that a source row was given in.
        columns: The features' names, or None if they have none.
    """

    name: str

    def __init__(
        self,
        source: Points,
        target: Points,
        source_weights: Points | None = None,
        target_weights: Points | None = None,
        *,
        choice: ColumnChoice | None = None,
    ) -> None:
        super().__init__()
        self.name = described(source, target)
        first, second = read_matched([source, target], choice)
        start, end, self.columns = first.points, second.points.flatten(1), first.columns
        self.source, self.target, self.row_shape = start.flatten(1), end, tuple(start.shape[1:])
        self.source_weights = _weights("source_weights", source_weights, len(start))
        self.target_weights = _weights("target_weights", target_weights, len(end))

    def train_dataloader(self) -> Repeated:
        return flow_target_loader(self.target, self.target_weights)


def _weights(name: str, given: Points | None, count: int) -> Tensor | None:
    return (
        None
        if given is None
        else normalised_weights(
            name, read_rows(given, role=name).points.flatten(1).squeeze(1), count, torch.device("cpu")
        )
    )


class ImageFlowDataModule(FlowDataModule):
    """A flow from one class of images, or from standard normal noise, to another.

    Args:
        images: The labelled set.
        source_class: A label, or None for noise.
        target_class: A label, or None for images of any class.
        count: The number of images on each side.
        seed: Chooses the images and the noise.
    """

    def __init__(
        self,
        images: LabelledDataModule,
        source_class: Any = None,
        target_class: Any = None,
        count: int = 50,
        seed: int = 0,
    ) -> None:
        check_count("count", count)
        images.prepare_data()
        images.setup()
        generator = derived_generator(seed, "image flow")
        target = _some_of(images, target_class, count, generator)
        if source_class is None:
            source = torch.randn(target.shape, generator=generator)
        else:
            source = _some_of(images, source_class, count, generator)
        super().__init__(source, target)
        start = "noise" if source_class is None else f"class {source_class}"
        self.name = f"{images.name}: {start} to {'any class' if target_class is None else f'class {target_class}'}"


def _some_of(images: LabelledDataModule, label: Any, count: int, generator: torch.Generator) -> Tensor:
    points, labels = images.train
    rows = np.arange(len(labels)) if label is None else np.flatnonzero(labels.astype(str) == str(label).lower())
    if len(rows) < count:
        raise ValueError(
            f"{images.name} has {len(rows)} images{'' if label is None else f' of class {label!r}'}, and {count} are "
            f"needed; ask for fewer, or choose among its classes: {', '.join(map(str, images.classes[:30]))}"
        )
    return points[torch.from_numpy(rows)[torch.randperm(len(rows), generator=generator)[:count]]]
