"""Slices weighted by their own cost."""

import torch
from torch import Tensor

from sw_lightning._common.checks import check_positive, choose
from sw_lightning._common.numerics import safe_power
from sw_lightning.slicers._ascent import CONVENTIONS
from sw_lightning.slicers._base import Slicer
from sw_lightning.slicers._clouds import Clouds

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
        self.temperature, self.eps, self.detach_weights = temperature, eps, detach_weights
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
