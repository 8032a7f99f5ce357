"""A nonlinear map that needs no training."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds, check_count
from sw_lightning._common.names import matched_clouds, ordered_rows
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import seeded
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._chain import BestOf, Chain
from sw_lightning.stages._linear import GaussianStage, ShiftStage
from sw_lightning.stages._sliced import SlicedStage
from sw_lightning.stages._spread import SpreadStage

_ROWS_AT_ONCE = 8192
SLICED_STEPS = (SlicedStage, BestOf([None, SpreadStage], 0.0))


class SlicedMap:
    """The Gaussian map, and then exact monotone steps along the directions in which two clouds differ most.

    It is fitted in seconds, with no weights to train. A fifth of the rows first decide whether the Gaussian map, a
    shift or nothing comes first, and how many steps follow. They also calibrate the outputs' spread. The rest is
    then fitted again to all rows but those with a far value.

    Args:
        source: Shape (n, d). A DataFrame's columns of numbers are matched by name.
        target: Shape (m, d).
        most_steps: The most steps, each along up to 16 directions.
        seed: Chooses where the search for directions starts.

    Attributes:
        steps: The number of steps that were kept.

    Raises:
        ValueError: If the clouds are empty, not finite, or differ in d.
    """

    def __init__(self, source: Array, target: Array, *, most_steps: int = 120, seed: int = 0) -> None:
        check_count("seed", seed, 0)
        self._columns, clouds = matched_clouds(source=source, target=target)
        source, target = (cloud.detach().cpu() for cloud in clouds)
        check_clouds(source, target)
        # Rows far from 0 would lose their detail in float32.
        self._origin = target.double().median(0).values
        rows = Batch(source, target).each(lambda cloud: (cloud - self._origin).float())
        start = BestOf([GaussianStage, ShiftStage, None])
        self._chain = Chain([start, partial(SlicedStage, most_steps), *SLICED_STEPS[1:]])
        with seeded(seed, "stages"):
            self._chain.fit(*rows.split())
            self._chain.refit(rows)
        self.steps = sum(len(stage.directions) for stage in self._chain if isinstance(stage, SlicedStage))

    def __call__(self, rows: Array) -> Tensor:
        """Map rows (n, d). The result has their dtype and device, the source's order of columns, and no gradient."""
        return self._applied(self._chain, rows)

    def inverse(self, rows: Array) -> Tensor:
        """The rows that the map takes to these. A column that is constant in the target cannot be recovered."""
        return self._applied(self._chain.inverse, rows)

    def _applied(self, function: Callable[[Tensor], Tensor], rows: Array) -> Tensor:
        rows = as_points("rows", ordered_rows(rows, self._columns)).detach()
        if rows.shape[1] != len(self._origin):
            raise ValueError(f"the rows have {rows.shape[1]} features, and the map was fitted to {len(self._origin)}")
        with full_precision(self._origin.device):
            parts = [function((part.cpu() - self._origin).float()) + self._origin for part in rows.split(_ROWS_AT_ONCE)]
        return torch.cat(parts).to(rows.dtype).to(rows.device)
