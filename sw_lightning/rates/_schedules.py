"""Schedules, which shape a rate over time."""

import math
from dataclasses import dataclass

from sw_lightning.rates._rules import Observation

_FLOW_DECAY_SHARE = 0.1
_LEAST_GAIN = 0.02
_PATIENCE_WINDOWS = 3
_LEAST_SHARE = 1 / 64
_STUCK_WINDOWS = 6
# Steps past the best one pull swapped particles apart. From about 1.6 on, the noise of few slices in many dimensions
# keeps particles from settling.
_OVERSHOOT = 1.3
# While it is reheated, a flow takes unstable steps whenever its squared distance is below a share of the first.
_UNSTABLE = 2.3
_HEATS = (0.03, 0.3, 1.0, 1.0, 3.0, 3.0)
# Squared distances within this factor of the rounding error may be nothing but rounding.
_ROUNDING_MARGIN = 1e5


class Schedule:
    """Gives the fraction of the proposed rate that is used. Override ``share``.

    Attributes:
        state: A dataclass of plain values that checkpoints should hold, or None.
    """

    state: object = None

    def share(self, observation: Observation) -> float:
        """Return the factor on the rate, for the update that ``observation`` describes."""
        raise NotImplementedError


class WarmUpDecay(Schedule):
    """A linear rise from 0, and a linear fall to 0 at the run's end, if that is known.

    Args:
        warm_up: The steps of the rise. It takes at most a quarter of the run.
        decay: The share of the run that the fall takes.
    """

    def __init__(self, warm_up: int = 50, decay: float = 0.5) -> None:
        self.warm_up = warm_up
        self.decay = decay

    def share(self, observation: Observation) -> float:
        step = observation.step
        total = observation.total_steps
        rise = (step + 1) / min(self.warm_up, total / 4) if self.warm_up else 1.0
        fall = (1 - step / total) / self.decay if self.decay else 1.0
        return max(0.0, min(1.0, rise, fall))


@dataclass
class StallState:
    """The progress of a ``HalveOnStall`` or ``ReheatOnStall``, counted in windows of 25 updates."""

    converged: bool = False
    best: float = math.inf
    stalled: int = 0
    cooling: float = 1.0
    reheats: int = 0
    hot_below: float = 0.0
    stuck_at: float = 0.0


class HalveOnStall(Schedule):
    """Halves the rate whenever three windows bring no gain of 2%, and has converged after seven halvings.

    It suits a flow whose clouds cannot match exactly, since its noise is in proportion to the rate. The rate also falls
    to 0 over the last tenth of the run.
    """

    state: StallState

    def __init__(self) -> None:
        self.state = StallState()
        self._ending = WarmUpDecay(0, _FLOW_DECAY_SHARE)

    def share(self, observation: Observation) -> float:
        return min(self.state.cooling, self._ending.share(observation))

    def review(self, observation: Observation, level: float, start: float, rounding: float) -> None:
        """Take in a window's squared distance, the run's first one, and the squared rounding error of a coordinate."""
        state = self.state
        state.stalled = 0 if level < (1 - _LEAST_GAIN) * state.best else state.stalled + 1
        state.best = min(state.best, level)
        if state.hot_below:
            state.hot_below = 0.0
            state.stalled = 0
            state.best = math.inf
        elif level <= _ROUNDING_MARGIN * rounding:
            state.converged = state.stalled > 0
        else:
            self._react(observation, level, start)

    def _react(self, observation: Observation, level: float, start: float) -> None:
        state = self.state
        if state.stalled >= _PATIENCE_WINDOWS:
            state.cooling = state.cooling / 2
            state.stalled = 0
            state.best = level
            state.converged = state.cooling < _LEAST_SHARE


class ReheatOnStall(HalveOnStall):
    """Runs at 1.3 times the rate, and leaves a local minimum by taking unstable steps for one window.

    It suits a flow whose clouds can match exactly, since its noise vanishes with the error. It has converged at
    rounding error, and reheats up to six times, while the run has time to settle again.
    """

    @property
    def stuck(self) -> bool:
        """Whether progress has stopped short of rounding error, with no reheating getting past that level since."""
        return not self.state.converged and self.state.best > self.state.stuck_at / 4 > 0

    def share(self, observation: Observation) -> float:
        hot = observation.loss is not None and observation.loss < self.state.hot_below
        return _OVERSHOOT * super().share(observation) * (_UNSTABLE if hot else 1.0)

    def _react(self, observation: Observation, level: float, start: float) -> None:
        if self.state.stalled < _STUCK_WINDOWS:
            return
        self.state.stuck_at = level
        # Settling again takes about as long as each earlier attempt did.
        has_time = observation.step * (1 + 1 / (self.state.reheats + 1)) < observation.total_steps
        if self.state.reheats < len(_HEATS) and has_time:
            self.state.hot_below = _HEATS[self.state.reheats] * start
            self.state.reheats += 1
