"""Notice divergence, and go back to the last good weights."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from sw_lightning._checks import choose

WINDOW = 25
"""Updates between checks. A check waits for the device, which every step should not."""

_MOST_BACK_OFFS = 12
# How far the squared distance may grow. A run that may not back off is stopped only when it is beyond hope.
_GROWTH = {"back_off": 10.0, "stop": 1e6}


class DivergenceError(RuntimeError):
    """Training diverged, and a lower rate was not allowed or did not help."""


class DivergenceGuard:
    """Watches squared distances in windows.

    Attributes:
        rate_share: The share of the rate that is left after backing off.
        level: The median of the last window, or None if there was none or it diverged.
    """

    def __init__(self, on_divergence: str) -> None:
        self._policy = choose("on_divergence", on_divergence, _GROWTH)
        self.rate_share, self.back_offs = 1.0, 0
        self.level: float | None = None
        self._limit: float | None = None
        self._window: list[Tensor] = []
        self._good: dict[str, Tensor] = {}

    @property
    def started(self) -> bool:
        return self._limit is not None

    @property
    def window_is_full(self) -> bool:
        return len(self._window) >= WINDOW

    def start(self, squared_distance: float, spread: float, weights: Mapping[str, Tensor]) -> None:
        """Clouds may start closer than training's own noise, so errors within the data's ``spread`` never count."""
        if not math.isfinite(squared_distance):
            raise ValueError(f"the loss is {squared_distance} before any update; check the data for NaN or infinity")
        self._limit = _GROWTH[self._policy] * max(squared_distance, spread)
        self._remember(weights)

    def record(self, squared_distance: Tensor) -> None:
        self._window.append(squared_distance.detach())

    def check(self, weights: Mapping[str, Tensor], step: int) -> bool:
        """Close the window, and return whether it was sound. If it was not, ``weights`` are restored in place."""
        if not self._window or self._limit is None:
            return True
        values = torch.stack([value.to(self._window[-1]) for value in self._window]).cpu()
        self._window, self.level = [], values.median().item()
        if not (values.isfinite().all() and all_finite(weights)):
            self.recover(weights, step, "the loss or the weights are no longer finite")
        elif self.level > self._limit or values[-3:].min() > 100 * self._limit:
            self.recover(weights, step, f"the squared distance grew to {values[-1]:.3g}")
        elif values[-1] <= self._limit:
            self._remember(weights)
        return self.level is not None

    def recover(self, weights: Mapping[str, Tensor], step: int, cause: str) -> None:
        for name, good in self._good.items():
            weights[name].copy_(good)
        self._window, self.level = [], None
        if self._policy == "stop" or self.back_offs == _MOST_BACK_OFFS or not self._good:
            tried = f", even at {self.rate_share:.2g} of the rate" if self.back_offs else ""
            raise DivergenceError(
                f"training diverged by step {step}{tried}: {cause}. Use a lower rate or lr='auto', "
                "and check the data for NaN"
            )
        # One halving mends a rate just past the edge. A rate that fails again may be far past it.
        self.rate_share /= 2 if self.back_offs < 2 else 4
        self.back_offs += 1
        rank_zero_info(
            f"Training began to diverge by step {step}: {cause}. "
            f"Backing off to the last good weights and {self.rate_share:.2g} of the rate."
        )

    def _remember(self, weights: Mapping[str, Tensor]) -> None:
        self._good = {name: value.clone() for name, value in weights.items()}

    def state_dict(self) -> dict[str, Any]:
        return {
            "rate_share": self.rate_share,
            "back_offs": self.back_offs,
            "limit": self._limit,
            "window": list(self._window),
            "good": self._good,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.rate_share, self.back_offs, self._limit = state["rate_share"], state["back_offs"], state["limit"]
        self._window, self._good = list(state["window"]), dict(state["good"])


def all_finite(weights: Mapping[str, Tensor]) -> bool:
    sums = [value.sum(dtype=torch.float32) for value in weights.values() if value.is_floating_point()]
    return bool(torch.stack(sums).isfinite().all())
