"""Making few source rows into many, so that a network cannot learn them by heart."""

import torch
from torch import Tensor

from sw_lightning._common.random import Draws
from sw_lightning.maps import nearest
from sw_lightning.stages import cluster_gaussians


class Smoothing:
    """A row keeps a part of its offset from its cluster's centre. The rest is drawn from that cluster's Gaussian.

    So means and covariances stay as they were, within each cluster too. ``rows`` (n, d) fix the clusters.
    """

    def __init__(self, rows: Tensor, noises: int = 512) -> None:
        means, roots = cluster_gaussians(rows.cpu().float())
        varies = (rows != rows[0]).any(0)
        self._centres = means.to(rows)
        # Drawn once, since a matrix for each row of each batch would cost as much as a pass through the network.
        self._noise = (torch.randn(len(means), noises, rows.shape[1]) @ roots.mT).to(rows) * varies

    def __call__(self, rows: Tensor, amount: float, draws: Draws) -> Tensor:
        """``amount`` is the share of each cluster's variance that is drawn anew."""
        if not amount:
            return rows
        clusters = nearest(rows, self._centres)
        first, second = self._noise[clusters, (draws.uniform(2, len(rows)) * self._noise.shape[1]).long()]
        kept = self._centres[clusters].to(rows).lerp(rows, (1 - amount) ** 0.5)
        return kept.add((first - second).to(rows), alpha=(amount / 2) ** 0.5)
