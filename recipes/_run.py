"""One run of a recipe, from its flags to its summary."""

import os
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from sw_lightning import __version__
from sw_lightning._checks import check_count
from sw_lightning._migration import FORMAT
from sw_lightning._paths import split_key
from sw_lightning._run_files import CHECKPOINT, CONFIG, RECORD, SUMMARY, Record, config_text, read_config
from sw_lightning.files import check_read_as_in_format_1
from sw_lightning.recipes import _folder as folders
from sw_lightning.recipes import _settings as settings
from sw_lightning.recipes._cluster import job_of, was_requeued
from sw_lightning.recipes._console import at_exit, is_first_rank, say
from sw_lightning.recipes._options import COLUMN_FLAGS, Options, column_choice
from sw_lightning.recipes._outputs import Outputs

_FREE_ON_RESUME = ("steps", "devices", "num_nodes", "accelerator", "download", "mirror", "logger")
_INPUTS = ("source", "target", "data", "images", "source_weights", "target_weights")
# Lightning starts the other ranks with the same command line, and they must find the same folder.
_FOLDER_VARIABLE = "SW_LIGHTNING_RUN_FOLDER"


class Run(Outputs):
    """Parses the flags and checks the folder. Nothing is written or removed before ``begin``.

    Args:
        parser: The recipe's flags.
        arguments: The command line. None reads the process's.
        outputs: The files that the recipe writes, besides those that all recipes do.
        may_change: Further settings that may differ when the run is resumed.
        fixed: Settings that may not, though they may in other recipes.
    """

    def __init__(
        self,
        parser: ArgumentParser,
        arguments: Sequence[str] | None,
        outputs: Sequence[str],
        may_change: Sequence[str] = (),
        fixed: Sequence[str] = (),
    ) -> None:
        arguments = sys.argv[1:] if arguments is None else arguments
        self.options: Options = settings.parse(parser, arguments)
        self.recipe, self._started = parser.prog.split()[-1], time.perf_counter()
        self._outputs, self._has_lock = (CONFIG, SUMMARY, CHECKPOINT, *outputs), False
        self.record = Record(job=job_of(arguments) if "resume" in self.options else None)
        resume = self._choose_folder()
        config = read_config(self.folder / CONFIG) if resume else None
        self.resumed = config is not None
        if resume and (self.folder / CONFIG).exists() and (config is None or config.recipe != self.recipe):
            raise ValueError(f"{self.folder} holds no run of {self.recipe}; check --out")
        if config is not None:
            self._earlier = Record.read(self.folder)
            free = {*_FREE_ON_RESUME, *may_change, *(COLUMN_FLAGS if self._earlier is None else ())} - set(fixed)
            self.options = settings.resumed(parser, arguments, config, free, self.folder)
        elif resume:
            say(f"There is no run in {self.folder} to resume, so one is started.")
        check_count("--seed", self.options.seed, 0)
        if is_first_rank():
            self._check_folder()
            self._check_inputs()

    def _choose_folder(self) -> bool:
        """Returns whether a run that is there is to be resumed."""
        options = self.options
        if options.get("resume") and options.overwrite:
            raise ValueError("--resume and --overwrite contradict each other; give one")
        given = options.out or (None if is_first_rank() else os.environ.get(_FOLDER_VARIABLE))
        known = [Path(given).expanduser()] if given else folders.numbered_folders(self.recipe)
        requeued = [folder for folder in known if was_requeued(folder, self.record.job)]
        chosen = requeued or (known if given or options.get("resume") else [])
        self.folder, self._is_new = chosen[-1] if chosen else folders.next_folder(self.recipe), not chosen
        return bool(requeued or options.get("resume"))

    def _check_folder(self) -> None:
        folders.check_writable(self.folder)
        if self._is_new or not self.folder.exists():
            return
        self._lock()
        owned = folders.files_of_run(self.folder, self._outputs)
        for given in (
            one for value in self.settings.values() for one in (value if isinstance(value, list) else [value])
        ):
            if isinstance(given, str) and given and split_key(given)[0].resolve() in map(Path.resolve, owned):
                raise ValueError(f"the input {given} would be overwritten by this run; choose another --out")
        if owned and not (self.resumed or self.options.overwrite):
            ways = "--resume to go on with it, " if "resume" in self.options else ""
            raise ValueError(
                f"{self.folder} already holds a run; give {ways}--overwrite to replace it, or another --out"
            )
        for path in (self.folder / name for name in self._outputs):
            if path.exists() and path not in owned:
                raise ValueError(f"{path} would be overwritten, and no run wrote it; move it, or give another --out")

    def _lock(self) -> None:
        if not self._has_lock:
            at_exit(folders.locked(self.folder).release)
            self._has_lock = True

    def _check_inputs(self) -> None:
        given = {name: self.options[name] for name in _INPUTS if self.options.get(name) and "resume" in self.options}
        digests = {name: folders.fingerprint(value, self.folder) for name, value in given.items()}
        self.record.inputs = {name: digest for name, digest in digests.items() if digest is not None}
        if not self.resumed:
            return
        if self._earlier is None:
            if self.recipe in ("translate", "generate", "flow", "sweep"):
                files = [given[name] for name in ("source", "target") if name in given]
                check_read_as_in_format_1(files, column_choice(self.options))
            return
        for name, digest in self.record.inputs.items():
            if self._earlier.inputs.get(name, digest) != digest:
                raise ValueError(
                    f"{given[name]} has changed since the run in {self.folder} began; restore it, or start a new run"
                )

    @property
    def settings(self) -> dict[str, Any]:
        return settings.settings_of(self.options)

    def begin(self) -> None:
        """Call once the inputs have been checked."""
        if not is_first_rank():
            return
        if self._is_new:
            self.folder = folders.make_numbered(self.folder)
        elif not self._has_lock:  # another run may have made the folder meanwhile
            self.folder.mkdir(parents=True, exist_ok=True)
            self._check_folder()
        self._lock()
        os.environ[_FOLDER_VARIABLE] = str(self.folder)
        owned = [path for path in folders.files_of_run(self.folder, self._outputs) if path.name != RECORD]
        if self.resumed:
            self.record.written = [path.relative_to(self.folder).as_posix() for path in owned]
        else:
            for path in owned:
                path.unlink(missing_ok=True)
            for subfolder in {path.parent for path in owned} - {self.folder}:
                with suppress(OSError):  # it still holds files of the user's
                    subfolder.rmdir()
        self.record.save(self.folder)
        self.save_text(CONFIG, config_text(self.recipe, self.settings))

    def finish(self, data: str, results: Mapping[str, Any], report: str | None = None) -> None:
        """Write the summary, and report. With no ``report``, each figure is shown beside its start."""
        seconds = round(time.perf_counter() - self._started, 1)
        summary = {"format": FORMAT, "version": __version__, "recipe": self.recipe, "data": data, **results}
        self.save_json(
            SUMMARY, summary | {"columns": self.record.columns, "seconds": seconds, "settings": self.settings}
        )
        changes = [
            f"{name.upper():>5}: {results[f'{name}_start']:.4g} -> {results[name]:.4g}"
            for name in results
            if f"{name}_start" in results and report is None
        ]
        say("\n".join(["", f"Data: {data}", *(changes if report is None else [report])]))
        say(f"Finished in {seconds:g} s. The results are in {self.folder}")
