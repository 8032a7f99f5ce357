"""The weights that validation chose."""

import math
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sw_lightning._common.random import derived_generator
from sw_lightning.loss import sliced_wasserstein
from sw_lightning.modules._coordinates import Coordinates
from sw_lightning.stages import Batch, discrepancy_after_spread

_VALIDATION_SLICES = 500


Measure = Callable[[Batch], float]


def _sliced_distance(coordinates: Coordinates, training: Batch) -> Measure:
    def measure(rows: Batch) -> float:
        x, y = (coordinates.seen(coordinates.standard_target(cloud)) for cloud in (rows.source, rows.target))
        weights: dict[str, Any] = {"x_weights": rows.source_weights, "y_weights": rows.target_weights}
        slices = derived_generator("validation")
        return sliced_wasserstein(x, y, num_slices=_VALIDATION_SLICES, root=True, generator=slices, **weights).item()

    return measure


def discrepancy(coordinates: Coordinates, training: Batch) -> Measure:
    return discrepancy_after_spread(training.each(lambda part: part.cpu().float()).without_far_values())


@dataclass(frozen=True)
class Stopping:
    """How validation rows choose a network's weights. They are scored every 100 steps, and after the last.

    Attributes:
        measure: From the coordinates and the training rows, makes the function that scores a ``Batch`` of outputs.
            Scores are positive, and lower is better. By default it is SW2 (rooted).
        logged_as: The score's key in the logs.
        tolerance: The share by which later weights may be behind the best. They have learned what the score cannot see.
        least_gain: The share by which they must beat the start, which the best of many noisy scores would by chance.
        patience: Where no number of steps is given, estimators stop after this many scores with no gain.
        least_progress: The share by which a score must beat the best, to count as a gain for any patience.
        averaging: Score and keep a running mean of the weights, which keeps this share of itself at each update. It
            is free of the noise of a high rate, so a run need not reach its decay to be judged.
    """

    measure: Callable[[Coordinates, Batch], Measure] = _sliced_distance
    logged_as: str = "val_sw2"
    tolerance: float = 0.02
    least_gain: float = 0.05
    patience: int | None = None
    least_progress: float = 0.0
    averaging: float = 0.0


class BestWeights(nn.Module):
    """A second copy of the network, so that one checkpoint both predicts with the best weights and resumes exactly."""

    def __init__(self, network: nn.Module, rule: Stopping) -> None:
        super().__init__()
        self.network = deepcopy(network).requires_grad_(False)
        self.mean = deepcopy(self.network) if rule.averaging else None
        self._rule = rule
        self.forget()

    def candidate(self, network: nn.Module) -> nn.Module:
        return network if self.mean is None else self.mean

    @torch.no_grad()
    def follow(self, network: nn.Module, step: int) -> None:
        if self.mean is not None:
            share = max(1 - self._rule.averaging, 4 / (step + 4))
            torch._foreach_lerp_(list(self.mean.parameters()), list(network.parameters()), share)
            for own, live in zip(self.mean.buffers(), network.buffers(), strict=True):
                own.copy_(live)

    def restart_mean(self, network: nn.Module) -> None:
        if self.mean is not None:
            self.mean.load_state_dict(network.state_dict())

    def forget(self) -> None:
        self.step: int | None = None
        self.best = math.inf
        self.stalled = 0

    def offer(self, network: nn.Module, step: int, score: float) -> None:
        """Keep these weights if their score is the best so far, or within noise of it."""
        rule = self._rule
        most = self.best * (1 - rule.least_gain if self.step == 0 and rule.least_gain else 1 + rule.tolerance)
        self.stalled = 0 if score < self.best * (1 - rule.least_progress) else self.stalled + 1
        if score <= most and math.isfinite(score):
            self.network.load_state_dict(network.state_dict())
            self.step, self.best = step, min(score, self.best)

    def get_extra_state(self) -> Tensor:
        """Whole numbers, which an average of ``state_dict``s leaves alone. The score is stored as its bits."""
        bits = torch.tensor(self.best, dtype=torch.float64).view(torch.int64).item()
        return torch.tensor([-1 if self.step is None else self.step, self.stalled, bits])

    def set_extra_state(self, state: Tensor) -> None:
        step, self.stalled, bits = state.long().tolist()
        self.step = None if step < 0 else step
        self.best = torch.tensor(bits).view(torch.float64).item()


class Validation(NamedTuple):
    """Rows as the stages before the network leave them, and the function that scores what it makes of them."""

    rows: Batch
    measure: Measure

    def score(self, coordinates: Coordinates, network: nn.Module) -> float:
        return self.measure(self.rows._replace(source=coordinates(self.rows.source, network)))
