"""A network that works only where the data lives."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sw_lightning._common.gaussians import column_units
from sw_lightning.modules._frames import Frame
from sw_lightning.stages import Batch, Subspace

# In more, uniform slices are too weak a signal, and the later stages do better.
_MOST_COMPONENTS = 32
# How far past the training rows' coordinates the network and the loss look, as a share of their range.
_MARGIN = 0.25


class SubspaceFrame(Frame):
    """The network moves rows, which earlier stages have brought near the target, in its leading components alone.

    The network is built before their number is known, so the coordinates that are not needed stay 0. They are also
    bounded, so that a far row neither dominates the loss nor gets a wild correction.
    """

    centre: Tensor
    inlet: Tensor
    outlet: Tensor
    bounds: Tensor
    costs: Tensor
    has_unit = uses_all = False

    def __init__(self, input_dim: int, dim: int, most: int = _MOST_COMPONENTS) -> None:
        width = min(dim, most)
        super().__init__(width, width)
        for name, shape in {
            "centre": (dim,),
            "inlet": (dim, width),
            "outlet": (width, dim),
            "bounds": (2, width),
            "costs": (width,),
        }.items():
            self.register_buffer(name, torch.zeros(shape))

    def fit(self, rows: Batch) -> None:
        source, target = rows.without_far_values().unweighted()[:2]
        (subspace := Subspace()).fit(target, min(self.widths[0], _MOST_COMPONENTS))
        unused = (0, self.widths[0] - len(subspace.outlet))
        low, high = subspace(torch.cat([source, target]).cpu().float()).aminmax(dim=0)
        costs = (subspace.outlet / column_units(target).float()).square().sum(1)  # these undo the whitening
        self.uses_all = False
        self.fitted.fill_(1)
        self.costs.copy_(pad(costs / costs.mean().clamp_min(1e-30), unused))
        self.centre.copy_(subspace.centre)
        self.inlet.copy_(pad(subspace.inlet, unused))
        self.outlet.copy_(pad(subspace.outlet.T, unused).T)
        self.bounds.copy_(pad(torch.stack([low.lerp(high, -_MARGIN), high.lerp(low, -_MARGIN)]), unused))

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        return ((inputs - self.centre) @ self.inlet).clamp(self.bounds[0], self.bounds[1])

    def standard_target(self, target: Tensor) -> Tensor:
        return self.standard_inputs(target)

    def moved(self, standard: Tensor, network: nn.Module) -> Tensor:
        change = network(standard)
        return standard + (change if self.uses_all else change * (self.bounds[1] > self.bounds[0]))

    def settle(self) -> None:
        self.uses_all = bool((self.bounds[1] > self.bounds[0]).all())

    def move_costs(self) -> Tensor:
        return self.costs

    def forward(self, inputs: Tensor, network: nn.Module) -> Tensor:
        if inputs.shape[1] != len(self.centre):  # a generator's noise, before its start has been fitted
            inputs = pad(inputs, (0, len(self.centre) - inputs.shape[1]))
        return inputs + network(self.standard_inputs(inputs)) @ self.outlet


def whole_width(input_dim: int, dim: int) -> SubspaceFrame:
    """A network of the user's was built for d columns."""
    return SubspaceFrame(input_dim, dim, dim)
