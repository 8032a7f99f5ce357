"""Weights that a slicer trains by itself. They are no parameters, or the user's optimiser and DDP would take them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from sw_lightning._common.numerics import host_double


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
