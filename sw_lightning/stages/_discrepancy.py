"""The measure by which validation rows choose among maps."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import embedding

from sw_lightning._common.batch import Batch
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.maps import Conditions, Subspace
from sw_lightning.stages._quantiles import discrete_columns, even_levels, quantiles
from sw_lightning.stages._subspace import principal_subspace

_MOST_ROWS = 2000
_LEAST_ROWS = 10
_RANKS = 200


class Discrepancy:
    """How surely a classifier could tell two clouds apart. It is about 1 if it could not, and rises from there.

    It trains no classifier, but compares the clouds' mean features. Four families look where boosted trees do: at the
    leading components, the plain columns, the distances from the centre and from the nearest real row, and which real
    rows a row is near. There a value counts by its rank among the target's, so that neither units nor far values
    matter. A fifth looks where a network does, through a layer of hinges between random pairs of real rows. Real rows
    hardly vary along some directions of that layer, so it shows rows that stray from where they lie, however little.

    A sixth does the same for the plain columns, and shows rows that leave the target's subspace.

    Each family's squared gap becomes a z-score, and the first five are pooled into one. The result is the exponential
    of a weighted mean of ``asinh(z / 2)``, in which the sixth has a quarter. It sees more than any usual classifier
    does, and must not hide a gain in the others.

    Args:
        target: Training rows, shape (m, d), which fix the features.

    Attributes:
        conditions: If it is set, one more family shows whether rows suit their contexts.
    """

    INDISTINCT = 1.3

    def __init__(self, target: Tensor) -> None:
        self._target = target
        self.conditions = Conditions()

    @cached_property
    def subspace(self) -> Subspace:
        """The target's leading principal components."""
        return principal_subspace(self._target)

    @cached_property
    def _features(self) -> "_Features":
        return _Features(self._target, self.subspace)

    def __call__(self, rows: Batch, ties: bool = True) -> float:
        """Score ``rows.source`` against ``rows.target``. Under 10 rows always score 1, and NaN scores infinity.

        Without ``ties``, it overlooks columns that have many ties or only whole numbers, which a later step restores.
        """
        rows = rows.sample(_MOST_ROWS).each(lambda part: part.cpu().float())
        if not rows.source.isfinite().all():
            return math.inf
        if min(len(rows.source), len(rows.target)) < _LEAST_ROWS:
            return 1.0
        shares = rows.shares()
        ours, theirs = (self._features(cloud, ties) for cloud in rows[:2])
        noise = self._features.noise[ties]
        if self.conditions.levels:
            for families, context in zip((ours, theirs), rows[4:], strict=True):
                families.append(self._crossed(families[0], context))
            noise = [*noise, _noise_of(theirs[-1])]
        inverse_size = sum(own.square().sum().item() for own in shares)
        gaps = [(shares[0] @ x - shares[1] @ y).square().sum().item() for x, y in zip(ours, theirs, strict=True)]
        scores = [(gap / inverse_size - mean) / size for gap, (mean, size) in zip(gaps, noise, strict=True)]
        # The root of a family's degrees of freedom. A small family's z-score is high for a gap that hardly shows.
        weights = [max(mean / size, 0.5) for mean, size in noise]
        off_subspace, _ = scores.pop(5), weights.pop(5)
        pooled = sum(score * weight for score, weight in zip(scores, weights, strict=True)) / math.hypot(*weights)
        return math.exp(0.75 * math.asinh(pooled / 2) + 0.25 * math.asinh(off_subspace / 2))

    def _crossed(self, of_components: Tensor, context: Tensor | None, most: int = 1024) -> Tensor:
        known = self.conditions(of_components[:, :0], context)
        return (known[:, :, None] * of_components[:, None, : max(1, most // known.shape[1])]).flatten(1)


def _noise_of(family: Tensor) -> tuple[float, float]:
    """The mean and the deviation of the scaled squared gap between two samples of one distribution."""
    covariance = torch.atleast_2d(torch.cov(family.T, correction=0))
    return covariance.trace().item(), max(math.sqrt(2) * covariance.norm().item(), 1e-3)


def _whitening(features: Tensor, ridge: float) -> Tensor:
    variances, axes = torch.linalg.eigh(torch.atleast_2d(torch.cov(features.T.double(), correction=0)))
    return (axes / (variances.clamp_min(0) + ridge * variances[-1] + 1e-12).sqrt()).float()


class _Bands:
    """The log of a row's mean square in each band of 32 whitened directions, from the narrowest to the widest."""

    def __init__(self, features: Tensor, others: Tensor, ridge: float) -> None:
        self._mean = features.mean(0)
        spreads = features.std(0, correction=0)
        scales = torch.where(spreads > 0, 1 / spreads, 0.0)
        self._whitening = scales[:, None] * _whitening(features * scales, ridge)
        self._of_sizes = _whitening(self._sizes(others), 1e-3)

    def __call__(self, features: Tensor) -> Tensor:
        return self._sizes(features) @ self._of_sizes

    def _sizes(self, features: Tensor) -> Tensor:
        bands = ((features - self._mean) @ self._whitening).tensor_split(-(-len(self._mean) // 32), dim=1)
        return torch.stack([band.square().mean(1) for band in bands], dim=1).add(0.1).log()


class _Features:
    def __init__(self, target: Tensor, subspace: Subspace, most_hinges: int = 512) -> None:
        generator = derived_generator("discrepancy")
        target = target[torch.randperm(len(target), generator=generator)[:8000]]
        self._subspace = subspace
        self._units = column_units(target).float()
        self._columns = sample_rows(torch.arange(target.shape[1]), 128, generator)
        self._is_smooth = ~torch.stack(discrete_columns(target[:, self._columns])).any(0)
        self._whole = self._columns[(target[:, self._columns] % 1 == 0).all(0)]
        count = max(1, min(256, len(target) // 8))
        scores = subspace(target)
        self._anchors = scores[:count]
        self._spreads = scores.std(0, correction=0).clamp_min(1e-12)
        self._blur = torch.cdist(scores[count:], self._anchors).amin(1).square().median().clamp_min(1e-12) / 4
        reference = target[count:][:3000]
        self._grids = [quantiles(lines.T, even_levels(_RANKS)) for lines in self._lines(reference)[1]]

        first, second = scores[torch.randint(len(scores), (2, min(most_hinges, 2 * count)), generator=generator)]
        self._normals = ((first - second) / (first - second).square().sum(1, keepdim=True).clamp_min(1e-12)).T
        self._offsets = -((first + second) / 2 * self._normals.T).sum(1)
        # Rows that the whitening was fitted to would look too tame, so the noise is taken from the others.
        checked = reference[: (len(reference) + 1) // 2]
        known = torch.cat([target[:count], target[count + len(checked) :]])
        hinges = self._hinges(subspace(known))
        self._plain = sample_rows(torch.arange(target.shape[1]), min(512, 2 * count), generator)
        self._of_hinges = _Bands(hinges, self._hinges(subspace(checked)), 1e-6)
        self._of_columns = _Bands(known[:, self._plain], checked[:, self._plain], 1e-4)
        self.noise = {ties: list(map(_noise_of, self(checked, ties))) for ties in (False, True)}

    def _hinges(self, scores: Tensor) -> Tensor:
        return torch.addmm(self._offsets, scores, self._normals).relu()

    def _lines(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        scores = self._subspace(rows)
        distances = torch.cdist(scores, self._anchors).square()
        radii = [(scores / self._spreads).norm(dim=1), distances.amin(1)]
        if scores.shape[1] < rows.shape[1]:
            rest = ((rows - self._subspace.centre - scores @ self._subspace.lift) / self._units).norm(dim=1)
            radii.append(rest.clamp_min(1e-3 * (self._subspace.lift / self._units).norm()))  # less is rounding
        # The bound keeps out numbers so small that the processor slows down.
        nearness = ((distances.amin(1, keepdim=True) - distances) / self._blur).clamp_min(-30).softmax(1)
        return nearness.nan_to_num(), [scores, rows[:, self._columns], torch.stack(radii, dim=1)]

    def __call__(self, rows: Tensor, ties: bool) -> list[Tensor]:
        nearness, families = self._lines(rows)
        waves = torch.arange(1, 5)
        table = torch.cos(torch.linspace(0, math.pi, 2 * _RANKS + 1)[:, None] * waves) / waves.sqrt()
        ranked = []
        for lines, grid in zip(families, self._grids, strict=True):
            # Their sum is twice the rank, with ties at their middle.
            below, up_to = (torch.searchsorted(grid, lines.T.contiguous(), right=side) for side in (False, True))
            ranked.append(embedding((below + up_to).T, table))
        is_whole = ties * (rows[:, self._whole] % 1 == 0).float()
        columns = torch.cat([(ranked[1] * (self._is_smooth | ties)[:, None]).flatten(1), is_whole], dim=1)
        return [
            ranked[0].flatten(1),
            columns,
            ranked[2].flatten(1),
            nearness,
            self._of_hinges(self._hinges(families[0])),
            self._of_columns(rows[:, self._plain]),
        ]
