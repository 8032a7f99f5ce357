"""The effective-subspace scaling factor (ESSF), and estimators of the effective dimension k."""

from sw_lightning.theory._dimension import (
    DimensionEstimator,
    NumericalRank,
    ParticipationRatio,
    VarianceThreshold,
    effective_dimension,
)
from sw_lightning.theory._scaling import empirical_essf, essf, off_subspace_bounds
from sw_lightning.theory._spectrum import Spectrum

__all__ = [
    "DimensionEstimator",
    "NumericalRank",
    "ParticipationRatio",
    "Spectrum",
    "VarianceThreshold",
    "effective_dimension",
    "empirical_essf",
    "essf",
    "off_subspace_bounds",
]
