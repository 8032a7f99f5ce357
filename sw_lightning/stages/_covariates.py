"""Matching rows only with rows that are alike in some known columns."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot

from sw_lightning._common.batch import Batch
from sw_lightning.maps import Covariates, Guess
from sw_lightning.stages._linear import LEAST_STRETCHED_ROWS, fit_affine
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._quantiles import quantiles
from sw_lightning.stages._shares import fit_shares
from sw_lightning.stages._subspace import principal_subspace

_KNOTS = 6
_BALANCINGS = 40
_LEAST_LOG_WEIGHT = -14.0
_MOST_LOG_WEIGHT = 7.0
_FLOOR = 0.05
_LEAST_CLASS_ROWS = 60
_MOST_CLASS_MAPS = 32


def covariates(problem: Problem, levels: Sequence[int], free: bool = False) -> Covariates | None:
    return fit_covariates(problem.training, levels, free)


def fit_covariates(rows: Batch, levels: Sequence[int], free: bool = False) -> Covariates | None:
    """A linear map that is fitted among rows alike in the kept columns, which a ``Batch`` holds as its contexts.

    Both clouds are weighted until those columns are distributed alike, and later steps inherit the weights. G is the
    Gaussian map between what the context does not explain, or only a shift if a cloud has under 30 rows. The slopes are
    the difference that is left between the clouds' regressions on the context, shrunk by its noise. ``overlap`` is the
    share of the rows that have a counterpart, in the kept column where that is least. None if no class has one.
    """
    fitted = Covariates(levels)
    fitted.overlap = torch.ones(())
    if levels:
        if rows.source_context is None or rows.target_context is None:
            raise ValueError("keep needs the kept columns' values; give batches a source_context and a target_context")
        sides = [(rows.source, rows.source_context), (rows.target, rows.target_context)]
        fitted.sides = nn.ModuleList(_guess(*side, levels) for side in sides)
        _balance(fitted, rows)
    if fitted.overlap < 1e-3 and any(levels):
        return None
    if free:
        fitted.shares = fit_shares(fitted.balanced(rows))
        rows = fitted.shares.advance(rows)
    _fit_map(fitted, rows)
    return fitted


def _guess(rows: Tensor, context: Tensor, all_levels: Sequence[int]) -> Guess:
    subspace = principal_subspace(rows)
    scores = subspace(rows).double()
    ridge = (1 + scores.shape[1] / 10) * torch.eye(scores.shape[1])
    parts = []
    for values, levels in zip(context.double().T, all_levels, strict=True):
        x, values = scores[~values.isnan()], values[~values.isnan()]
        if levels:
            members = one_hot(values.long(), levels).double()
            sizes = members.sum(0)
            means = members.T @ x / sizes.clamp_min(1)[:, None]
            within = x - members @ means
            weights = torch.linalg.solve((within.T @ within + ridge) / max(1, len(x)), means.T)
            parts.append((weights, (sizes + 1e-30).log().where(sizes > 0, -1e9) - (means.T * weights).sum(0) / 2))
        else:
            centre, mean = x.mean(0).nan_to_num(), values.mean().nan_to_num()
            x = x - centre
            weights = torch.linalg.solve(x.T @ x + ridge, x.T @ (values - mean)[:, None])
            parts.append((weights, mean - centre @ weights))
    weights, offsets = (torch.cat(side, dim=-1).float() for side in zip(*parts, strict=True))
    return Guess(all_levels, subspace, weights=weights, offsets=offsets)


def _balance(fitted: Covariates, rows: Batch) -> None:
    features = fitted.features(rows)
    pooled = torch.stack([torch.cat([x[:, 0], y[:, 0]]) for x, y in zip(*features, strict=True)])
    fitted.knots = quantiles(pooled, torch.linspace(0, 1, _KNOTS))
    cells = [fitted.cells(side) for side in features]
    logs = [own.log() for own in rows.shares()]
    tilts = [torch.zeros(2, part.shape[1]) for part in cells[0]]
    for turn in range(_BALANCINGS):
        for tilt, pair, levels in zip(tilts, zip(*cells, strict=True), fitted.levels, strict=True):
            shares = torch.stack([log.softmax(0) @ part for log, part in zip(logs, pair, strict=True)]) + 1e-12
            common = shares.prod(0).sqrt() if turn else 2 * shares.prod(0) / shares.sum(0)
            if not turn:
                fitted.overlap = fitted.overlap.minimum(common.sum().clamp_min(0 if levels else 2e-3))
            # A class that a cloud lacks here may still turn up among its other rows.
            wanted = (tilt + (common / shares).log()).where(shares > 2e-12, tilt)
            change = wanted.clamp(_LEAST_LOG_WEIGHT, _MOST_LOG_WEIGHT) - tilt
            logs = [log + part @ own for log, part, own in zip(logs, pair, change, strict=True)]
            tilt += change
    fitted.balance = torch.cat(tilts, dim=1)


def _fit_map(fitted: Covariates, rows: Batch) -> None:
    sides = zip(rows[:2], fitted.features(rows), strict=True)
    features = [torch.cat([cloud[:, :0], *side], 1).double() for cloud, side in sides]
    rows = fitted.balanced(rows, _FLOOR)
    fits = [_regression(*side) for side in zip(features, rows[:2], rows.shares(), strict=True)]
    (own_middle, own_slopes, own_noise), (_, slopes, noise) = fits
    # Both clouds as they would be at the source's mean features.
    source = rows.source - ((features[0] - own_middle) @ own_slopes).float()
    target = rows.target - ((features[1] - own_middle) @ slopes).float()
    rest = rows._replace(source=source, target=target)
    fitted.map = linear = fit_affine(rest, stretch=rows.effective_rows() >= LEAST_STRETCHED_ROWS)
    gaps = slopes - (linear(linear.centres[0] + own_slopes.float()) - linear(linear.centres[:1]))
    spreads = (rest.shares()[1] @ (target - linear.centres[1]).square()).sqrt().double()
    sizes = (gaps / spreads).nan_to_num(0, 0, 0).square().sum(1) / (spreads > 0).sum()
    fitted.middle = own_middle.float()
    fitted.slopes = (gaps * (1 - 1.5 * (own_noise + noise) / sizes).nan_to_num().clamp_min(0)[:, None]).float()
    if any(fitted.levels):
        _fit_classes(fitted, rows._replace(source=fitted.given(rows.source, rows.source_context)[0]), features)


def _fit_classes(fitted: Covariates, rows: Batch, features: list[Tensor]) -> None:
    """Those of the category with the most classes."""
    column = fitted.levels.index(max(fitted.levels))
    first = sum(levels or 1 for levels in fitted.levels[:column])
    fitted.subspace = deepcopy(fitted.sides[1].subspace)  # type: ignore[assignment]
    scores = rows._replace(source=fitted.subspace(rows.source), target=fitted.subspace(rows.target))
    sizes = features[0].sum(0).minimum(features[1].sum(0))[first : first + fitted.levels[column]]
    maps = {}
    eye = torch.eye(scores.source.shape[1])
    for place in (first + sizes.argsort(descending=True)[:_MOST_CLASS_MAPS]).tolist():
        own = scores.reweighted(*((side[:, place] > 0.5).float() for side in features)).without_weightless()
        if min(len(own.source), len(own.target)) >= max(_LEAST_CLASS_ROWS, 3 * len(eye)):
            maps[place] = fit_affine(own)
    if maps:
        fitted.mapped = torch.tensor(list(maps))
        fitted.class_shifts = torch.cat([own(0 * eye[:1]) for own in maps.values()])
        fitted.class_maps = torch.stack([own(eye) - eye for own in maps.values()]) - fitted.class_shifts[:, None]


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
