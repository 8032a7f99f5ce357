"""Rules that propose a rate, and what they observe of an update."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import check_positive
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import derived_generator
from sw_lightning.loss import LossRecord
from sw_lightning.rates._guard import WINDOW


@dataclass(frozen=True)
class Observation:
    """What is known of an update that is about to be made.

    Attributes:
        step: The number of updates before it.
        total_steps: The run's length, or infinity if that is not known.
        record: What the SW loss saw, if there is one.
        loss: The value that is being descended, if the owner has read it.
        descent: How fast the update lowers that value for each unit of rate. For plain SGD it is ``|gradient|^2``.
    """

    step: int
    total_steps: float = math.inf
    record: LossRecord | None = None
    loss: float | None = None
    descent: float | None = None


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


# At 1 a linear model would be on the edge of stability. Networks flatten themselves during the warm-up, and train
# about equally well from 1 to 4.
_NETWORK_FACTOR = 1.5
STABLE_FACTOR = 0.7
"""For a rate that never decays, and must therefore stay below that edge."""
# Directions that are chosen from the error meet the whole curvature at every step, which leaves no time to flatten.
_ADAPTIVE_SHARE = 0.5
# Momentum m lengthens steps by up to 1 / (1 - m), and less than that where the gradient is noisy.
_MOMENTUM_POWER = 0.7


class RateRule:
    """Proposes a rate from what was observed of an update. Override ``propose``.

    Attributes:
        is_effective: True if the proposal is the rate to use. False if it is a base rate, for ESSF to multiply.
        state: A dataclass of plain values that checkpoints should hold, or None.
    """

    is_effective = True
    state: object = None

    def propose(self, observation: Observation) -> float:
        """Return the rate for the update that ``observation`` describes."""
        raise NotImplementedError


class ConstantRate(RateRule):
    """Always proposes ``rate``. It is a base rate, unless ``is_effective`` is set."""

    def __init__(self, rate: float, is_effective: bool = False) -> None:
        check_positive("rate", rate)
        self.rate = rate
        self.is_effective = is_effective

    def propose(self, observation: Observation) -> float:
        return self.rate


@dataclass
class CurvatureState:
    """The two curvatures of a ``CurvatureRate``. None stands for one that has not been measured."""

    slice_curvature: float | None = None
    network_curvature: float | None = None


class CurvatureRate(RateRule):
    """``factor / (slice curvature * network curvature)``, for SGD on SW_p^2.

    The slices' curvature is read from the loss's record every 25 steps, and is 1 without one. The owner puts the
    network's in ``state.network_curvature``.

    Args:
        factor: None suits a network: 1.5, or 0.75 if the slicer chooses its directions from the data.
        network_curvature: The first value, if it is known. For n free particles it is 1 / n.
        momentum: SGD's. It multiplies the rate by ``(1 - momentum)^0.7``.
    """

    state: CurvatureState

    def __init__(
        self, factor: float | None = None, network_curvature: float | None = None, momentum: float = 0.0
    ) -> None:
        if factor is not None:
            check_positive("factor", factor)
        self.factor = factor
        self.momentum = momentum
        self.state = CurvatureState(network_curvature=network_curvature)

    def propose(self, observation: Observation) -> float:
        state = self.state
        record = observation.record
        if state.network_curvature is None:
            raise ValueError("the network's curvature has not been measured; set state.network_curvature first")
        if record is not None and (state.slice_curvature is None or observation.step % WINDOW == 0):
            new = slice_curvature(record.directions, record.slice_weights)
            if 0 < new < math.inf:
                state.slice_curvature = new if state.slice_curvature is None else (state.slice_curvature + new) / 2
        factor = self.factor or _NETWORK_FACTOR * (_ADAPTIVE_SHARE if record and _follows_the_data(record) else 1)
        factor *= (1 - self.momentum) ** _MOMENTUM_POWER
        return factor / ((state.slice_curvature or 1.0) * state.network_curvature)


def _follows_the_data(record: LossRecord) -> bool:
    """A slicer that states its scaling ignores the data if it loses more, the more dimensions the data leaves empty."""
    if record.slicer is None or record.slicer.has_features:
        return record.adaptive
    on_line, on_plane = (record.slicer.scaling(max(record.directions.shape[1], 2), k, 2) for k in (1, 2))
    return record.adaptive if on_line is None else on_line == on_plane


class PolyakRate(RateRule):
    """Polyak's step ``2 loss / descent``, which minimises a quadratic loss whose least value is 0.

    Args:
        ceiling: A rule for the most that may be proposed.
        momentum: SGD's. It multiplies the rate by ``1 - momentum``.
    """

    def __init__(self, ceiling: RateRule, momentum: float = 0.0) -> None:
        self.ceiling = ceiling
        self.momentum = momentum
        self.state = ceiling.state

    def propose(self, observation: Observation) -> float:
        if observation.loss is None or observation.descent is None:
            raise ValueError("Polyak's step needs the observation's loss and descent")
        rate = self.ceiling.propose(observation)
        if observation.descent > 0 and 0 < 2 * observation.loss / observation.descent < rate:
            rate = 2 * observation.loss / observation.descent
        return rate * (1 - self.momentum)
