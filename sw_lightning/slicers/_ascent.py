"""Slicers that climb to the costliest directions, and the ascent that other slicers share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count, check_positive, choose
from sw_lightning._common.numerics import host_double, orthonormalise, safe_power, unit
from sw_lightning.slicers._base import Clouds, Slicer


@dataclass
class InnerAdam:
    """One flat vector of weights, with Adam's state."""

    steps: int
    weights: Tensor
    mean: Tensor
    square: Tensor

    @classmethod
    def starting_at(cls, weights: Tensor) -> Self:
        return cls(0, weights, torch.zeros_like(weights), torch.zeros_like(weights))

    @classmethod
    def unpacked(cls, state: Tensor) -> Self:
        return cls(int(state[0]), *state[1:].clone().chunk(3))

    def packed(self) -> Tensor:
        parts = (torch.tensor([self.steps]), self.weights, self.mean, self.square)
        return torch.cat([host_double(part) for part in parts])

    def copied_to(self, like: Tensor) -> Self:
        return type(self)(self.steps, *(part.to(like, copy=True) for part in (self.weights, self.mean, self.square)))

    def ascend(self, gradient: Tensor, rate: float, betas: tuple[float, float]) -> None:
        self.steps += 1
        self.mean.lerp_(gradient, 1 - betas[0])
        self.square.lerp_(gradient.square(), 1 - betas[1])
        size = (self.square / (1 - betas[1] ** self.steps)).sqrt_().add_(1e-8)
        self.weights.addcdiv_(self.mean, size, value=rate / (1 - betas[0] ** self.steps))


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


class MaxSWSlicer(AscentSlicer):
    """``maxsw``: one direction, found by gradient ascent from a random start (Deshpande et al., 2019).

    Args:
        steps: T, which counts the start, so T - 1 ascent steps are taken. ``num_slices`` is not used.
        step_size: The ascent's rate. None gives 1 under "relative" and the published 0.1 under "sum".
        convention: "relative" ascends log J, at the same pace for any n and data scale. "sum" ascends
            ``J = (n * mean cost)^(1/p)``, as the authors do.
    """

    def __init__(self, steps: int = 10, step_size: float | None = None, convention: str = "relative") -> None:
        super().__init__(steps, step_size, convention)

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        direction = clouds.uniform_directions(1)
        for _ in range(self.steps - 1):
            direction = unit(self._ascend(clouds, direction))
        return direction

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        return 1.0 if self.steps > 1 else None


class MaxKSWSlicer(AscentSlicer):
    """``maxksw``: K orthonormal directions, ascended together (Dai and Seljak, 2021).

    Args:
        frame_size: K, reduced to d where d is smaller. ``num_slices`` is not used.
        steps: As for ``MaxSWSlicer``.
        step_size: As for ``MaxSWSlicer``.
        convention: As for ``MaxSWSlicer``.
    """

    def __init__(
        self, frame_size: int = 5, steps: int = 10, step_size: float | None = None, convention: str = "relative"
    ) -> None:
        super().__init__(steps, step_size, convention)
        check_count("frame_size", frame_size)
        self.frame_size = frame_size

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        frame = orthonormalise(clouds.random.normal(min(self.frame_size, clouds.dim), clouds.dim))
        for _ in range(self.steps - 1):
            frame = orthonormalise(self._ascend(clouds, frame))
        return frame

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        return 1.0 if self.steps > 1 else None
