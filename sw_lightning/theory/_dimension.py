"""Estimators of the effective dimension k."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sw_lightning._common.checks import Array, as_points, as_tensor, check_count, check_positive, choose
from sw_lightning.theory._spectrum import Spectrum

DimensionEstimator = Callable[[Spectrum], float]
"""Anything that turns a ``Spectrum`` into k."""


@dataclass(frozen=True)
class ParticipationRatio:
    """``k = (tr S)^2 / tr(S^2)``: smooth, and free of thresholds.

    Sampling noise inflates tr(S^2), so the plain ratio gives about k / (1 + k / points). The estimates of
    numerator and denominator used here are unbiased for Gaussian data.
    """

    def __call__(self, spectrum: Spectrum) -> float:
        freedom, concentration = spectrum.degrees_of_freedom, spectrum.concentration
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
    return estimator if callable(estimator) else _ESTIMATORS[choose("estimator", estimator, _ESTIMATORS)]()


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
