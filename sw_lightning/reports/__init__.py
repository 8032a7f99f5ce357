"""How good a fit is on held-out rows, beside simpler maps."""

from sw_lightning.reports._report import POINTS, Report, StageResult, before_and_after

__all__ = ["Report", "StageResult"]
