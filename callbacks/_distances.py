"""Distances between a module's outputs and their target, beside their start and their floor."""

import math
import statistics
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sw_lightning._checks import as_points
from sw_lightning._random import derived_generator, sample_rows
from sw_lightning.callbacks._base import writers
from sw_lightning.callbacks._evaluation import EvaluatingCallback, Maker, rows_of
from sw_lightning.metrics import BuresDistance, SlicedWassersteinDistance, WassersteinDistance
from sw_lightning.rates import DivergenceError

_MOST_ROWS = 20_000


class DistanceMonitor(EvaluatingCallback):
    """Logs the rooted ``w2``, ``sw2`` and ``bures`` of a module's outputs, before training and after each epoch.

    With no arguments it measures the clouds that the module's SW loss compares, in each epoch's last batches. Those are
    training rows. Each value has a ``_start`` and, given ``reference``, a ``_floor``: the same measure for real target
    rows in place of the outputs. Rank 0 computes them from at most 20,000 rows, and every rank gets them, so that
    ``EarlyStopping("w2")`` and ``ModelCheckpoint(monitor="w2")`` work. Outputs that are not finite score infinity.

    Args:
        source: Held-out rows to translate, shape (n, d), or their file. None for a generator.
        target: Held-out target rows, shape (m, d), or their file.
        reference: Other target rows, such as the training ones.
        samples: A function that makes the outputs. It gets the module, if it takes an argument.
        w2_samples: The most rows of each cloud that exact W_2 uses.
    """

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        reference: Any = None,
        *,
        samples: Maker | None = None,
        w2_samples: int = 1000,
    ) -> None:
        super().__init__(source, target, samples)
        self._reference = None if reference is None else as_points("reference", rows_of(reference))
        self._metrics = {
            "w2": WassersteinDistance(w2_samples, sync_on_compute=False),
            "sw2": SlicedWassersteinDistance(sync_on_compute=False),
            "bures": BuresDistance(sync_on_compute=False),
        }
        self._marks: dict[str, float] = {}

    def measure(self, pl_module: LightningModule) -> dict[str, float]:
        """The module's distances now, with the start and floor values recorded in training.

        Raises:
            DivergenceError: If the outputs are not finite.
        """
        if not (pairs := self._pairs(pl_module)):
            raise ValueError("this monitor has seen no clouds; train with it first, or give it samples= and target=")
        if not all(outputs.isfinite().all() for outputs, _ in pairs):
            raise DivergenceError(
                "the network's outputs are not finite. Use a lower rate or lr='auto', and check the data for NaN"
            )
        return {**self._distances(pairs), **self._marks}

    def _distances(self, pairs: list[tuple[Tensor, Tensor]], suffix: str = "") -> dict[str, float]:
        values: dict[str, list[float]] = {name: [] for name in self._metrics}
        for pair in pairs:
            device = pair[0].device if pair[0].is_cuda else "cpu"
            clouds = [sample_rows(rows, _MOST_ROWS, derived_generator("monitor")).to(device) for rows in pair]
            for name, metric in self._metrics.items():
                metric.to(device).update(*clouds)
                values[name].append(metric.compute().item())
                metric.reset()
        return {name + suffix: statistics.mean(found) for name, found in values.items()}

    def _evaluate(self, trainer: Trainer, pairs: list[tuple[Tensor, Tensor]], is_start: bool) -> dict[str, float]:
        values = self._distances(pairs)
        if is_start:
            self._marks = {f"{name}_start": value for name, value in values.items()}
            if self._reference is not None:
                outputs, target = pairs[0]
                real = sample_rows(self._reference, len(outputs), derived_generator("floor"))
                self._marks |= self._distances([(real.to(outputs.device), target)], "_floor")
            for writer in writers(trainer, "add_custom_scalars"):
                writer.add_custom_scalars(
                    {"held out": {name: ["Multiline", [f"^{name}(_[a-z_]+)?$"]] for name in values}}
                )
        return values | self._marks

    def _failed(self) -> dict[str, float]:
        return dict.fromkeys(self._metrics, math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {"marks": dict(self._marks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._marks = dict(state_dict["marks"])
