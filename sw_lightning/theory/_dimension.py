"""The spectrum of a cloud, and estimators of its effective dimension."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, as_tensor, check_count, check_positive, choose
from sw_lightning._common.numerics import full_precision, widest_float


def _square_sum(values: Tensor) -> float:
    return torch.linalg.vector_norm(values, dtype=widest_float(values.device)).item() ** 2


class Spectrum:
    """The pooled covariance S of one or more clouds of shape (points, d).

    Each cloud is centred on its own mean, since a shift between clouds would pass for one huge eigenvalue.

    Attributes:
        dim: d.
        degrees_of_freedom: The number of points less the number of clouds.
        resolution: The variance that rounding alone could give a direction.
    """

    def __init__(self, *clouds: Tensor) -> None:
        clouds = tuple(cloud.detach().flatten(1) for cloud in clouds if len(cloud))
        precision = max(torch.finfo(c.dtype if c.is_floating_point() else torch.float32).eps for c in clouds)
        clouds = tuple(cloud if cloud.dtype == torch.float64 else cloud.float() for cloud in clouds)
        if clouds[0].device.type == "mps":  # which has no float64
            clouds = tuple(cloud.cpu() for cloud in clouds)
        self._centred = torch.cat([cloud - cloud.mean(0) for cloud in clouds])
        self.dim = self._centred.shape[1]
        self.degrees_of_freedom = max(1, len(self._centred) - len(clouds))
        self.resolution = precision**2 * max(_square_sum(cloud) / cloud.numel() for cloud in clouds)

    def _gram(self, centred: Tensor) -> Tensor:
        with full_precision(centred.device):
            return centred @ centred.T if len(centred) <= self.dim else centred.T @ centred

    @cached_property
    def trace(self) -> float:
        """tr S, the total variance."""
        return _square_sum(self._centred) / self.degrees_of_freedom

    @cached_property
    def concentration(self) -> float:
        """tr(S^2) / (tr S)^2, found without an eigendecomposition."""
        scaled = self._centred / (self.trace * self.degrees_of_freedom) ** 0.5
        return self._gram(scaled).square().sum().item()

    @cached_property
    def eigenvalues(self) -> Tensor:
        """The min(points, d) largest eigenvalues of S in float64, descending."""
        return torch.linalg.eigvalsh(self._gram(self._centred.double())).flip(0).clamp_min(0) / self.degrees_of_freedom

    def variance_along(self, directions: Tensor) -> Tensor:
        """theta' S theta for each row of ``directions`` (L, d)."""
        with full_precision(self._centred.device):
            return (directions.to(self._centred) @ self._centred.T).double().square().sum(1) / self.degrees_of_freedom


DimensionEstimator = Callable[[Spectrum], float]
"""Anything that turns a ``Spectrum`` into k."""


@dataclass(frozen=True)
class ParticipationRatio:
    """``k = (tr S)^2 / tr(S^2)``: smooth, and free of thresholds.

    Sampling noise inflates tr(S^2), so the plain ratio gives about k / (1 + k / points). The estimates of
    numerator and denominator used here are unbiased for Gaussian data.
    """

    def __call__(self, spectrum: Spectrum) -> float:
        freedom = spectrum.degrees_of_freedom
        concentration = spectrum.concentration
        if freedom < 2:
            return 1.0
        # A handful of points can look isotropic by chance, which must not be read as an unbounded k.
        excess = max(freedom * concentration - 1, 1 / freedom)
        return (freedom + 1 - 2 * concentration) / excess


@dataclass(frozen=True)
class VarianceThreshold:
    """The fewest principal components that hold ``share`` of the variance."""

    share: float = 0.95

    def __post_init__(self) -> None:
        if not 0 < self.share <= 1:
            raise ValueError(f"share must be above 0 and at most 1, got {self.share!r}")

    def __call__(self, spectrum: Spectrum) -> float:
        held = spectrum.eigenvalues.cumsum(0)
        return float((held < self.share * held[-1] * (1 - 1e-9)).sum() + 1)


@dataclass(frozen=True)
class NumericalRank:
    """The number of singular values above ``tolerance`` times the largest, and above the data's rounding error."""

    tolerance: float = 1e-5

    def __post_init__(self) -> None:
        check_positive("tolerance", self.tolerance)

    def __call__(self, spectrum: Spectrum) -> float:
        rounding = spectrum.resolution * (1 + math.sqrt(spectrum.dim / spectrum.degrees_of_freedom)) ** 2
        return float((spectrum.eigenvalues > max(self.tolerance**2 * spectrum.eigenvalues[0].item(), rounding)).sum())


_ESTIMATORS: dict[str, Callable[[], DimensionEstimator]] = {
    "participation": ParticipationRatio,
    "variance": VarianceThreshold,
    "rank": NumericalRank,
}


def make_estimator(estimator: str | DimensionEstimator) -> DimensionEstimator:
    """The estimator named "participation", "variance" or "rank". A callable is returned as it is."""
    if callable(estimator):
        return estimator
    return _ESTIMATORS[choose("estimator", estimator, _ESTIMATORS)]()


def estimate_dimension(spectrum: Spectrum, estimator: DimensionEstimator) -> float | None:
    """k, between 1 and d. None where the sample tells nothing: it has no spread, or is not finite."""
    if not spectrum.resolution < spectrum.trace < math.inf:
        return None
    k = float(estimator(spectrum))
    return None if math.isnan(k) else min(max(k, 1.0), float(spectrum.dim))


def effective_dimension(
    data: Array, estimator: str | DimensionEstimator = "participation", *, max_samples: int | None = 4096
) -> float:
    """Measure k for an array, without training.

    Args:
        data: Shape (points, d). Images are flattened.
        estimator: "participation", "variance", "rank", or a callable on a ``Spectrum``.
        max_samples: At most this many rows are used, picked by a fixed shuffle. None uses all.

    Returns:
        k, between 1 and d. Identical points give 1.
    """
    rows = as_tensor(data)
    if max_samples is not None:
        check_count("max_samples", max_samples, 2)
        if rows.ndim and len(rows) > max_samples:
            rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:max_samples]]
    as_points("data", rows)
    return estimate_dimension(Spectrum(rows), make_estimator(estimator)) or 1.0
