"""Finding the groups of rows that a batch shares with the centre, as a mixture of Gaussians of one shape."""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor

from sw_lightning.stages import Batch, k_means, principal_axes


class _Mixture(NamedTuple):
    """The log likelihood less Schwarz's penalty, and each cloud's weights (d + 1, groups) for its groups."""

    merit: float

    logits: np.ndarray


def in_like_groups(
    rows: Batch, moved: Tensor, components: int = 10, most_rows: int = 400, least_shared: float = 0.15
) -> Batch | None:
    """``rows``, weighted so that each group has the same share of both clouds, if a shift aligns the groups.

    None if they share no group, or if the source as a rival map has ``moved`` it explains both clouds better. A map can
    always push one group into another, but that leaves the groups less alike than they are where they belong.
    """
    pooled = torch.cat(rows[:2])
    units = pooled.std(0).double().clamp_min(1e-30)
    axes = principal_axes((pooled - pooled.mean(0)) / units, components)[1] / units[:, None]
    source, rival, target = (((cloud - pooled.mean(0)).double() @ axes) for cloud in (rows.source, moved, rows.target))
    seen = Batch(source, target).sample(most_rows)
    ours, theirs = (_best_mixture(one, seen.target) for one in (seen.source, Batch(rival, target).sample(most_rows)[0]))
    # The rival pays for the volume that it squeezes, and for its matrix.
    volumes = [(one.T.cov().reshape(len(one.T), -1) + 1e-3 * torch.eye(len(one.T))).logdet() for one in (source, rival)]
    cost = (
        len(seen.source) * (volumes[0] - volumes[1]) / 2
        + math.comb(len(axes.T) + 1, 2) * math.log(len(seen.source)) / 2
    )
    if theirs.merit - cost > ours.merit:
        return None
    members = [
        torch.from_numpy(np.hstack([cloud, np.ones((len(cloud), 1))]) @ logits).softmax(1)
        for cloud, logits in zip((source, target), ours.logits, strict=True)
    ]
    shares = [own.double() @ part + 1e-9 for own, part in zip(rows.shares(), members, strict=True)]
    if torch.minimum(*shares).sum() < least_shared:
        return None
    return rows.reweighted(
        *((part @ (other / sum(shares))).float() for part, other in zip(members, shares[::-1], strict=True))
    )


def _best_mixture(source: Tensor, target: Tensor, most_groups: int = 6, least_rows: int = 12) -> _Mixture:
    pooled = torch.cat([source, target])
    counts = range(1, max(1, min(most_groups, len(pooled) // least_rows)) + 1)
    starts = (torch.cdist(pooled, k_means(pooled, count)).argmin(1).numpy() for count in counts for _ in range(2))
    return max(
        (_fitted(pooled.numpy(), len(source), np.eye(one.max() + 1)[one]) for one in starts), key=lambda one: one.merit
    )


def _fitted(rows: np.ndarray, sources: int, members: np.ndarray, rounds: int = 25) -> _Mixture:
    """By expectation and maximisation. Each cloud has its own shares, and the first ``sources`` rows have a shift."""
    count, dim = rows.shape
    sides = (np.arange(count) >= sources).astype(int)
    shift = np.zeros(dim)
    for _ in range(rounds):
        aligned = rows + np.outer(1 - sides, shift)
        sizes = members.sum(0) + 1e-9
        means = members.T @ aligned / sizes[:, None]
        precision = np.linalg.inv((aligned.T @ aligned - means.T * sizes @ means) / count + 1e-3 * np.eye(dim))
        shares = np.stack([part.mean(0) for part in np.split(members, [sources])]) + 1e-9
        slopes = precision @ means.T
        offsets = np.log(shares) - (means.T * slopes).sum(0) / 2
        scores = aligned @ slopes + offsets[sides]
        members = np.exp(scores - scores.max(1, keepdims=True))
        members /= members.sum(1, keepdims=True)
        used, shift = shift, (members[:sources] @ means - rows[:sources]).mean(0)
    likelihood = (
        logsumexp(scores, axis=1).sum()
        + (count * np.linalg.slogdet(precision)[1] - (aligned @ precision * aligned).sum()) / 2
    )
    logits = np.stack([np.vstack([slopes, offsets[0] + used @ slopes]), np.vstack([slopes, offsets[1]])])
    return _Mixture(likelihood - len(means) * (dim + 2) * math.log(count) / 2, logits)
