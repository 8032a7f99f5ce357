"""Rules that propose a rate."""

import math
from dataclasses import dataclass

from sw_lightning._common.checks import check_positive
from sw_lightning.loss import LossRecord
from sw_lightning.rates._curvature import slice_curvature
from sw_lightning.rates._guard import WINDOW
from sw_lightning.rates._observation import Observation

# At 1 a linear model would be on the edge of stability. Networks flatten themselves during the warm-up, and train
# about equally well from 1 to 4.
_NETWORK_FACTOR = 1.5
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
        self.rate, self.is_effective = rate, is_effective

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
        self.factor, self.momentum = factor, momentum
        self.state = CurvatureState(network_curvature=network_curvature)

    def propose(self, observation: Observation) -> float:
        state, record = self.state, observation.record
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
        self.ceiling, self.momentum, self.state = ceiling, momentum, ceiling.state

    def propose(self, observation: Observation) -> float:
        if observation.loss is None or observation.descent is None:
            raise ValueError("Polyak's step needs the observation's loss and descent")
        rate = self.ceiling.propose(observation)
        if observation.descent > 0 and 0 < 2 * observation.loss / observation.descent < rate:
            rate = 2 * observation.loss / observation.descent
        return rate * (1 - self.momentum)
