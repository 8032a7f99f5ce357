"""Steps that give each column the target's distribution."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from sw_lightning._common.batch import Batch
from sw_lightning.maps import Limits, NormalScores, Quantiles, interpolated
from sw_lightning.stages._linear import fit_affine
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._quantiles import discrete_columns, even_levels, knots, quantiles

_MOST_KNOTS = 96
_ROWS_PER_KNOT = 8
_END_SPAN = 3
# A Kolmogorov-Smirnov statistic that chance passes in one column of a thousand.
_SURE_GAP = 1.95
# A smaller gap gains a classifier under three points, and mending it would disturb the columns' relations.
_LEAST_GAP = 0.06
_LARGEST = torch.finfo(torch.float32).max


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
    return torch.where((target >= 0).all(0), 0.0, -_LARGEST)


def column_maps(problem: Problem) -> Quantiles | None:
    """Maps each column's quantiles to the target's, if the target's has ties or surely differs.

    A column of whole numbers is rounded, and one with no negative value gets none.
    """
    rows = problem.training
    source, target = (cloud.T.contiguous() for cloud in rows.unweighted()[:2])
    n, m = len(rows.source), len(rows.target)
    ours, theirs = (quantiles(cloud, even_levels(200)) for cloud in (source, target))
    below = [torch.searchsorted(one, theirs, right=True) / 200 for one in (ours, theirs)]
    differs = (below[0] - below[1]).abs().amax(1) > max(_LEAST_GAP, _SURE_GAP * (1 / n + 1 / m) ** 0.5)
    ties, is_whole = discrete_columns(rows.target)
    if not (kinds := torch.stack([differs | ties, is_whole])).any():
        return None
    starts, ends = _matched_quantiles(source, target, min(n, m))
    functions = knots(starts, ends, _END_SPAN, _overall_slope(source, target))
    return Quantiles(functions, least=_least(rows.target), kinds=kinds.float())


def rounding(problem: Problem) -> Limits | None:
    """Rounds the columns in which the target has only whole numbers."""
    steps = discrete_columns(problem.training.target)[1].float()
    limits = Limits(limits=torch.stack([torch.full_like(steps, -_LARGEST), torch.full_like(steps, _LARGEST), steps]))
    limits.name = "rounding"
    return limits if steps.any() else None


def tails(problem: Problem) -> Quantiles | None:
    """Draws in a column's outputs beyond the target's range, if training rows land over its width outside.

    That happens to the few other values of a column that is nearly constant in the source.
    """
    source, target = Batch.joined(*filter(None, problem[:2]))[:2]
    low, high = target.aminmax(dim=0)
    width = high - low
    beyond = torch.stack([low - source.amin(0), source.amax(0) - high])
    is_far = (beyond > width) & (width > 0)
    reach = beyond.where(is_far, width / 2)
    starts = torch.stack([low - reach[0], low, high, high + reach[1]], dim=1)
    ends = torch.stack([low - width / 2, low, high, high + width / 2], dim=1)
    kinds = torch.stack([is_far.any(0).float(), 0 * low])
    drawn_in = Quantiles(torch.stack([starts, ends]), least=torch.full_like(low, -_LARGEST), kinds=kinds)
    drawn_in.name = "tails"
    return drawn_in if is_far.any() else None


def fit_scores(rows: Batch, of_source: bool) -> tuple[NormalScores, Callable[[Batch], Batch]]:
    """The operation without its inner part, and the function that turns rows into the scores that this part gets."""
    fitted = NormalScores(of_source)
    source, target = rows.unweighted()[:2]
    scores, levels = _levels(count := min(len(rows.source), len(rows.target)))
    ends = quantiles(target.T, levels)
    scores = scores.expand(target.shape[1], -1)
    if (into := fitted.into) is not None:
        starts, ends = _matched_quantiles(source.T, target.T, count)
        into.knots = knots(starts, scores, _END_SPAN, _overall_slope(source.T, scores))
    fitted.out.knots = knots(scores, ends, _END_SPAN, _overall_slope(scores, target.T))
    fitted.least = _least(target)
    back = knots(ends, scores, _END_SPAN)
    return fitted, lambda given: given._replace(
        source=given.source if into is None else into(given.source).clamp(-fitted.FAR, fitted.FAR),
        target=interpolated(given.target.T, back[0], back[1]).T.clamp(-fitted.FAR, fitted.FAR),
    )


def normal_scores(problem: Problem) -> NormalScores:
    """The map between Gaussian copulas: the Gaussian map between the columns' ranks. It suits heavy tails."""
    fitted, as_scores = fit_scores(rows := problem.training.sample(10_000), of_source=True)
    fitted.inner = fit_affine(as_scores(rows))
    return fitted
