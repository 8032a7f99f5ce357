"""A run's folder: choosing it, protecting it, resuming it, and writing to it."""

import csv
import json
import math
import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from jsonargparse import ArgumentParser
from PIL import Image
from torch import Tensor

from sw_lightning import __version__
from sw_lightning._atomic import replacing
from sw_lightning._checks import check_count
from sw_lightning.datamodules._arrays import split_key
from sw_lightning.recipes._console import is_first_rank, say
from sw_lightning.recipes._options import Options

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FORMAT = 1
_CONFIG, _SUMMARY = "config.yaml", "summary.json"
CHECKPOINT, TENSORBOARD = "checkpoints/last.ckpt", "tensorboard"
_NOT_SETTINGS = ("config", "out", "overwrite", "resume")
_FREE_ON_RESUME = ("steps", "devices", "num_nodes", "accelerator", "download", "mirror")


class Run:
    """Parses the flags and checks the folder. Nothing is written or removed before ``begin``.

    Args:
        parser: The recipe's flags.
        arguments: The command line. None reads the process's.
        outputs: The files and folders that the recipe writes, besides those that all recipes do.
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
        self.options: Options = parser.parse_args(arguments)
        for name, value in self.settings.items():
            if value is None and parser.get_default(name) is not None:
                raise ValueError(f"the setting {name} is empty; give it a value, or leave it out")
        self.recipe = parser.prog.split()[-1]
        self._outputs = (_CONFIG, _SUMMARY, CHECKPOINT, TENSORBOARD, *outputs)
        self._started = time.perf_counter()
        resume = self.options.get("resume", False)
        if resume and self.options.overwrite:
            raise ValueError("--resume and --overwrite contradict each other; give one")
        self.folder = Path(self.options.out).expanduser() if self.options.out else self._numbered_folder(resume)
        self.resumed = resume and (self.folder / _CONFIG).exists()
        if self.resumed:
            self._take_saved_settings(parser, arguments, {*_FREE_ON_RESUME, *may_change} - set(fixed))
        elif resume:
            say(f"There is no run in {self.folder} to resume, so one is started.")
        check_count("--seed", self.options.seed, 0)
        if is_first_rank():
            self._check_folder()

    def _numbered_folder(self, latest: bool) -> Path:
        parent = Path("runs", self.recipe)
        last = max((int(path.name) for path in parent.glob("*") if path.name.isdecimal()), default=0)
        return parent / str(max(last, 1) if latest else last + 1)

    def _take_saved_settings(self, parser: ArgumentParser, arguments: Sequence[str] | None, free: set[str]) -> None:
        text = (self.folder / _CONFIG).read_text(encoding="utf-8")
        if not text.startswith(f"# sw-lightning {self.recipe},"):
            raise ValueError(f"{self.folder} holds no run of {self.recipe}; check --out")
        saved = parser.parse_string(text)
        self.options = parser.parse_args(arguments, namespace=saved.clone())
        for name, value in self.settings.items():
            if name not in free and value != saved[name]:
                raise ValueError(
                    f"the run in {self.folder} has --{name.replace('_', '-')} {saved[name]}, and cannot go on with "
                    f"{value}; leave that flag out, or start a new run"
                )

    def _check_folder(self) -> None:
        nearest = next(path for path in (self.folder, *self.folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise ValueError(f"{nearest} is not a folder that can be written to; give another --out")
        taken = [self.folder / name for name in self._outputs if (self.folder / name).exists()]
        for value in self.settings.values():
            for given in value if isinstance(value, list) else [value]:
                path = split_key(given)[0].resolve() if isinstance(given, str) and given else None
                if path is not None and any(path.is_relative_to(output.resolve()) for output in taken):
                    raise ValueError(f"the input {given} would be overwritten by this run; choose another --out")
        if taken and not (self.resumed or self.options.overwrite):
            ways = "--resume to go on with it, " if "resume" in self.options else ""
            raise ValueError(
                f"{self.folder} already holds a run ({taken[0].name}); give {ways}--overwrite to replace it, "
                "or another --out"
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.as_dict().items() if name not in _NOT_SETTINGS}

    def begin(self) -> None:
        """Call once the inputs have been checked."""
        if not is_first_rank():
            return
        if self.options.overwrite:
            for path in (self.folder / name for name in self._outputs):
                shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        header = f"# sw-lightning {self.recipe}, config format {_FORMAT}\n"
        self.save_text(_CONFIG, header + yaml.safe_dump(self.settings, sort_keys=False, allow_unicode=True))

    def save_text(self, name: str, text: str) -> None:
        with replacing(self.folder / name) as partial:
            partial.write_text(text, encoding="utf-8")

    def save_array(self, name: str, values: Tensor | np.ndarray) -> None:
        with replacing(self.folder / name) as partial:
            np.save(partial, values.numpy(force=True) if isinstance(values, Tensor) else values)

    def save_arrays(self, name: str, **arrays: Any) -> None:
        with replacing(self.folder / name) as partial:
            np.savez(partial, **arrays)

    def save_figure(self, name: str, figure: "Figure") -> None:
        with replacing(self.folder / name) as partial:
            figure.savefig(partial, dpi=110)

    def save_image(self, name: str, image: Image.Image | Tensor, **settings: Any) -> None:
        with replacing(self.folder / name) as partial:
            (Image.fromarray(image.numpy()) if isinstance(image, Tensor) else image).save(partial, **settings)

    def save_table(self, name: str, rows: Iterable[Iterable[Any]]) -> None:
        with replacing(self.folder / name) as partial, partial.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([_as_text(cell) for cell in row] for row in rows)

    def finish(self, data: str, results: Mapping[str, Any]) -> None:
        """Write the summary, and report."""
        seconds = round(time.perf_counter() - self._started, 1)
        summary = {"format": _FORMAT, "version": __version__, "recipe": self.recipe, "data": data, **results}
        summary |= {"seconds": seconds, "settings": self.settings}
        self.save_text(_SUMMARY, json.dumps(_finite(summary), indent=2, ensure_ascii=False) + "\n")
        say(f"\nData: {data}")
        for name in results:
            if f"{name}_start" in results:
                floor = f" (floor {results[f'{name}_floor']:.4g})" if f"{name}_floor" in results else ""
                say(f"{name.upper():>5}: {results[f'{name}_start']:.4g} -> {results[name]:.4g}{floor}")
        say(f"Finished in {seconds:g} s. The results are in {self.folder}")


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
