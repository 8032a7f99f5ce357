"""The passing state of a module in training, and its watch for batches that are not shuffled."""

import math
from dataclasses import dataclass, field

import torch
from lightning.pytorch.utilities import rank_zero_warn
from torch import Tensor
from torch.optim import Optimizer

from sw_lightning.modules._curve import Curve

_WATCHED_AT_FIRST = 50
_LATER_GAP = 10
_LEAST_BATCHES = 4
_LEAST_ROWS = 4
# The variance of the batches' means, over what random batches would give.
_MOST_RATIO = 8.0


class ShuffleWatch:
    """An analysis of variance of one cloud's batches. A sorted loader gives a low loss to a bad map."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._warned = False
        self._batches = 0
        self._first_mean: Tensor | None = None
        self._rows = 0
        self._shift = self._between = self._within = torch.zeros(())

    def add(self, rows: Tensor, index: int) -> None:
        if self._warned or len(rows) < _LEAST_ROWS or (index >= _WATCHED_AT_FIRST and index % _LATER_GAP):
            return
        rows = rows.detach().flatten(1).float()
        mean = rows.mean(0)
        self._first_mean = mean if self._first_mean is None else self._first_mean.to(mean.device)
        shift = mean - self._first_mean
        self._batches, self._rows = self._batches + 1, self._rows + len(rows)
        self._shift = self._shift + len(rows) * shift
        self._between = self._between + len(rows) * shift.square().sum()
        self._within = self._within + (rows - mean).square().sum()
        # Reading the sums waits for a device, so there it is done ever more rarely.
        is_due = self._batches >= _LEAST_BATCHES and (rows.is_cpu or self._batches.bit_count() == 1)
        if is_due and self._ratio() > _MOST_RATIO:
            self._warned = True
            rank_zero_warn(
                f"The {self._name}'s batches differ far more than random samples would, as if its rows were sorted by "
                "class or time. SW then matches batch to batch, which gives a low loss and a bad result. "
                "Turn on shuffling, as in DataLoader(..., shuffle=True)."
            )

    def _ratio(self) -> float:
        between = self._between - self._shift.square().sum() / self._rows
        return (between / (self._batches - 1) / (self._within / (self._rows - self._batches)).clamp_min(1e-30)).item()


@dataclass
class Session:
    """What lasts for one call of ``fit``, and is neither saved nor copied."""

    optimizer: Optimizer | None = None
    controlled: Optimizer | None = None
    is_auto: bool = False
    is_searching: bool = False
    is_measuring: bool = False
    trains_both: bool = False
    total_steps: float = math.inf
    checked_at: int = -1
    prepared_at: int = -1
    draws: list[tuple[int, int]] = field(default_factory=list)
    counted: bool = False
    batch: object = None
    in_lockstep: bool = False
    curve: Curve | None = None
    watches: dict[str, ShuffleWatch] = field(
        default_factory=lambda: {name: ShuffleWatch(name) for name in ("source", "target")}
    )
