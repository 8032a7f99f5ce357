"""Finding the groups of rows that a batch shares with the centre, as a mixture of Gaussians of one shape."""

import math
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from torch import Tensor
from torch.nn.functional import pad

from sw_lightning.stages import Batch, k_means, principal_axes

_MERIT = attrgetter("merit")


class _Mixture(NamedTuple):
    """The log likelihood less Schwarz's penalty, and each cloud's weights (d + 1, groups) for its groups."""

    merit: float

    logits: np.ndarray


def in_like_groups(
    rows: Batch, moved: Tensor, components: int = 10, most_rows: int = 400, least_shared: float = 0.15
) -> Batch | None:
    """``rows``, weighted so that each group has the same share of both clouds, if a rival map has mixed the groups up.

    Such a map has ``moved`` the source further than a shift within the groups would, and leaves the groups less
    alike than that shift does. Otherwise the rival is the finer map, and the result is None.
    """
    pooled = torch.cat(rows[:2])
    centre, units = pooled.mean(0), pooled.std(0).double().clamp_min(1e-30)
    axes = principal_axes((pooled - centre) / units, components)[1] / units[:, None]
    source, rival, target = ((cloud - centre).double() @ axes for cloud in (rows.source, moved, rows.target))
    seen, rival_seen = (Batch(cloud, target).sample(most_rows) for cloud in (source, rival))
    ours = _best_mixture(seen)
    members = [
        (pad(cloud, (0, 1), value=1) @ torch.from_numpy(logits)).softmax(1)
        for cloud, logits in zip((source, target), ours.logits, strict=True)
    ]
    shares = [own.double() @ part + 1e-9 for own, part in zip(rows.shares(), members, strict=True)]
    alike = rows.reweighted(
        *((own @ (other / sum(shares))).float() for own, other in zip(members, shares[::-1], strict=True))
    )
    shift = torch.sub(*alike.means()) @ axes
    if (
        torch.minimum(*shares).sum() < least_shared
        or shift.square().sum() > 0.8 * (rival - source).square().sum(1).mean()
    ):
        return None
    # The rival pays for the volume that it squeezes, and for its matrix.
    count, dim = seen.source.shape
    volumes = [(cloud.T.cov().reshape(dim, dim) + 1e-3 * torch.eye(dim)).logdet() for cloud in (source, rival)]
    cost = count * (volumes[0] - volumes[1]) / 2 + math.comb(dim + 1, 2) * math.log(count) / 2
    return alike if ours.merit > _best_mixture(rival_seen).merit - cost else None


def _best_mixture(rows: Batch, most_groups: int = 6, least_rows: int = 12) -> _Mixture:
    pooled = torch.cat(rows[:2])
    found: list[_Mixture] = []
    for count in range(1, max(1, min(most_groups, len(pooled) // least_rows)) + 1):
        starts = (torch.cdist(pooled, k_means(pooled, count)).argmin(1) for _ in range(min(2, count)))
        found.append(max((_fitted(pooled.numpy(), len(rows.source), np.eye(count)[one]) for one in starts), key=_MERIT))
        if len(found) > 2 and found[-3] is max(found[-3:], key=_MERIT):
            break
    return max(found, key=_MERIT)


def _fitted(rows: np.ndarray, sources: int, members: np.ndarray, rounds: int = 20) -> _Mixture:
    """By expectation and maximisation. Each cloud has its own shares, and the first ``sources`` rows have a shift."""
    count, dim = rows.shape
    sides = (np.arange(count) >= sources).astype(int)
    shift = np.zeros(dim)
    for _ in range(rounds):
        aligned = rows + np.outer(1 - sides, shift)
        sizes = members.sum(0) + 1e-9
        means = members.T @ aligned / sizes[:, None]
        precision = np.linalg.inv((aligned.T @ aligned - means.T * sizes @ means) / count + 1e-3 * np.eye(dim))
        shares = np.stack([members[:sources].mean(0), members[sources:].mean(0)]) + 1e-9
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
