"""Rising functions between quantiles, and the stages that give each column the target's distribution with them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sw_lightning._common.numerics import clipped
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._linear import GaussianStage
from sw_lightning.stages._stage import Stage
from sw_lightning.transport import sorted_rows


def quantiles(values: Tensor, levels: Tensor) -> Tensor:
    """Of each row of ``values`` (lines, n), at ``levels`` (K,). They are values that occur, so ties stay exact."""
    return sorted_rows(values.contiguous())[:, (levels * values.shape[1]).long().clamp_max(values.shape[1] - 1)]


def even_levels(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


def knots(starts: Tensor, ends: Tensor, end_span: int = 0, steepest: Tensor | None = None) -> Tensor:
    """Shape (2, lines, K + 2), for the function that takes ``starts`` (lines, K) to ``ends``.

    Tied starts go to the mean of their ends. Past its last knot the function goes on with the slope of the outer
    ``end_span`` pieces, or with slope 1 if that is 0. ``steepest`` (lines,) limits that slope, which rows that pile up
    at an end would make huge.
    """
    starts = starts.contiguous()
    first, past = (torch.searchsorted(starts, starts, right=side) for side in (False, True))
    sums = pad(ends.double().cumsum(1), (1, 0))
    means = ((sums.gather(1, past) - sums.gather(1, first)) / (past - first)).to(ends.dtype)
    ends = torch.where(past - first > 1, means, ends).cummax(1).values
    inner = torch.stack([starts, ends])
    whole = inner[..., -1:] - inner[..., :1]
    # A constant line has no width, and its knots must still differ in float32.
    level = torch.where(whole[0] > 0, whole[0], 1 + starts[:, :1].abs()).expand(2, -1, -1)
    reaches = [level, level]
    if span := min(end_span, starts.shape[1] - 1):
        outer = inner[..., span, None] - inner[..., :1], inner[..., -1:] - inner[..., -1 - span, None]
        reaches = [torch.where(one[0] > 0, one, torch.where(whole[0] > 0, whole, level)) for one in outer]
    if steepest is not None:
        reaches = [torch.stack([run, rise.minimum(run * steepest[:, None])]) for run, rise in reaches]
    return torch.cat([inner[..., :1] - reaches[0], inner, inner[..., -1:] + reaches[1]], dim=2)


def interpolated(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The functions with those knots, each (lines, K), at ``values`` (lines, n). Swap the knots for the inverse."""
    piece = _pieces(values, starts)
    left = starts.gather(1, piece)
    low = ends.gather(1, piece)
    width = starts.gather(1, piece + 1) - left
    rise = ends.gather(1, piece + 1) - low
    return low + rise * ((values - left) / torch.where(width > 0, width, 1.0))


def _pieces(values: Tensor, starts: Tensor) -> Tensor:
    inner = starts[:, 1:-1]
    if torch.compiler.is_compiling():  # ONNX has no search
        return (values[..., None] >= inner[:, None]).sum(2)
    return torch.searchsorted(inner.contiguous(), values.contiguous(), right=True)


class ColumnFunctions(nn.Module):
    """One such function for each column of the rows."""

    knots: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("knots", torch.empty(0))

    def forward(self, rows: Tensor) -> Tensor:
        return interpolated(rows.T, self.knots[0], self.knots[1]).T

    def inverse(self, rows: Tensor) -> Tensor:
        return interpolated(rows.T, self.knots[1], self.knots[0]).T


_MOST_KNOTS = 96
_ROWS_PER_KNOT = 8
_END_SPAN = 3
_FAR = 5.0
# A Kolmogorov-Smirnov statistic that chance passes in one column of a thousand.
_SURE_GAP = 1.95
_TIED_SHARE = 0.05


def _levels(rows: int) -> tuple[Tensor, Tensor]:
    """Normal scores and their levels. Even scores would suit tails and even levels ties, so these lie in between."""
    count = max(3, min(_MOST_KNOTS, rows // _ROWS_PER_KNOT))
    reach = -torch.special.ndtri(torch.tensor(min(0.25, 1.5 / rows)))
    scores = (torch.linspace(-1, 1, count) * reach + torch.special.ndtri(even_levels(count)).clamp(-reach, reach)) / 2
    return scores, torch.special.ndtr(scores)


def _matched_quantiles(source: Tensor, target: Tensor, rows: int) -> Tensor:
    """Of two clouds (columns, n), shape (2, columns, K). Away from ties, most are interpolated between a few.

    Close quantiles of few rows would leave ripples in the outputs' density, which a classifier finds.
    """
    levels = _levels(rows)[1]
    found = torch.stack([quantiles(source, levels), quantiles(target, levels)])
    places = torch.arange(len(levels))
    tied = (found.diff() == 0).any(0)
    measured = pad(tied, (1, 0)) | pad(tied, (0, 1))
    measured[:, torch.linspace(0, len(levels) - 1, round(1.2 * rows ** (1 / 3)) + 1).round().long()] = True
    before = places.where(measured, 0).cummax(1).values
    after = places.where(measured, len(levels)).flip(1).cummin(1).values.flip(1)
    low, high = (found.gather(2, one.expand_as(found)) for one in (before, after))
    return low.lerp(high, ((places - before) / (after - before).clamp_min(1)).to(found))


def _overall_slope(source: Tensor, target: Tensor) -> Tensor:
    """The ratio of the ranges of two clouds (columns, n). A constant column's is 1."""
    run, rise = (cloud.amax(1) - cloud.amin(1) for cloud in (source, target))
    return torch.where((run > 0) & (rise > 0), rise / run, 1.0)


def _least(target: Tensor) -> Tensor:
    """A column with no value below 0 is taken to be an amount."""
    return torch.where((target >= 0).all(0), 0.0, torch.finfo(torch.float32).min)


def discrete_columns(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Which columns have a value that over a twentieth of the rows share, and which hold only whole numbers."""
    grid = quantiles(rows.T, even_levels(200))
    commonest = (torch.searchsorted(grid, grid, right=True) - torch.searchsorted(grid, grid)).amax(1) / grid.shape[1]
    # Past 2^23, float32 holds only whole numbers.
    return commonest > _TIED_SHARE + 2 / len(rows), (rows % 1 == 0).all(0) & (rows.abs().amax(0) < 2**23)


class ColumnStage(Stage):
    """Maps each column's quantiles to the target's, if the target's has ties or surely differs.

    A column of whole numbers is rounded, and one with no negative value gets none.
    """

    name = "column maps"
    least: Tensor
    kinds: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.functions = ColumnFunctions()
        self.register_buffer("least", torch.empty(0))
        self.register_buffer("kinds", torch.empty(0))

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        self.refit(training)
        return bool(self.kinds.any())

    def refit(self, rows: Batch) -> None:
        source, target = (cloud.T.contiguous() for cloud in rows.unweighted()[:2])
        n = len(rows.source)
        m = len(rows.target)
        (starts, ends) = _matched_quantiles(source, target, min(n, m))
        grid = even_levels(200)
        self.functions.knots = knots(starts, ends, _END_SPAN, _overall_slope(source, target))
        ours = quantiles(source, grid)
        theirs = quantiles(target, grid)
        below = [torch.searchsorted(one, theirs, right=True) / len(grid) for one in (ours, theirs)]
        differs = (below[0] - below[1]).abs().amax(1) > _SURE_GAP * (1 / n + 1 / m) ** 0.5
        ties, is_whole = discrete_columns(rows.target)
        self.least = _least(rows.target)
        self.kinds = torch.stack([differs | ties, is_whole]).float()

    def forward(self, rows: Tensor) -> Tensor:
        rows = torch.where(self.kinds[0] > 0, torch.maximum(self.functions(rows), self.least), rows)
        return torch.where(self.kinds[1] > 0, rows.round(), rows)


class RoundingStage(Stage):
    """Rounds the columns in which the target has only whole numbers."""

    name = "rounding"
    is_whole: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("is_whole", torch.empty(0))

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        self.is_whole = discrete_columns(training.target)[1].float()
        return bool(self.is_whole.any())

    def forward(self, rows: Tensor) -> Tensor:
        return torch.where(self.is_whole > 0, rows.round(), rows)


class TailStage(Stage):
    """Draws in a column's outputs beyond the target's range, if training rows land over its width outside.

    That happens to the few other values of a column that is nearly constant in the source.
    """

    name = "tails"
    ends: Tensor
    slopes: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("ends", torch.empty(0))
        self.register_buffer("slopes", torch.empty(0))

    def fit(self, training: Batch, validation: Batch | None) -> bool:
        self.ends = torch.stack(training.target.aminmax(dim=0))
        allowed = self.ends.diff(dim=0) / 2
        beyond = torch.stack([self.ends[0] - training.source.amin(0), training.source.amax(0) - self.ends[1]])
        self.slopes = torch.where((beyond > 2 * allowed) & (allowed > 0), allowed / beyond, 1.0)
        return bool((self.slopes < 1).any())

    def forward(self, rows: Tensor) -> Tensor:
        below = (rows - self.ends[0]).clamp_max(0) * (self.slopes[0] - 1)
        return rows + below + (rows - self.ends[1]).clamp_min(0) * (self.slopes[1] - 1)


class LimitsStage(Stage):
    """Holds outputs to ``limits``, as ``clipped`` takes them, so that counts are whole and amounts are not negative."""

    name = "limits"
    limits: Tensor

    def __init__(self, limits: Tensor) -> None:
        super().__init__()
        self.register_buffer("limits", limits.clone())

    def forward(self, rows: Tensor) -> Tensor:
        return clipped(rows, self.limits)

    def inverse(self, rows: Tensor) -> Tensor:
        return rows


class NormalScoresStage(Stage):
    """Another stage, between the columns' *normal scores*: their ranks, as quantiles of the standard normal
    distribution.

    Args:
        make: Builds that stage. With the Gaussian map, the whole is the map between Gaussian copulas.
        of_source: False leaves the source as it is, as a generator's noise needs.
    """

    least: Tensor

    def __init__(self, make: Callable[[], Stage] = GaussianStage, of_source: bool = True) -> None:
        super().__init__()
        self.inner = make()
        self.name = f"{make().name} of ranks"
        self.into = ColumnFunctions() if of_source else None
        self.out = ColumnFunctions()
        self.register_buffer("least", torch.empty(0))

    def arguments(self) -> dict[str, Any]:
        return {"make": type(self.inner).__name__, "of_source": self.into is not None}

    def fit(self, training: Batch, validation: Batch | None) -> None:
        as_scores = self._fit_columns(training)
        self.inner.fit(as_scores(training), validation and as_scores(validation))

    def refit(self, rows: Batch) -> None:
        self.inner.refit(self._fit_columns(rows)(rows))

    def _fit_columns(self, rows: Batch) -> Callable[[Batch], Batch]:
        source, target = rows.unweighted()[:2]
        scores, levels = _levels(count := min(len(rows.source), len(rows.target)))
        ends = quantiles(target.T, levels)
        scores = scores.expand(target.shape[1], -1)
        if self.into is not None:
            starts, ends = _matched_quantiles(source.T, target.T, count)
            self.into.knots = knots(starts, scores, _END_SPAN, _overall_slope(source.T, scores))
        self.out.knots = knots(scores, ends, _END_SPAN, _overall_slope(scores, target.T))
        self.least = _least(target)
        back = knots(ends, scores, _END_SPAN)
        return lambda given: given._replace(
            source=given.source if self.into is None else self.into(given.source).clamp(-_FAR, _FAR),
            target=interpolated(given.target.T, back[0], back[1]).T.clamp(-_FAR, _FAR),
        )

    def forward(self, rows: Tensor) -> Tensor:
        if self.into is None:
            return torch.maximum(self.out(self.inner(rows)), self.least)
        scores = self.into(rows)
        # A far value goes on in its own column, and does not drag the others with it.
        near = scores.clamp(-_FAR, _FAR)
        return torch.maximum(self.out(self.inner(near) + (scores - near)), self.least)
