"""What all estimators share: a fit that leaves no trace, and saving it as a run."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy
from dataclasses import fields, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from lightning.pytorch.utilities.seed import isolate_rng
from sklearn import get_config
from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from sw_lightning._common.cores import sharing_cores
from sw_lightning._common.names import is_frame
from sw_lightning._common.paths import FileName
from sw_lightning._common.settings import ColumnChoice, as_settings, converted
from sw_lightning._runs._messages import quiet_lightning
from sw_lightning._runs._run import Run
from sw_lightning.files import Points, is_file
from sw_lightning.formats import SUMMARY, open_run
from sw_lightning.modules import Method
from sw_lightning.reports import POINTS, Report
from sw_lightning.slicers import Slicer, describe_slicer
from sw_lightning.tables import Encoded, FarRows, Schema
from sw_lightning.trained import model_of, module_of, schema_of


class Estimator(BaseEstimator):
    recipe: ClassVar[str]
    outputs: ClassVar[tuple[str, ...]]
    picture: ClassVar[str]
    progress: bool
    module_: Any
    report_: Report | None
    summary_: dict[str, Any]
    _fitted_to: str
    _saves = True

    @property
    def schema_(self) -> Schema:
        """The columns that it was fitted to."""
        return schema_of(getattr(self.module_, "map", self.module_))

    def flags(self) -> dict[str, Any]:
        """The arguments as ``config.yaml`` holds them. Objects of the user's are only named."""
        flags = {setting.name: getattr(self, setting.name) for setting in fields(self) if setting.metadata}
        if isinstance(slicer := flags.get("slicer"), Slicer):
            by_path = f"{type(slicer).__module__}:{type(slicer).__name__}"
            flags["slicer"], flags["slicer_options"] = describe_slicer(slicer) or (by_path, None)
        if isinstance(flags.get("preset"), Method):
            flags["preset"] = flags["preset"].name
        for name in {"columns", "ignore", "keep", "use_lines", "missing", "kinds"} & set(flags):
            values = flags[name].tolist() if hasattr(flags[name], "tolist") else flags[name]
            flags[name] = as_settings(values) or None
        return json.loads(json.dumps(flags, default=lambda value: getattr(value, "tolist", value.__str__)()))

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """The caller's random state, threads, logging, default type and gradient mode stay as they were."""
        with ExitStack() as stack:
            stack.enter_context(sharing_cores())
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
            stack.enter_context(isolate_rng(include_cuda=torch.cuda.is_initialized()))
            with quiet_lightning(not self.progress), torch.inference_mode(False):
                yield

    def _after_fit(self) -> None:
        """Called after ``fit`` and ``load``, to set what follows from the module."""

    def save(self, folder: FileName, overwrite: bool = False) -> None:
        """Write the fit as a run, which ``load`` and the commands ``apply`` and ``export`` take.

        After a fit that a launcher shared among processes, only the first writes.

        Raises:
            ValueError: If the folder holds a run and ``overwrite`` is not set, or holds a file that is in the way.
        """
        check_is_fitted(self)
        if not self._saves:
            return
        with closing(Run(self.recipe, self.outputs, folder, overwrite)) as run:
            run.record.kind = self._fitted_to
            run.check_folder()
            self.write(run)

    def write(self, run: Run) -> None:
        run.settings = self.summary_.get("settings") or self.flags()
        run.record.columns = self.schema_.columns
        with run.all_at_once():
            run.save_checkpoint(self.module_.as_checkpoint())
            self.save_report(run)
            run.save_json(SUMMARY, self.summary_)

    def __getstate__(self) -> dict[str, Any]:
        """A pickle is for sharing the model, so it holds no GPU tensors, nor the rows of the report's picture."""
        state = dict(super().__getstate__())
        if "module_" in state and not all(value.is_cpu for value in self.module_.buffers()):
            state["module_"] = deepcopy(self.module_).cpu()
        if state.get("report_") is not None:
            state["report_"] = replace(state["report_"], points={})
        return state

    def save_report(self, run: Run) -> None:
        if self.report_ is not None and self.report_.points:
            run.save_arrays(POINTS, **self.report_.points)
            run.save_figure(self.picture, self.report_.plot())

    @classmethod
    def load(cls, folder: FileName, preset: Method | None = None) -> Self:
        """Open what ``save`` or the command wrote, in any released format. The model is on the CPU.

        Args:
            folder: The run's folder. A run of version 0.1 has None as its ``report_``.
            preset: The ``Method`` that it was trained with, if that is your own. Checkpoints hold no code.
        """
        run = open_run(folder)
        if run.recipe != cls.recipe:
            raise ValueError(f"{run.folder} is a run of {run.recipe}, and {cls.__name__} opens one of {cls.recipe}")
        settings = {name: value for name, value in run.settings.items() if name in cls._get_param_names()}
        if preset is not None:
            settings["preset"] = preset
        estimator = cls(**settings)
        estimator.module_ = (model_of if run.recipe == "harmonize" else module_of)(run, preset)
        estimator.summary_ = run.summary
        points = dict(np.load(run.folder / POINTS)) if (run.folder / POINTS).exists() else None
        estimator.report_ = Report.read(run.summary, points)
        estimator._fitted_to = run.record.kind or "file"
        estimator._after_fit()
        return estimator


class Transformer(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """What scikit-learn expects a transformer to know of its input, and the reading of new rows."""

    def _after_fit(self) -> None:
        self._note_columns(self.schema_.columns)

    def _note_columns(self, names: Any) -> None:
        self.__dict__.pop("feature_names_in_", None)
        self.n_features_in_ = self.module_.dim if names is None else len(names)
        if names is not None and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)

    def _in_fitted_order(self, rows: Any) -> Any:
        """``set_output`` labels columns by their position, so under it they must come in the fitted order."""
        output = getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
        names = list(getattr(self, "feature_names_in_", []))
        if output != "default" and is_frame(rows) and names and {*names} <= {*rows}:
            return rows[names]
        return rows

    def _encoded(self, rows: Any) -> Encoded:
        """Named features are found by their names. Others are chosen as they were for the fit."""
        check_is_fitted(self)
        schema = self.schema_
        choice = converted(self, ColumnChoice, use_lines=None)
        if schema.columns:
            choice = replace(choice, columns=None, ignore=None, label=None, kinds=None)
        encoded = schema.encode(rows, choice)
        far_rows = FarRows(schema.ranges, schema.names)
        far_rows.see(encoded.points.detach().cpu().float().numpy())
        far_rows.warn()
        return encoded


def kind_of(rows: Points) -> str:
    if is_frame(rows):
        return "frame"
    if isinstance(rows, Tensor):
        return "tensor"
    return "file" if is_file(rows) else "array"
