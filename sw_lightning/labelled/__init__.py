"""Distances between labelled data sets."""

from sw_lightning.labelled._classes import ClassMatch, match_classes
from sw_lightning.labelled._distance import METHODS, DistanceMatrix, dataset_distance, dataset_distance_matrix

__all__ = ["METHODS", "ClassMatch", "DistanceMatrix", "dataset_distance", "dataset_distance_matrix", "match_classes"]
