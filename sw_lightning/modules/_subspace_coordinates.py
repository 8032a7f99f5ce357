"""Coordinates in which a network moves only the leading principal components of rows."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sw_lightning._common.gaussians import bounded, column_units
from sw_lightning.modules._coordinates import Coordinates, Network
from sw_lightning.stages import Batch, Subspace

_MOST_FLOW_COMPONENTS = 64
_MOST_LOG_STRETCH = 1.5
# In more, uniform slices are too weak a signal, and the later stages do better.
_MOST_COMPONENTS = 32
# How far past the training rows' coordinates the network and the loss look, as a share of their range.
_MARGIN = 0.25


class SubspaceCoordinates(Coordinates):
    """The network moves rows, which earlier stages have brought near the target, in its leading components alone.

    The network is built before their number is known, so the coordinates that are not needed stay 0. They are also
    bounded, so that a far row neither dominates the loss nor gets a wild correction.
    """

    centre: Tensor
    project: Tensor
    lift: Tensor
    bounds: Tensor
    costs: Tensor
    _in_use: Tensor | None
    has_unit = False

    def __init__(self, input_dim: int, dim: int, most: int = _MOST_COMPONENTS) -> None:
        width = min(dim, most)
        super().__init__(width, width)
        for name, shape in {
            "centre": (dim,),
            "project": (dim, width),
            "lift": (width, dim),
            "bounds": (2, width),
            "costs": (width,),
        }.items():
            self.register_buffer(name, torch.zeros(shape))
        self._in_use = None

    def fit(self, rows: Batch) -> None:
        source, target = rows.without_far_values().unweighted()[:2]
        (subspace := Subspace()).fit(target, min(self.widths[0], _MOST_COMPONENTS))
        self._take(subspace)
        self._take_costs((self.lift.cpu() / column_units(target)).square().sum(1).float())
        self._take_bounds(self._unbounded(torch.cat([source, target]).to(self.centre)))

    def _take(self, subspace: Subspace) -> None:
        unused = (0, len(self.lift) - len(subspace.lift))
        self.fitted.fill_(1)
        self.centre.copy_(subspace.centre)
        self.project.copy_(pad(subspace.project, unused))
        self.lift.copy_(pad(subspace.lift.T, unused).T)

    def _take_costs(self, costs: Tensor) -> None:
        """They undo the whitening."""
        self.costs.copy_(costs * (costs > 0).sum() / costs.sum().clamp_min(1e-30))

    def _take_bounds(self, standard: Tensor) -> None:
        low, high = standard.aminmax(dim=0)
        self.bounds.copy_(torch.stack([low.lerp(high, -_MARGIN), high.lerp(low, -_MARGIN)]))

    def _unbounded(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) @ self.project

    def _padded(self, inputs: Tensor) -> Tensor:
        """A generator's noise has another width, until its start has been fitted."""
        return inputs if inputs.shape[1] == len(self.centre) else pad(inputs, (0, len(self.centre) - inputs.shape[1]))

    def standard_inputs(self, inputs: Tensor) -> Tensor:
        return self._unbounded(inputs).clamp(self.bounds[0], self.bounds[1])

    def standard_target(self, target: Tensor) -> Tensor:
        return self.standard_inputs(target)

    def moved(self, standard: Tensor, network: Network) -> Tensor:
        change = network(standard)
        return standard + (change if self._in_use is None else change * self._in_use.to(change.device))

    def read_buffers(self) -> None:
        in_use = self.bounds[1] > self.bounds[0]
        self._in_use = None if in_use.all() else in_use.to(self.bounds)

    def move_costs(self) -> Tensor:
        return self.costs

    def forward(self, inputs: Tensor, network: Network) -> Tensor:
        inputs = self._padded(inputs)
        return inputs + network(self.standard_inputs(inputs)) @ self.lift


def whole_width(input_dim: int, dim: int) -> SubspaceCoordinates:
    """A network of the user's was built for d columns."""
    return SubspaceCoordinates(input_dim, dim, dim)


class FlowCoordinates(SubspaceCoordinates):
    """Up to 64 components of both clouds together, and then the log length of what they leave out, the remainder.

    The network may stretch a row's remainder, but its direction passes through.
    """

    units: Tensor
    length: Tensor
    sharpens = False

    def __init__(self, input_dim: int, dim: int) -> None:
        super().__init__(input_dim, dim, _MOST_FLOW_COMPONENTS)
        width = self.widths[0] + 1
        self.widths = width, width
        self.bounds = torch.zeros(2, width)
        self.costs = torch.zeros(width)
        self.register_buffer("units", torch.ones(dim))
        self.register_buffer("length", torch.tensor([0.0, 1.0]))  # the mean and the deviation of its log

    def fit(self, rows: Batch) -> None:
        clouds = [bounded(cloud) for cloud in rows.without_far_values().unweighted()[:2]]
        pooled = torch.cat(clouds).cpu().float()
        (subspace := Subspace()).fit(pooled, len(self.lift), left_out=0.0)
        self._take(subspace)
        self.units.copy_(column_units(pooled).float())
        lengths = self._parts(pooled.to(self.centre))[2].float()
        costs = (self.lift / self.units).float().square().sum(1)
        self.length.copy_(torch.stack([lengths.mean(), lengths.std().clamp_min(1e-3)]))
        # Less than this is rounding.
        has_remainder = lengths.cpu().quantile(0.1).exp().item() > 1e-3 * costs.sum().sqrt().item()
        cost = (self.length[0].exp() * self.length[1]).square()
        self._take_costs(torch.cat([costs, cost[None] * has_remainder]))
        self._take_bounds(self._unbounded(pooled.to(self.centre)) * (self.costs > 0))

    def _parts(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = (centred := rows - self.centre) @ self.project
        remainder = centred - scores @ self.lift
        return scores, remainder, (remainder / self.units).float().square().sum(1).clamp_min(1e-30).log() / 2

    def _joined(self, scores: Tensor, lengths: Tensor) -> Tensor:
        return torch.cat([scores, ((lengths[:, None] - self.length[0]) / self.length[1]).to(scores.dtype)], dim=1)

    def _unbounded(self, rows: Tensor) -> Tensor:
        scores, _, lengths = self._parts(rows)
        return self._joined(scores, lengths)

    def forward(self, inputs: Tensor, network: Network) -> Tensor:
        scores, remainder, lengths = self._parts(inputs := self._padded(inputs))
        change = network(self._joined(scores, lengths).clamp(self.bounds[0], self.bounds[1]))
        stretch = (change[:, -1:] * self.length[1]).clamp(-_MOST_LOG_STRETCH, _MOST_LOG_STRETCH).exp() - 1
        return inputs + change[:, :-1] @ self.lift + stretch * remainder
