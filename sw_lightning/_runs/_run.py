"""One run's folder, from choosing it to its summary."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from sw_lightning import __version__
from sw_lightning._common.paths import FileName, split_key
from sw_lightning._runs import _folder as folders
from sw_lightning._runs._cluster import was_requeued
from sw_lightning._runs._files import CHECKPOINT, CONFIG, RECORD, SUMMARY, Record, config_text, read_config
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._outputs import Outputs
from sw_lightning.formats import FORMAT

# Lightning starts the other ranks with the same command line, and they must find the same folder.
_FOLDER_VARIABLE = "SW_LIGHTNING_RUN_FOLDER"


class RunFolder(Outputs):
    """Chooses the folder. Nothing is written or removed before ``begin``, and ``close`` lets other runs in again.

    Args:
        recipe: The command whose run this is.
        outputs: The files that it writes, besides those that all runs do.
        out: The folder. None is a numbered one under ``runs``.
        overwrite: Replace a run that is there.
        resume: Go on with a run that is there. None if this kind of run cannot be resumed.
        job: The cluster job and command, by which a requeued job finds its folder.

    Attributes:
        logger: The value of ``--logger``.
        owns_process: Whether the process is a command's, which may be started again for other ranks and takes signals.
    """

    logger, owns_process = "none", False

    def __init__(
        self,
        recipe: str,
        outputs: Sequence[str],
        out: FileName | None,
        overwrite: bool = False,
        resume: bool | None = None,
        job: list[str] | None = None,
    ) -> None:
        if resume and overwrite:
            raise ValueError("--resume and --overwrite contradict each other; give one")
        self.recipe, self.record, self._started = recipe, Record(job=job), time.perf_counter()
        self._outputs, self._overwrite = (CONFIG, SUMMARY, CHECKPOINT, *outputs), overwrite
        self._can_resume = resume is not None
        self._settled: dict[str, Any] = {}
        self._first_files: dict[str, Callable[[Path], object]] = {}
        self._held: FileLock | None = None
        given = out or (None if is_first_rank() else os.environ.get(_FOLDER_VARIABLE))
        known = [Path(given).expanduser()] if given else folders.numbered_folders(recipe)
        requeued = [folder for folder in known if was_requeued(folder, job)]
        chosen = requeued or (known if given or resume else [])
        self.folder, self._is_new = chosen[-1] if chosen else folders.next_folder(recipe), not chosen
        resume = bool(requeued or resume)
        self.config = read_config(self.folder / CONFIG) if resume else None
        self.resumed = self.config is not None
        if resume and (self.folder / CONFIG).exists() and (self.config is None or self.config.recipe != recipe):
            raise ValueError(f"{self.folder} holds no run of {recipe}; check --out")
        if resume and not self.resumed:
            say(f"There is no run in {self.folder} to resume, so one is started.")

    @property
    def is_logged(self) -> bool:
        return self.logger != "none"

    def settle(self, settings: Mapping[str, Any]) -> None:
        """Take in values for ``config.yaml``."""
        self._settled |= settings

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self._settled)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    def at_begin(self, name: str, write: Callable[[Path], object]) -> None:
        """Have ``begin`` write this file."""
        self._first_files[name] = write

    def close(self) -> None:
        if self._held is not None:
            self._held.release()

    def check_folder(self) -> None:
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
        if owned and not (self.resumed or self._overwrite):
            ways = "--resume to go on with it, " if self._can_resume else ""
            raise ValueError(
                f"{self.folder} already holds a run; give {ways}--overwrite to replace it, or another --out"
            )
        for path in (self.folder / name for name in self._outputs):
            if path.exists() and path not in owned:
                raise ValueError(f"{path} would be overwritten, and no run wrote it; move it, or give another --out")

    def _lock(self) -> None:
        self._held = self._held or folders.locked(self.folder)

    def begin(self) -> None:
        """Call once the inputs have been checked."""
        if not is_first_rank():
            return
        if self._is_new:
            self.folder = folders.make_numbered(self.folder)
        elif self._held is None:  # another run may have made the folder meanwhile
            self.folder.mkdir(parents=True, exist_ok=True)
            self.check_folder()
        self._lock()
        if self.owns_process:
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
        for name, write in self._first_files.items():
            self.claim(name)
            write(self.folder / name)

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
        say(f"Finished in {seconds:g} s." + f" The results are in {self.folder}" * self.owns_process)
