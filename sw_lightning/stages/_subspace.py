"""Where a cloud's structure lies: its leading principal components, its clusters and its separate groups."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sw_lightning._common.gaussians import bounded, column_units, whitening_power
from sw_lightning._common.numerics import host_double, orthonormalise
from sw_lightning._common.random import derived_generator
from sw_lightning.maps import Subspace

_LEAST_COMPONENTS = 8
_LEAST_VARIANCE = 1e-6
_EXACT_COLUMNS = 600
_POWER_ITERATIONS = 4


def principal_axes(centred: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The largest variances, falling, and their axes (d, most), of float64 rows. Many columns are sketched first."""
    basis = None
    if centred.shape[1] > max(_EXACT_COLUMNS, 2 * most):
        sketch = torch.randn(2 * most, centred.shape[1], generator=derived_generator("axes"))
        rows = centred.float()
        for _ in range(_POWER_ITERATIONS):
            sketch = orthonormalise(sketch @ rows.T @ rows / len(rows) + 1e-6 * sketch)
        basis = orthonormalise(sketch.double()).T
        centred = centred @ basis
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    axes = axes.flip(1)[:, :most]
    return variances.flip(0)[:most].clamp_min(0), axes if basis is None else basis @ axes


def principal_subspace(
    cloud: Tensor, most: int = 64, whitening: float | None = None, left_out: float = 0.005
) -> Subspace:
    """Coordinates on the leading components, with a mean variance of 1.

    There are as many as hold all but ``left_out`` of the variance, but at most one for each 25 rows. Up to 8 are always
    taken. Each is divided by its variance to the power ``whitening``, for which None is ``whitening_power``.
    """
    rows = host_double(bounded(cloud))
    units = column_units(rows)
    varies = (rows != rows[0]).any(0)
    centre = rows.mean(0)
    centred = (rows - centre) / units * varies
    size = centred.square().mean().sqrt().item() or 1.0
    variances, axes = principal_axes(centred / size, most)
    needed = 1 + int((variances.cumsum(0) < (1 - left_out) * rows.shape[1]).sum())
    count = max(_LEAST_COMPONENTS, min(needed, len(rows) // 25))
    count = max(1, min(count, int((variances > _LEAST_VARIANCE * variances[0]).sum())))
    variances = variances[:count].clamp_min(1e-12)
    axes = axes[:, :count] * varies[:, None]
    floor = 0.0 if whitening is None else 1e-4 * variances[0]
    scales = (variances + floor) ** -(whitening_power(rows.shape[1]) if whitening is None else whitening)
    scales /= (variances * scales.square()).mean().sqrt() * size
    project, lift = axes * scales / units[:, None], (axes / scales * units[:, None]).T
    return Subspace(centre=centre, project=project.contiguous(), lift=lift.contiguous()).float()


_ROUNDS = 10
# Two clusters touch unless the rows midway are this much sparser than those at the thinner centre.
_BAND = 0.15
_VALLEY = 0.45


def k_means(rows: Tensor, count: int) -> Tensor:
    """Centres (count, d), by Lloyd's rounds from the seeding of Arthur and Vassilvitskii (2007)."""
    centres = []
    distances = torch.full((len(rows),), 1e30)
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
