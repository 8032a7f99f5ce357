"""The effective-subspace scaling factor (ESSF), and estimators of the effective dimension k."""

from sw_lightning._common.gaussians import column_units
from sw_lightning.theory._dimension import (
    DimensionEstimator,
    NumericalRank,
    ParticipationRatio,
    Spectrum,
    VarianceThreshold,
    effective_dimension,
    estimate_dimension,
    make_estimator,
)
from sw_lightning.theory._scaling import empirical_essf, essf, measured_scaling, off_subspace_bounds

__all__ = [
    "DimensionEstimator",
    "NumericalRank",
    "ParticipationRatio",
    "Spectrum",
    "VarianceThreshold",
    "column_units",
    "effective_dimension",
    "empirical_essf",
    "essf",
    "estimate_dimension",
    "make_estimator",
    "measured_scaling",
    "off_subspace_bounds",
]
