"""A nonlinear map that needs no training."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sw_lightning._common.batch import Batch
from sw_lightning._common.checks import Array, as_points, check_clouds, check_count
from sw_lightning._common.names import matched_clouds, ordered_rows
from sw_lightning._common.numerics import full_precision
from sw_lightning._common.random import seeded
from sw_lightning.maps import SlicedSteps
from sw_lightning.stages._linear import gaussian_map, mean_shift
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._sliced import sliced_steps
from sw_lightning.stages._steps import BestOf, fit_steps

_ROWS_AT_ONCE = 8192


class SlicedMap:
    """The Gaussian map, and then exact monotone steps along the directions in which two clouds differ most.

    It is fitted in seconds, with no weights to train. A fifth of the rows decide whether the Gaussian map, a shift or
    nothing comes first, and how many steps follow. Rows with a far value are left out.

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
        steps = BestOf([gaussian_map, mean_shift, None]), partial(sliced_steps, most_steps=most_steps)
        with seeded(seed, "stages"):
            self._map = fit_steps(steps, Problem.of(*rows.without_far_values().split()))[0]
        self.steps = sum(len(one.directions) for one in self._map if isinstance(one, SlicedSteps))

    def __call__(self, rows: Array) -> Tensor:
        """Map rows (n, d). The result has their dtype and device, the source's order of columns, and no gradient."""
        return self._applied(self._map, rows)

    def inverse(self, rows: Array) -> Tensor:
        """The rows that the map takes to these. A column that is constant in the target cannot be recovered."""
        return self._applied(self._map.inverse, rows)

    def _applied(self, function: Callable[[Tensor], Tensor], rows: Array) -> Tensor:
        rows = as_points("rows", ordered_rows(rows, self._columns)).detach()
        if rows.shape[1] != len(self._origin):
            raise ValueError(f"the rows have {rows.shape[1]} features, and the map was fitted to {len(self._origin)}")
        with full_precision(self._origin.device):
            parts = [function((part.cpu() - self._origin).float()) + self._origin for part in rows.split(_ROWS_AT_ONCE)]
        return torch.cat(parts).to(rows.dtype).to(rows.device)
