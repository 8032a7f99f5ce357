"""The planes in which two clouds differ most in shape, for pictures."""

from itertools import combinations

import torch
from torch import Tensor

from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.maps import Subspace
from sw_lightning.stages._subspace import principal_subspace
from sw_lightning.transport import Matching, slice_costs

_COMPONENTS = 32
_ROWS = 3000
_ASCENTS = 60
_TURN = 0.3
_CANDIDATES = 6
# In deviations. A few far rows would outweigh a shape that all rows have.
_REACH = 2.5


@torch.inference_mode(False)
def unlike_planes(x: Tensor, y: Tensor, subspace: Subspace | None = None) -> list[Tensor]:
    """One or two maps (d, 2), onto whitened directions along which the W2 between x (n, d) and y (m, d) is largest."""
    x, y = (sample_rows(cloud, _ROWS, derived_generator("planes")).float() for cloud in (x, y))
    subspace = subspace or principal_subspace(y)
    project = subspace.project[:, :_COMPONENTS]
    spreads = subspace(y)[:, :_COMPONENTS].std(0, correction=0).clamp_min(1e-12)
    if len(spreads) < 2:
        return []
    x, y = ((subspace(cloud)[:, :_COMPONENTS] / spreads).clamp(-_REACH, _REACH) for cloud in (x, y))
    directions = torch.eye(len(spreads))
    for step in range(_ASCENTS):
        with torch.enable_grad():
            costs = slice_costs(x, y, leaf := directions.clone().requires_grad_(), Matching(2))
            (slopes,) = torch.autograd.grad(costs.sum(), leaf)
        across = slopes - (slopes * directions).sum(1, keepdim=True) * directions
        turned = directions + _TURN * (1 - step / _ASCENTS) * unit(across)
        # The earlier rows keep their directions, so the most telling go first.
        directions = orthonormalise(turned[costs.argsort(descending=True)]).contiguous()
    directions = directions[:_CANDIDATES]
    # A ring shows only if its two directions share a plane. Their squares then vary against each other.
    dependence = (y @ directions.T).square().T.corrcoef().nan_to_num().abs()
    first = max(combinations(range(len(directions)), 2), key=lambda pair: dependence[pair].item())
    pairs = [list(first), [index for index in range(len(directions)) if index not in first][:2]]
    return [project / spreads @ directions[pair].T for pair in pairs if len(pair) == 2]
