"""Every fit is a run. One that was given no folder is made in a temporary one, and then kept in memory."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from sw_lightning._common.paths import FileName
from sw_lightning._runs._files import CHECKPOINT, CONFIG, SUMMARY, Record
from sw_lightning._runs._messages import quiet_lightning
from sw_lightning._runs._run import RunFolder
from sw_lightning.estimators._report import POINTS, Report
from sw_lightning.files import ColumnChoice, FarRows, Points, Schema, as_settings, is_frame
from sw_lightning.modules import Method
from sw_lightning.slicers import Slicer, describe_slicer
from sw_lightning.trained import SavedRun


class StoredEstimator(BaseEstimator):
    recipe: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]
    progress: bool
    module_: Any
    report_: Report | None

    def _choice(self) -> ColumnChoice:
        return ColumnChoice(**{one.name: getattr(self, one.name) for one in fields(ColumnChoice)})

    def _choice_for_new_rows(self, schema: Schema) -> ColumnChoice:
        """Named features are found by their names. Others are chosen as they were for the fit."""
        choice = self._choice()
        return (
            ColumnChoice(encoding=choice.encoding, header=choice.header)
            if schema.columns
            else replace(choice, use_lines=None)
        )

    def _new_rows(self, rows: Any) -> tuple[Tensor, ColumnChoice]:
        schema: Schema = self.module_.schema
        points, far = (
            schema.new_rows(rows, choice := self._choice_for_new_rows(schema)),
            FarRows(schema.ranges, schema.names),
        )
        far.see(points.detach().cpu().float().numpy())
        far.warn()
        return points, choice

    def _as_flags(self) -> dict[str, Any]:
        """The arguments as ``config.yaml`` holds them. Objects of the user's are only named."""
        flags = {name: value for name, value in self.get_params(deep=False).items() if name not in ("progress", "key")}
        if isinstance(slicer := flags.get("slicer"), Slicer):
            own = f"{type(slicer).__module__}:{type(slicer).__name__}", None
            flags["slicer"], flags["slicer_options"] = describe_slicer(slicer) or own
        for name in ("columns", "ignore", "keep"):
            if flags.get(name) is not None:
                flags[name] = list(map(str, [flags[name]] if np.isscalar(flags[name]) else flags[name]))
        flags |= {name: as_settings(flags[name]) or None for name in ("use_lines", "missing", "kinds")}
        return json.loads(
            json.dumps(
                flags,
                default=lambda one: (
                    one.name if isinstance(one, Method) else one.tolist() if hasattr(one, "tolist") else str(one)
                ),
            )
        )

    @contextmanager
    def _running(self, run: RunFolder | None) -> Iterator[RunFolder]:
        """Leaves the caller's random state, threads and logging as they were."""
        threads = torch.get_num_threads()
        try:
            with isolate_rng(include_cuda=torch.cuda.is_initialized()), quiet_lightning(not self.progress):
                if run is not None:
                    yield run
                    return
                with tempfile.TemporaryDirectory() as name, closing(RunFolder(self.recipe, self.outputs, name)) as own:
                    yield own
        finally:
            torch.set_num_threads(threads)

    def _take(self, folder: Path, module: Any) -> None:
        self.module_ = module
        self._record = Record.read(folder) or Record(written=[CONFIG, SUMMARY, CHECKPOINT, *self.outputs])
        own = {*self._record.written} & {CONFIG, SUMMARY, CHECKPOINT, *self.outputs}
        self._files = {name: (folder / name).read_bytes() for name in sorted(own) if (folder / name).is_file()}
        self.summary_ = json.loads(self._files.get(SUMMARY, "{}"))
        self.report_ = Report.read(self.summary_, self._files.get(POINTS))

    def save(self, folder: FileName, overwrite: bool = False) -> None:
        """Write the fit as a run, which ``load`` and the commands ``apply`` and ``export`` take.

        Raises:
            ValueError: If the folder holds a run and ``overwrite`` is not set, or holds a file that is in the way.
        """
        check_is_fitted(self)
        with closing(RunFolder(self.recipe, self.outputs, folder, overwrite)) as run:
            run.record = replace(self._record, written=[], job=None)
            run.check_folder()
            run.begin()
            for name, content in self._files.items():
                with run.writing(name) as partial:
                    partial.write_bytes(content)

    @classmethod
    def load(cls, folder: FileName, preset: Method | None = None) -> Self:
        """Open what ``save`` or the command wrote, in any released format. The model is on the CPU.

        Args:
            folder: The run's folder. A run of version 0.1, or one that did not finish, has None as its ``report_``.
            preset: The ``Method`` that it was trained with, if that is your own. Checkpoints hold no code.
        """
        saved = SavedRun(folder)
        if saved.recipe != cls.recipe:
            raise ValueError(f"{saved.folder} is a run of {saved.recipe}, and {cls.__name__} opens one of {cls.recipe}")
        known = {name: value for name, value in saved.settings.items() if name in cls._get_param_names()}
        estimator = cls(**known | ({} if preset is None else {"preset": preset}))
        estimator._take(saved.folder, saved.model(preset))
        return estimator


def kind_of(rows: Points) -> str:
    return (
        "frame"
        if is_frame(rows)
        else "tensor"
        if isinstance(rows, Tensor)
        else "file"
        if isinstance(rows, str | os.PathLike)
        else "array"
    )
