"""The two curvatures that limit a step on an SW loss: the slices' and the network's."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import derived_generator

_POWER_ITERATIONS = 8
_PROBE_LENGTH = 1e-2

Vector = Sequence[Tensor]


def slice_curvature(directions: Tensor, weights: Tensor | None = None) -> float:
    """``tr(M^2) / tr M``, where ``M = sum_l r_l theta_l theta_l'`` is half the Hessian of SW_2^2 in one particle.

    For a fixed matching, the step that most reduces the expected squared error is half its inverse, and twice that
    step diverges. For L uniform directions in R^d it is about ``(L + d - 1) / (L d)``, and for one direction 1.

    Args:
        directions: Shape (L, d).
        weights: The r_l, shape (L,). None means 1 / L each.
    """
    with full_precision(directions.device):
        scaled = directions * (len(directions) ** -0.5 if weights is None else weights.abs().sqrt()[:, None])
        gram = scaled @ scaled.T if len(scaled) <= scaled.shape[1] else scaled.T @ scaled
        return (gram.square().sum() / gram.trace()).item()


def network_curvature(forward: Callable[[], Tensor], parameters: Sequence[Tensor]) -> float:
    """The largest eigenvalue of J'J / n, for the Jacobian J of n output rows, over all ranks, in the parameters.

    Products with J are finite differences, since not every layer has a forward derivative. The parameters are left
    exactly as they were.

    Args:
        forward: Returns this rank's rows, shape (n, d). It must give the same result at each call.
        parameters: Tensors in float32 or float64.
    """
    originals = [parameter.detach().clone() for parameter in parameters]

    def product(vector: Vector) -> Vector:
        with torch.no_grad():
            for parameter, part in zip(parameters, vector, strict=True):
                parameter.add_(part, alpha=_PROBE_LENGTH)
            moved = forward()
            for parameter, original in zip(parameters, originals, strict=True):
                parameter.copy_(original)
        with torch.enable_grad():
            output = forward()
        if not output.requires_grad:
            return [torch.zeros_like(parameter) for parameter in parameters]
        rows = sum(count for (count,) in group.gather_integers([len(output)], output.device))
        change = (moved - output.detach()) / (_PROBE_LENGTH * rows)
        pulled_back = torch.autograd.grad(output, parameters, change, materialize_grads=True)
        return [group.sum_over_ranks(part) for part in pulled_back]

    return group.agreed(top_eigenpair(product, parameters)[0], parameters[0].device)


def top_eigenpair(
    product: Callable[[Vector], Vector], like: Vector, start: Vector | None = None, iterations: int = _POWER_ITERATIONS
) -> tuple[float, Vector]:
    """The largest eigenvalue of a symmetric operator, and its eigenvector, by power iteration.

    Args:
        product: Applies the operator to a unit vector, which is a list of tensors.
        like: Tensors of the vector's shapes.
        start: An earlier eigenvector, from which fewer iterations are needed. None is a fixed random vector.
        iterations: The number of products.
    """
    generator = derived_generator("curvature")
    vector = start or [torch.randn(part.shape, generator=generator, dtype=torch.float32).to(part) for part in like]
    length = _length(vector)
    for _ in range(iterations):
        if not 0 < length < math.inf:
            break
        vector = product([part / length for part in vector])
        length = _length(vector)
    return length, vector


def _length(parts: Vector) -> float:
    return torch.stack([part.float().norm() for part in parts]).norm().item()
