"""A run's folder, from choosing it to its summary. Nothing else writes a run's files."""

import csv
import io
import json
import math
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from filelock import FileLock, Timeout
from PIL import Image
from torch import Tensor

from sw_lightning import __version__
from sw_lightning._common.paths import FileName, replacing, split_key
from sw_lightning._runs._cluster import was_requeued
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning.formats import (
    CHECKPOINT,
    CONFIG,
    DECODER,
    FORMAT,
    RECORD,
    SUMMARY,
    Record,
    StoredRun,
    config_text,
    open_run,
    read_config,
    read_record,
)
from sw_lightning.tables import as_text

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FOLDER_VARIABLE = "SW_LIGHTNING_RUN_FOLDER"
"""Lightning starts the other ranks with the same command line, and they find the first rank's folder here."""

# Loggers and Lightning name these themselves, so they are claimed once they have appeared.
_LOGS = ("tensorboard/events.out.tfevents.*", "[!.]*/hparams.yaml", "csv/metrics.csv", "checkpoints/hpc_ckpt_*.ckpt")
# A finished run waits in this subfolder until the run that overwrites it has finished too.
_REPLACED = ".replaced"
_MODEL_FILES = (CONFIG, SUMMARY, CHECKPOINT, DECODER)


class Run:
    """Chooses the folder. Nothing is written or removed before ``begin``, and ``close`` lets other runs in again.

    Args:
        recipe: The command whose run this is.
        outputs: The files that it writes, besides those that all runs do.
        out: The folder. None is a numbered one under ``runs``.
        overwrite: Replace a run that is there.
        resume: Go on with a run that is there. None if this kind of run cannot be resumed.
        job: The cluster job and command, by which a requeued job finds its folder.

    Attributes:
        settings: What ``config.yaml`` will hold.
        record: What ``run.json`` will hold.
        resumed: The run that this one goes on with, or None.
    """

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
        self.recipe = recipe
        self.settings: dict[str, Any] = {}
        self.record = Record(job=job)
        self.resumed: StoredRun | None = None
        self._outputs = (CONFIG, SUMMARY, CHECKPOINT, *outputs)
        self._overwrite = overwrite
        self._can_resume = resume is not None
        self._started = time.perf_counter()
        self._lock: FileLock | None = None
        self._has_begun = False
        self._foreign_logs: set[str] = set()

        out = out or (None if is_first_rank() else os.environ.get(FOLDER_VARIABLE))
        known = [Path(out).expanduser()] if out else _numbered_folders(recipe)
        requeued = [folder for folder in known if was_requeued(folder, job)]
        self._is_new = not (requeued or (known and (out or resume)))
        if self._is_new:
            self.folder = Path("runs", recipe, str(1 + max((int(path.name) for path in known), default=0)))
        else:
            self.folder = (requeued or known)[-1]
        if (requeued or resume) and (self.folder / CONFIG).exists():
            if (config := read_config(self.folder / CONFIG)) is None or config[0] != recipe:
                raise ValueError(f"{self.folder} holds no run of {recipe}; check --out")
            self.resumed = open_run(self.folder)
        elif resume:
            say(f"There is no run in {self.folder} to resume, so one is started.")

    def close(self) -> None:
        replaced = self.folder / _REPLACED
        if self._has_begun and replaced.exists():
            if (self.folder / SUMMARY).exists():
                shutil.rmtree(replaced)
            elif (self.folder / CHECKPOINT).exists():
                say(f"The run that this one overwrites is kept in {replaced}, until this one has finished.")
            else:  # nothing of this run can be resumed
                _remove(self._earlier_files(), self.folder)
                _move([path for path in replaced.rglob("*") if path.is_file()], replaced, self.folder)
                shutil.rmtree(replaced)
        self._has_begun = False
        if self._lock is not None:
            self._lock.release()

    def check_folder(self) -> None:
        """Raise unless this run may write there, and keep other runs out from then on."""
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"{nearest} is not a folder that can be written to; give another --out")
        if self._is_new or not self.folder.exists():
            return
        self._take_lock()
        earlier = self._earlier_files()
        resolved = set(map(Path.resolve, earlier))
        for value in self.settings.values():
            for name in value if isinstance(value, list) else [value]:
                if isinstance(name, str) and name and split_key(name)[0].resolve() in resolved:
                    raise ValueError(f"the input {name} would be overwritten by this run; choose another --out")
        if earlier and not (self.resumed or self._overwrite):
            ways = "--resume to go on with it, " if self._can_resume else ""
            raise ValueError(
                f"{self.folder} already holds a run; give {ways}--overwrite to replace it, or another --out"
            )
        for path in (self.folder / name for name in self._outputs):
            if path.exists() and path not in earlier:
                raise ValueError(f"{path} would be overwritten, and no run wrote it; move it, or give another --out")

    def _take_lock(self) -> None:
        """The system lets go of it when the process ends, however it ends."""
        self._lock = self._lock or FileLock(self.folder / ".lock", timeout=0)
        try:
            if not self._lock.is_locked:
                self._lock.acquire()
        except Timeout as error:
            raise ValueError(f"another run is writing to {self.folder}; wait for it, or give another --out") from error

    def _earlier_files(self) -> list[Path]:
        if (record := read_record(self.folder)) is None:
            return []
        paths = [self.folder / name for name in (*record.written, RECORD)]
        return [
            path for path in paths if path.is_file() and path.parent.resolve().is_relative_to(self.folder.resolve())
        ]

    def begin(self) -> None:
        """Call once the inputs have been checked."""
        if not is_first_rank():
            return
        if self._is_new:
            self.folder = _make_numbered(self.folder)
        elif self._lock is None:  # another run may have made the folder meanwhile
            self.folder.mkdir(parents=True, exist_ok=True)
            self.check_folder()
        self._take_lock()
        earlier = [path for path in self._earlier_files() if path.name != RECORD]
        if self.resumed:
            self.record.written = list(dict.fromkeys(path.relative_to(self.folder).as_posix() for path in earlier))
        elif self.folder / SUMMARY in earlier and not (self.folder / _REPLACED).exists():
            _move(self._earlier_files(), self.folder, self.folder / _REPLACED)
        else:
            _remove(earlier, self.folder)
        self._has_begun = True
        self._foreign_logs = self._logs() - set(self.record.written)
        self._save_record()
        self.save_text(CONFIG, config_text(self.recipe, self.settings))

    def _logs(self) -> set[str]:
        return {path.relative_to(self.folder).as_posix() for pattern in _LOGS for path in self.folder.glob(pattern)}

    def claim_logs(self) -> None:
        if is_first_rank() and (new := self._logs() - self._foreign_logs - set(self.record.written)):
            self.record.written += sorted(new)
            self._save_record()

    @contextmanager
    def all_at_once(self) -> Iterator[None]:
        """In place of ``begin``. What the block saves replaces an earlier run only once all of it has been written."""
        folder = self.folder
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=nearest) as name:
            self.folder = Path(name)
            try:
                yield
            finally:
                self.folder = folder
            written = self.record.written
            self.record.written = []
            self.begin()
            self.claim(*written)
            for file in written:
                (self.folder / file).parent.mkdir(exist_ok=True)
                Path(name, file).replace(self.folder / file)

    def finish(self, data: str, results: Mapping[str, Any], report: str | None = None) -> None:
        """Write the summary, and report. With no ``report``, each figure is shown beside its start."""
        summary = summary_of(self.recipe, data, results, self.record.columns, self._started, self.settings)
        self.claim_logs()
        self.save_json(SUMMARY, summary)
        if report is None:
            changed = [name for name in results if f"{name}_start" in results]
            report = "\n".join(
                f"{name.upper():>5}: {results[f'{name}_start']:.4g} -> {results[name]:.4g}" for name in changed
            )
        say(f"\nData: {data}\n{report}".rstrip())
        say(f"Finished in {summary['seconds']:g} s. The results are in {self.folder}")

    def _save_record(self) -> None:
        own = (*_MODEL_FILES, *self._logs())
        self.record.data = [name for name in self.record.written if name not in own or "tfevents" in name]
        with replacing(self.folder / RECORD) as partial:
            partial.write_text(json.dumps(asdict(self.record), indent=2) + "\n", encoding="utf-8")

    def claim(self, *names: str) -> None:
        """Note files as the run's own before they are written, so that even a killed run can be overwritten."""
        new = [name for name in names if name not in self.record.written]
        for name in new:
            if (self.folder / name).exists():
                raise ValueError(
                    f"{self.folder / name} is in the way, and no run wrote it; move it, or give another --out"
                )
        if new:
            self.record.written += new
            self._save_record()

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        self.claim(name)
        with replacing(self.folder / name) as partial:
            yield partial

    def save_text(self, name: str, text: str) -> None:
        with self.writing(name) as partial:
            partial.write_text(text, encoding="utf-8")

    def save_json(self, name: str, content: Mapping[str, object]) -> None:
        self.save_text(name, json.dumps(_finite(content), indent=2, ensure_ascii=False) + "\n")

    def save_array(self, name: str, values: Tensor | np.ndarray) -> None:
        with self.writing(name) as partial:
            np.save(partial, values.numpy(force=True) if isinstance(values, Tensor) else values)

    def save_arrays(self, name: str, **arrays: Any) -> None:
        with self.writing(name) as partial:
            np.savez(partial, **arrays)

    def save_figure(self, name: str, figure: "Figure") -> None:
        with self.writing(name) as partial:
            figure.savefig(partial, dpi=110)

    def save_image(self, name: str, image: Image.Image | Tensor, **settings: Any) -> None:
        with self.writing(name) as partial:
            (Image.fromarray(image.numpy()) if isinstance(image, Tensor) else image).save(partial, **settings)

    def save_table(self, name: str, rows: Iterable[Iterable[object]]) -> None:
        with self.writing(name) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([as_text(cell) for cell in row] for row in rows)

    def save_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        torch.save(checkpoint, contents := io.BytesIO())  # torch would hide a full disk behind an error of its own
        with self.writing(CHECKPOINT) as partial:
            partial.write_bytes(contents.getbuffer())
            # A summary marks a finished run, and describes the checkpoint that is being replaced.
            (self.folder / SUMMARY).unlink(missing_ok=True)
        self.claim_logs()


def _move(paths: Sequence[Path], origin: Path, folder: Path) -> None:
    for path in dict.fromkeys(paths):
        (moved := folder / path.relative_to(origin)).parent.mkdir(parents=True, exist_ok=True)
        path.replace(moved)
    _remove(paths, origin)


def _remove(paths: Sequence[Path], folder: Path) -> None:
    for path in paths:
        path.unlink(missing_ok=True)
    for subfolder in {path.parent for path in paths} - {folder}:
        with suppress(OSError):  # it still holds files of the user's
            subfolder.rmdir()


def summary_of(
    recipe: str,
    data: str,
    results: Mapping[str, Any],
    columns: list[str] | None,
    started: float,
    settings: dict[str, Any],
) -> dict[str, Any]:
    """What ``summary.json`` holds, for work that began at that ``time.perf_counter``."""
    seconds = round(time.perf_counter() - started, 1)
    head = {"format": FORMAT, "version": __version__, "recipe": recipe, "data": data}
    return _finite({**head, **results, "columns": columns, "seconds": seconds, "settings": settings})


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _numbered_folders(recipe: str) -> list[Path]:
    """The recipe's runs under ``runs``, oldest first."""
    return sorted(
        (path for path in Path("runs", recipe).glob("*") if path.name.isdecimal()), key=lambda path: int(path.name)
    )


def _make_numbered(first: Path) -> Path:
    """Making a folder either succeeds or finds it taken, so two runs that start at once get different ones."""
    for number in count(int(first.name)):
        with suppress(FileExistsError):
            (folder := first.with_name(str(number))).mkdir(parents=True)
            return folder
    raise AssertionError
