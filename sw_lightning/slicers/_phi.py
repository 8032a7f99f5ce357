"""The phi-weighting of the Vanilla-SWD paper."""

from collections.abc import Callable

import torch
from torch import Tensor

from sw_lightning.slicers._base import Slicer
from sw_lightning.slicers._clouds import Clouds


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
        self.phi, self.rho, self.normalise = phi, rho, normalise

    def slice_weights(self, costs: Tensor, directions: Tensor, clouds: Clouds) -> Tensor | None:
        weights = self.rho(self.phi(directions, costs, clouds))
        weights = torch.where(weights.isinf(), 0.0, weights)
        total = weights.sum()
        return weights / (torch.where(total == 0, 1.0, total) if self.normalise else len(costs))
