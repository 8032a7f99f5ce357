"""One run of a recipe, from its flags to its summary."""

import sys
from collections.abc import Sequence
from typing import Any

from jsonargparse import ArgumentParser

from sw_lightning._common.checks import check_count
from sw_lightning._runs import _folder as folders
from sw_lightning._runs._cluster import job_of, requeue_on_signal
from sw_lightning._runs._files import Record
from sw_lightning._runs._messages import is_first_rank
from sw_lightning._runs._options import Options
from sw_lightning._runs._run import RunFolder
from sw_lightning.files import check_read_as_in_format_1
from sw_lightning.recipes import _settings as settings
from sw_lightning.recipes._console import at_exit
from sw_lightning.recipes._options import COLUMN_FLAGS, column_choice

_FREE_ON_RESUME = ("steps", "devices", "num_nodes", "accelerator", "download", "mirror", "logger")
_INPUTS = ("source", "target", "data", "images", "source_weights", "target_weights")


class Run(RunFolder):
    """Parses the flags and checks the folder. Nothing is written or removed before ``begin``.

    Args:
        parser: The recipe's flags.
        arguments: The command line. None reads the process's.
        outputs: The files that the recipe writes, besides those that all recipes do.
        may_change: Further settings that may differ when the run is resumed.
        fixed: Settings that may not, though they may in other recipes.
    """

    owns_process = True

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
        out, overwrite, resume = (self.options.get(name) for name in ("out", "overwrite", "resume"))
        job = None if resume is None else job_of(arguments)
        super().__init__(parser.prog.split()[-1], outputs, out, overwrite, resume, job)
        at_exit(self.close)
        if resume is not None:
            at_exit(requeue_on_signal())
        if self.config is not None:
            self._earlier = Record.read(self.folder)
            free = {*_FREE_ON_RESUME, *may_change, *(COLUMN_FLAGS if self._earlier is None else ())} - set(fixed)
            self.options = settings.resumed(parser, arguments, self.config, free, self.folder)
        self.logger = self.options.get("logger", "none")
        check_count("--seed", self.options.seed, 0)
        if is_first_rank():
            self.check_folder()
            self._check_inputs()

    def _check_inputs(self) -> None:
        given = {name: self.options[name] for name in _INPUTS if self.options.get(name) and "resume" in self.options}
        digests = {name: folders.fingerprint(value, self.folder) for name, value in given.items()}
        self.record.inputs = {name: digest for name, digest in digests.items() if digest is not None}
        if not self.resumed:
            return
        if self._earlier is not None and self._earlier.kind is not None:
            raise ValueError(
                f"the run in {self.folder} was fitted in Python, so its rows are not known here; fit it again there"
            )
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
        return settings.settings_of(self.options) | super().settings
