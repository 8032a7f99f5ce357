"""Column units and shrunk covariances, which the Gaussian map and the networks' closed-form start are made from."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from sw_lightning._common.numerics import host_double, orthonormalise
from sw_lightning._common.random import derived_generator, sample_rows

# Principal components differ about this much in spread, and lose by being made equal. Columns in other units differ
# more.
COLUMN_RATIO = 30.0
_LEAST_SHRINKAGE = 0.01
_MOST_WHITE = 8
_LEAST_HALF_WHITE = 32
_LEAST_WHITENED_VARIANCE = 1e-4
# Past this many columns, covariances are kept along the leading principal axes, and as one variance for the rest.
_MOST_DECOMPOSED = 800
_MOST_DENSE = 1024
_RANK = 512
_MOST_ROWS = 50_000
_MOST_VALUES = 2**25
_FOLDS = 5
_LEAST_CHECKED_ROWS = 20
_AMPLE_ROWS_PER_COLUMN = 40
# Shares of a map's stretching that held-out rows confirm: above the first it stays, below the second it is corrected.
_TRUSTED_SHARE = 0.8
_DOUBTED_SHARE = 0.6


def column_units(*clouds: Tensor, ratio: float = COLUMN_RATIO) -> Tensor:
    """Divisors, shape (d,), after which no column's spread is more than ``ratio`` times another's.

    Spreads keep their order, and all divisors are 1 where the limit holds already. The result is float64, on the CPU.

    Args:
        clouds: Each of shape (rows, d). A column's spread is the root of its mean variance over them.
        ratio: At least 1. With 1, all columns are standardised.
    """
    spreads = torch.stack([host_double(bounded(cloud)).var(0, correction=0) for cloud in clouds]).mean(0).sqrt()
    varies = spreads > 0
    if not varies.any() or (widest := spreads[varies].max() / spreads[varies].min()) <= ratio:
        return torch.ones_like(spreads)
    # The further past the limit, the surer it is that the columns are in different units, and the less is left.
    power = 1 - (ratio**2 / widest).clamp_min(ratio**0.5).log() / widest.log()
    return torch.where(varies, (spreads / spreads[varies].median()) ** power, 1.0)


def whitening_power(dim: int) -> float:
    """Few columns are whitened fully. Of many, most narrow directions are noise, which would outvote the signal."""
    return 0.25 + 0.25 * min(1, max(0, (_LEAST_HALF_WHITE - dim) / (_LEAST_HALF_WHITE - _MOST_WHITE)))


def bounded(cloud: Tensor) -> Tensor:
    """Enough rows to estimate moments from."""
    return sample_rows(cloud, min(_MOST_ROWS, max(2000, _MOST_VALUES // cloud.shape[1])), derived_generator("moments"))


class Symmetric(NamedTuple):
    """The matrix that is ``core`` on the span of orthonormal ``axes`` (d, r), and ``rest`` times the identity off it.

    With no axes it is ``core`` itself.
    """

    core: Tensor
    rest: Tensor
    axes: Tensor | None

    def power(self, exponent: float, least: float = 1e-30) -> "Symmetric":
        values, vectors = torch.linalg.eigh(self.core)
        core = (vectors * values.clamp_min(least) ** exponent) @ vectors.T
        return Symmetric(core, self.rest.clamp_min(least) ** exponent, self.axes)

    def around(self, inner: "Symmetric") -> "Symmetric":
        return Symmetric(self.core @ inner.core @ self.core, self.rest**2 * inner.rest, self.axes)

    def times(self, factor: float) -> "Symmetric":
        return Symmetric(self.core * factor, self.rest * factor, self.axes)

    def mean_eigenvalue(self) -> float:
        dim = len(self.core if self.axes is None else self.axes)
        return (self.core.trace() + self.rest * (dim - len(self.core))).item() / dim

    def whitening(self, exponent: float) -> "Symmetric":
        """This covariance to the power ``-exponent``, scaled so that its cloud gets a mean variance of 1."""
        matrix = self.power(-exponent, _LEAST_WHITENED_VARIANCE * self.mean_eigenvalue())
        return matrix.times(matrix.around(self).mean_eigenvalue() ** -0.5)

    def map_to(self, other: "Symmetric") -> "Symmetric":
        """The optimal linear map between Gaussians of these covariances."""
        return self.power(-0.5).around(self.power(0.5).around(other).power(0.5))


class Matrix(nn.Module):
    """Multiplies rows by ``core``, by the ``Symmetric`` of all three parts, or else by the number ``rest``."""

    core: Tensor | None
    rest: Tensor
    axes: Tensor | None

    def __init__(self, core: Tensor | None = None, rest: Tensor | float = 1.0, axes: Tensor | None = None) -> None:
        super().__init__()
        if core is not None and axes is not None and len(axes) <= _MOST_DENSE:
            core = axes @ (core - rest * torch.eye(len(core)).to(core)) @ axes.T + rest * torch.eye(len(axes)).to(core)
            axes = None
        for name, part in (("core", core), ("rest", torch.as_tensor(rest)), ("axes", axes)):
            self.register_buffer(name, None if part is None else part.clone(memory_format=torch.contiguous_format))

    def forward(self, rows: Tensor) -> Tensor:
        if self.core is None:
            return rows * self.rest
        if self.axes is None:
            return rows @ self.core
        inside = rows @ self.axes
        return rows * self.rest + (inside @ self.core - inside * self.rest) @ self.axes.T


class Moments(NamedTuple):
    """Clouds' means, in their own units, and their covariances after division by ``units``. All are float64.

    ``transport`` maps the first cloud's centred rows to the last's, in those units.
    """

    units: Tensor
    means: list[Tensor]
    covariances: list[Symmetric]
    varies: Tensor
    transport: Symmetric


def fit_moments(*clouds: Tensor, weights: Sequence[Tensor | None] | None = None) -> Moments:
    """The last cloud is the target. ``weights`` has an entry for each cloud, which is None for equal ones.

    The target's mean variance becomes 1, and ``varies`` marks its columns that are not constant.
    """
    rows = [host_double(bounded(cloud)) for cloud in clouds]
    varies = (rows[-1] != rows[-1][0]).any(0)
    means = []
    for place, given in enumerate(weights or [None] * len(rows)):
        if given is None:
            means.append(rows[place].mean(0))
            continue
        shares = host_double(sample_rows(given, len(rows[place]), derived_generator("moments")))[:, None]
        means.append((shares * rows[place]).sum(0) / shares.sum())
        # About its mean, a row times the root of its weight has the weighted second moments.
        rows[place] = torch.addcmul(means[-1], rows[place] - means[-1], (shares / shares.mean()).sqrt())
    units = column_units(*rows)
    units *= ((rows[-1] - means[-1]) / units).square().mean().sqrt().item() or 1.0
    rows = [(cloud - mean) / units for cloud, mean in zip(rows, means, strict=True)]
    axes = _leading_axes(torch.cat(rows)) if len(units) > _MOST_DECOMPOSED else None
    covariances = _covariances(rows, axes)
    transport = covariances[0].power(0) if len(rows) == 1 else _confirmed(covariances[0].map_to(covariances[1]), rows)
    return Moments(units, means, covariances, varies, transport)


def _confirmed(transport: Symmetric, rows: list[Tensor]) -> Symmetric:
    """The map, stretching each of its axes only as far as held-out rows confirm.

    Few rows for each column give a map that fits their noise, and is then worse than a shift of the mean. This is the
    isotonic cross-validation of Bartz (2016), applied to the map's eigenvalues in place of a covariance's.
    """
    if not _LEAST_CHECKED_ROWS <= min(map(len, rows)) < _AMPLE_ROWS_PER_COLUMN * len(transport.core):
        return transport
    from sklearn.isotonic import isotonic_regression  # slow to import

    claimed, needed = _stretches_by_folds(rows, transport.axes)
    needed = torch.from_numpy(isotonic_regression(needed.numpy()))
    needed_range, claimed_range = (logs.quantile(0.75) - logs.quantile(0.25) for logs in (needed, claimed))
    share = (needed_range / claimed_range).nan_to_num(1).item()
    if share >= _TRUSTED_SHARE:
        return transport
    values, vectors = torch.linalg.eigh(transport.core)
    fitted = values.clamp_min(1e-30).log()
    usual = needed.median()
    needed = needed.clamp(fitted.minimum(usual), fitted.maximum(usual))
    stretches = fitted.lerp(needed, min(1.0, (_TRUSTED_SHARE - share) / (_TRUSTED_SHARE - _DOUBTED_SHARE))).exp()
    return transport._replace(core=(vectors * stretches) @ vectors.T)


def _stretches_by_folds(rows: list[Tensor], axes: Tensor | None) -> tuple[Tensor, Tensor]:
    """Log stretches, by rising rank: those of maps fitted without a fold, and those that the fold needs instead."""
    claimed = []
    variances = []
    for fold in range(_FOLDS):
        source, target = _covariances([cloud[torch.arange(len(cloud)) % _FOLDS != fold] for cloud in rows], axes)
        values, vectors = torch.linalg.eigh(source.map_to(target).core)
        directions = vectors if axes is None else axes @ vectors
        held = torch.stack([(cloud[fold::_FOLDS] @ directions).square().mean(0) for cloud in rows])
        fitted = torch.stack([(one.core @ vectors * vectors).sum(0) for one in (source, target)]).clamp_min(1e-30)
        claimed.append(values.clamp_min(1e-30).log())
        variances.append((held + _LEAST_SHRINKAGE * fitted) / fitted.prod(0).sqrt())
    before, after = torch.stack(variances).sum(0)
    return torch.stack(claimed).mean(0), (after / before).log() / 2


def _covariances(rows: list[Tensor], axes: Tensor | None) -> list[Symmetric]:
    target = _covariance(rows[-1], axes, None)
    return [*(_covariance(cloud, axes, target) for cloud in rows[:-1]), target]


def _leading_axes(centred: Tensor) -> Tensor:
    if len(centred) < _RANK:  # the rows span no more
        _, sizes, axes = torch.linalg.svd(centred, full_matrices=False)
        return axes[: max(1, int((sizes > 1e-4 * sizes[0]).sum()))].T
    axes = torch.randn(_RANK, centred.shape[1], generator=derived_generator("axes"), dtype=torch.float32)
    rows = centred.float() / len(centred) ** 0.5
    for _ in range(3):
        axes = orthonormalise(axes @ rows.T @ rows + 1e-4 * axes)
    return orthonormalise(axes.double()).T


def _covariance(centred: Tensor, axes: Tensor | None, target: Symmetric | None) -> Symmetric:
    """Correlations are shrunk towards 0 (Chen and others, 2010), so that few rows give no empty direction."""
    count, dim = centred.shape
    inside = centred if axes is None else centred @ axes
    core = inside.T @ inside / max(1, count - 1)
    variances = core.diagonal().clone()
    spreads = variances[variances > 0].sqrt()
    size = len(spreads)
    square = (core[variances > 0][:, variances > 0] / spreads / spreads[:, None]).square().sum()
    share = (square + size**2) / ((count + 1) * (square - size)).clamp_min(1e-12)
    core = core * (1 - min(1.0, max(_LEAST_SHRINKAGE, share.item())))
    if target is not None:
        # A column that is nearly always the same may be far from that in a new row, which the map must not blow up.
        some = inside[:: -(-count // 2000)]
        ties = (some == some.median(0).values).double().mean(0)
        variances += _LEAST_SHRINKAGE * ties * target.core.diagonal()
    core.diagonal().copy_(variances.clamp_min(1e-10))
    whole = centred.square().sum() / max(1, count - 1)
    rest = ((whole - variances.sum()).clamp_min(0) + _LEAST_SHRINKAGE * whole) / max(1, dim - len(core))
    if axes is not None:  # fewer rows than axes leave many axes empty, which new rows will not be
        unseen = max(0.0, 1 - count / _RANK)
        core = core.lerp(torch.eye(len(core)).to(core) * whole / dim, unseen)
        rest = rest.lerp(whole / dim, unseen)
    return Symmetric(core, rest.clamp_min(1e-10), axes)
