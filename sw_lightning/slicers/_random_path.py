"""Directions along random paths from one cloud to the other (Nguyen et al., 2024)."""

import torch
from torch import Tensor

from sw_lightning._common.numerics import unit
from sw_lightning.slicers._base import Slicer
from sw_lightning.slicers._clouds import Clouds
from sw_lightning.slicers._energy import EBSWSlicer
from sw_lightning.slicers._kappa_schedule import KappaSchedule
from sw_lightning.slicers._sphere import sample_power_spherical


class RPSWSlicer(Slicer):
    """``rpsw``: power-spherical draws around ``unit(x_i - y_j)``, for random pairs of points.

    Args:
        kappa: The concentration, or its first value on a schedule.
        kappa_end: The last value of the authors' schedule. None keeps ``kappa`` constant.
        kappa_steps: The schedule's length, in training calls.
    """

    def __init__(self, kappa: float = 50.0, kappa_end: float | None = None, kappa_steps: int | None = None) -> None:
        super().__init__()
        self.kappa, self.kappa_end, self.kappa_steps = kappa, kappa_end, kappa_steps
        self._schedule = KappaSchedule(kappa, kappa_end, kappa_steps)

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        starts, ends = clouds.sample(num_slices)
        paths = starts - ends
        locations = torch.where(paths.any(1, keepdim=True), unit(paths), clouds.uniform_directions(num_slices))
        return sample_power_spherical(locations, self._schedule.next(self.training), clouds.random.generator)

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self._schedule.calls])

    def set_extra_state(self, state: Tensor) -> None:
        self._schedule.calls = int(state)


class EBRPSWSlicer(RPSWSlicer):
    """``ebrpsw``: the directions of ``RPSWSlicer`` with the weights of ``EBSWSlicer``, and the arguments of both."""

    def __init__(
        self,
        kappa: float = 50.0,
        kappa_end: float | None = None,
        kappa_steps: int | None = None,
        energy: str = "exp",
        temperature: float = 1.0,
        eps: float = 0.0,
        detach_weights: bool = False,
        convention: str = "relative",
    ) -> None:
        super().__init__(kappa, kappa_end, kappa_steps)
        self.energy, self.temperature, self.eps = energy, temperature, eps
        self.detach_weights, self.convention = detach_weights, convention
        self._weighting = EBSWSlicer(energy, temperature, eps, detach_weights, convention)

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        return self._weighting.slice_weights(costs, directions, clouds)
