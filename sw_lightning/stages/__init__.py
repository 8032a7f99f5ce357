"""A map as a chain of stages, each fitted on what the earlier ones leave."""

from sw_lightning.stages._batch import Batch, Examples, far_values, thinning
from sw_lightning.stages._chain import Chain, Stage
from sw_lightning.stages._choice import BestOf
from sw_lightning.stages._columns import ColumnStage, LimitsStage, NormalScoresStage
from sw_lightning.stages._discrepancy import Discrepancy
from sw_lightning.stages._harmonizing import HarmonizingMap
from sw_lightning.stages._kept import KeptStage
from sw_lightning.stages._linear import GaussianStage, ShiftStage
from sw_lightning.stages._mixture import MixtureStage
from sw_lightning.stages._shares import SharesStage
from sw_lightning.stages._sliced import SlicedStage
from sw_lightning.stages._sliced_map import SlicedMap
from sw_lightning.stages._spread import SpreadStage, discrepancy_after_spread
from sw_lightning.stages._subspace import Subspace

__all__ = [
    "Batch",
    "BestOf",
    "Chain",
    "ColumnStage",
    "Discrepancy",
    "Examples",
    "GaussianStage",
    "HarmonizingMap",
    "KeptStage",
    "LimitsStage",
    "MixtureStage",
    "NormalScoresStage",
    "SharesStage",
    "ShiftStage",
    "SlicedMap",
    "SlicedStage",
    "SpreadStage",
    "Stage",
    "Subspace",
    "discrepancy_after_spread",
    "far_values",
    "thinning",
]
