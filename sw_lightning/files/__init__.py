"""Readers of users' arrays, tables and pictures. Nothing is unpickled, and a bad file gets one line with the cause."""

from sw_lightning.files._annotations import (
    Cells,
    as_cells,
    as_classes,
    classes_of,
    encoded,
    kept_kinds,
    other_columns,
    read_annotations,
    required_annotations,
)
from sw_lightning.files._arrays import MAX_ARRAY_BYTES, read_arrays
from sw_lightning.files._columns import ColumnChoice, listed, shortened
from sw_lightning.files._doubts import warn_of_codes
from sw_lightning.files._format_1 import check_read_as_in_format_1, names_read_in_format_1
from sw_lightning.files._frames import is_frame
from sw_lightning.files._labels import tidy_labels
from sw_lightning.files._lines import MAX_TABLE_BYTES
from sw_lightning.files._photos import MAX_PIXELS, Photo, is_picture, picture_files, read_photo
from sw_lightning.files._points import Points, Rows, aligned, described, read_matched, read_points, read_rows
from sw_lightning.files._schema import Schema, matched_clouds
from sw_lightning.files._streams import map_file, map_rows, write_rows
from sw_lightning.files._tables import is_table
from sw_lightning.files._writers import as_text, check_output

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
    "as_cells",
    "as_classes",
    "as_text",
    "check_output",
    "check_read_as_in_format_1",
    "classes_of",
    "described",
    "encoded",
    "is_frame",
    "is_picture",
    "is_table",
    "kept_kinds",
    "listed",
    "map_file",
    "map_rows",
    "matched_clouds",
    "names_read_in_format_1",
    "other_columns",
    "picture_files",
    "read_annotations",
    "read_arrays",
    "read_matched",
    "read_photo",
    "read_points",
    "read_rows",
    "required_annotations",
    "shortened",
    "tidy_labels",
    "warn_of_codes",
    "write_rows",
]
