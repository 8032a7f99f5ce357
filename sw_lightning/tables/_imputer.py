"""Stand-ins for missing values, from a Gaussian copula with a few factors. They let a map take a row, and are never
output.
"""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.random import derived_generator, sample_rows

Imputer = Mapping[str, Tensor]
"""Each column's quantiles, and how its normal scores go with the others'."""

_SCORES = np.linspace(-2.8, 2.8, 41)
_LEVELS = torch.special.ndtr(torch.from_numpy(_SCORES)).numpy()
_MOST_FACTORS = 16
_ROWS_PER_FACTOR = 10
_LEAST_NOISE = 0.02
_ROUNDS = 8
_FITTED_CELLS = 250_000
_FITTED_ROWS = (200, 5000)
_LEAST_VALUES = 5
_ROWS_AT_ONCE = 4096


def fit_imputer(rows: Tensor, fallback: Imputer | None = None) -> dict[str, Tensor]:
    """Of ``rows`` (n, d), where NaN is a missing value. A column with hardly any values takes the ``fallback``'s
    quantiles.
    """
    count = int(np.clip(_FITTED_CELLS // rows.shape[1], *_FITTED_ROWS))
    sample = sample_rows(rows, count, generator := derived_generator("profile")).double()
    quantiles = sample.nanquantile(torch.from_numpy(_LEVELS), dim=0, interpolation="nearest").T
    for place in (quantiles[:, 0].isnan() if len(rows) > count else torch.empty(0)).nonzero()[:, 0]:
        if len(known := rows[:, place][~rows[:, place].isnan()]):  # the sample missed them all
            quantiles[place] = known.double().quantile(torch.from_numpy(_LEVELS), interpolation="nearest")
    if fallback is not None:
        few = (~rows.isnan()).sum(0) < _LEAST_VALUES
        quantiles[few] = fallback["quantiles"][few].double()
    scores = _scores(sample, quantiles := quantiles.nan_to_num())
    centre = scores.nanmean(0).nan_to_num()
    spread = (scores - centre).square().nanmean(0).sqrt().nan_to_num(1).clamp_min(0.1)
    scores = (scores - centre) / spread
    factors = min(_MOST_FACTORS, rows.shape[1] - 1, len(rows) // _ROWS_PER_FACTOR)
    loadings = _loadings(scores.nan_to_num(), factors)
    for _ in range(_ROUNDS if scores.isnan().any() else 0):  # stochastic EM
        loadings = _loadings(_completed(scores, loadings, generator), factors)
    found = {"quantiles": quantiles, "centre": centre, "spread": spread, "loadings": loadings}
    return {name: value.float().contiguous() for name, value in found.items()}


def filled(rows: Tensor, imputer: Imputer, generator: torch.Generator | None = None) -> Tensor:
    """``rows`` (n, d) with each missing value at its median given the rest of its row or, with a ``generator``, at a
    draw.
    """
    quantiles, centre, spread, loadings = (
        imputer[name].cpu().double() for name in ("quantiles", "centre", "spread", "loadings")
    )
    result = rows.clone()
    is_whole = (quantiles % 1 == 0).all(1)
    for index in rows.isnan().any(1).nonzero()[:, 0].split(_ROWS_AT_ONCE):
        part = rows[index].cpu().double()
        scores = _completed((_scores(part, quantiles) - centre) / spread, loadings, generator)
        columns = [
            np.interp(own, _SCORES, knots) for own, knots in zip(scores.T.numpy(), quantiles.numpy(), strict=True)
        ]
        values = torch.from_numpy(np.stack(columns, axis=1))
        result[index] = torch.where(part.isnan(), values.where(~is_whole, values.round()), part).to(rows)
    return result


def _scores(rows: Tensor, quantiles: Tensor) -> Tensor:
    """Tied values get the middle of their levels."""
    levels = [
        np.interp(own, knots, _LEVELS) + np.interp(-own, -knots[::-1], _LEVELS[::-1])
        for own, knots in zip(rows.T.contiguous().numpy(), quantiles.numpy(), strict=True)
    ]
    return torch.special.ndtri(torch.from_numpy(np.stack(levels, axis=1)) / 2)


def _loadings(scores: Tensor, factors: int) -> Tensor:
    """Probabilistic PCA (Tipping and Bishop, 1999), shape (d, factors)."""
    (n, d) = scores.shape
    is_wide = len(scores) < scores.shape[1]
    variances, axes = torch.linalg.eigh((scores @ scores.T if is_wide else scores.T @ scores) / n)
    leading = variances.flip(0)[:factors]
    axes = axes.flip(1)[:, :factors]
    axes = torch.nn.functional.normalize(scores.T @ axes, dim=0) if is_wide else axes
    loadings = axes * (leading - (variances.sum() - leading.sum()) / (d - factors)).clamp_min(0).sqrt()
    return loadings / (loadings.square().sum(1, keepdim=True) / (1 - _LEAST_NOISE)).clamp_min(1).sqrt()


def _completed(scores: Tensor, loadings: Tensor, generator: torch.Generator | None) -> Tensor:
    noise = 1 - loadings.square().sum(1)
    gaps = scores.isnan()
    factors = loadings.shape[1]
    weights = ~gaps / noise
    pairs = (loadings[:, :, None] * loadings[:, None]).flatten(1)
    root = torch.linalg.cholesky(torch.eye(factors) + (weights @ pairs).view(len(scores), factors, factors))
    whitened = torch.linalg.solve_triangular(root, ((scores.nan_to_num() * weights) @ loadings)[..., None], upper=False)
    rest = torch.zeros_like(scores)
    if generator is not None:
        whitened = whitened + torch.randn(whitened.shape, generator=generator)
        rest = noise.sqrt() * torch.randn(scores.shape, generator=generator)
    return scores.where(~gaps, torch.linalg.solve_triangular(root.mT, whitened, upper=True)[..., 0] @ loadings.T + rest)
