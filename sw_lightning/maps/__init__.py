"""A map as a list of plain operations. It alone is applied, stored and exported, and it knows nothing of fitting."""

from sw_lightning.maps._bodies import Body, Flow, Residual
from sw_lightning.maps._columns import ColumnFunctions, Limits, NormalScores, Quantiles, Unmoved
from sw_lightning.maps._conditions import Conditions, Covariates, Guess, Shares, hats, nearest, weighted_by_cluster
from sw_lightning.maps._linear import Affine, Subspace
from sw_lightning.maps._map import Map, take_saved_shapes
from sw_lightning.maps._models import Generation, Model, Translation
from sw_lightning.maps._networks import (
    FlowNetwork,
    PictureNetwork,
    Potential,
    paper_generator,
    paper_network,
    smooth_network,
    unnormalised_network,
)
from sw_lightning.maps._operation import Operation
from sw_lightning.maps._shapes import Mixture, Radial, SlicedSteps, interpolated, stepped

__all__ = ["Generation", "Map", "Operation", "Translation"]
