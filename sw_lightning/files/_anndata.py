"""AnnData, the container of single-cell data, in memory and as .h5ad files."""

import math
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from sw_lightning._common.paths import first_line, from_extra, replacing
from sw_lightning.files._arrays import check_size


def is_anndata(given: object) -> bool:
    """Whether this is an AnnData. It does not import anndata."""
    return "anndata" in sys.modules and isinstance(given, sys.modules["anndata"].AnnData)


@contextmanager
def opened_cells(path: Path) -> Iterator[Any]:
    anndata = from_extra("anndata", "anndata", "an .h5ad file")
    try:
        cells = anndata.read_h5ad(path, backed="r")
    except (KeyError, TypeError, OSError) as error:
        raise ValueError(f"it is damaged or is no AnnData file ({first_line(error)}); save it again") from error
    try:
        yield cells
    finally:
        cells.file.close()


def matrix_of(cells: Any, key: str | None, embedding_first: bool = False) -> tuple[np.ndarray, list[str] | None, str]:
    """A matrix, its columns' names if it has any, and its own name. With no ``key`` it is X, or else X_pca first."""
    has_x = "X" in cells.file if cells.isbacked else cells.X is not None
    # anndata 0.13 also lists X among the layers, with no name.
    by_gene = ({"X": cells.X} if has_x else {}) | {name: cells.layers[name] for name in cells.layers if name}
    matrices = {**cells.obsm, **by_gene}
    key = key or ("X_pca" if embedding_first and "X_pca" in matrices else "X")
    name = key if key in matrices else next((name for name in matrices if name.lower() == key.lower()), None)
    if name is None:
        raise ValueError(f"it has no matrix {key!r}; choose one of {list(matrices)}, as in cells.h5ad:X_pca")
    check_size(4 * math.prod(matrices[name].shape))
    matrix = matrices[name][:]
    names = cells.var_names if name in by_gene else getattr(matrix, "columns", None)
    dense = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
    return dense, None if names is None else list(map(str, names)), name


def result_key(key: str | None) -> str:
    """Where the moved rows of the matrix ``key`` go in ``obsm``."""
    return f"{key or 'X'}_sw"


def write_with_matrix(source: Path, output: Path, key: str, values: np.ndarray) -> None:
    """Copy an .h5ad file as it is, with one more matrix in ``obsm``."""
    anndata, h5py = (from_extra(name, "anndata", "an .h5ad file") for name in ("anndata", "h5py"))
    with replacing(output) as partial:
        shutil.copyfile(source, partial)
        with h5py.File(partial, "r+") as file:
            if "obsm" not in file:
                anndata.io.write_elem(file, "obsm", {})
            anndata.io.write_elem(file["obsm"], key, values)
