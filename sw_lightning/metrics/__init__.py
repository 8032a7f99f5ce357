"""Measures of how far apart two sets are: torchmetrics classes, a classifier's accuracy, and baselines."""

from sw_lightning.metrics._classifier import Accuracy, c2st
from sw_lightning.metrics._distances import (
    BuresDistance,
    DatasetDistance,
    DebiasedWassersteinDistance,
    SlicedWassersteinDistance,
    WassersteinDistance,
)
from sw_lightning.metrics._identity import apart, batch_share, kept_share
from sw_lightning.metrics._quality import Quality, baselines, column_errors, quality

__all__ = [
    "Accuracy",
    "BuresDistance",
    "DatasetDistance",
    "DebiasedWassersteinDistance",
    "Quality",
    "SlicedWassersteinDistance",
    "WassersteinDistance",
    "baselines",
    "c2st",
    "quality",
]
