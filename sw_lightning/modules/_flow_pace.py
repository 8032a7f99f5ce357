"""How fast a flow moves under lr="auto", and when it has arrived."""

import math
from typing import Any

import torch
from torch import Tensor

from sw_lightning.modules._flow import final_decay

# Steps past the best one shake swapped particles loose. From about 1.6 on, the noise of few slices in many dimensions
# keeps particles from settling.
_OVERSHOOT = 1.3
_LEAST_GAIN = 0.02
_PATIENCE_WINDOWS, _COLDEST = 3, 1 / 64
_STUCK_WINDOWS = 6
# While it is reheated, a flow takes unstable steps whenever its squared distance is below a share of the first.
_UNSTABLE, _HEATS = 2.3, (0.03, 0.3, 1.0, 1.0)
# Squared distances within this factor of the rounding error may be nothing but rounding.
_ROUNDING_MARGIN = 1e5


class FlowPace:
    """The rate as a share of the best step for a fixed matching.

    Clouds that can match exactly keep a high rate, as the slices' noise vanishes with the error. One run in some dozens
    ends in a local minimum, and is reheated for a window. Other clouds keep a noise floor in proportion to the rate, so
    it is halved whenever progress stalls.
    """

    def __init__(self, state: dict[str, Any], can_match: bool, total_steps: int) -> None:
        self._state, self._can_match, self._total_steps = state, can_match, total_steps

    @staticmethod
    def fresh_state() -> dict[str, Any]:
        return {"converged": False, "best": math.inf, "stalled": 0, "cooling": 1.0, "reheats": 0, "hot_below": 0.0}

    def share(self, step: int) -> float:
        left = final_decay(step, self._total_steps)
        return (_OVERSHOOT if self._can_match else 1.0) * min(self._state["cooling"], left)

    def heated(self, direction: Tensor, squared: Tensor) -> Tensor:
        ceiling = self._state["hot_below"]
        return direction * torch.where(squared < ceiling, _UNSTABLE, 1.0) if ceiling else direction

    def observe(self, step: int, level: float, rounding: float) -> None:
        """Take in a window's squared distance, beside the squared rounding error of a coordinate."""
        state = self._state
        state["stalled"] = 0 if level < (1 - _LEAST_GAIN) * state["best"] else state["stalled"] + 1
        state["best"] = min(state["best"], level)
        if state["hot_below"]:
            state.update(hot_below=0.0, stalled=0, best=math.inf)
        elif level <= _ROUNDING_MARGIN * rounding:
            state["converged"] = state["stalled"] > 0
        elif not self._can_match:
            if state["stalled"] >= _PATIENCE_WINDOWS:
                state.update(cooling=state["cooling"] / 2, stalled=0, best=level)
                state["converged"] = state["cooling"] < _COLDEST
        elif state["stalled"] >= _STUCK_WINDOWS and state["reheats"] < len(_HEATS) and self._has_time(step):
            state.update(hot_below=_HEATS[state["reheats"]] * state["start"], reheats=state["reheats"] + 1)

    def _has_time(self, step: int) -> bool:
        return self._total_steps <= 0 or 2 * step < self._total_steps
