"""Planar toy shapes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import check_count, choose
from sw_lightning._common.numerics import orthonormalise
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.datamodules._flows import FlowDataModule
from sw_lightning.datamodules._labelled import Labelled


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
        source, target = draws.normal(count, 2), _SHAPES[shape](draws, count)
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
