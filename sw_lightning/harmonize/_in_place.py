"""Recognising a batch that differs from the others only in which groups of rows it has."""

import warnings

import numpy as np
import torch

from sw_lightning.stages import Batch

_MOST_ROWS = 400
_COMPONENTS = 10
_MOST_GROUPS = 6
_LEAST_ROWS = 12
_SIZEABLE = 0.15
_RARE = 0.1
_CLEARLY_WORSE = 20
_LEVEL = 0.01


def is_in_place(rows: Batch) -> bool:
    """Whether one cloud has a group that the other lacks, and the groups that both have already coincide.

    Any map would then push that group into another. A batch effect would have moved the common groups too.
    """
    source, target = rows.unweighted().sample(_MOST_ROWS)[:2]
    if min(len(source), len(target)) < _LEAST_ROWS:
        return False
    pooled = torch.cat([source, target]).double().numpy()
    pooled = pooled[:, np.ptp(pooled, axis=0) > 0]
    if not pooled.size:
        return False
    pooled = (pooled - pooled.mean(0)) / pooled.std(0)
    left, spreads, _ = np.linalg.svd(pooled, full_matrices=False)
    scores = (left * spreads)[:, :_COMPONENTS]
    is_source = np.arange(len(pooled)) < len(source)
    # The leading components show a difference that many columns share, and the columns one that few do.
    return any(_only_groups_differ(groups, is_source, [scores, pooled]) for groups in _plausible_groups(scores))


def _plausible_groups(rows: np.ndarray) -> list[np.ndarray]:
    """By each mixture of Gaussians of one shape whose Bayesian information criterion is near the best."""
    from sklearn.exceptions import ConvergenceWarning  # slow to import
    from sklearn.mixture import GaussianMixture

    found: list[tuple[float, np.ndarray]] = []
    best = np.inf
    for count in range(1, min(_MOST_GROUPS, len(rows) // _LEAST_ROWS) + 1):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            mixture = GaussianMixture(count, covariance_type="tied", reg_covar=1e-3, random_state=0).fit(rows)
        found.append((mixture.bic(rows), mixture.predict(rows)))
        best = min(best, found[-1][0])
        if all(criterion > best + _CLEARLY_WORSE for criterion, _ in found[-2:]):
            break
    return [groups for criterion, groups in found if criterion <= best + _CLEARLY_WORSE]


def _only_groups_differ(groups: np.ndarray, is_source: np.ndarray, views: list[np.ndarray]) -> bool:
    counts = np.stack([np.bincount(groups[side], minlength=groups.max() + 1) for side in (is_source, ~is_source)])
    proportions = counts / counts.sum(1, keepdims=True)
    is_own = (proportions.max(0) > _SIZEABLE) & (proportions.min(0) < _RARE * proportions.max(0))
    is_common = ~is_own & (counts.min(0) >= _LEAST_ROWS // 2)
    if not is_own.any() or proportions[:, is_common].sum(1).min() < _SIZEABLE:
        return False
    members = [groups == group for group in np.flatnonzero(is_common)]
    return all(_are_alike([(view[own], is_source[own]) for own in members]) for view in views)


def _are_alike(groups: list[tuple[np.ndarray, np.ndarray]]) -> bool:
    """Whether no column's mean or spread differs between the two sides, over the groups' rows and their sides."""
    from scipy.stats import chi2  # slow to import

    squares = np.zeros(2 * groups[0][0].shape[1])
    for rows, is_source in groups:
        centred = rows - rows.mean(0)
        values = np.hstack([centred, np.abs(centred)])
        variances = values.var(0, ddof=1) * (1 / is_source.sum() + 1 / (~is_source).sum())
        squares += (values[is_source].mean(0) - values[~is_source].mean(0)) ** 2 / np.maximum(variances, 1e-12)
    of_worst = len(squares) * chi2.sf(squares.max(), len(groups))
    of_all_means = chi2.sf(squares[: len(squares) // 2].sum(), len(groups) * len(squares) // 2)
    return bool(min(of_worst, of_all_means) > _LEVEL)
