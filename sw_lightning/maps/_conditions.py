"""What is known about each row: its *context*, of shape (n, k), which holds numbers, classes' indices, or NaN.

``levels`` says what each column of a context is: its number of classes, or 0 for a number.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sw_lightning._common.batch import Batch
from sw_lightning.maps._linear import Affine, Subspace
from sw_lightning.maps._operation import Operation, Tensors


def hats(values: Tensor, knots: Tensor) -> Tensor:
    """Each number's weights on its two nearest knots. Clouds with equal weights then have equal means too."""
    passed = ((values - knots[:-1]) / knots.diff().clamp_min(1e-30)).clamp(0, 1)
    return pad(passed, (1, 0), value=1) - pad(passed, (0, 1))


def _members(values: Tensor, levels: int) -> Tensor:
    return (values == torch.arange(levels, device=values.device)).to(values.dtype)


class Conditions(Tensors):
    """A context as a network's inputs, and as the loss and ``pair`` take it: classes apart, and numbers as columns.

    ``knots`` (k, K) holds evenly spaced quantiles of each number.
    """

    KNOTS = 9

    def __init__(self, levels: Sequence[int] = ()) -> None:
        super().__init__()
        self.levels = list(levels)
        self.width = sum(count or self.KNOTS for count in levels)
        self.numbers = [column for column, count in enumerate(levels) if not count]
        if self.numbers:
            self.register_buffer("knots", torch.arange(float(self.KNOTS)).repeat(len(levels), 1))

    def forward(self, rows: Tensor, context: Tensor | None) -> Tensor:
        """``rows``, followed by one-hot classes and each number's ``hats``. What is not known is all zeros."""
        if not self.levels:
            return rows
        if context is None:
            return pad(rows, (0, self.width))
        parts = [
            _members(values, levels) if levels else hats(values, self.knots[column]).nan_to_num()
            for column, (values, levels) in enumerate(zip(context.split(1, dim=1), self.levels, strict=True))
        ]
        return torch.cat([rows, torch.cat(parts, dim=1).to(rows.dtype)], dim=1)

    def labels(self, context: Tensor | None) -> Tensor | None:
        """One whole number for each combination of classes, shape (n,). None if there are no classes."""
        if context is None or not any(self.levels):
            return None
        labels = torch.zeros_like(context[:, 0], dtype=torch.int64)
        for values, levels in zip(context.T, self.levels, strict=True):
            labels = labels * levels + values.nan_to_num().long() if levels else labels
        return labels

    def beside(self, rows: Tensor, context: Tensor | None, weight: float = 1.0) -> Tensor:
        """``rows``, followed by each number's rank, which is scaled to the standard deviation ``weight``."""
        if not self.numbers:
            return rows
        if context is None:
            return pad(rows, (0, len(self.numbers)))
        places = weight * 12**0.5 * torch.linspace(-0.5, 0.5, self.KNOTS, device=rows.device, dtype=context.dtype)
        ranks = [hats(context[:, column, None], self.knots[column].to(context)) @ places for column in self.numbers]
        return torch.cat([rows, torch.stack(ranks, dim=1).nan_to_num().to(rows.dtype)], dim=1)


def nearest(rows: Tensor, centres: Tensor) -> Tensor:
    return torch.cdist(rows.float(), centres.float()).argmin(1)


def weighted_by_cluster(rows: Batch, centres: Tensor, ratios: Tensor) -> Batch:
    return rows.reweighted(ratios[0][nearest(rows.source, centres)], ratios[1][nearest(rows.target, centres)])


class Shares(Operation):
    """Moves no row, but weights both clouds by their clusters, so that each group has the same share of both."""

    name = "free shares"
    holds = "centres groups ratios forced"

    def __init__(self) -> None:
        super().__init__()
        self.subspace = Subspace()
        self.alignment = Affine()

    def aligned(self, rows: Batch) -> Batch:
        return rows._replace(source=self.alignment(self.subspace(rows.source)), target=self.subspace(rows.target))

    def forward(self, rows: Tensor) -> Tensor:
        return rows

    def advance(self, batch: Batch) -> Batch:
        weighted = weighted_by_cluster(self.aligned(batch), self.centres, self.ratios)
        return weighted._replace(source=batch.source, target=batch.target)


class Guess(Tensors):
    """Predicts a context's missing values from the rows, by linear discriminants or by ridge regression."""

    holds = "weights offsets"

    def __init__(self, levels: Sequence[int], subspace: Subspace | None = None, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.levels = list(levels)
        self.subspace = subspace or Subspace()

    def forward(self, rows: Tensor, context: Tensor | None) -> list[Tensor]:
        """For each column, its classes' probabilities (n, classes) or its number (n, 1)."""
        scores = (self.subspace(rows) @ self.weights + self.offsets).split([one or 1 for one in self.levels], dim=1)
        guessed = [part.softmax(1) if levels else part for part, levels in zip(scores, self.levels, strict=True)]
        if context is None:
            return guessed
        return [
            torch.where(values.isnan(), guess, (_members(values, levels) if levels else values).to(guess))
            for guess, values, levels in zip(guessed, context.split(1, dim=1), self.levels, strict=True)
        ]


class Covariates(Operation):
    """``T(x, c) = G(x) + (c - middle) @ slopes`` for an affine G, and then an affine map for each large class.

    It fills in what a context lacks, and weights both clouds so that their contexts are distributed alike.

    Args:
        levels: With no column it is just G.
        free: Whether it also holds ``Shares``, for groups that have no label.
    """

    name = "kept columns"
    holds = "knots balance middle slopes overlap mapped class_maps class_shifts"

    def __init__(self, levels: Sequence[int] = (), free: bool = False) -> None:
        super().__init__()
        self.levels = list(levels)
        self.sides = nn.ModuleList(Guess(levels) for _ in range(2))
        self.shares = Shares() if free else None
        self.map = Affine()
        self.subspace = Subspace()

    def arguments(self) -> dict[str, Any]:
        return {"levels": self.levels, "free": self.shares is not None}

    def features(self, rows: Batch) -> list[list[Tensor]]:
        """Each cloud's ``Guess``."""
        sides = zip(self.sides, rows[:2], rows[4:], strict=True)
        return [side(cloud, context) if self.levels else [] for side, cloud, context in sides]

    def cells(self, features: list[Tensor]) -> list[Tensor]:
        parts = zip(features, self.levels, self.knots, strict=True)
        return [part if levels else hats(part, knots) for part, levels, knots in parts]

    def balanced(self, rows: Batch, floor: float = 0.0) -> Batch:
        """With a ``floor``, rows whose numbers have no counterpart still count a little."""
        factors = []
        for features, tilts in zip(self.features(rows), self.balance, strict=False):
            cells = self.cells(features)
            parts = zip(cells, tilts.split([part.shape[1] for part in cells]), self.levels, strict=True)
            each = [(part @ tilt).exp().clamp_min(0.0 if levels else floor) for part, tilt, levels in parts]
            factors.append(torch.stack(each).prod(0))
        return rows.reweighted(*factors) if factors else rows

    def _completed(self, features: list[Tensor]) -> Tensor:
        parts = zip(features, self.levels, strict=True)
        return torch.cat([part.argmax(1, keepdim=True).to(part) if levels else part for part, levels in parts], dim=1)

    def forward(self, rows: Tensor) -> Tensor:
        return self.given(rows, None)[0]

    def given(self, rows: Tensor, context: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if not self.levels:
            return self.map(rows), context
        features = torch.cat(parts := self.sides[0](rows, context), dim=1)
        moved = self.map(rows) + (features - self.middle) @ self.slopes
        if len(self.mapped):
            changes = self.subspace(moved) @ self.class_maps + self.class_shifts[:, None]
            moved = self.subspace.moved(moved, (features[:, self.mapped.long()].T[..., None] * changes).sum(0))
        return moved, self._completed(parts)

    def advance(self, batch: Batch) -> Batch:
        batch = super().advance(self.balanced(batch if self.shares is None else self.shares.advance(batch)))
        if not self.levels:
            return batch
        return batch._replace(target_context=self._completed(self.sides[1](batch.target, batch.target_context)))
