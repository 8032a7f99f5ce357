"""Slicers that weight their slices, or draw them around paths between the clouds."""

from collections.abc import Callable

import torch
from torch import Tensor

from sw_lightning._common.checks import check_positive, choose
from sw_lightning._common.numerics import safe_power, unit
from sw_lightning.slicers._ascent import CONVENTIONS
from sw_lightning.slicers._base import Clouds, Slicer
from sw_lightning.slicers._sphere import KappaSchedule, sample_power_spherical

_ENERGY_POWERS = {"linear": 1, "square": 2}
# Between shifted clouds a slice's cost is chi-squared. In a smaller unit, its exponential has infinite variance and
# one slice takes nearly all the weight.
_MEANS_PER_UNIT = 4


class EBSWSlicer(Slicer):
    """``ebsw``: uniform directions with weights proportional to an energy f(c) of their costs (Nguyen and Ho, 2023).

    Args:
        energy: "exp" for ``f = exp(c)``, "linear" for ``c + eps``, or "square" for ``c^2 + eps``.
        temperature: Divides c.
        eps: See ``energy``.
        detach_weights: Treat the weights as constants, which is the authors' parameter-copy estimator.
        convention: Under "relative", c is a slice's cost over four times the mean cost, so that the weights depend
            on neither n nor the data's scale. Under "sum" it is n times the cost, as the authors have it.
    """

    def __init__(
        self,
        energy: str = "exp",
        temperature: float = 1.0,
        eps: float = 0.0,
        detach_weights: bool = False,
        convention: str = "relative",
    ) -> None:
        super().__init__()
        check_positive("temperature", temperature)
        if eps != 0:
            check_positive("eps", eps)
        self.energy = choose("energy", energy, ("exp", *_ENERGY_POWERS))
        self.temperature = temperature
        self.eps = eps
        self.detach_weights = detach_weights
        self.convention = choose("convention", convention, CONVENTIONS)

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        if self.detach_weights:
            costs = costs.detach()
        if self.convention == "sum":
            scores = costs * (clouds.sizes[0] / self.temperature)
        else:
            mean = costs.mean()
            scores = costs / (torch.where(mean > 1e-30, mean, 1.0) * (_MEANS_PER_UNIT * self.temperature))
        if self.energy == "exp":
            return scores.softmax(0)
        energies = safe_power(scores, _ENERGY_POWERS[self.energy]) + self.eps
        energies = energies + (energies.sum() == 0)  # equal clouds get equal weights
        return energies / energies.sum()


class PhiWeightedSlicer(Slicer):
    """Uniform directions, for the loss ``mean_l rho(phi(theta_l)) W_p^p(theta_l)``.

    Args:
        phi: Scores the slices. Called as ``phi(directions, costs, clouds)``, with shapes (L, d) and (L,).
        rho: Turns the scores, shape (L,), into weights. An infinite weight, as of ``0 ** -p``, counts as 0.
        normalise: Divide by the sum of the weights in place of L.
    """

    def __init__(
        self,
        phi: Callable[[Tensor, Tensor, Clouds], Tensor],
        rho: Callable[[Tensor], Tensor],
        normalise: bool = False,
    ) -> None:
        super().__init__()
        self.phi = phi
        self.rho = rho
        self.normalise = normalise

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        weights = self.rho(self.phi(directions, costs, clouds))
        weights = torch.where(weights.isinf(), 0.0, weights)
        total = weights.sum()
        return weights / (torch.where(total == 0, 1.0, total) if self.normalise else len(costs))


class RPSWSlicer(Slicer):
    """``rpsw``: power-spherical draws around ``unit(x_i - y_j)``, for random pairs of points.

    Args:
        kappa: The concentration, or its first value on a schedule.
        kappa_end: The last value of the authors' schedule. None keeps ``kappa`` constant.
        kappa_steps: The schedule's length, in training calls.
    """

    def __init__(self, kappa: float = 50.0, kappa_end: float | None = None, kappa_steps: int | None = None) -> None:
        super().__init__()
        self.kappa = kappa
        self.kappa_end = kappa_end
        self.kappa_steps = kappa_steps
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
        self.energy = energy
        self.temperature = temperature
        self.eps = eps
        self.detach_weights = detach_weights
        self.convention = convention
        self._weighting = EBSWSlicer(energy, temperature, eps, detach_weights, convention)

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        return self._weighting.slice_weights(costs, directions, clouds)
