"""Weights under which each group has the same share of two clouds, found with no labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sw_lightning._common.batch import Batch
from sw_lightning.maps import Affine, Shares, nearest, weighted_by_cluster
from sw_lightning.stages._linear import LEAST_STRETCHED_ROWS, fit_affine
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._subspace import k_means, principal_subspace, touching_groups

_COMPONENTS = 30
_MOST_ROWS = 1500
_ALIGNED_ROWS = 300
_MOST_CLUSTERS = 24
_CLUSTER_ROWS = 40
_SHIFTS = 12
_MAPS = 10
_GUESSES = 6
_GUESSES_TRIED = 4
# The alignment has settled when a round moves rows by less than this share of their spread.
_SETTLED = 0.01
# Inside a group, a cluster's shares are taken to differ only past this ratio, and this many standard errors.
_SURE_RATIO = 1.6
_SURE_ERRORS = 3.0
_COVERED_RATIO = 0.03
_AS_GOOD = 0.08
_WHOLE_OVERLAP = 0.92


class _Fit(NamedTuple):
    centres: Tensor
    groups: Tensor
    shares: Tensor

    @property
    def overlap(self) -> float:
        return (2 * self.shares.prod(0) / self.shares.sum(0).clamp_min(1e-12)).sum().item()


def free_shares(problem: Problem) -> Shares:
    return fit_shares(problem.training)


def fit_shares(training: Batch) -> Shares:
    """Weights under which later steps need not turn one group into another.

    It aligns the clouds by a shift, from several starts. Among the shifts that leave the fewest rows with no
    counterpart, it takes the shortest. It then clusters both clouds together, and gives a group with the proportions p
    and q a common weight proportional to ``p q / (p + q)``. A linear map under those weights refines the alignment.
    """
    shares = Shares()
    sample = training.sample(_MOST_ROWS)
    shares.subspace = principal_subspace(torch.cat(sample[:2]), _COMPONENTS, whitening=0)
    rows = sample._replace(source=shares.subspace(sample.source), target=shares.subspace(sample.target))
    shares.alignment, fit = _alignment(rows)
    fit = fit._replace(shares=_shares(shares.aligned(training), fit.centres))
    by_group = fit.shares @ one_hot(fit.groups).float()
    shares.centres, shares.groups = fit.centres, fit.groups.float()
    shares.ratios = _ratios(fit, training)
    shares.forced = (by_group[0] - by_group[1]).abs().sum() / 2
    return shares


def _alignment(rows: Batch) -> tuple[Affine, _Fit]:
    moved = rows.source + _best_shift(rows)
    for _ in range(_MAPS):
        fit = _clustered(rows._replace(source=moved))
        weighted = weighted_by_cluster(rows._replace(source=moved), fit.centres, _ratios(fit, rows))
        alignment = fit_affine(weighted._replace(source=rows.source), weighted.effective_rows() >= LEAST_STRETCHED_ROWS)
        earlier, moved = moved, alignment(rows.source)
        if (moved - earlier).norm() < _SETTLED * (moved - moved.mean(0)).norm():
            break
    fit = _clustered(rows._replace(source=moved))
    # A strong stretch is beyond any shift. It is believed only if all of both clouds then match.
    whole = fit_affine(rows)
    stretched = _clustered(rows._replace(source=whole(rows.source)))
    # Two groups that it squeezed into one show only when it is undone.
    if (
        stretched.overlap > max(_WHOLE_OVERLAP, fit.overlap)
        and _clustered(rows._replace(target=whole.inverse(rows.target))).overlap > _WHOLE_OVERLAP
    ):
        return whole, stretched
    return alignment, fit


def _shares(rows: Batch, centres: Tensor) -> Tensor:
    cells = [nearest(cloud, centres) for cloud in rows[:2]]
    return torch.stack([cell.bincount(own, len(centres)) for cell, own in zip(cells, rows.shares(), strict=True)])


def _centres(rows: Batch) -> tuple[Tensor, Tensor]:
    pooled = torch.cat(rows[:2])
    return pooled, k_means(
        pooled, max(1, min(_MOST_CLUSTERS, len(pooled) // _CLUSTER_ROWS, max(8, min(map(len, rows[:2])) // 8)))
    )


def _clustered(rows: Batch) -> _Fit:
    pooled, centres = _centres(rows)
    return _Fit(centres, touching_groups(pooled, centres), _shares(rows, centres))


def _ratios(fit: _Fit, rows: Batch) -> Tensor:
    """The source's and the target's weight in each cluster."""
    shares = fit.shares + 1e-7
    same = (fit.groups[:, None] == fit.groups).float()
    of_cluster, of_group = ((one[1] / one[0]).log() for one in (shares, shares @ same))
    errors = (sum(own.square().sum() for own in rows.shares()) / shares.mean(0)).sqrt()
    # Shares that differ mildly inside a group are more likely a distortion, which later stages should undo.
    is_sure = (of_cluster - of_group).abs() > (_SURE_ERRORS * errors).clamp_min(math.log(_SURE_RATIO))
    odds = torch.where(is_sure, of_cluster, of_group)
    return torch.stack([odds.sigmoid(), (-odds).sigmoid()])


def _best_shift(rows: Batch) -> Tensor:
    x, y = rows.unweighted().sample(_ALIGNED_ROWS)[:2]
    own = torch.cdist(y, y).square()
    blur = own.where(own > 0, torch.inf).amin(1).nan_to_num(posinf=1.0).median()
    # Some pair of clusters is likely to be a true one.
    guesses = (k_means(y, _GUESSES)[None] - k_means(x, _GUESSES)[:, None]).flatten(0, 1)
    closeness = torch.stack([(-torch.cdist(x + guess, y).square().amin(1) / blur).exp().mean() for guess in guesses])
    starts = [torch.zeros(x.shape[1]), y.mean(0) - x.mean(0), *guesses[closeness.topk(_GUESSES_TRIED).indices]]
    shifts: list[Tensor] = []
    for shift in (_settled(x, y, start, blur) for start in starts):
        if all((shift - other).square().sum() > blur / 10 for other in shifts):
            shifts.append(shift)
    if len(shifts) == 1:
        return shifts[0]
    covered = [_covered(rows._replace(source=rows.source + shift)) for shift in shifts]
    # If each cloud has groups of its own, a longer shift may cover more by mere chance.
    enough = max(covered) - _AS_GOOD if max(covered) > 1 - _AS_GOOD else max(covered) / 2
    good = [shift for shift, share in zip(shifts, covered, strict=True) if share >= enough]
    return min(good, key=lambda shift: shift.norm().item())


def _settled(x: Tensor, y: Tensor, shift: Tensor, blur: Tensor) -> Tensor:
    """Climb to the nearest shift at which many pairs of rows are close. Far pairs have no pull."""
    for _ in range(_SHIFTS):
        distances = torch.cdist(x + shift, y).square()
        width = blur.maximum(distances.amin(1).quantile(0.1)).clamp_min(1e-12)
        pulls = ((distances.min() - distances) / width).clamp_min(-40).exp()
        pulls /= pulls.sum()
        shift = pulls.sum(0) @ y - pulls.sum(1) @ x
    return shift


def _covered(rows: Batch) -> float:
    """The share of one cloud that lies in clusters with rows of the other, for the cloud where that is greater.

    It must not favour a large group of the other cloud over a small one.
    """
    shares = _shares(rows, _centres(rows)[1])
    return shares.minimum(shares.flip(0) / _COVERED_RATIO).sum(1).max().item()
