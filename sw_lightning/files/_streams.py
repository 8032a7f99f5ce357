"""Mapping the rows of one file into another, in bounded memory."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from sw_lightning._common.paths import FileName, naming, split_key
from sw_lightning.files._anndata import result_key, write_with_matrix
from sw_lightning.files._annotations import Cells, annotation_places, read_annotations
from sw_lightning.files._arrays import choose_points, read_arrays
from sw_lightning.files._columns import ColumnChoice, listed, shortened
from sw_lightning.files._opening import check_named_columns, opened
from sw_lightning.files._points import with_codes_as_gaps
from sw_lightning.files._schema import Schema
from sw_lightning.files._tables import Chunk, ParquetTable, Table, is_table
from sw_lightning.files._writers import Moved, check_output, table_suffix, write_array, write_parquet, write_table

_CHUNK_VALUES = 2**21
_log = logging.getLogger("sw_lightning")

RowMap = Callable[[np.ndarray], np.ndarray]
"""From rows (n, d) to as many new ones. A table's come as float64."""

AnnotatedMap = Callable[[np.ndarray, Cells], np.ndarray]


def write_rows(
    path: FileName, chunks: Iterable[np.ndarray], columns: Sequence[str] | None = None, *, raw_text: bool = False
) -> int:
    """Write chunks of rows (n, d) as one .npy file or table, and return their number. A failure leaves no file."""
    check_output(path := Path(path))
    if path.suffix.lower() == ".npy":
        return write_array(path, chunks)
    rest = iter(chunks)
    first = next(rest)
    names = columns or [f"x{place + 1}" for place in range(first[0].size)]
    return write_table(
        path, names, (list(chunk.reshape(len(chunk), -1).T) for part in ([first], rest) for chunk in part), raw_text
    )


def map_file(
    source: FileName,
    output: FileName,
    function: RowMap,
    dim: int,
    columns: Sequence[str] | None = None,
    choice: ColumnChoice | None = None,
    *,
    raw_text: bool = False,
    on_start: Callable[[int | None], object] | None = None,
) -> int:
    """Write ``function`` of each row of ``source`` to ``output``, in order, and return the number of rows.

    Tables and .npy files are streamed, and have no size limit. A table keeps its other columns, unless the output is
    .npy.

    Args:
        source: Any file that ``read_points`` takes.
        output: A .npy, .csv, .tsv or .parquet file. A failure leaves none.
        function: Gets the features of some rows, in the order of ``columns``.
        dim: The number of features.
        columns: Their names. They are found by name in a file that has names, and else by position.
        choice: For a table whose features are not found by name.
        raw_text: Leave text as it is, even where a spreadsheet would run it as a formula.
        on_start: Told the number of rows, if that is known in advance.
    """
    schema = Schema(dim, None if columns is None else list(columns))
    return map_rows(
        source, output, lambda rows, _: function(rows), schema, choice, raw_text=raw_text, on_start=on_start
    )


def map_rows(
    source: FileName,
    output: FileName,
    function: AnnotatedMap,
    schema: Schema,
    choice: ColumnChoice | None = None,
    *,
    raw_text: bool = False,
    on_start: Callable[[int | None], object] | None = None,
) -> int:
    """``map_file`` for a ``function`` that also gets the ``schema``'s batch and kept columns, as text.

    An .h5ad file may also be written as one. It is copied, and gets the result in ``obsm``.
    """
    (path, key), choice, names = split_key(source), choice or ColumnChoice(), [*schema.kept, *listed(schema.batch)]
    check_output(output := Path(output), path)
    if not is_table(path):
        array, cells = _array(path, key, source, schema, choice), read_annotations(source, names)
        if on_start is not None:
            on_start(len(array))
        chunks = _mapped_array(path, array, function, cells, schema.reading(choice), schema.columns)
        if output.suffix.lower() != ".h5ad":
            return write_rows(output, chunks, schema.columns, raw_text=raw_text)
        write_with_matrix(path, output, result_key(key or schema.key), np.concatenate(list(chunks)))
        return len(array)
    with naming(path):
        table = opened(path, schema.reading(choice), limited=False)
        assert table is not None
        check_named_columns(choice, [table.names])
        places = schema.places(table, choice)
    _log.info(f"{path}: using the columns {shortened(list(map(table.title, places)))}.")
    mapped = _mapped_table(table, places, function, schema, annotation_places(table, names))
    if isinstance(table, ParquetTable) and output.suffix.lower() == ".parquet":
        return write_parquet(output, map(table.rebuilt, mapped))
    parts = (chunk.columns for chunk in mapped)
    if output.suffix.lower() == ".npy":
        return write_array(output, (np.stack([chunk[place].values for place in places], axis=1) for chunk in parts))
    # A file of the same kind keeps its dialect, so that it opens where the input did.
    alike = table_suffix(output) == table_suffix(path) and table.separator not in (None, " ")
    return write_table(
        output, table.names, parts, raw_text, table.separator if alike else None, alike and table.decimal_commas
    )


def _array(path: Path, key: str | None, source: FileName, schema: Schema, choice: ColumnChoice) -> np.ndarray:
    if path.suffix.lower() != ".npy" or choice.columns or choice.ignore:
        return schema.rows(source, choice).numpy()
    with naming(path):
        arrays = read_arrays(path, mapped=True)
        array = arrays[choose_points(arrays, key, path)]
        if array.dtype.kind not in "biuf" or array.ndim == 0 or not array.size or array[0].size != schema.dim:
            raise ValueError(
                f"it holds {array.dtype} values of shape {array.shape}, where rows of {schema.dim} numbers are needed"
            )
    return array


def _mapped_array(
    path: Path,
    array: np.ndarray,
    function: AnnotatedMap,
    cells: Cells,
    choice: ColumnChoice,
    columns: Sequence[str] | None,
) -> Iterator[np.ndarray]:
    step = max(1, _CHUNK_VALUES // array[0].size)
    for start in range(0, len(array), step):
        part = array[start : start + step]
        rows = np.array(part, np.result_type(part.dtype, np.float32).newbyteorder("=")).reshape(len(part), -1)
        if not (finite := np.isfinite(rows).all(1)).all():
            raise ValueError(
                f"row {start + finite.argmin()} of {path} (counted from 0) is not finite; remove or fill it"
            )
        rows = with_codes_as_gaps(torch.from_numpy(rows), columns, choice).numpy()
        yield function(rows, {name: own[start : start + step] for name, own in cells.items()}).reshape(part.shape)


def _mapped_table(
    table: Table, places: Sequence[int], function: AnnotatedMap, schema: Schema, aside: dict[str, int]
) -> Iterator[Chunk]:
    chunks, kinds = table.chunks(), schema.kinds or ["real"] * schema.dim
    while True:
        with naming(table.path):
            if (chunk := next(chunks, None)) is None:
                table.say_what_was_left_out()
                return
            values = table.values(chunk, places, bool(schema.profiles))
        cells = {name: table.cells(chunk, place) for name, place in aside.items()}
        for place, column, kind in zip(places, function(values, cells).T, kinds, strict=True):
            given = chunk.columns[place]
            codes = table.numbers(given) if place in table.codes else np.nan
            chunk.columns[place] = Moved(np.ascontiguousarray(column), kind, given, codes)
        yield chunk
