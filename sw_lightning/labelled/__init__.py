"""Distances between labelled data sets, and k-shot transfer."""

from sw_lightning.labelled._comparison import ClassDifference, LabelledComparison, compare_labelled
from sw_lightning.labelled._distance import METHODS, DistanceMatrix, dataset_distance, dataset_distance_matrix
from sw_lightning.labelled._kshot import classify, kshot_accuracies
from sw_lightning.labelled._objective import DatasetObjective, OwnDistance
from sw_lightning.labelled._otdd import ClassMatch, match_classes
from sw_lightning.labelled._ranking import RankedSource, rank_sources, ranked_sources
from sw_lightning.labelled._sets import Labelled
from sw_lightning.labelled._sliced import SLICED_METHODS

__all__ = [
    "ClassDifference",
    "ClassMatch",
    "DistanceMatrix",
    "Labelled",
    "LabelledComparison",
    "OwnDistance",
    "compare_labelled",
    "dataset_distance",
    "dataset_distance_matrix",
    "kshot_accuracies",
    "match_classes",
    "rank_sources",
]
