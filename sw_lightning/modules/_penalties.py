"""What a translator descends beside SW, which does not care which row goes where."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sw_lightning._common import distributed as group
from sw_lightning._common.numerics import full_precision, scaled_product
from sw_lightning.modules._coordinates import Coordinates, PotentialCoordinates
from sw_lightning.modules._networks import Potential
from sw_lightning.stages import Batch

Penalty = Callable[[Coordinates, nn.Module, Batch, Tensor, float], Tensor]
"""Gets the coordinates, the network, the batch as standard rows, its moved source, and the fraction of the run that is
done.
"""

_ASCENT_STEPS = 5
_REACH = 1.25
_FIRST_STEP = 0.5
_GROW = 1.2
_SHRINK = 0.4


@dataclass(frozen=True)
class Displacement:
    """The mean of ``|T(x) - x|^2 / d`` in standard units, with a weight that falls from ``first`` to ``last``."""

    first: float
    last: float

    def __call__(
        self, coordinates: Coordinates, network: nn.Module, rows: Batch, moved: Tensor, progress: float
    ) -> Tensor:
        weight = self.first * (self.last / self.first) ** progress
        change = (moved - rows.source).flatten(1).float()
        costs = coordinates.move_costs().float()
        if rows.source_weights is not None:
            costs = costs * (len(change) * _shares(rows.source_weights, change.device))[:, None]
        return _WeightedSquares.apply(change, costs, weight / max(1, change.numel()))


class _WeightedSquares(torch.autograd.Function):
    """``scale * sum(costs * change^2)``, in a third of the launches that autograd would take."""

    @staticmethod
    def forward(ctx: Any, change: Tensor, costs: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(half_slope := scaled_product(change, costs, scale))
        return half_slope.flatten().dot(change.flatten())

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return scaled_product(ctx.saved_tensors[0], upstream, 2.0), None, None


@dataclass(frozen=True)
class SemiDual:
    """Kantorovich's semi-dual ``E f(x) + E max_z (<z, y> - f(z))``, over d. Its minimiser f moves points least.

    The maximiser starts at the best row of the batch (Korotin et al., 2021), and is then improved by ascent. It stays
    inexact, which is a bias, so the weight falls from ``first`` to ``last`` and SW gets the last word.
    """

    first: float
    last: float

    def __call__(
        self, coordinates: Coordinates, network: nn.Module, rows: Batch, moved: Tensor, progress: float
    ) -> Tensor:
        if not (isinstance(coordinates, PotentialCoordinates) and isinstance(network, Potential)):
            raise ValueError("the semi-dual needs the coordinates and the network of the optimal preset")
        with full_precision(moved.device):
            with torch.no_grad():
                partners = _maximisers(coordinates, network, rows.source, rows.target)
            values = network.value(coordinates.project(torch.cat([rows.source, partners]))).split(
                [len(moved), len(partners)]
            )
            gap = _mean(values[0], rows.source_weights) - _mean(values[1], rows.target_weights)
        return self.first * (self.last / self.first) ** progress**2 * (gap / moved.shape[1])


def _shares(weights: Tensor, device: torch.device) -> Tensor:
    """DDP averages the ranks' gradients, so a rank's weights count against the mean rank's."""
    weights = weights.to(device, torch.float32)
    return weights / group.mean_over_ranks(weights.sum())


def _mean(values: Tensor, weights: Tensor | None) -> Tensor:
    if weights is None:
        return values.mean()
    return (values * _shares(weights, values.device)).sum()


def _maximisers(coordinates: PotentialCoordinates, network: Potential, source: Tensor, target: Tensor) -> Tensor:
    def potential(rows: Tensor) -> tuple[Tensor, Tensor]:
        linear = coordinates.start(rows)
        (value, gradient) = network.value_and_gradient(coordinates.project(rows))
        return (linear * rows).sum(1) / 2 + value, linear + coordinates.lift(gradient)

    (values, images) = potential(source)
    reach = _REACH * source.norm(dim=1).max()
    best, chosen = (target @ source.T - values).max(1, keepdim=True)
    rows = source[chosen[:, 0]]
    image = images[chosen[:, 0]]
    step = torch.full_like(best, _FIRST_STEP)
    for attempt in range(1 + _ASCENT_STEPS):
        # The Gaussian map's inverse is the first guess, and then stands in for the Hessian's.
        trial = rows + step * coordinates.inverse(target - image) if attempt else coordinates.inverse(target)
        value, trial_image = potential(trial)
        gain = ((trial * target).sum(1) - value)[:, None]
        # Far from the source's rows the potential is arbitrary, and a maximum there would give a huge gradient.
        better = (gain > best) & (trial.norm(dim=1, keepdim=True) <= reach)
        rows = torch.where(better, trial, rows)
        image = torch.where(better, trial_image, image)
        best = gain.where(better, best)
        step = step * torch.where(better, _GROW, _SHRINK).to(step) if attempt else step
    return rows
