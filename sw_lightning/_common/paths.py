"""Users' paths: errors that name them, and writes that leave a whole file or none."""

import csv
import lzma
import os
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType

FileName = str | os.PathLike[str]


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into one line that names it."""
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist; check the path")
    try:
        yield
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error, csv.Error, lzma.LZMAError) as error:
        raise ValueError(f"cannot read {path}: {first_line(error)}") from error


def split_key(name: FileName) -> tuple[Path, str | None]:
    """Split ``file.npz:array``."""
    path = Path(name).expanduser()
    stem, _, key = path.name.rpartition(":")
    return (path.with_name(stem), key) if stem and not path.exists() else (path, None)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def from_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a library that a plain install leaves out."""
    try:
        return import_module(module)
    except ImportError as error:
        raise ValueError(
            f"{purpose} needs {module.partition('.')[0]}; install this package with its extra, as in "
            f"pip install '.[{extra}]'"
        ) from error


def cache_folder() -> Path:
    """Where downloads and encodings go: ``$XDG_CACHE_HOME/sw-lightning``, or ``~/.cache/sw-lightning``."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sw-lightning"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path beside ``path``, with the same suffix, which takes its place once the block has succeeded."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:8]}-{path.name}")  # two writers must not share one
    try:
        yield partial
        with partial.open("r+b") as written:
            os.fsync(written.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
