"""Whole jobs, by scikit-learn's conventions: the split, the sizes, training, the report, and saving."""

from sw_lightning.estimators._report import Figures, Report, StageResult
from sw_lightning.estimators._synthesizer import Synthesizer
from sw_lightning.estimators._translator import Translator

__all__ = ["Figures", "Report", "StageResult", "Synthesizer", "Translator"]
