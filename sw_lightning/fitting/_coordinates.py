"""Ways to fit a network's closed-form start, and the coordinates that it and the loss work in."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sw_lightning._common.batch import Batch
from sw_lightning._common.gaussians import Matrix, Moments, bounded, column_units, fit_moments, whitening_power
from sw_lightning._common.numerics import mean_variance
from sw_lightning.maps import Flow, Residual
from sw_lightning.stages import principal_subspace


def plain_units(body: Residual, rows: Batch) -> None:
    """The paper's networks have no start, and only work in units of the data's spread."""
    if body.of_noise:
        body.centres = rows.target.mean(0).repeat(2, 1)
        body.units = torch.full((2,), mean_variance(rows.target) ** 0.5 or 1.0)
        return
    source, target = rows[:2]
    shift = (source.mean(0) - target.mean(0)).square().mean().item()
    unit = ((mean_variance(source) + mean_variance(target) + shift) / 2) ** 0.5 or 1.0
    body.centres = source.mean(0).repeat(2, 1)
    body.units = torch.full((2,), unit)
    body.project = Matrix(rest=unit / (mean_variance(source) ** 0.5 or 1.0))


def gaussian_start(body: Residual, rows: Batch) -> Moments:
    """Start at the Gaussian map, or at the target's Gaussian along as many axes as the noise has dimensions.

    Standard rows are centred, in column units, and scaled so that the target's mean variance is 1. The loss sees them
    whitened, since uniform slices hardly notice narrow directions.
    """
    first = int(body.of_noise)
    moments = fit_moments(*rows[first:2], weights=rows[2 + first : 4])  # type: ignore[arg-type]
    power = whitening_power(len(moments.units))
    view = moments.covariances[-1].whitening(power)
    body.centres = torch.stack([moments.means[0], moments.means[-1]])
    body.units = moments.units.repeat(2, 1)
    body.varies = moments.varies.float()
    body.view, body.lift = Matrix(*view), Matrix(*view.power(-1))
    if body.of_noise:
        core, _, axes = moments.covariances[0]
        variances, vectors = torch.linalg.eigh(core)
        factor = (vectors * variances.clamp_min(0).sqrt()).T.flip(0)
        body.start = Matrix(
            pad(factor if axes is None else factor @ axes.T, (0, 0, 0, rows.source.shape[1] - len(core)))
        )
    else:
        body.start, body.project = Matrix(*moments.transport), Matrix(*moments.covariances[0].whitening(power))
    return moments


def potential_start(body: Residual, rows: Batch) -> None:
    """A gradient stays one only if its lift is its projection's transpose."""
    moments = gaussian_start(body, rows)
    body.project, body.lift = (Matrix(rest=moments.covariances[0].mean_eigenvalue() ** -0.5) for _ in range(2))
    body.back = Matrix(*moments.transport.power(-1))


def target_components(body: Residual, rows: Batch, most: int = 32) -> None:
    """The network moves only the target's leading components. In more, uniform slices are too weak a signal."""
    source, target = rows.unweighted()[:2]
    subspace = principal_subspace(target, most)
    unused = target.shape[1] - len(subspace.lift)
    units = column_units(target).float()
    units *= mean_variance(target / units) ** 0.5 or 1.0
    body.centres, body.units = subspace.centre.repeat(2, 1), units.repeat(2, 1)
    body.project, body.view = (Matrix(pad(units[:, None] * subspace.project, (0, unused))) for _ in range(2))
    body.lift = Matrix(pad(subspace.lift / units, (0, 0, 0, unused)))
    body.bounds = _bounds(pad(subspace(torch.cat([source, target])), (0, unused)))


def flow_components(body: Flow, rows: Batch) -> None:
    """The leading components of both clouds together, and then the log length of what they leave out."""
    pooled = torch.cat([bounded(cloud) for cloud in rows.unweighted()[:2]])
    subspace = principal_subspace(pooled, body.network.dim - 1, whitening=0.5, left_out=0.0)
    unused = body.network.dim - 1 - len(subspace.lift)
    body.centre = subspace.centre
    body.project, body.lift = pad(subspace.project, (0, unused)), pad(subspace.lift, (0, 0, 0, unused))
    body.units = column_units(pooled).float()
    body.length = torch.tensor([0.0, 1.0])
    coordinates = body.parts(pooled)[0]
    lengths = coordinates[:, -1]
    body.length = torch.stack([lengths.mean(), lengths.std().clamp_min(1e-3)])
    costs = (body.lift / body.units).square().sum(1)
    has_remainder = lengths.quantile(0.1).exp() > 1e-3 * costs.sum().sqrt()  # less is rounding
    costs = torch.cat([costs, (body.length[:1].exp() * body.length[1]).square() * has_remainder])
    # What the square of a change in each coordinate adds to a row's displacement.
    body.costs = costs * (costs > 0).sum() / costs.sum().clamp_min(1e-30)
    lengths.sub_(body.length[0]).div_(body.length[1])
    body.bounds = _bounds(coordinates * (costs > 0))


def _bounds(coordinates: Tensor, margin: float = 0.25) -> Tensor:
    low, high = coordinates.aminmax(dim=0)
    return torch.stack([low.lerp(high, -margin), high.lerp(low, -margin)])
