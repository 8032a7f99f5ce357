"""A generator's start: from standard normal noise to a mixture of Gaussians."""

import math
from copy import deepcopy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sw_lightning._common.gaussians import column_units
from sw_lightning._common.numerics import host_double
from sw_lightning.maps import Mixture, NormalScores, Subspace
from sw_lightning.stages._columns import fit_scores
from sw_lightning.stages._problem import Problem
from sw_lightning.stages._subspace import k_means, principal_axes

_PARTS = (1, 2, 4, 8, 16, 32, 48)
_LEAST_ROWS = 40
_MOST_ROWS = 20_000
_ROUNDS = 15
_MOST_CLUSTERS = 32
_CLUSTER_ROWS = 100
# Each covariance is drawn towards the parts' common one, as if by this many rows for each dimension.
_PRIOR_ROWS = 0.25
_LEAST_VARIANCE = 1e-4


class _Mixture(NamedTuple):
    shares: Tensor
    means: Tensor
    roots: Tensor

    def log_densities(self, rows: Tensor) -> Tensor:
        """Of each part with its proportion, shape (n, parts), up to a constant."""
        inverses = torch.linalg.solve_triangular(self.roots, torch.eye(rows.shape[1]), upper=False)
        distances = [
            ((rows - mean) @ inverse.T).square().sum(1) for mean, inverse in zip(self.means, inverses, strict=True)
        ]
        return self.shares.log() - self.roots.diagonal(dim1=1, dim2=2).log().sum(1) - torch.stack(distances, 1) / 2


def _estimated(rows: Tensor, members: Tensor) -> _Mixture:
    members = members[:, members.sum(0) > 1]
    sizes = members.sum(0)
    eye = torch.eye(rows.shape[1])
    means = members.T @ rows / sizes[:, None]
    near = [
        (rows[own > 1e-4] - mean) * own[own > 1e-4, None].sqrt() for mean, own in zip(means, members.T, strict=True)
    ]
    scatters = torch.stack([part.T @ part for part in near]).double()
    common = scatters.sum(0) / sizes.sum() + _LEAST_VARIANCE * eye
    scales = torch.linalg.solve(common, scatters).diagonal(dim1=1, dim2=2).mean(1) / sizes
    prior = _PRIOR_ROWS * rows.shape[1]
    covariances = (scatters + prior * scales[:, None, None] * common) / (sizes + prior)[:, None, None]
    return _Mixture(sizes / sizes.sum(), means, torch.linalg.cholesky(covariances + _LEAST_VARIANCE * eye).float())


def _improved(rows: Tensor, members: Tensor) -> _Mixture:
    for _ in range(_ROUNDS):
        members = (mixture := _estimated(rows, members)).log_densities(rows).softmax(1)
    return mixture


def cluster_gaussians(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The means (k, d) of up to 32 clusters of ``rows`` (n, d), and the roots (k, d, d) of their covariances."""
    centres = k_means(rows, max(1, min(_MOST_CLUSTERS, len(rows) // _CLUSTER_ROWS)))
    return _estimated(rows, one_hot(torch.cdist(rows, centres).argmin(1)).float())[1:]


def gaussian_mixture(problem: Problem) -> Mixture:
    """Up to 48 Gaussians in the leading components, as many as validation rows find likeliest, and one for the rest."""
    training, validation, discrepancy = problem
    subspace = discrepancy.subspace
    rows = subspace(target := training.sample(_MOST_ROWS).unweighted().target)
    checked = rows if validation is None else subspace(validation.unweighted().target)
    best, most = _estimated(rows, torch.ones(len(rows), 1)), -math.inf
    for count in (count for count in _PARTS if count == 1 or (validation and count * _LEAST_ROWS <= len(rows))):
        mixture = _improved(rows, one_hot(torch.cdist(rows, k_means(rows, count)).argmin(1)).float())
        likelihoods = mixture.log_densities(checked).logsumexp(1)
        # One far row must not choose the mixture.
        if (score := likelihoods.clamp_min(likelihoods.quantile(0.02)).mean().item()) > most:
            best, most = mixture, score
        elif count >= 4 * len(best.shares):
            break
    return _sampler(best, subspace, target, max(1, training.source.shape[1] - 1))


def _sampler(mixture: _Mixture, subspace: Subspace, target: Tensor, width: int) -> Mixture:
    """For ``width`` columns of noise, after the one that chooses the Gaussian."""
    scores = subspace(target)
    axes, spreads, _ = torch.linalg.svd(mixture.roots)
    units = column_units(target)
    rest = host_double(target - subspace.centre - scores @ subspace.lift) / units * (target != target[0]).any(0)
    variances, rest_axes = principal_axes(rest, max(0, min(width, target.shape[1]) - scores.shape[1]) or 1)
    members = mixture.log_densities(scores).softmax(1)
    sizes = rest.square().sum(1).float()
    return Mixture(
        deepcopy(subspace),
        means=mixture.means,
        bounds=torch.special.ndtri(mixture.shares.double().cumsum(0)[:-1].clamp_max(1 - 1e-9)).float(),
        factors=(axes * spreads[:, None])[..., :width].permute(2, 0, 1).flatten(1).contiguous(),
        rest=((rest_axes * variances.sqrt()).T * units)[: max(0, width - scores.shape[1])].float().contiguous(),
        rest_scales=(members.T @ sizes / members.sum(0).clamp_min(1e-6) / sizes.mean().clamp_min(1e-30)).sqrt(),
    )


def mixture_of_ranks(problem: Problem) -> NormalScores:
    fitted, as_scores = fit_scores(problem.training, of_source=False)
    validation = problem.validation and as_scores(problem.validation)
    fitted.inner = gaussian_mixture(Problem.of(as_scores(problem.training), validation))
    return fitted
