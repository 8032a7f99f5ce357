"""torchmetrics metrics between clouds and between labelled data sets. All are rooted, and right under DDP."""

from sw_lightning.metrics._clouds import BuresDistance, SlicedWassersteinDistance, WassersteinDistance
from sw_lightning.metrics._labelled import DatasetDistance

__all__ = ["BuresDistance", "DatasetDistance", "SlicedWassersteinDistance", "WassersteinDistance"]
