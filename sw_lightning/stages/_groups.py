"""Clusters, and the separate groups that they form."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

_ROUNDS = 10
# Two clusters touch unless the rows midway are this much sparser than those at the thinner centre.
_BAND, _VALLEY = 0.15, 0.45


def k_means(rows: Tensor, count: int) -> Tensor:
    """Centres (count, d), by Lloyd's rounds from the seeding of Arthur and Vassilvitskii (2007)."""
    centres, distances = [], torch.full((len(rows),), 1e30)
    for _ in range(count):
        centres.append(rows[torch.multinomial(distances / distances.max().clamp_min(1e-30) + 1e-12, 1)[0]])
        distances = distances.minimum((rows - centres[-1]).square().sum(1))
    found = torch.stack(centres)
    for _ in range(_ROUNDS):
        nearest = torch.addmm(found.square().sum(1), rows, found.T, alpha=-2).min(1).indices
        sizes = nearest.bincount(minlength=count)[:, None]
        found = torch.where(sizes > 0, torch.zeros_like(found).index_add_(0, nearest, rows) / sizes.clamp_min(1), found)
    return found


def touching_groups(rows: Tensor, centres: Tensor) -> Tensor:
    """A group's number for each centre. Clusters are in one group if no valley of density parts them."""
    members = one_hot(torch.cdist(rows, centres).argmin(1), len(centres)).to(rows)
    along = rows @ centres.T - (members @ centres) @ centres.T
    # How far each row lies from its own centre, at 0, towards each other one, at 1.
    along = (along - (along * members).sum(1, keepdim=True)) / (
        members @ torch.cdist(centres, centres).square()
    ).clamp_min(1e-30)
    peaks, halves = (members.T @ ((along - place).abs() < _BAND).to(rows) for place in (0.0, 0.5))
    touch = (halves + halves.T > _VALLEY * peaks.minimum(peaks.T)) & (halves + halves.T > 1)
    reach = (touch | torch.eye(len(centres), dtype=torch.bool)).float()
    for _ in range(len(centres).bit_length()):
        reach = (reach @ reach).sign()
    return reach.argmax(1)
