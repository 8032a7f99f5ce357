"""Distances between a module's outputs and their target, beside their start and their floor."""

import math
import statistics
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.utilities import rank_zero_info
from torch import Tensor

from sw_lightning._common.checks import as_points
from sw_lightning._common.numerics import mean_variance
from sw_lightning._common.random import derived_generator, derived_seed, sample_rows
from sw_lightning.callbacks._base import writers
from sw_lightning.callbacks._evaluation import EvaluatingCallback, Maker, Schedule, rows_of
from sw_lightning.loss import FeatureEncoder, Frozen, sample_law
from sw_lightning.metrics import BuresDistance, SlicedWassersteinDistance, WassersteinDistance
from sw_lightning.rates import DivergenceError
from sw_lightning.transport import debiased_wasserstein

_MOST_ROWS = 20_000
_CHARTS = {
    "1. Distance and its floor: done when they meet": "w2_halves|w2_halves_floor",
    "2. Spread over the target's: collapsing if it falls below 1": "spread_ratio",
    "3. Debiased W2 and its error: stuck if level above it": "w2_debiased|w2_debiased_error",
    "4. SW2": "sw2(_start|_floor|_gaussian_map)?",
}


class DistanceMonitor(EvaluatingCallback):
    """Logs how far a module's outputs are from their target, in the data's units.

    Stop on ``w2_debiased``, which is ``debiased_wasserstein``: squared, about 0 for a perfect model, and with the
    standard error ``w2_debiased_error``. The rooted ``w2``, ``sw2`` and ``bures`` are logged too, but in many
    dimensions ``w2`` prefers a model that has collapsed. ``spread_ratio`` shows that: it is the outputs' standard
    deviation over the target's. ``spread`` is that deviation itself, for when both clouds move. ``w2_halves`` is the
    rooted W_2 between halves of the two clouds, and ``w2_halves_floor`` that between a cloud's own halves. They meet
    when training is done.

    With no arguments it measures the clouds that the module's SW loss compares, which are training rows. Each value has
    a ``_start`` and, given ``reference``, a ``_floor``: the same measure for real target rows in place of the outputs.
    Rank 0 computes them from at most 20,000 rows, and every rank gets them. If an ``EarlyStopping`` or a
    ``ModelCheckpoint`` watches one, it is measured afresh for each check. Outputs that are not finite score infinity.

    Args:
        source: Held-out rows to translate, shape (n, d), or their file. None for a generator.
        target: Held-out target rows, shape (m, d), or their file. It may also be a ``Law``, which gives its own floors.
        reference: Other target rows, such as the training ones.
        samples: A function that makes the outputs. It gets the module, if it takes an argument.
        features: A frozen encoder, as ``SlicedFeatureLoss`` takes one. All distances are then between its features.
        w2_samples: The most rows of each cloud that exact W_2 uses.
        every_n_epochs: Evaluate after every so many epochs. With no interval, it evaluates at as many epochs' ends as
            2.5% of the run's time pays for. It always does before training, and after the last epoch.
        every_n_steps: Evaluate after every so many updates.
    """

    _KEYS = (
        "w2_debiased",
        "w2",
        "sw2",
        "bures",
        "w2_debiased_error",
        "w2_halves",
        "w2_halves_floor",
        "spread_ratio",
        "spread",
    )

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        reference: Any = None,
        *,
        samples: Maker | None = None,
        features: FeatureEncoder | None = None,
        w2_samples: int = 1000,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        super().__init__(source, target, samples, Schedule(every_n_epochs, every_n_steps))
        self._reference = None if reference is None else as_points("reference", rows_of(reference))
        self._metrics = {
            "w2": WassersteinDistance(w2_samples, sync_on_compute=False),
            "sw2": SlicedWassersteinDistance(sync_on_compute=False),
            "bures": BuresDistance(sync_on_compute=False),
        }
        self._encoder = None if features is None else Frozen(features)
        self._w2_samples = w2_samples
        self._has_spoken = False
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

    def _distances(self, pairs: list[tuple[Tensor, Tensor]]) -> dict[str, float]:
        found = [self._of_pair(*pair) for pair in pairs]
        means = {name: statistics.mean(one[name] for one in found) for name in found[0]}
        return {name: value / (len(found) ** 0.5 if name.endswith("_error") else 1) for name, value in means.items()}

    def _of_pair(self, outputs: Tensor, target: Tensor) -> dict[str, float]:
        device = outputs.device if outputs.is_cuda else "cpu"
        values = {}
        x, y = (sample_rows(rows, _MOST_ROWS, derived_generator("monitor")).to(device) for rows in (outputs, target))
        if self._encoder is not None:
            x, y = (self._encoder.rows(rows.view(-1, *self._row_shape or rows.shape[1:])) for rows in (x, y))
        for name, metric in self._metrics.items():
            metric.to(device).update(x, self._law if name == "sw2" and self._law is not None else y)
            values[name] = metric.compute().item()
            metric.reset()
        if min(len(x), len(y), self._w2_samples) >= 4:
            value, error, between, within = debiased_wasserstein(x, y, self._w2_samples)
            values |= {
                "w2_debiased": value,
                "w2_debiased_error": error,
                "w2_halves": between**0.5,
                "w2_halves_floor": within**0.5,
            }
        spread = mean_variance(x) ** 0.5
        return values | {"spread": spread, "spread_ratio": spread / (mean_variance(y) ** 0.5 or math.nan)}

    def _evaluate(self, trainer: Trainer, pairs: list[tuple[Tensor, Tensor]], is_start: bool) -> dict[str, float]:
        values = self._distances(pairs)
        if is_start:
            self._marks = _marked(values, "_start")
            (outputs, target) = pairs[0]
            reference = self._reference
            if reference is None and self._law is not None:
                reference = sample_law(self._law, len(outputs), outputs, derived_seed("floor")).detach()
            if reference is not None:
                real = sample_rows(reference, len(outputs), derived_generator("floor"))
                self._marks |= _marked(self._distances([(real.to(outputs.dtype).to(outputs.device), target)]), "_floor")
        if not self._has_spoken:
            self._has_spoken, rows = (
                True,
                "training rows" if self._must_look(trainer.lightning_module) else "held-out rows",
            )
            rank_zero_info(
                f"DistanceMonitor measures {rows}: {len(pairs[0][0]):,} outputs against {len(pairs[0][1]):,}."
            )
            for writer in writers(trainer, "add_custom_scalars"):
                writer.add_custom_scalars(
                    {rows: {title: ["Multiline", [f"^({tags})$"]] for title, tags in _CHARTS.items()}}
                )
        return values | self._marks

    def _failed(self) -> dict[str, float]:
        return dict.fromkeys([*self._metrics, "w2_debiased"], math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {"marks": dict(self._marks)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._marks = dict(state_dict["marks"])


def _marked(values: dict[str, float], suffix: str) -> dict[str, float]:
    return {name + suffix: values[name] for name in ("w2", "sw2", "bures", "w2_debiased") if name in values}
