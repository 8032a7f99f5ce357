"""Finding the columns in which two clouds do not differ."""

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from sw_lightning._common.batch import Batch
from sw_lightning.maps import Conditions


def alike_columns(rows: Batch, conditions: Conditions, level: float = 0.01, most_rows: int = 4000) -> Tensor:
    """A mask (d,) of the most columns that together show no difference, in themselves or in their ties to the others.

    A column is tested in the first four waves of its pooled ranks (Neyman, 1937). Its ties are the products of its
    first two waves, within each cloud, with those of the other columns and with the context. Stouffer's sum then joins
    the columns, so that many small differences are not each taken for none.
    """
    rows = rows.sample(most_rows)
    count, dim = rows.source.shape
    waves = _waves(torch.cat(rows[:2]), 4)
    own = _chances(
        *(_moments(part.flatten(1), part.new_ones(len(part), 1)) for part in waves.split([count, len(rows.target)]))
    )
    chances = own.view(dim, 4).amin(1) * 4
    tested = (chances > level / 10).nonzero()[:, 0]
    if len(tested) and (dim > 1 or conditions.levels):
        sides = []
        for cloud, context in zip(rows[:2], rows[4:], strict=True):
            within = _waves(cloud, 2)
            others = conditions(within.flatten(1), context)
            sides.append(_moments(within[:, tested].flatten(1), others - others.mean(0)))
        ties = _chances(*sides).view(len(tested), 2, -1)
        for wave in range(2):  # a column's ties to itself say nothing
            ties[torch.arange(len(tested)), :, 2 * tested + wave] = 1
        chances[tested] = chances[tested].minimum(ties.flatten(1).amin(1) * ties[0].numel())
    scores, order = ndtri(-torch.expm1(-2 * chances).clamp(-1 + 1e-9, -1e-30)).sort(descending=True)
    joint = ndtr(scores.cumsum(0) / torch.arange(1, dim + 1).sqrt())
    is_alike = torch.zeros(dim, dtype=torch.bool)
    is_alike[order[(joint > level).cummin(0).values]] = True
    return is_alike & (chances > level / 10)


def _waves(cloud: Tensor, count: int) -> Tensor:
    """Shape (n, d, count), with a mean of 0. Tied values share a rank."""
    lines = cloud.T.contiguous()
    ordered = lines.sort().values
    ranks = sum(torch.searchsorted(ordered, lines, right=side) for side in (False, True)) / (2 * len(cloud))
    waves = torch.cos(torch.pi * torch.as_tensor(ranks).T[..., None] * torch.arange(1, count + 1))
    return waves - waves.mean(0)


def _moments(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each product of two columns, and that mean's variance."""
    means = first.T @ second / len(first)
    return means, (first.square().T @ second.square() / len(first) - means.square()).clamp_min(0) / len(first)


def _chances(source: tuple[Tensor, Tensor], target: tuple[Tensor, Tensor]) -> Tensor:
    return 2 * ndtr(-((source[0] - target[0]).abs() / (source[1] + target[1] + 1e-10).sqrt()).double())
