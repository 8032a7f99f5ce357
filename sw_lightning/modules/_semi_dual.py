"""Kantorovich's semi-dual, whose minimiser is the potential of the map that moves points least.

For a potential f it is ``E f(x) + E max_z (<z, y> - f(z))``. The maximiser starts at the best row of the batch (Korotin
et al., 2021). That alone is far off in many dimensions, so it is then improved by ascent.
"""

import torch
from torch import Tensor

from sw_lightning.modules._frames import PotentialFrame
from sw_lightning.modules._networks import Potential

_ASCENT_STEPS, _REACH = 5, 1.25
_FIRST_STEP, _GROW, _SHRINK = 0.5, 1.2, 0.4


def semi_dual(frame: PotentialFrame, network: Potential, source: Tensor, target: Tensor) -> Tensor:
    """The part that depends on the network, for each dimension. Both clouds are standard rows."""
    with torch.no_grad():
        partners = _maximisers(frame, network, source, target)
    at_source, at_partners = network.value(frame.inlet(torch.cat([source, partners]))).split([len(source), len(target)])
    return (at_source.mean() - at_partners.mean()) / source.shape[1]


def _maximisers(frame: PotentialFrame, network: Potential, source: Tensor, target: Tensor) -> Tensor:
    def potential(rows: Tensor) -> tuple[Tensor, Tensor]:
        linear, (value, gradient) = frame.start(rows), network.value_and_gradient(frame.inlet(rows))
        return (linear * rows).sum(1) / 2 + value, linear + frame.outlet(gradient)

    (values, images), reach = potential(source), _REACH * source.norm(dim=1).max()
    best, chosen = (target @ source.T - values).max(1, keepdim=True)
    rows, image, step = source[chosen[:, 0]], images[chosen[:, 0]], torch.full_like(best, _FIRST_STEP)
    for attempt in range(1 + _ASCENT_STEPS):
        # The Gaussian map's inverse is the first guess, and then stands in for the Hessian's.
        trial = rows + step * frame.inverse(target - image) if attempt else frame.inverse(target)
        value, trial_image = potential(trial)
        gain = ((trial * target).sum(1) - value)[:, None]
        # Far from the source's rows the potential is arbitrary, and a maximum there would give a huge gradient.
        better = (gain > best) & (trial.norm(dim=1, keepdim=True) <= reach)
        rows, image, best = (
            torch.where(better, trial, rows),
            torch.where(better, trial_image, image),
            gain.where(better, best),
        )
        step = step * torch.where(better, _GROW, _SHRINK).to(step) if attempt else step
    return rows
