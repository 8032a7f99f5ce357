"""One map for each batch, which brings them all to a common centre, and its report."""

from ._fitting import add_batch as add_batch
from ._fitting import fit_batches as fit_batches
from ._fitting import floors_and_ceilings as floors_and_ceilings
from ._fitting import without_missing as without_missing
from ._map import HarmonizingMap
from ._report import batch_report as batch_report
from ._report import confounded as confounded

__all__ = ["HarmonizingMap"]
