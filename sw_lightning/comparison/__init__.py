"""Whether two unlabelled sets are the same, by a permutation test."""

from sw_lightning.comparison._columns import with_classes
from sw_lightning.comparison._comparison import ColumnDifference, Comparison, compare, compare_rows

__all__ = ["ColumnDifference", "Comparison", "compare"]
