"""Notice divergence, and go back to the last good weights."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sw_lightning._common import distributed as group
from sw_lightning._common.checks import choose

WINDOW = 25
"""Updates between the guard's checks. A check waits for the device, which every step should not."""

_MOST_BACK_OFFS = 12
# How far the squared distance may grow. A run that may not back off is stopped only when it cannot come back.
_GROWTH = {"back_off": 10.0, "stop": 1e6}

Weights = Mapping[str, Tensor]


class DivergenceError(RuntimeError):
    """Training diverged, and a lower rate was not allowed or did not help."""


@dataclass
class GuardState:
    """What a ``DivergenceGuard`` remembers.

    Attributes:
        rate_share: The share of the rate that is left after backing off.
        back_offs: How often it went back.
        start: The first squared distance.
        limit: The most that the squared distance may be. None before ``start``.
        window: The squared distances since the last check.
        good: Weights whose squared distance was seen to be within the limit.
    """

    rate_share: float = 1.0
    back_offs: int = 0
    start: float = 0.0
    limit: float | None = None
    window: list[Tensor] = field(default_factory=list)
    good: dict[str, Tensor] = field(default_factory=dict)


class DivergenceGuard:
    """Watches squared distances in windows of 25. In a process group, all ranks must make the same calls.

    Args:
        on_divergence: "back_off" to the last good weights and a lower rate, once the squared distance is not finite or
            has grown tenfold. "stop" raises instead, once it is not finite or has grown a millionfold.

    Attributes:
        state: A ``GuardState``.
        level: The median of the last window, or None if there was none or it diverged.
    """

    def __init__(self, on_divergence: str = "back_off") -> None:
        self._policy = choose("on_divergence", on_divergence, _GROWTH)
        self.state = GuardState()
        self.level: float | None = None
        self._candidate: dict[str, Tensor] = {}

    @property
    def started(self) -> bool:
        """Whether ``start`` has been called."""
        return self.state.limit is not None

    @property
    def window_is_full(self) -> bool:
        """Whether ``check`` is due."""
        return len(self.state.window) >= WINDOW

    @property
    def has_grown(self) -> bool:
        """Whether the window's values are finite, and past the limit. All ranks must ask."""
        values = group.mean_over_ranks(torch.stack(self.state.window))
        return bool(values.isfinite().all() & (values.max() > (self.state.limit or math.inf)))

    def start(self, squared_distance: float, spread: float, weights: Weights) -> None:
        """Clouds may start closer than training's own noise, so errors within the data's ``spread`` never count."""
        if not math.isfinite(squared_distance):
            raise ValueError(f"the loss is {squared_distance} before any update; check the data for NaN or infinity")
        self.state.start, self.state.limit = squared_distance, _GROWTH[self._policy] * max(squared_distance, spread)
        self.state.good = _copied(weights)

    def record(self, squared_distance: Tensor, weights: Callable[[], Weights]) -> None:
        """Take in the squared distance that the present weights gave, before they are updated."""
        self.state.window.append(squared_distance.detach().float())
        if self.window_is_full:
            self._candidate = _copied(weights())

    def check(self, weights: Weights, step: int, final: Tensor | None = None) -> bool:
        """Close the window, and return whether it was sound. If it was not, ``weights`` are restored in place.

        Args:
            weights: The live tensors, by name.
            step: The number of updates made, for messages.
            final: At a run's end, the squared distance after the last update.

        Raises:
            DivergenceError: If it may not back off, or has done so twelve times.
        """
        state = self.state
        candidate = self._candidate
        seen = [*state.window, *([] if final is None else [final.detach().float()])]
        if not seen or state.limit is None:
            return True
        values = group.mean_over_ranks(torch.stack([value.to(seen[-1].device) for value in seen])).cpu()
        state.window = []
        self._candidate = {}
        self.level = values.median().item()
        if not (values.isfinite().all() and _all_finite(weights)):
            self.recover(weights, step, "the loss or the weights are no longer finite")
        elif (
            self.level > state.limit
            or values[-3:].min() > 100 * state.limit
            or (final is not None and values[-1] > state.limit)
        ):
            self.recover(weights, step, f"the squared distance grew to {values[-1]:.3g}")
        elif candidate and values[-1] <= state.limit:
            state.good = candidate
        return self.level is not None

    def mend(self, weights: Weights, step: int) -> bool:
        """Recover at once if ``weights`` are not finite, as before saving them. Returns whether they were sound."""
        if not (sound := _all_finite(weights)):
            self.recover(weights, step, "the weights are no longer finite")
        return sound

    def recover(self, weights: Weights, step: int, cause: str) -> None:
        """Restore the last good weights in place, lower the rate, and say why."""
        state = self.state
        for name, good in state.good.items():
            if name in weights and weights[name].shape == good.shape:
                weights[name].copy_(good)
        state.window = []
        self.level = None
        if self._policy == "stop" or state.back_offs == _MOST_BACK_OFFS or not state.good:
            tried = f", even at {state.rate_share:.2g} of the rate" if state.back_offs else ""
            raise DivergenceError(
                f"training diverged by step {step}{tried}: {cause}. Use a lower rate or lr='auto', "
                "and check the data for NaN"
            )
        # One halving mends a rate just past the edge. A rate that fails again may be far past it.
        state.rate_share /= 2 if state.back_offs < 2 else 4
        state.back_offs += 1
        from lightning.pytorch.utilities import rank_zero_info  # slow to import

        rank_zero_info(
            f"Training began to diverge by step {step}: {cause}. Backing off to the last good weights, "
            f"and to {state.rate_share:.2g} of the learning rate."
        )


def _copied(weights: Weights) -> dict[str, Tensor]:
    return {name: value.detach().clone() for name, value in weights.items()}


def _all_finite(weights: Weights) -> bool:
    sums = [value.sum(dtype=torch.float32) for value in weights.values() if value.is_floating_point()]
    return not sums or bool(torch.stack([total.to(sums[0].device) for total in sums]).isfinite().all())
