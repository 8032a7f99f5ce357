"""The one reader of users' arrays: .npy, .npz, .pt, CSV and TSV. Nothing is unpickled."""

import csv
import logging
import math
import os
import pickle
import unicodedata
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from sw_lightning._checks import check_finite

MAX_ARRAY_BYTES = 8 * 2**30
"""The largest array that is read into memory."""

FileName = str | os.PathLike[str]
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
POINT_NAMES = ("points", "latents", "features", "images", "x", "data")
_log = logging.getLogger("sw_lightning")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one line that names it."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; check the path")
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, csv.Error) as error:
        raise ValueError(f"cannot read {path}: {str(error).strip().splitlines()[0]}") from error


def split_key(name: FileName) -> tuple[Path, str | None]:
    """Split ``file.npz:array``."""
    path = Path(name).expanduser()
    stem, _, key = path.name.rpartition(":")
    return (path.with_name(stem), key) if stem and not path.exists() else (path, None)


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Every array of a binary file, by its name in lower case. Call inside ``naming``."""
    suffix = path.suffix.lower()
    if suffix not in (".npy", ".npz", ".pt", ".pth"):
        raise ValueError(f"its type, {suffix or 'none'}, is unknown; use .npy, .npz, .pt, .csv or .tsv")
    with path.open("rb") as file:
        opening = file.read(64)
        if not opening:
            raise ValueError("it is empty; save or download it again")
        if opening.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"<"):
            raise ValueError("it is a web page, probably a failed download's error message; download it again")
        file.seek(0)
        if suffix == ".npy":
            return {"data": _read_npy(file, path.stat().st_size)}
    return _read_npz(path) if suffix == ".npz" else _read_tensors(path)


def _read_npy(file: IO[bytes], size: int) -> np.ndarray:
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
    _check_size(needed)
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _check_size(size: int) -> None:
    if size > MAX_ARRAY_BYTES:
        raise ValueError(f"its {size / 2**30:.1f} GiB are past the limit of {MAX_ARRAY_BYTES >> 30} GiB; save a sample")


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    if not zipfile.is_zipfile(path):
        raise ValueError("it is truncated or is not an .npz archive; save it with numpy.savez")
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        _check_size(sum(member.file_size for member in archive.infolist()))
        for member in archive.infolist():
            with archive.open(member) as file:
                arrays[member.filename.removesuffix(".npy").lower()] = _read_npy(file, member.file_size)
    return arrays


def _read_tensors(path: Path) -> dict[str, np.ndarray]:
    _check_size(path.stat().st_size)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError("it holds more than tensors, and is never unpickled; save a tensor with torch.save") from error
    except (RuntimeError, OSError, EOFError, KeyError, IndexError) as error:
        raise ValueError("it is truncated or was not written by torch.save; save it again") from error
    if isinstance(saved, list | tuple) and len(saved) == 2:
        saved = dict(zip(("data", "labels"), saved, strict=True))
    tensors = saved if isinstance(saved, Mapping) else {"data": saved}
    arrays = {
        str(name).lower(): (value.float() if value.dtype == torch.bfloat16 else value).to_dense().numpy(force=True)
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


def to_points(array: np.ndarray) -> Tensor:
    """Finite, C-ordered float32 with the array's shape. A vector is read as points on a line."""
    if array.dtype.kind not in "biuf":
        raise ValueError(f"it holds {array.dtype} values, where real numbers are needed")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"it has shape {array.shape}, where one row for each point is needed")
    with np.errstate(over="ignore"):
        points = torch.from_numpy(np.require(array, np.float32, ["C", "W"]))
    check_finite("it", points)
    return points[:, None] if points.ndim == 1 else points


def read_points(name: FileName, *, flatten: bool = True) -> Tensor:
    """Read a cloud as float32 of shape (points, features). Values are never rescaled.

    Args:
        name: A .npy, .npz, .pt, .csv or .tsv file. ``file.npz:key`` picks one of several arrays.
        flatten: False keeps the shape of images.

    Raises:
        ValueError: With one line that names the file and the cause.
    """
    path, key = split_key(name)
    with naming(path):
        if path.suffix.lower() in TABLE_SUFFIXES:
            from sw_lightning.datamodules._tables import read_table  # pandas is slow to import

            array, left_out = read_table(path)
            if left_out:
                _log.warning(f"{path}: left out as text or labels: column {', '.join(left_out)}.")
        else:
            arrays = read_arrays(path)
            array = arrays[choose_points(arrays, key, path)]
        points = to_points(array)
    return points.flatten(1) if flatten else points


def tidy_labels(labels: np.ndarray, count: int) -> np.ndarray:
    """One label for each of ``count`` rows. Text and bytes come back as stripped lower-case text."""
    if labels.shape not in ((count,), (count, 1)):
        raise ValueError(f"its labels have shape {labels.shape}, but there are {count:,} rows; give one label a row")
    labels = labels.reshape(count)
    if labels.dtype.kind == "S":
        labels = np.char.decode(labels, "utf-8")
    if labels.dtype.kind != "U":
        return labels
    names, codes = np.unique(labels, return_inverse=True)
    return np.array([unicodedata.normalize("NFKC", name).strip().lower() for name in names])[codes]


def points_from(given: FileName | Tensor | np.ndarray, name: str, *, flatten: bool = True) -> Tensor:
    """Read a file, or check an array that the user already holds."""
    if isinstance(given, str | os.PathLike):
        return read_points(given, flatten=flatten)
    try:
        points = to_points(given.detach().cpu().float().numpy() if isinstance(given, Tensor) else np.asarray(given))
    except ValueError as error:
        raise ValueError(f"cannot use {name}: {error}") from error
    return points.flatten(1) if flatten else points


def check_same_width(source: Tensor, target: Tensor) -> None:
    if source[0].numel() != target[0].numel():
        raise ValueError(
            f"the source has {source[0].numel()} features and the target {target[0].numel()}; both need the same number"
        )
