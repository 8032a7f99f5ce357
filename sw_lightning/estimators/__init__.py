"""Whole jobs, by scikit-learn's conventions: the split, the sizes, training, the report, and saving."""

from sw_lightning.estimators._harmonizer import Harmonizer
from sw_lightning.estimators._report import Figures, Identity, Report, StageResult
from sw_lightning.estimators._synthesizer import Synthesizer
from sw_lightning.estimators._translator import Translator

__all__ = ["Figures", "Harmonizer", "Identity", "Report", "StageResult", "Synthesizer", "Translator"]
