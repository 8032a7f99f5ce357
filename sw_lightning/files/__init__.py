"""Readers of users' arrays, tables and pictures. Nothing is unpickled, and a bad file gets one line with the cause."""

from sw_lightning._common.settings import ColumnChoice
from sw_lightning.files._arrays import choose_points, is_anndata, read_arrays
from sw_lightning.files._cells import (
    cells_of,
    common_spellings,
    holds_numbers,
    is_missing,
    is_truth,
    number_in,
    numbers_of,
    texts_of,
    tidy_labels,
)
from sw_lightning.files._columns import Roles, assign_roles
from sw_lightning.files._photos import Photo, is_picture, picture_files, read_photo, read_pictures
from sw_lightning.files._points import (
    Points,
    Rows,
    aligned,
    blaming,
    described,
    is_file,
    open_table,
    read_matched,
    read_points,
    read_rows,
    refuse_a_total,
    table_rows,
    title_of,
)
from sw_lightning.files._tables import (
    PARQUET_SUFFIXES,
    as_table,
    columns_of,
    is_list,
    is_table,
    list_lengths,
    parquet_dataset,
    read_table,
    table_chunks,
    table_suffix,
    table_values,
)
from sw_lightning.files._text import OPENERS
from sw_lightning.files._workbooks import sheet_of

__all__ = ["ColumnChoice", "Photo", "Rows", "read_matched", "read_photo", "read_points", "read_rows", "read_table"]
