"""From a command line to a recipe's flags and its ``Run``."""

import hashlib
import os
import sys
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

from sw_lightning._common.checks import check_count
from sw_lightning._common.paths import split_key
from sw_lightning._runs._cluster import job_of, requeue_on_signal
from sw_lightning._runs._messages import is_first_rank
from sw_lightning._runs._run import Run
from sw_lightning.files import ColumnChoice, is_picture
from sw_lightning.formats import StoredRun
from sw_lightning.recipes._console import at_exit
from sw_lightning.recipes._flags import Flags, RunFlags, TrainingFlags, flag_names
from sw_lightning.recipes._parsing import parse

AnyRunFlags = TypeVar("AnyRunFlags", bound=RunFlags)

_NOT_SETTINGS = ("out", "overwrite", "resume")
_FREE_ON_RESUME = ("steps", "devices", "num_nodes", "accelerator", "download", "mirror", "logger")
_INPUTS = ("source", "target", "data", "images", "source_weights", "target_weights")
_LATENT_FILES = ("latents.npy", "gender.npy", "age.npy")


def settings_of(flags: Flags) -> dict[str, Any]:
    """What ``config.yaml`` holds."""
    values = {name: getattr(flags, name) for name in flag_names(type(flags)) if name not in _NOT_SETTINGS}
    return {name: list(value) if isinstance(value, tuple) else value for name, value in values.items()}


def start(
    kind: type[AnyRunFlags],
    arguments: Sequence[str] | None,
    outputs: Sequence[str],
    may_change: Sequence[str] = (),
    fixed: Sequence[str] = (),
) -> tuple[AnyRunFlags, Run]:
    """Parse the flags and check the folder. Nothing is written or removed before the run's ``begin``.

    Args:
        kind: The recipe's flags.
        arguments: The command line. None reads the process's.
        outputs: The files that the recipe writes, besides those that all recipes do.
        may_change: Further settings that may differ when the run is resumed.
        fixed: Settings that may not, though they may in other recipes.
    """
    flags = parse(kind, arguments)
    if isinstance(flags, TrainingFlags):
        job = job_of(sys.argv[1:] if arguments is None else arguments)
        run = Run(kind.recipe, outputs, flags.out, flags.overwrite, flags.resume, job)
        at_exit(requeue_on_signal())
    else:
        run = Run(kind.recipe, outputs, flags.out, flags.overwrite)
    at_exit(run.close)
    if run.resumed:
        flags = parse(kind, arguments, run.resumed.settings)
        _check_unchanged(flags, run.resumed, {*_FREE_ON_RESUME, *may_change} - set(fixed))
    run.settings = settings_of(flags)
    check_count("--seed", run.settings["seed"], 0)
    if is_first_rank():
        run.check_folder()
        if isinstance(flags, TrainingFlags):
            _check_inputs(run)
    return flags, run


def _check_unchanged(flags: Flags, earlier: StoredRun, free: Collection[str]) -> None:
    if earlier.record.kind is not None:
        raise ValueError(
            f"the run in {earlier.folder} was fitted in Python, so its rows are not known here; fit it again there"
        )
    defaults = settings_of(type(flags)())
    # A run that stored no choice of columns may need one to read them as it did.
    unstored = {setting.name for setting in fields(ColumnChoice)} - set(earlier.settings)
    for name, value in settings_of(flags).items():
        saved = earlier.settings.get(name, defaults[name])
        # A config file may leave a size to the preset, or the preset to the recipe. The run has filled those in.
        if value == defaults[name] and value in (None, "auto") and name != "lr":
            setattr(flags, name, saved)
        elif value != saved and name not in free and name not in unstored:
            raise ValueError(
                f"the run in {earlier.folder} has --{name.replace('_', '-')} {saved}, and cannot go on with {value}; "
                "leave that flag out, or start a new run"
            )


def _check_inputs(run: Run) -> None:
    for name in _INPUTS:
        if not run.settings.get(name) or (digest := _fingerprint(run.settings[name], run.folder)) is None:
            continue
        run.record.inputs[name] = digest
        if run.resumed and run.resumed.record.inputs.get(name, digest) != digest:
            raise ValueError(
                f"{run.settings[name]} has changed since the run in {run.folder} began; restore it, or start a new run"
            )


def _fingerprint(given: str, run_folder: Path) -> str | None:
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
