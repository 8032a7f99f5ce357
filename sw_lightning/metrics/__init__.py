"""Measures of how far apart two sets are: torchmetrics classes, a classifier's accuracy, and a permutation test."""

from sw_lightning.metrics._categories import with_classes
from sw_lightning.metrics._classifier import Accuracy, c2st
from sw_lightning.metrics._comparison import ColumnDifference, Comparison, compare, compare_sheets
from sw_lightning.metrics._distances import (
    BuresDistance,
    DatasetDistance,
    DebiasedWassersteinDistance,
    SlicedWassersteinDistance,
    WassersteinDistance,
)
from sw_lightning.metrics._identity import apart, batch_share, kept_share
from sw_lightning.metrics._quality import Quality, baselines, column_errors, quality

# Only these are public. The other names above are for the package's own layers.
__all__ = [
    "Accuracy",
    "BuresDistance",
    "ColumnDifference",
    "Comparison",
    "DatasetDistance",
    "DebiasedWassersteinDistance",
    "Quality",
    "SlicedWassersteinDistance",
    "WassersteinDistance",
    "apart",
    "baselines",
    "batch_share",
    "c2st",
    "column_errors",
    "compare",
    "kept_share",
    "quality",
]
