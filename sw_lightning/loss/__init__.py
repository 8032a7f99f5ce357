"""The sliced losses, as functions and as a module, their targets, and the record of what they saw."""

from sw_lightning.loss._features import FeatureEncoder, Frozen, SlicedFeatureLoss
from sw_lightning.loss._function import (
    sampling_floor,
    sliced_wasserstein,
    spherical_sliced_wasserstein,
    unbalanced_sliced_wasserstein,
)
from sw_lightning.loss._laws import Law, UniformSphere, is_law, sample_law
from sw_lightning.loss._module import SlicedWassersteinLoss
from sw_lightning.loss._plan import SlicedPlan, sliced_plan
from sw_lightning.loss._record import LossRecord, watch_losses
from sw_lightning.loss._whitening import Whitening

__all__ = [
    "Law",
    "LossRecord",
    "SlicedFeatureLoss",
    "SlicedPlan",
    "SlicedWassersteinLoss",
    "UniformSphere",
    "sampling_floor",
    "sliced_plan",
    "sliced_wasserstein",
    "spherical_sliced_wasserstein",
    "unbalanced_sliced_wasserstein",
    "watch_losses",
]
