"""Operations that apply a rising function to each column."""

from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.numerics import clipped
from sw_lightning.maps._linear import Affine
from sw_lightning.maps._operation import Operation, Tensors
from sw_lightning.maps._shapes import Mixture, interpolated


class ColumnFunctions(Tensors):
    """One piecewise linear function for each column. ``knots`` has shape (2, d, K)."""

    holds = "knots"

    def forward(self, rows: Tensor) -> Tensor:
        return interpolated(rows.T, self.knots[0], self.knots[1]).T


class Quantiles(Operation):
    """Applies ``functions`` where ``kinds[0]`` is set, down to ``least``, and rounds where ``kinds[1]`` is."""

    name = "column maps"
    holds = "least kinds"

    def __init__(self, knots: Tensor | None = None, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.functions = ColumnFunctions() if knots is None else ColumnFunctions(knots=knots)

    def forward(self, rows: Tensor) -> Tensor:
        rows = torch.where(self.kinds[0] > 0, torch.maximum(self.functions(rows), self.least), rows)
        return torch.where(self.kinds[1] > 0, rows.round(), rows)


class Limits(Operation):
    """Holds outputs to ``limits``, as ``clipped`` takes them, so that counts are whole and amounts are not negative."""

    name = "limits"
    holds = "limits"

    def forward(self, rows: Tensor) -> Tensor:
        return clipped(rows, self.limits)


class Unmoved(Operation):
    """Where ``columns`` (d,) is set, its ``Map`` puts back the values that the rows came with."""

    name = "unmoved columns"
    holds = "columns"

    def forward(self, rows: Tensor) -> Tensor:
        return rows

    def restored(self, rows: Tensor, given: Tensor) -> Tensor:
        return torch.where(self.columns > 0, given, rows)


class NormalScores(Operation):
    """Another operation, between the columns' *normal scores*: their ranks, as quantiles of a standard normal.

    Args:
        of_source: Whether the inputs become scores first, for an ``Affine``. If not, they are a ``Mixture``'s noise.
    """

    holds = "least"
    FAR = 5.0

    def __init__(self, of_source: bool = True) -> None:
        super().__init__()
        self.inner: Operation = Affine() if of_source else Mixture()
        self.name = f"{self.inner.name} of ranks"
        self.into = ColumnFunctions() if of_source else None
        self.out = ColumnFunctions()

    def arguments(self) -> dict[str, Any]:
        return {"of_source": self.into is not None}

    def forward(self, rows: Tensor) -> Tensor:
        if self.into is None:
            return torch.maximum(self.out(self.inner(rows)), self.least)
        scores = self.into(rows)
        # A far value goes on in its own column, and does not drag the others with it.
        near = scores.clamp(-self.FAR, self.FAR)
        return torch.maximum(self.out(self.inner(near) + (scores - near)), self.least)
