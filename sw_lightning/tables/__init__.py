"""Tables with categories, counts, times and missing values: their ``Schema``, and how they are written."""

from sw_lightning.tables._classes import (
    annotations,
    as_classes,
    classes_of,
    coded,
    coding_of,
    covariate_classes,
    encoded,
    named_to_keep,
    required_annotations,
)
from sw_lightning.tables._imputer import Imputer, filled, fit_imputer
from sw_lightning.tables._kinds import infers_kinds, limits_of, other_kinds
from sw_lightning.tables._reading import FarRows, read_clouds
from sw_lightning.tables._roles import compared_columns
from sw_lightning.tables._sampler import as_fitted, drawn_classes, fit_sampler, whole_rows, with_lists
from sw_lightning.tables._schema import Encoded, Schema
from sw_lightning.tables._streaming import move_file
from sw_lightning.tables._writing import as_text, check_output, write_rows, write_table

__all__ = ["Schema"]
