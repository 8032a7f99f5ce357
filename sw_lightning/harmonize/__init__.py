"""One map for each batch, which brings them all to a common centre, and its report."""

from sw_lightning.harmonize._map import HarmonizingMap
from sw_lightning.harmonize._report import batch_report, confounded

__all__ = ["HarmonizingMap"]
