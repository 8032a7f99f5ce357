"""Held-out distances, beside their start and their floor."""

from typing import Any

from torch import Tensor

from sw_lightning._checks import as_points
from sw_lightning._random import derived_generator, sample_rows
from sw_lightning.callbacks._base import log_scalars
from sw_lightning.callbacks._evaluation import EvaluatingCallback
from sw_lightning.metrics import BuresDistance, SlicedWassersteinDistance, WassersteinDistance
from sw_lightning.modules import DivergenceError

_MOST_ROWS = 20_000


class DistanceMonitor(EvaluatingCallback):
    """Logs the rooted ``w2``, ``sw2`` and ``bures`` of a translator or generator, before training and after each epoch.

    Each has a ``_start`` value and, given ``reference``, a ``_floor``: the same measure for real target rows in place
    of the outputs. All are computed on rank 0, from at most 20,000 rows of each cloud.

    Args:
        source: Held-out rows to translate, shape (n, d). None for a generator.
        target: Held-out target rows, shape (m, d).
        reference: Other target rows, such as the training ones.
        w2_samples: The most rows of each cloud that exact W_2 uses.
    """

    def __init__(self, source: Any, target: Any, reference: Any = None, *, w2_samples: int = 1000) -> None:
        super().__init__(source, target)
        self._reference = None if reference is None else as_points("reference", reference)
        self._metrics = {
            "w2": WassersteinDistance(w2_samples, sync_on_compute=False),
            "sw2": SlicedWassersteinDistance(sync_on_compute=False),
            "bures": BuresDistance(sync_on_compute=False),
        }
        self._marks: dict[str, float] = {}

    def measure(self, pl_module: Any) -> dict[str, float]:
        """The module's distances now, with the start and floor values recorded in training."""
        outputs = self._outputs(pl_module)
        # No loss follows the last update, so the module's own guard cannot see it overflow.
        if not outputs.isfinite().all():
            raise DivergenceError(
                "the network's outputs are not finite. Use a lower rate or lr='auto', and check the data for NaN"
            )
        return {**self._distances(outputs), **self._marks}

    def _distances(self, cloud: Tensor, suffix: str = "") -> dict[str, float]:
        clouds = [sample_rows(rows, _MOST_ROWS, derived_generator("monitor")) for rows in (cloud, self._target)]
        values = {}
        for name, metric in self._metrics.items():
            metric.to(cloud.device).update(*(rows.to(cloud.device) for rows in clouds))
            values[name + suffix] = metric.compute().item()
            metric.reset()
        return values

    def _evaluate(self, trainer: Any, pl_module: Any, outputs: Tensor) -> None:
        values = self._distances(outputs)
        if trainer.global_step == 0:
            self._marks = {f"{name}_start": value for name, value in values.items()}
            if self._reference is not None:
                real = sample_rows(self._reference, len(outputs), derived_generator("floor"))
                self._marks |= self._distances(real.to(outputs.device), "_floor")
            for logger in trainer.loggers:
                if hasattr(logger.experiment, "add_custom_scalars"):
                    charts = {name: ["Multiline", [f"^{name}(_start|_floor)?$"]] for name in values}
                    logger.experiment.add_custom_scalars({"held out": charts})
        log_scalars(trainer, values | self._marks)

    def state_dict(self) -> dict[str, Any]:
        return {"marks": dict(self._marks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._marks = dict(state_dict["marks"])
