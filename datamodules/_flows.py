"""The two clouds of a particle flow: the user's own, images, or planar shapes."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from sw_lightning._common.checks import check_count, choose, normalised_weights
from sw_lightning._common.loaders import Repeated, flow_target_loader
from sw_lightning._common.numerics import orthonormalise
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.datamodules._labelled import Labelled, LabelledDataModule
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
        start = first.points
        end = second.points.flatten(1)
        self.columns = first.columns
        self.source = start.flatten(1)
        self.target = end
        self.row_shape = tuple(start.shape[1:])
        self.source_weights = _weights("source_weights", source_weights, len(start))
        self.target_weights = _weights("target_weights", target_weights, len(end))

    def train_dataloader(self) -> Repeated:
        return flow_target_loader(self.target, self.target_weights)


def _weights(name: str, given: Points | None, count: int) -> Tensor | None:
    if given is None:
        return None
    return normalised_weights(
        name, read_rows(given, role=name).points.flatten(1).squeeze(1), count, torch.device("cpu")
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


def _circle(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def _swiss_roll(draws: Draws, count: int) -> Tensor:
    angles = math.pi * (1.5 + 3 * draws.uniform(count))
    points = angles[:, None] * _circle(angles)
    return points / points.abs().max()


def _eight_gaussians(draws: Draws, count: int) -> Tensor:
    return 2 * _circle((8 * draws.uniform(count)).floor() * math.pi / 4) + 0.02 * draws.normal(count, 2)


def _knot(draws: Draws, count: int) -> Tensor:
    t = 2 * math.pi * draws.uniform(count)
    return torch.stack([t.sin() + 2 * (2 * t).sin(), t.cos() - 2 * (2 * t).cos()], dim=1) / 3


_SHAPES: dict[str, Callable[[Draws, int], Tensor]] = {
    "swiss-roll": _swiss_roll,
    "8-gaussians": _eight_gaussians,
    "knot": _knot,
}
TOY_SHAPES = tuple(_SHAPES)
"""The shapes of ``ToyFlowDataModule``."""


class ToyFlowDataModule(FlowDataModule):
    """A planar standard normal source and a planar shape, in one randomly turned plane of R^dim.

    Args:
        shape: "swiss-roll", "8-gaussians", or "knot", a trefoil that stands in for the paper's unpublished one.
        dim: d, at least 2.
        count: The number of points in each cloud.
        seed: Chooses the points and the plane.
    """

    def __init__(self, shape: str = "swiss-roll", dim: int = 2, count: int = 300, seed: int = 0) -> None:
        shape = choose("shape", shape.replace("_", "-"), _SHAPES)
        check_count("dim", dim, 2)
        check_count("count", count)
        draws = Draws(derived_generator(seed, "toy"), torch.float64, torch.device("cpu"))
        source = draws.normal(count, 2)
        target = _SHAPES[shape](draws, count)
        plane = torch.eye(2, dtype=torch.float64) if dim == 2 else orthonormalise(draws.normal(2, dim))
        super().__init__(source @ plane, target @ plane)
        self.name = f"{shape} in {dim} dimensions"


def three_rings(count: int = 80, seed: int = 0, *, equispaced: bool = False) -> tuple[Labelled, Labelled]:
    """The source and target of the ring flow (Bonet et al., 2025): three classes in one small blob, and three circles.

    Args:
        count: The points in each class.
        seed: Chooses the blob and the angles, which all circles share.
        equispaced: Space the angles evenly, not at random.
    """
    check_count("count", count)
    draws = Draws(derived_generator(seed, "rings"), torch.float32, torch.device("cpu"))
    ring = 0.3 * _circle(2 * math.pi * (torch.arange(count) / count if equispaced else draws.uniform(count)))
    target = torch.cat([ring - torch.tensor([0.75 * index, 0.0]) for index in range(3)])
    labels = np.repeat(np.arange(3), count)
    return Labelled(torch.tensor([-0.3, 0.0]) + 0.01 * draws.normal(3 * count, 2), labels), Labelled(
        target, labels.copy()
    )
