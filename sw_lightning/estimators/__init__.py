"""Whole jobs, by scikit-learn's conventions: the split, the sizes, training, the report, and saving."""

from sw_lightning.estimators._data import TrainingData
from sw_lightning.estimators._harmonizer import Harmonizer
from sw_lightning.estimators._networks import Synthesizer, Translator

__all__ = ["Harmonizer", "Synthesizer", "Translator"]
