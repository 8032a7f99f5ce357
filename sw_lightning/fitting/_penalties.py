"""What a translator descends beside SW, which does not care which row goes where."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.batch import Batch
from sw_lightning._common.numerics import full_precision
from sw_lightning.maps import Body, Potential, Residual

Penalty = Callable[[Body, Batch, Tensor, float], Tensor]
"""Gets the network's operation, a standard batch, its moved source, and the fraction of the run that is done."""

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

    def __call__(self, body: Body, rows: Batch, moved: Tensor, progress: float) -> Tensor:
        weight = self.first * (self.last / self.first) ** progress
        return weight * _mean((moved - rows.source).flatten(1).float().square().mean(1), rows.source_weights)


@dataclass(frozen=True)
class SemiDual:
    """Kantorovich's semi-dual ``E f(x) + E max_z (<z, y> - f(z))``, over d. Its minimiser f moves points least.

    The maximiser starts at the best row of the batch (Korotin et al., 2021), and is then improved by ascent. It stays
    inexact, which is a bias, so the weight falls from ``first`` to ``last`` and SW gets the last word.
    """

    first: float
    last: float

    def __call__(self, body: Body, rows: Batch, moved: Tensor, progress: float) -> Tensor:
        if not (isinstance(body, Residual) and isinstance(network := body.network, Potential)):
            raise ValueError("the semi-dual needs the coordinates and the network of the optimal preset")
        with full_precision(moved.device):
            with torch.no_grad():
                partners = _maximisers(body, network, rows.source, rows.target)
            values = network.value(body.project(torch.cat([rows.source, partners]))).split([len(moved), len(partners)])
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


def _maximisers(body: Residual, network: Potential, source: Tensor, target: Tensor) -> Tensor:
    def potential(rows: Tensor) -> tuple[Tensor, Tensor]:
        linear = body.start(rows)
        value, gradient = network.value_and_gradient(body.project(rows))
        return (linear * rows).sum(1) / 2 + value, linear + body.lift(gradient)

    values, images = potential(source)
    reach = _REACH * source.norm(dim=1).max()
    best, chosen = (target @ source.T - values).max(1, keepdim=True)
    rows = source[chosen[:, 0]]
    image = images[chosen[:, 0]]
    step = torch.full_like(best, _FIRST_STEP)
    for attempt in range(1 + _ASCENT_STEPS):
        # The Gaussian map's inverse is the first guess, and then stands in for the Hessian's.
        trial = rows + step * body.back(target - image) if attempt else body.back(target)
        value, trial_image = potential(trial)
        gain = ((trial * target).sum(1) - value)[:, None]
        # Far from the source's rows the potential is arbitrary, and a maximum there would give a huge gradient.
        better = (gain > best) & (trial.norm(dim=1, keepdim=True) <= reach)
        rows = torch.where(better, trial, rows)
        image = torch.where(better, trial_image, image)
        best = gain.where(better, best)
        step = step * torch.where(better, _GROW, _SHRINK).to(step) if attempt else step
    return rows
