"""One map for each batch, which brings them all to a common centre, and its report."""

from ._map import HarmonizingMap
from ._report import batch_report as batch_report
from ._report import confounded as confounded

__all__ = ["HarmonizingMap"]
