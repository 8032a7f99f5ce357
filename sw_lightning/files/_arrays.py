"""Binary files of arrays, and AnnData, the container of single-cell data. Nothing is unpickled."""

import logging
import math
import pickle
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from sw_lightning._common.checks import check_finite
from sw_lightning._common.paths import first_line, from_extra

MAX_ARRAY_BYTES = 8 * 2**30
"""The largest array that is read into memory."""

_JUDGED_ROWS = 200
_LEAST_STEPS = 50
_SUFFIXES = (".npy", ".npz", ".pt", ".pth", ".safetensors")
POINT_NAMES = ("points", "latents", "features", "images", "x", "data")
_log = logging.getLogger("sw_lightning")


def read_arrays(path: Path, mapped: bool = False) -> dict[str, np.ndarray]:
    """Every array of a .npy, .npz, .pt or .safetensors file, by its name in lower case. A lone one is "data".

    A SciPy sparse matrix is made dense. With ``mapped``, a .npy file is mapped rather than read, and has no size limit.

    Raises:
        ValueError: If the file is damaged, holds objects, or is past ``MAX_ARRAY_BYTES``.
    """
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        raise ValueError(
            f"its type, {suffix or 'none'}, is unknown; "
            "use .npy, .npz, .pt, .safetensors, .h5ad, .parquet, .xlsx, .csv or .tsv"
        )
    with path.open("rb") as file:
        opening = file.read(64)
        if not opening:
            raise ValueError("it is empty; save or download it again")
        if opening.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise ValueError("it is a web page, probably a failed download's error message; download it again")
        file.seek(0)
        if suffix == ".npy":
            return {"data": _read_npy(file, path.stat().st_size, path if mapped else None)}
    return _read_npz(path) if suffix == ".npz" else _read_tensors(path)


def _read_npy(file: IO[bytes], size: int, mapped: Path | None = None) -> np.ndarray:
    try:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, _, dtype = read_header(file)
    except ValueError as error:
        raise ValueError("it is cut short or is not a NumPy array; save it with numpy.save") from error
    if dtype.hasobject:
        raise ValueError("it is an object array, which is never unpickled; save numbers, or labels with .astype(str)")
    needed = math.prod(shape) * dtype.itemsize
    if size - file.tell() < needed:
        raise ValueError(f"it is truncated, with {size - file.tell():,} of {needed:,} bytes; copy or download it again")
    if mapped is not None and needed:
        return np.load(mapped, mmap_mode="r")
    check_size(needed)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def check_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"its {size / 2**30:.1f} GiB are past the limit of {MAX_ARRAY_BYTES >> 30} GiB; save a sample")


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is truncated or is not an .npz archive; save it with numpy.savez")
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                arrays[member.filename.removesuffix(".npy").lower()] = _read_npy(file, member.file_size)
    if {"format", "shape", "data"} <= set(arrays) and arrays["format"].dtype.kind in "SU":
        from scipy.sparse import load_npz  # slow to import

        check_size(4 * math.prod(arrays["shape"].tolist()))
        return {"data": load_npz(path).astype(np.float32).toarray()}
    return arrays


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    check_size(path.stat().st_size)
    try:
        is_safe = path.suffix.lower() == ".safetensors"
        saved = load_file(path) if is_safe else torch.load(path, map_location="cpu", weights_only=True)
    except SafetensorError as error:
        raise ValueError(f"it is truncated or is no safetensors file ({error}); save it again") from error
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors, and is never unpickled; save a tensor with torch.save") from error
    except (RuntimeError, OSError, EOFError, KeyError, IndexError) as error:
        raise ValueError("it is truncated or was not written by torch.save; save it again") from error
    if isinstance(saved, list | tuple) and len(saved) == 2:
        saved = dict(zip(("data", "labels"), saved, strict=True))
    tensors = saved if isinstance(saved, Mapping) else {"data": saved}
    arrays = {
        str(name).lower(): (value.float() if value.is_floating_point() and value.itemsize < 4 else value)
        .to_dense()
        .numpy(force=True)
        for name, value in tensors.items()
        if isinstance(value, Tensor)
    }
    if not arrays:
        raise ValueError(f"it holds a {type(saved).__name__} with no tensor; save a tensor, or a dict of them")
    return arrays


def choose_points(arrays: Mapping[str, np.ndarray], key: str | None, path: Path) -> str:
    """The name of the array that holds the points."""
    if key is not None:
        if key.lower() not in arrays:
            raise ValueError(f"it has no array {key!r}, only {', '.join(arrays)}")
        return key.lower()
    wide: Sequence[str] = [name for name, array in arrays.items() if array.size > len(np.atleast_1d(array))]
    for candidates in (list(arrays), wide):
        if len(candidates) == 1:
            return candidates[0]
    named = [name for name in wide if name in POINT_NAMES]
    if len(named) == 1 and "y" not in wide:
        _log.warning(f"{path}: reading {named[0]!r} of its arrays {', '.join(arrays)}.")
        return named[0]
    raise ValueError(f"it holds the arrays {list(arrays)}; choose one, as in {path.name}:{next(iter(arrays), 'name')}")


def to_points(array: np.ndarray, may_be_missing: bool = False, names: Sequence[str] = ()) -> Tensor:
    """C-ordered float32 with the array's shape, finite but for any missing values. A vector is points on a line."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} values, where real numbers are needed")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"it has shape {array.shape}, where one row for each point is needed")
    if array.itemsize > 4 or array.dtype.kind in "iu":
        _check_detail(array[:: -(-len(array) // _JUDGED_ROWS)], names)
    with np.errstate(over="ignore"):
        points = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
    # A finite sum clears every entry at once, with no mask as large as the data.
    if not points.sum().isfinite():
        check_finite("it", points.nan_to_num(0, math.inf, -math.inf) if may_be_missing else points)
    return points[:, None] if points.ndim == 1 else points


def _check_detail(rows: np.ndarray, names: Sequence[str]) -> None:
    """Models work in float32, whose seven digits may all go to a column's offset."""
    rows = rows.reshape(len(rows), -1)
    with np.errstate(all="ignore"):
        low, high = (end.reduce(rows, axis=0).astype(float) for end in (np.fmin, np.fmax))
        # The lower bound passes a constant that float64 has rounded.
        lost = np.flatnonzero((high - low < _LEAST_STEPS * 2**-23 * abs(high)) & (high - low > 1e-13 * abs(high)))
    for index in lost[:1]:
        raise ValueError(
            f"column {names[index] if names else index + 1} varies by only {high[index] - low[index]:.3g} around "
            f"{high[index]:.6g}, which float32 cannot hold; subtract a constant from it in every table"
        )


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


def matrix_of(cells: Any, key: str | None, preferred: Sequence[str] = ()) -> tuple[np.ndarray, list[str] | None, str]:
    """A matrix, its columns' names or None, and its own name. With no ``key`` it is a ``preferred`` one, or X."""
    has_x = "X" in cells.file if cells.isbacked else cells.X is not None
    # anndata 0.13 also lists X among the layers, with no name.
    by_gene = ({"X": cells.X} if has_x else {}) | {name: cells.layers[name] for name in cells.layers if name}
    matrices = {**cells.obsm, **by_gene}
    key = key or next((name for name in preferred if name in matrices), "X")
    name = key if key in matrices else next((name for name in matrices if name.lower() == key.lower()), None)
    if name is None:
        raise ValueError(f"it has no matrix {key!r}; choose one of {list(matrices)}, as in cells.h5ad:X_pca")
    check_size(4 * math.prod(matrices[name].shape))
    matrix = matrices[name][:]
    names = cells.var_names if name in by_gene else getattr(matrix, "columns", None)
    dense = matrix.toarray() if hasattr(matrix, "toarray") else np.asarray(matrix)
    return dense, None if names is None else list(map(str, names)), name
