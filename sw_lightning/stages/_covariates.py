"""Matching rows only with rows that are alike in some known columns."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from sw_lightning.stages._batch import Batch
from sw_lightning.stages._columns import quantiles
from sw_lightning.stages._linear import LEAST_STRETCHED_ROWS, GaussianStage
from sw_lightning.stages._shares import SharesStage
from sw_lightning.stages._stage import Stage
from sw_lightning.stages._subspace import Subspace

_KNOTS = 6
_BALANCINGS = 40
_LEAST_LOG_WEIGHT = -14.0
_MOST_LOG_WEIGHT = 7.0
_FLOOR = 0.05
_LEAST_CLASS_ROWS = 60
_MOST_CLASS_MAPS = 32


class _Columns(Stage):
    """Turns kept columns into features: a category into its classes' shares, and a number into itself.

    A value that is missing is predicted from the row, by linear discriminants or by ridge regression.
    """

    weights: Tensor
    offsets: Tensor

    def __init__(self, levels: Sequence[int]) -> None:
        super().__init__()
        self.levels = list(levels)
        self.subspace = Subspace()
        self.register_buffer("weights", torch.empty(0))
        self.register_buffer("offsets", torch.empty(0))

    def learn(self, rows: Tensor, context: Tensor) -> None:
        self.subspace.fit(rows)
        scores = self.subspace(rows).double()
        parts = []
        for values, levels in zip(context.double().T, self.levels, strict=True):
            x = scores[~values.isnan()]
            values = values[~values.isnan()]
            ridge = (1 + scores.shape[1] / 10) * torch.eye(scores.shape[1])
            if levels:
                members = one_hot(values.long(), levels).double()
                means = members.T @ x / members.sum(0).clamp_min(1)[:, None]
                within = x - members @ means
                weights = torch.linalg.solve((within.T @ within + ridge) / max(1, len(x)), means.T)
                parts.append(
                    (
                        weights,
                        (members.sum(0) + 1e-30).log().where(members.sum(0) > 0, -1e9) - (means.T * weights).sum(0) / 2,
                    )
                )
            else:
                centre = x.mean(0).nan_to_num()
                mean = values.mean().nan_to_num()
                weights = torch.linalg.solve(
                    (x - centre).T @ (x - centre) + ridge, (x - centre).T @ (values - mean)[:, None]
                )
                parts.append((weights, mean - centre @ weights))
        self.weights, self.offsets = (torch.cat(side, dim=-1).float() for side in zip(*parts, strict=True))

    def features(self, rows: Tensor, context: Tensor | None) -> list[Tensor]:
        scores = (self.subspace(rows) @ self.weights + self.offsets).split(
            [levels or 1 for levels in self.levels], dim=1
        )
        guessed = [part.softmax(1) if levels else part for part, levels in zip(scores, self.levels, strict=True)]
        if context is None:
            return guessed
        return [
            torch.where(
                values.isnan(),
                guess,
                (values == torch.arange(levels, device=rows.device) if levels else values).to(guess),
            )
            for guess, values, levels in zip(guessed, context.split(1, dim=1), self.levels, strict=True)
        ]


class CovariateStage(Stage):
    """A linear map that is fitted among rows alike in the kept columns, which a ``Batch`` holds as its contexts.

    Both clouds are weighted until those columns are distributed alike, and later stages inherit the weights. The map is
    ``T(x, c) = G(x) + D (c - m)``, where G is the Gaussian map between what c does not explain. D is the difference
    that is left between the clouds' regressions on c, shrunk by its noise. Large classes then get a Gaussian map of
    their own. With under 30 rows in a cloud, G is only a shift.

    Args:
        levels: For each kept column, its number of classes, or 0 for a number. With no column it is just G.
        free: Also let groups that have no label differ in their proportions, as ``SharesStage`` does.

    Attributes:
        overlap: The share of the rows that have a counterpart, in the kept column where that is least.
    """

    name = "kept columns"
    knots: Tensor
    balance: Tensor
    middle: Tensor
    slopes: Tensor
    overlap: Tensor
    mapped: Tensor
    class_maps: Tensor
    class_shifts: Tensor

    def __init__(self, levels: Sequence[int] = (), free: bool = False) -> None:
        super().__init__()
        self.levels = list(levels)
        self.sides = torch.nn.ModuleList(_Columns(levels) for _ in range(2))
        self.shares = SharesStage() if free else None
        self.map = GaussianStage()
        self.subspace = Subspace()
        for name in ("knots", "balance", "middle", "slopes", "overlap", "mapped", "class_maps", "class_shifts"):
            self.register_buffer(name, torch.empty(0))

    def arguments(self) -> dict[str, Any]:
        return {"levels": self.levels, "free": self.shares is not None}

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        return self._fit(training, again=False)

    def refit(self, rows: Batch) -> None:
        self._fit(rows, again=True)

    def _fit(self, rows: Batch, again: bool) -> bool:
        self.overlap = torch.ones(())
        if self.levels:
            self._balance(rows)
        balanced = self._balanced(rows)
        if self.overlap < 1e-3 and any(self.levels):
            return False
        if self.shares is not None:
            self.shares.refit(balanced) if again else self.shares.fit(balanced, None)
            rows = self.shares.advance(rows)
        self._fit_map(rows)
        return True

    def _features(self, rows: Batch) -> list[list[Tensor]]:
        if not self.levels:
            return [[], []]
        sides: Iterable[Any] = self.sides
        return [side.features(cloud, context) for side, cloud, context in zip(sides, rows[:2], rows[4:], strict=True)]

    def _cells(self, features: list[Tensor]) -> list[Tensor]:
        return [
            part if levels else _hats(part, knots)
            for part, levels, knots in zip(features, self.levels, self.knots, strict=True)
        ]

    def _balance(self, rows: Batch) -> None:
        for side, cloud, context in zip(self.sides, rows[:2], rows[4:], strict=True):
            if context is None:
                raise ValueError(
                    "keep needs the kept columns' values; give batches a source_context and a target_context"
                )
            side.learn(cloud, context)  # type: ignore[operator]
        features = self._features(rows)
        pooled = torch.stack([torch.cat([x[:, 0], y[:, 0]]) for x, y in zip(*features, strict=True)])
        self.knots = quantiles(pooled, torch.linspace(0, 1, _KNOTS))
        cells = [self._cells(side) for side in features]
        logs = [own.log() for own in rows.shares()]
        tilts = [torch.zeros(2, part.shape[1]) for part in cells[0]]
        for turn in range(_BALANCINGS):
            for tilt, pair, levels in zip(tilts, zip(*cells, strict=True), self.levels, strict=True):
                shares = torch.stack([log.softmax(0) @ part for log, part in zip(logs, pair, strict=True)]) + 1e-12
                common = shares.prod(0).sqrt() if turn else 2 * shares.prod(0) / shares.sum(0)
                self.overlap = (
                    self.overlap if turn else self.overlap.minimum(common.sum().clamp_min(0 if levels else 2e-3))
                )
                # A class that a cloud lacks here may still turn up among its other rows.
                wanted = (tilt + (common / shares).log()).where(shares > 2e-12, tilt)
                change = wanted.clamp(_LEAST_LOG_WEIGHT, _MOST_LOG_WEIGHT) - tilt
                logs = [log + part @ own for log, part, own in zip(logs, pair, change, strict=True)]
                tilt += change
        self.balance = torch.cat(tilts, dim=1)

    def _balanced(self, rows: Batch, floor: float = 0.0) -> Batch:
        """With a ``floor``, rows whose numbers have no counterpart still count a little."""
        factors = []
        for features, tilts in zip(self._features(rows), self.balance, strict=False):
            cells = self._cells(features)
            factor = torch.ones((), device=tilts.device)
            for part, tilt, levels in zip(
                cells, tilts.split([part.shape[1] for part in cells]), self.levels, strict=True
            ):
                factor = factor * (part @ tilt).exp().clamp_min(0.0 if levels else floor)
            factors.append(factor)
        return rows.reweighted(*factors) if factors else rows

    def _fit_map(self, rows: Batch) -> None:
        features = [
            torch.cat([cloud[:, :0], *side], 1).double()
            for cloud, side in zip(rows[:2], self._features(rows), strict=True)
        ]
        rows = self._balanced(rows, _FLOOR)
        fits = [_regression(*side) for side in zip(features, rows[:2], rows.shares(), strict=True)]
        (own_middle, own_slopes, own_noise), (_, slopes, noise) = fits
        # Both clouds as they would be at the source's mean features.
        source = rows.source - ((features[0] - own_middle) @ own_slopes).float()
        target = rows.target - ((features[1] - own_middle) @ slopes).float()
        rest = rows._replace(source=source, target=target)
        self.map.refit(rest, stretch=rows.effective_rows() >= LEAST_STRETCHED_ROWS)
        centre = self.map.centres[0]
        gaps = slopes - (self.map(centre + own_slopes.float()) - self.map(centre[None]))
        spreads = (rest.shares()[1] @ (target - self.map.centres[1]).square()).sqrt().double()
        sizes = (gaps / spreads).nan_to_num(0, 0, 0).square().sum(1) / (spreads > 0).sum()
        self.middle = own_middle.float()
        self.slopes = (gaps * (1 - 1.5 * (own_noise + noise) / sizes).nan_to_num().clamp_min(0)[:, None]).float()
        self.mapped = torch.empty(0)
        self._fit_classes(rows._replace(source=self.given(rows.source, rows.source_context)), features)

    def _fit_classes(self, rows: Batch, features: list[Tensor]) -> None:
        """Those of the category with the most classes."""
        if not any(self.levels):
            return
        column = self.levels.index(max(self.levels))
        first = sum(levels or 1 for levels in self.levels[:column])
        self.subspace.fit(rows.target)
        scores = rows._replace(source=self.subspace(rows.source), target=self.subspace(rows.target))
        sizes = features[0].sum(0).minimum(features[1].sum(0))[first : first + self.levels[column]]
        mapped = []
        maps = []
        shifts = []
        eye = torch.eye(scores.source.shape[1])
        for place in (first + sizes.argsort(descending=True)[:_MOST_CLASS_MAPS]).tolist():
            own = scores.reweighted(*((side[:, place] > 0.5).float() for side in features)).without_weightless()
            if min(len(own.source), len(own.target)) >= max(_LEAST_CLASS_ROWS, 3 * len(eye)):
                (stage := GaussianStage()).refit(own)
                mapped.append(place)
                shifts.append(stage(0 * eye[:1])[0])
                maps.append(stage(eye) - shifts[-1] - eye)
        if mapped:
            self.mapped = torch.tensor(mapped)
            self.class_maps = torch.stack(maps)
            self.class_shifts = torch.stack(shifts)

    def shorten(self, fraction: float) -> None:
        """Go only this fraction of the way. It is for a map of so few rows that it is a shift."""
        self.map.centres[1] = self.map.centres[0].lerp(self.map.centres[1], fraction)
        self.slopes *= fraction

    def forward(self, rows: Tensor) -> Tensor:
        return self.given(rows, None)

    def given(self, rows: Tensor, context: Tensor | None) -> Tensor:
        if not self.levels:
            return self.map(rows)
        features = torch.cat(self.sides[0].features(rows, context), dim=1)  # type: ignore[operator]
        moved = self.map(rows) + (features - self.middle) @ self.slopes
        if len(self.mapped) == 0:
            return moved
        changes = self.subspace(moved) @ self.class_maps + self.class_shifts[:, None]
        return self.subspace.moved(moved, (features[:, self.mapped.long()].T[..., None] * changes).sum(0))

    def advance(self, batch: Batch) -> Batch:
        weighted = self._balanced(batch if self.shares is None else self.shares.advance(batch))
        return weighted._replace(source=self.given(batch.source, batch.source_context))


def _hats(values: Tensor, knots: Tensor) -> Tensor:
    """Each number's weights on its two nearest knots. Clouds with equal weights then have equal means too."""
    passed = ((values - knots[:-1]) / knots.diff().clamp_min(1e-30)).clamp(0, 1)
    return -pad(pad(passed, (1, 0), value=1), (0, 1)).diff()


def _regression(features: Tensor, rows: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The features' mean, the rows' slopes on them, and each slope's variance for a residual variance of 1."""
    shares = shares.double()
    rows = rows.double()
    middle = shares @ features
    inverse_size = shares.square().sum()
    centred = features - middle
    moments = centred.T @ (shares[:, None] * centred)
    # One row's worth of ridge settles the classes' shares, which add up to 1, and classes that do not occur.
    inverse = torch.linalg.inv(moments + torch.diag(inverse_size * moments.diagonal() + 1e-9))
    noise = inverse_size * (inverse @ moments @ inverse).diagonal().where(
        moments.diagonal() > 1e-4 * inverse_size, torch.inf
    )
    return middle, inverse @ centred.T @ (shares[:, None] * (rows - shares @ rows)), noise
