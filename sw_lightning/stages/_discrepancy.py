"""The measure by which validation rows choose among maps."""

import math

import torch
from torch import Tensor
from torch.nn.functional import embedding

from sw_lightning._common.gaussians import column_units
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._columns import discrete_columns, even_levels, quantiles
from sw_lightning.stages._subspace import Subspace

_REFERENCE_ROWS = 3000
_MOST_ROWS = 2000
_MOST_COLUMNS = 128
_ANCHORS = 256
_RANKS = 200
_WAVES = 4
_LEAST_ROWS = 10


class Discrepancy:
    """How surely a classifier could tell two clouds apart. It is about 1 if it could not, and rises from there.

    It looks where boosted trees do, at four families of features: the leading components, the plain columns, the
    distances from the centre and from the nearest real row, and which real rows a row is near. A value counts by its
    rank among the target's, so that neither units nor far values matter. For each family, the squared gap between the
    clouds' mean features becomes a z-score. The result is the exponential of the mean of ``asinh(z / 2)``, so that a
    large fault in one family does not hide a gain in another.

    Args:
        target: Training rows, shape (m, d), which fix the features.
        ties: False leaves out of the second family the columns that have many ties or only whole numbers.
    """

    def __init__(self, target: Tensor, ties: bool = True) -> None:
        generator = derived_generator("discrepancy")
        target = target[torch.randperm(len(target), generator=generator)[: _REFERENCE_ROWS + _ANCHORS]].cpu().float()
        self._subspace = Subspace()
        self._units = column_units(target).float()
        self._subspace.fit(target)
        self._columns = sample_rows(torch.arange(target.shape[1]), _MOST_COLUMNS, generator)
        if not ties:
            self._columns = self._columns[~torch.stack(discrete_columns(target[:, self._columns])).any(0)]
        self._whole = self._columns[(target[:, self._columns] % 1 == 0).all(0)]
        count = max(1, min(_ANCHORS, len(target) // 8))
        scores = self._subspace(target)
        reference = target[count:]
        self._anchors = scores[:count]
        self._spreads = scores.std(0, correction=0).clamp_min(1e-12)
        self._blur = torch.cdist(scores[count:], self._anchors).amin(1).square().median().clamp_min(1e-12) / 4
        self._grids = [quantiles(lines.T, even_levels(_RANKS)) for lines in self._lines(reference)[0]]
        self._noise = []
        for family in self._features(reference):
            covariance = torch.atleast_2d(torch.cov(family.T, correction=0))
            self._noise.append((covariance.trace().item(), max(math.sqrt(2) * covariance.norm().item(), 1e-3)))

    def __call__(self, rows: Batch) -> float:
        """Score ``rows.source`` against ``rows.target``. Under 10 rows always score 1, and NaN scores infinity."""
        rows = rows.sample(_MOST_ROWS).each(lambda part: part.cpu().float())
        if not rows.source.isfinite().all():
            return math.inf
        if min(len(rows.source), len(rows.target)) < _LEAST_ROWS:
            return 1.0
        means = []
        inverse_size = 0.0
        for cloud, weights in ((rows.source, rows.source_weights), (rows.target, rows.target_weights)):
            shares = torch.full((len(cloud),), 1 / len(cloud)) if weights is None else weights / weights.sum()
            means.append([shares @ family for family in self._features(cloud)])
            inverse_size += shares.square().sum().item()
        gaps = [(x - y).square().sum().item() / inverse_size for x, y in zip(*means, strict=True)]
        scores = [
            math.asinh((gap - mean) / deviation / 2) for gap, (mean, deviation) in zip(gaps, self._noise, strict=True)
        ]
        return math.exp(sum(scores) / len(scores))

    def _lines(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        scores = self._subspace(rows)
        distances = torch.cdist(scores, self._anchors).square()
        radii = [(scores / self._spreads).norm(dim=1), distances.amin(1)]
        if scores.shape[1] < rows.shape[1]:
            rest = ((rows - self._subspace.centre - scores @ self._subspace.lift) / self._units).norm(dim=1)
            radii.append(rest.clamp_min(1e-3 * (self._subspace.lift / self._units).norm()))  # less is rounding
        columns = rows[:, self._columns] if len(self._columns) else 0 * rows[:, :1]
        # The bound keeps out numbers so small that the processor slows down.
        nearness = ((distances.amin(1, keepdim=True) - distances) / self._blur).clamp_min(-30).softmax(1)
        return [scores, columns, torch.stack(radii, dim=1)], nearness

    def _features(self, rows: Tensor) -> list[Tensor]:
        families, nearness = self._lines(rows)
        waves = torch.arange(1, _WAVES + 1)
        angles = torch.linspace(0, math.pi, 2 * _RANKS + 1)
        table = torch.cos(angles[:, None] * waves) / waves.sqrt()
        found = []
        for lines, grid in zip(families, self._grids, strict=True):
            # Their sum is twice the rank, with ties at their middle.
            below, up_to = (torch.searchsorted(grid, lines.T.contiguous(), right=side) for side in (False, True))
            found.append(embedding((below + up_to).T, table).flatten(1))
        found[1] = torch.cat([found[1], (rows[:, self._whole] % 1 == 0).float()], dim=1)
        return [*found, nearness.nan_to_num()]
