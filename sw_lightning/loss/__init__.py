"""The sliced-Wasserstein loss, as a function and as a module, and the record of what it saw."""

from sw_lightning.loss._function import sliced_wasserstein
from sw_lightning.loss._module import SlicedWassersteinLoss
from sw_lightning.loss._record import LossRecord, watch_losses

__all__ = ["LossRecord", "SlicedWassersteinLoss", "sliced_wasserstein", "watch_losses"]
