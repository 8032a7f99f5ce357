"""Readers of users' arrays, tables and pictures. Nothing is unpickled, and a bad file gets one line with the cause."""

from sw_lightning.files._annotations import (
    Cells,
    as_cells,
    as_classes,
    classes_of,
    encoded,
    kept_kinds,
    read_annotations,
    required_annotations,
)
from sw_lightning.files._arrays import MAX_ARRAY_BYTES, read_arrays
from sw_lightning.files._coding import coded, coding_of
from sw_lightning.files._columns import PASSING_KINDS, ColumnChoice, as_settings, listed, shortened
from sw_lightning.files._doubts import FarRows, warn_of_codes
from sw_lightning.files._format_1 import check_read_as_in_format_1, names_read_in_format_1
from sw_lightning.files._frames import is_frame
from sw_lightning.files._kinds import Column, limited, other_columns
from sw_lightning.files._labels import tidy_labels
from sw_lightning.files._lines import MAX_TABLE_BYTES
from sw_lightning.files._matching import aligned, described, names_in, read_matched, read_sheets
from sw_lightning.files._opening import check_named_columns
from sw_lightning.files._photos import MAX_PIXELS, Photo, is_picture, picture_files, read_photo
from sw_lightning.files._points import Points, Rows, Sheet, Use, read_points, read_rows, read_sheet
from sw_lightning.files._schema import Schema, matched_clouds
from sw_lightning.files._streams import map_file, map_rows, write_rows
from sw_lightning.files._survey import surveyed
from sw_lightning.files._tables import is_table
from sw_lightning.files._whole_rows import as_fitted, completion_of, drawn_classes, with_lists
from sw_lightning.files._writers import as_text, check_output, write_frames

# Only these are public. The other names above are for the package's own layers.
__all__ = [
    "MAX_ARRAY_BYTES",
    "MAX_PIXELS",
    "MAX_TABLE_BYTES",
    "Cells",
    "ColumnChoice",
    "Photo",
    "Points",
    "Rows",
    "Schema",
    "aligned",
    "as_text",
    "check_read_as_in_format_1",
    "is_picture",
    "is_table",
    "map_file",
    "names_read_in_format_1",
    "picture_files",
    "read_arrays",
    "read_matched",
    "read_photo",
    "read_points",
    "read_rows",
    "tidy_labels",
    "write_rows",
]
