"""The passing state of a module in training."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from torch.optim import Optimizer

from sw_lightning.modules._framed_rows import FramedRows
from sw_lightning.modules._shuffling import ShuffleWatch
from sw_lightning.stages import Batch, Examples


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
    draws: int = 0
    batch: object = None
    timed_at: float = 0.0
    in_lockstep: bool = False
    framed: FramedRows | None = None
    examples: Examples | None = None
    validation: Batch | None = None
    measure: Callable[[Batch], float] | None = None
    watches: dict[str, ShuffleWatch] = field(
        default_factory=lambda: {name: ShuffleWatch(name) for name in ("source", "target")}
    )
