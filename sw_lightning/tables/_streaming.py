"""Moving the rows of one file into another, in bounded memory."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.names import Names, shortened
from sw_lightning._common.paths import FileName, naming, split_key
from sw_lightning._common.settings import ColumnChoice, as_settings
from sw_lightning.files import (
    PARQUET_SUFFIXES,
    as_table,
    choose_points,
    is_table,
    read_arrays,
    refuse_a_total,
    table_chunks,
)
from sw_lightning.tables._kinds import WHOLE_KINDS
from sw_lightning.tables._reading import check_named_columns, with_codes_as_nan
from sw_lightning.tables._schema import Encoded, Schema, changed
from sw_lightning.tables._writing import check_output, patch_workbook, write_rows, write_table, write_with_matrix

_CHUNK_VALUES = 2**21


def move_file(
    source: FileName,
    output: Path,
    move: Callable[[Encoded], Tensor],
    schema: Schema,
    choice: ColumnChoice,
    raw_text: bool = False,
) -> int:
    """Write ``move`` of each chunk of ``source`` to ``output``, in order, and return the number of rows.

    Tables and .npy files are streamed, and have no size limit. A table keeps its other columns, unless the output is
    .npy. An .h5ad file may be written as one, which is a copy with the result in ``obsm``.
    """
    path, key = split_key(source)
    check_output(output, path)
    if not is_table(path):
        arrays = (move(part).numpy().reshape(-1, *shape) for part, shape in _array_chunks(source, schema, choice))
        if output.suffix.lower() != ".h5ad":
            return write_rows(output, arrays, schema.columns)
        write_with_matrix(path, output, f"{key or schema.key or 'X'}_sw", moved := np.concatenate(list(arrays)))
        return len(moved)
    chunks = _encoded_chunks(source, schema, choice)
    if output.suffix.lower() == path.suffix.lower() == ".xlsx":
        changes = ((frame.index, rows.indices, changed(move(rows), rows)) for frame, rows in chunks)
        return patch_workbook(source, output, changes)
    if output.suffix.lower() == ".npy":
        return write_rows(output, (move(encoded).float().numpy() for _, encoded in chunks))
    is_typed = output.suffix.lower() in PARQUET_SUFFIXES
    frames = (_decoded(frame, encoded, move(encoded), schema, is_typed) for frame, encoded in chunks)
    return write_table(output, frames, raw_text, like=path)


def _with_codes(choice: ColumnChoice, schema: Schema) -> ColumnChoice:
    return replace(choice, missing=[*schema.missing, *as_settings(choice.missing)])


def _array_chunks(source: FileName, schema: Schema, choice: ColumnChoice) -> Iterator[tuple[Encoded, Sequence[int]]]:
    """With the shape of one row."""
    path, key = split_key(source)
    cells = pd.DataFrame()
    if path.suffix.lower() != ".npy" or choice.columns or choice.ignore:
        points, cells, _ = schema.encode(source, choice)
        array = points.numpy()
        is_encoded = True
    else:
        with naming(path):
            arrays = read_arrays(path, mapped=True)
            array = arrays[choose_points(arrays, key, path)]
            if array.dtype.kind not in "biuf" or array.ndim == 0 or not array.size or array[0].size != schema.dim:
                raise ValueError(
                    f"it holds {array.dtype} values of shape {array.shape}, where rows of {schema.dim} numbers are "
                    "needed"
                )
        is_encoded = False
    step = max(1, _CHUNK_VALUES // schema.dim)
    for start in range(0, len(array), step):
        part = array[start : start + step]
        rows = np.array(part, np.result_type(part.dtype, np.float32).newbyteorder("=")).reshape(len(part), -1)
        if not is_encoded and not (finite := np.isfinite(rows).all(1)).all():
            raise ValueError(
                f"row {start + finite.argmin()} of {path} (counted from 0) is not finite; remove or fill it"
            )
        points = with_codes_as_nan(torch.from_numpy(rows), schema.columns, _with_codes(choice, schema))
        yield Encoded(points, cells[start : start + step]), array.shape[1:]


def _encoded_chunks(source: FileName, schema: Schema, choice: ColumnChoice) -> Iterator[tuple[pd.DataFrame, Encoded]]:
    indices: Sequence[int] = ()
    path, chunks = split_key(source)[0], table_chunks(source, choice)
    sums = np.zeros(schema.dim)
    while True:
        with naming(path):
            if (frame := next(chunks, None)) is None:
                return
            table = as_table(frame)
            encoded = schema.encode_table(table, _with_codes(choice, schema), indices)
            refuse_a_total(table, encoded.points.numpy(), sums)
            sums += encoded.points.nansum(0).numpy()
            if not indices:
                check_named_columns(choice, [table.columns.tolist()])
                titles = list(map(Names(table.columns).title, indices := encoded.indices))
                logging.getLogger("sw_lightning").info(f"{path}: using the columns {shortened(titles)}.")
        yield frame, encoded


def _decoded(frame: pd.DataFrame, encoded: Encoded, moved: Tensor, schema: Schema, is_typed: bool) -> pd.DataFrame:
    """For a file with types, the features get types that later chunks will fit too."""
    result = schema.decode(moved, encoded, frame)
    if not is_typed:
        return result
    if "separator" in frame.attrs:
        for index, values, kind in zip(
            encoded.indices, moved.numpy().T, schema.kinds or [""] * schema.dim, strict=True
        ):
            is_whole = kind in WHOLE_KINDS and not (values % 1 > 0).any()
            result.isetitem(index, pd.array(values, "Int64") if is_whole else values)
        return result
    names = as_table(frame[:1]).columns[list(encoded.indices)]
    features = {*names, *(name.rpartition("[")[0] for name in names)}
    for index, (name, dtype) in enumerate(zip(result.columns, result.dtypes, strict=True)):
        if name in features and dtype.kind in "iu":
            result.isetitem(index, result.iloc[:, index].astype("int64" if isinstance(dtype, np.dtype) else "Int64"))
    result.attrs = {"moved": features}
    return result
