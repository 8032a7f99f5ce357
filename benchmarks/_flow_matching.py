"""OT-CFM (Tong et al., 2024), with the pairing and the paths of the authors' package, torchcfm."""

import time
from importlib import import_module

import torch
from torch import Tensor, nn

_BATCH = 256
_EULER_STEPS = 50


def ot_cfm(
    source: Tensor, target: Tensor, inputs: Tensor, seconds: float, width: float, rate: float, seed: int
) -> Tensor:
    """Translate ``inputs`` after training for that much CPU time, with a learning rate that decays to its end."""
    torch.manual_seed(seed)
    matcher = import_module("torchcfm").ExactOptimalTransportConditionalFlowMatcher(sigma=0.0)
    centre = target.mean(0)
    unit = (target - centre).std()
    source, target, inputs = ((rows - centre) / unit for rows in (source, target, inputs))
    dim, hidden = target.shape[1], int(width)
    layers = [layer for before in (dim + 1, hidden, hidden) for layer in (nn.Linear(before, hidden), nn.SiLU())]
    field = nn.Sequential(*layers, nn.Linear(hidden, dim))
    optimizer = torch.optim.Adam(field.parameters())
    end = time.process_time() + seconds
    while (left := (end - time.process_time()) / seconds) > 0:
        optimizer.param_groups[0]["lr"] = rate * min(1, 2 * left)
        batches = (cloud[torch.randint(len(cloud), (_BATCH,))] for cloud in (source, target))
        times, places, velocities = matcher.sample_location_and_conditional_flow(*batches)
        optimizer.zero_grad()
        (field(torch.cat([places, times[:, None]], 1)) - velocities).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        for step in range(_EULER_STEPS):
            times = torch.full((len(inputs), 1), (step + 0.5) / _EULER_STEPS)
            inputs = inputs + field(torch.cat([inputs, times], 1)) / _EULER_STEPS
    return centre + unit * inputs
