"""A map as a chain of stages, each fitted on what the earlier ones leave."""

from sw_lightning.stages._batch import Batch, far_values, thinning
from sw_lightning.stages._chain import BestOf, Chain, Step, take_saved_shapes
from sw_lightning.stages._columns import ColumnStage, LimitsStage, NormalScoresStage, RoundingStage, TailStage
from sw_lightning.stages._covariates import CovariateStage
from sw_lightning.stages._discrepancy import Discrepancy
from sw_lightning.stages._linear import LEAST_STRETCHED_ROWS, GaussianStage, ShiftStage
from sw_lightning.stages._mixture import MixtureStage, refreshed
from sw_lightning.stages._planes import unlike_planes
from sw_lightning.stages._shares import SharesStage
from sw_lightning.stages._sliced import SlicedStage
from sw_lightning.stages._sliced_map import SLICED_STEPS, SlicedMap
from sw_lightning.stages._spread import SpreadStage, discrepancy_after_spread
from sw_lightning.stages._stage import Stage
from sw_lightning.stages._subspace import Subspace, k_means

__all__ = [
    "Batch",
    "BestOf",
    "Chain",
    "ColumnStage",
    "Discrepancy",
    "GaussianStage",
    "MixtureStage",
    "NormalScoresStage",
    "ShiftStage",
    "SlicedMap",
    "SlicedStage",
    "SpreadStage",
    "Stage",
]
