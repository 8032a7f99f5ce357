"""The sliced-Wasserstein loss, as a function and as a module."""

from sw_lightning.loss._function import sliced_wasserstein
from sw_lightning.loss._module import SlicedWassersteinLoss

__all__ = ["SlicedWassersteinLoss", "sliced_wasserstein"]
