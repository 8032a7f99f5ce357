"""A map as a chain of stages, each fitted on what the earlier ones leave."""

from sw_lightning.stages._batch import Batch, Examples
from sw_lightning.stages._chain import Chain, Stage

__all__ = ["Batch", "Chain", "Examples", "Stage"]
