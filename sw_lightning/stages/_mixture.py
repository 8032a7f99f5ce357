"""A generator's start: from standard normal noise to a mixture of Gaussians."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sw_lightning._common.gaussians import column_units
from sw_lightning._common.numerics import host_double
from sw_lightning._common.random import in_random_order
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._stage import Stage
from sw_lightning.stages._subspace import Subspace, k_means, principal_axes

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


def _improved(rows: Tensor, members: Tensor, rounds: int = _ROUNDS) -> _Mixture:
    for _ in range(rounds):
        members = (mixture := _estimated(rows, members)).log_densities(rows).softmax(1)
    return mixture


def refreshed(rows: Tensor, count: int, keep: float) -> Tensor:
    """``count`` rows like ``rows`` (n, d), too many and too varied for a network to learn by heart.

    Each is a real row that keeps the fraction ``keep`` of its offset from its cluster's centre. The rest is drawn from
    that cluster's Gaussian, so means and covariances stay as they were.
    """
    centres = k_means(rows, max(1, min(_MOST_CLUSTERS, len(rows) // _CLUSTER_ROWS)))
    members = one_hot(torch.cdist(rows, centres).argmin(1)).float()
    members = members[:, members.sum(0) > 1]
    order = in_random_order(len(rows), count)
    drawn = rows[order]
    if not members.numel():
        return drawn
    for inside, mean, root in zip(members[order].T.bool(), *_estimated(rows, members)[1:], strict=True):
        noise = torch.randn_like(own := drawn[inside]) @ root.T
        drawn[inside] = mean.lerp(own, keep) + math.sqrt(1 - keep**2) * noise
    return drawn.where((rows != rows[0]).any(0), rows[0])


class MixtureStage(Stage):
    """Up to 48 Gaussians in the leading components, as many as validation rows find likeliest, and one for the rest.

    The noise's first column chooses the Gaussian. Its other columns go to the widest directions first.
    """

    name = "Gaussian mixture"
    shares: Tensor
    means: Tensor
    roots: Tensor
    bounds: Tensor
    factors: Tensor
    rest: Tensor
    rest_scales: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.subspace = Subspace()
        for name in ("shares", "means", "roots", "bounds", "factors", "rest", "rest_scales"):
            self.register_buffer(name, torch.empty(0))

    def fit(self, training: Batch, validation: Batch | None) -> None:
        target = training.sample(_MOST_ROWS).unweighted().target
        self.subspace.fit(target)
        rows = self.subspace(target)
        best = -math.inf
        checked = rows if validation is None else self.subspace(validation.unweighted().target)
        for count in (count for count in _PARTS if count == 1 or (validation and count * _LEAST_ROWS <= len(rows))):
            mixture = _improved(rows, one_hot(torch.cdist(rows, k_means(rows, count)).argmin(1)).float())
            likelihoods = mixture.log_densities(checked).logsumexp(1)
            # One far row must not choose the mixture.
            if (score := likelihoods.clamp_min(likelihoods.quantile(0.02)).mean().item()) > best or count == 1:
                best = score
                (self.shares, self.means, self.roots) = mixture
            elif count >= 4 * len(self.shares):
                break
        self._prepare_sampling(target, training.source.shape[1])

    def refit(self, rows: Batch) -> None:
        scores = self.subspace(target := rows.sample(_MOST_ROWS).unweighted().target)
        self.shares, self.means, self.roots = _improved(scores, self._members(scores), _ROUNDS // 3)
        self._prepare_sampling(target, rows.source.shape[1])

    def _members(self, scores: Tensor) -> Tensor:
        return _Mixture(self.shares, self.means, self.roots).log_densities(scores).softmax(1)

    def _prepare_sampling(self, target: Tensor, noise_dim: int) -> None:
        scores = self.subspace(target)
        width = max(1, noise_dim - 1)
        axes, spreads, _ = torch.linalg.svd(self.roots)
        self.factors = (axes * spreads[:, None])[..., :width].permute(2, 0, 1).flatten(1).contiguous()
        self.bounds = torch.special.ndtri(self.shares.double().cumsum(0)[:-1].clamp_max(1 - 1e-9)).float()
        units = column_units(target)
        rest = host_double(target - self.subspace.centre - scores @ self.subspace.lift) / units
        rest *= (target != target[0]).any(0)
        variances, axes = principal_axes(rest, max(0, min(width, target.shape[1]) - scores.shape[1]) or 1)
        self.rest = ((axes * variances.sqrt()).T * units)[: max(0, width - scores.shape[1])].float().contiguous()
        members = self._members(scores)
        sizes = rest.square().sum(1).float()
        self.rest_scales = (members.T @ sizes / members.sum(0).clamp_min(1e-6) / sizes.mean().clamp_min(1e-30)).sqrt()

    def forward(self, rows: Tensor) -> Tensor:
        part = (rows[:, :1] > self.bounds).sum(1)
        noise = rows[:, 1:] if rows.shape[1] > 1 else rows
        used = len(self.factors)
        (parts, count) = self.means.shape
        each = (noise[:, :used] @ self.factors).view(-1, parts, count) + self.means
        scores = each.gather(1, part[:, None, None].expand(-1, 1, count))[:, 0]
        made = self.subspace.moved(self.subspace.centre, scores)
        if len(self.rest) == 0:
            return made
        return made + self.rest_scales[part, None] * (noise[:, used : used + len(self.rest)] @ self.rest)
