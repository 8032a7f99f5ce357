"""The inner gradient ascent of the slicers that optimise their directions."""

from collections.abc import Callable

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count, check_positive, choose
from sw_lightning._common.numerics import safe_power
from sw_lightning.slicers._base import Slicer
from sw_lightning.slicers._clouds import Clouds

CONVENTIONS = ("relative", "sum")


class AscentSlicer(Slicer):
    """Holds the settings of an inner ascent on ``J = (n * mean slice cost)^(1/p)``."""

    def __init__(self, steps: int, step_size: float | None, convention: str) -> None:
        super().__init__()
        check_count("steps", steps)
        if step_size is not None:
            check_positive("step_size", step_size)
        self.steps = steps
        self.step_size = step_size
        self.convention = choose("convention", convention, CONVENTIONS)

    def _objective(self, clouds: Clouds, directions: Tensor) -> Tensor:
        """J itself as published, or else a function with the gradient of log J, which n and scale do not affect."""
        cost = clouds.costs(directions).mean()
        if self.convention == "sum":
            return safe_power(clouds.sizes[0] * cost, 1 / clouds.p)
        return cost / (clouds.p * torch.where(cost > 1e-30, cost.detach(), 1.0))

    def _ascend(self, clouds: Clouds, point: Tensor, to_directions: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """One Euclidean step from the rows of ``point``, not yet normalised."""
        gradient = clouds.gradient(
            lambda at: self._objective(clouds, to_directions(at) if to_directions else at), point
        )
        if self.convention == "sum":
            return point + (self.step_size or 0.1) * gradient
        # The mean over slices divides each row's gradient by their number.
        return point + (self.step_size or 1.0) * len(point) * gradient
