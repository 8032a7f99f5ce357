"""The curve of W2 that a module logs by itself."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from lightning.pytorch import Trainer
from torch import Tensor

from sw_lightning._common.modes import is_sharded
from sw_lightning._common.numerics import squared_distances
from sw_lightning._common.random import derived_generator

_MOST_ROWS = 400
_SHARE_OF_TIME = 0.02


def wants_curve(trainer: Trainer) -> bool:
    """The first rank measures by itself, which it cannot do with sharded weights. A monitor logs its own curve."""
    is_monitored = any("w2" in getattr(one, "_KEYS", ()) for one in trainer.callbacks)  # type: ignore[attr-defined]
    is_whole = not is_sharded(trainer.strategy.model or trainer.lightning_module)
    return bool(trainer.loggers) and trainer.is_global_zero and is_whole and not is_monitored


@dataclass
class Curve:
    """Exact W2 (rooted) from the outputs to half of the target, beside its first value and that of the other half.

    Attributes:
        clouds: Makes the outputs and their target.
        key: The curve's name.
        marks: The values for doing nothing and for real rows, by their names.
    """

    clouds: Callable[[], tuple[Tensor, Tensor]]
    key: str
    marks: dict[str, float]
    began: float = field(default_factory=time.perf_counter)
    spent: float = 0.0

    @property
    def is_affordable(self) -> bool:
        return self.spent <= _SHARE_OF_TIME * (time.perf_counter() - self.began)

    def values(self) -> dict[str, float]:
        started = time.perf_counter()
        made, target = (cloud.detach().flatten(0, -2) for cloud in self.clouds())
        count = min(_MOST_ROWS, len(made), len(target) // 2)
        if not (count and made.isfinite().all() and target.isfinite().all()):
            return {}
        made, target = (
            cloud[torch.randperm(len(cloud), generator=derived_generator("curve"))] for cloud in (made, target)
        )
        value = _w2(made[:count], target[:count])
        if not self.marks:
            self.marks |= {
                f"{self.key}_start": value,
                f"{self.key}_floor": _w2(target[count : 2 * count], target[:count]),
            }
        self.spent += time.perf_counter() - started
        return {self.key: value, **self.marks}


def _w2(x: Tensor, y: Tensor) -> float:
    from scipy.optimize import linear_sum_assignment  # POT would take longer to import than a short run's whole curve

    costs = squared_distances(x, y).numpy()
    return float(costs[linear_sum_assignment(costs)].mean() ** 0.5)
