"""The two curvatures that limit a step on an SW loss: the slices' and the network's."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sw_lightning import _distributed as group
from sw_lightning._numerics import full_precision
from sw_lightning._random import derived_generator

_POWER_ITERATIONS = 8
_PROBE_LENGTH = 1e-2


def slice_curvature(directions: Tensor, weights: Tensor | None) -> float:
    """``tr(M^2) / tr M``, where ``M = sum_l r_l theta_l theta_l'`` is half the Hessian of SW_2^2 in one particle.

    For a fixed matching, the step that most reduces the expected squared error is half its inverse, and twice that
    step diverges. For L uniform directions in R^d it is about ``(L + d - 1) / (L d)``, and for one direction 1.
    """
    with full_precision(directions.device):
        scaled = directions * (len(directions) ** -0.5 if weights is None else weights.abs().sqrt()[:, None])
        gram = scaled @ scaled.T if len(scaled) <= scaled.shape[1] else scaled.T @ scaled
        return (gram.square().sum() / gram.trace()).item()


def network_curvature(forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> float:
    """The largest eigenvalue of J'J / n, for the Jacobian J of n output rows, over all ranks, in the parameters.

    Products with J are finite differences, since not every layer has a forward derivative. ``forward`` must give the
    same result at each call. The parameters are left exactly as they were.
    """
    originals = [parameter.detach().clone() for parameter in parameters]
    generator = derived_generator("curvature")
    vector = [torch.randn(parameter.shape, generator=generator).to(parameter) for parameter in parameters]
    length = _length(vector)
    for _ in range(_POWER_ITERATIONS):
        if not 0 < length < float("inf"):
            break
        with torch.no_grad():
            for parameter, part in zip(parameters, vector, strict=True):
                parameter.add_(part, alpha=_PROBE_LENGTH / length)
            moved = forward()
            for parameter, original in zip(parameters, originals, strict=True):
                parameter.copy_(original)
        with torch.enable_grad():
            output = forward()
        rows = sum(count for (count,) in group.gather_integers([len(output)], output.device))
        change = (moved - output.detach()) / (_PROBE_LENGTH * rows)
        pulled_back = torch.autograd.grad(output, parameters, change, materialize_grads=True)
        vector = [group.sum_over_ranks(part) for part in pulled_back]
        length = _length(vector)
    return group.agreed(length, parameters[0].device)


def _length(parts: Sequence[Tensor]) -> float:
    return torch.stack([part.float().norm() for part in parts]).norm().item()
