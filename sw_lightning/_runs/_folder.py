"""A run's folder: choosing it, keeping other writers out, and knowing which of its files are a run's."""

import hashlib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from sw_lightning._common.paths import split_key
from sw_lightning._runs._files import CHECKPOINT, CONFIG, RECORD, SUMMARY, Record, read_config
from sw_lightning.files import is_picture

LOGS = {"tensorboard": ("events.out.tfevents.*", "hparams.yaml"), "csv": ("metrics.csv", "hparams.yaml")}
"""What each logger writes, in the subfolder of its name."""

_LOCK = ".lock"
_LATENT_FILES = ("latents.npy", "gender.npy", "age.npy")


def numbered_folders(recipe: str) -> list[Path]:
    """The recipe's runs under ``runs``, oldest first."""
    return sorted(
        (path for path in Path("runs", recipe).glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )


def next_folder(recipe: str) -> Path:
    return Path("runs", recipe, str(1 + max((int(path.name) for path in numbered_folders(recipe)), default=0)))


def make_numbered(first: Path) -> Path:
    """Making a folder either succeeds or finds it taken, so two runs that start at once get different ones."""
    for number in count(int(first.name)):
        with suppress(FileExistsError):
            (folder := first.with_name(str(number))).mkdir(parents=True)
            return folder
    raise AssertionError


def check_writable(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise ValueError(f"{nearest} is not a folder that can be written to; give another --out")


def locked(folder: Path) -> FileLock:
    """The system lets go of the lock when the process ends, however it ends."""
    lock = FileLock(folder / _LOCK, timeout=0)
    try:
        lock.acquire()
    except Timeout as error:
        raise ValueError(f"another run is writing to {folder}; wait for it, or give another --out") from error
    return lock


def files_of_run(folder: Path, outputs: Sequence[str]) -> list[Path]:
    """The files in ``folder`` that a run wrote. Format 1 kept no list, so there they are the recipe's ``outputs``."""
    if (record := Record.read(folder)) is not None:
        names = [*record.written, RECORD]
    elif read_config(folder / CONFIG) is not None:
        names = [CONFIG, SUMMARY, CHECKPOINT, *outputs]
        with suppress(OSError, ValueError):
            names += json.loads((folder / SUMMARY).read_text(encoding="utf-8")).get("class_files", {}).values()
    else:
        return []
    logs = [path for kind, patterns in LOGS.items() for pattern in patterns for path in (folder / kind).glob(pattern)]
    found = [*(folder / name for name in names), *logs, *folder.glob("checkpoints/hpc_ckpt_*.ckpt")]
    return [path for path in found if path.is_file() and path.parent.resolve().is_relative_to(folder.resolve())]


def fingerprint(given: str, run_folder: Path) -> str | None:
    """A digest of a file, or of the data files in a folder. None for a data set's name."""
    if not (path := split_key(given)[0]).exists():
        return None
    if path.is_file():
        files = [path]
    elif (path / _LATENT_FILES[0]).exists():
        files = [path / name for name in _LATENT_FILES if (path / name).exists()]
    else:
        files = [file for file in sorted(path.rglob("*")) if is_picture(file) or "ubyte" in file.name]
        files = [file for file in files if file.is_file() and not file.resolve().is_relative_to(run_folder.resolve())]
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as opened:
            digest.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(opened, "sha256").digest())
    return digest.hexdigest()
