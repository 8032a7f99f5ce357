"""Synthetic rows that stand in for real ones in a stored harmoniser."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sw_lightning._common.gaussians import column_units
from sw_lightning.stages import Batch, k_means

_CLUSTER_ROWS = 60
_LEAST_ROWS = 6


def stand_ins(real: Batch, levels: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Rows, weights and covariates like the source's, drawn from the Gaussians of its small clusters.

    Rows of one cluster have the same classes and weight. A cluster of a handful would give them away, and is dropped.
    """
    rows, _, weights, _, context, _ = real
    assert weights is not None and context is not None
    is_class = torch.tensor([count > 0 for count in levels], dtype=torch.bool)
    groups = torch.cat([weights[:, None], context[:, is_class].nan_to_num(-1)], 1).unique(dim=0, return_inverse=True)[1]
    scaled = rows / column_units(rows).float()
    clusters = []
    for group in groups.unique():
        own = (groups == group).nonzero()[:, 0]
        nearest = torch.cdist(scaled[own], k_means(scaled[own], max(1, len(own) // _CLUSTER_ROWS))).argmin(1)
        clusters += [own[nearest == cluster] for cluster in nearest.unique()]
    if not (clusters := [own for own in clusters if len(own) >= _LEAST_ROWS]):
        return _drawn(rows), weights, torch.full_like(context, torch.nan)
    joint = torch.cat([_drawn(torch.cat([rows[own], context[own]], 1)) for own in clusters])
    index = torch.cat(clusters)
    drawn, numbers = joint.split([rows.shape[1], context.shape[1]], 1)
    return drawn.contiguous(), weights[index], torch.where(is_class, context[index], numbers)


def _drawn(rows: Tensor) -> Tensor:
    """Random mixtures with the rows' mean and, on average, their covariance. They need no matrix of d by d."""
    mean = rows.nanmean(0)
    mixing = torch.randn(len(rows), len(rows)) / max(1, len(rows) - 1) ** 0.5
    return mean + (mixing - mixing.mean(0)) @ (rows - mean).nan_to_num()
