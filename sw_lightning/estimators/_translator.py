"""The translator as an estimator."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn import get_config
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from sw_lightning._runs._run import RunFolder
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._training import COMMON_OUTPUTS, TrainingEstimator
from sw_lightning.files import Points, is_frame, listed
from sw_lightning.modules import ResidualTranslator


class ColumnsAsGiven(OneToOneFeatureMixin, TransformerMixin):
    """What scikit-learn expects a transformer to know of its input."""

    def _note_columns(self, names: Any, dim: int) -> None:
        self.__dict__.pop("feature_names_in_", None)
        self.n_features_in_ = dim if names is None else len(names)
        if names is not None and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, object)

    def _as_named(self, rows: Any) -> Any:
        """``set_output`` labels columns by their place, so under it they must come in the fitted order."""
        output = getattr(self, "_sklearn_output_config", {}).get("transform", get_config()["transform_output"])
        names = list(getattr(self, "feature_names_in_", []))
        return rows[names] if output != "default" and is_frame(rows) and names and {*names} <= {*rows} else rows


@dataclass(kw_only=True, eq=False, repr=False)
class Translator(ColumnsAsGiven, TrainingEstimator):
    """Learns to move rows of a source so that they look like a target's. It is the command ``translate`` as an object.

    The arguments and their defaults are that command's flags, and with the same rows and seed both give the same map.

    Args:
        preset: A preset's name, or a ``Method`` of your own.
        slicer: A ``Slicer`` or its name. None takes the preset's, as it does for the sizes below.
        slicer_options: Arguments for a slicer given by name.
        num_slices: Directions for each update.
        p: The cost's order.
        root: Descend SW_p, and not SW_p^p.
        no_essf: Train without ``ESSFCallback``, so that a given ``lr`` is the raw rate.
        steps: The network's updates.
        batch_size: The global batch, over all devices.
        hidden: The network's hidden widths.
        lr: "auto", or a base rate.
        optimizer: "sgd", "adam" or "adamw".
        momentum: From 0 to below 1. For Adam, its first beta.
        patience: Stop after this many validations, 100 steps apart, with no gain.
        eval_every: Steps between checkpoints.
        held_out: The share of each cloud that only the report sees.
        columns: A table's features. This, ``ignore``, ``label``, ``encoding``, ``header``, ``use_lines``, ``missing``
            and ``kinds`` are as for ``ColumnChoice``.
        devices: GPUs, or CPU processes if there is none. Your script is not run again, so a notebook works too.
        num_nodes: Machines, under torchrun or SLURM.
        accelerator: "auto", "cpu" or "cuda".
        seed: Chooses everything that is random, apart from the held-out rows.
        progress: Show a progress bar.
        shares: "free" lets groups of rows have different shares in the two clouds, with no labels.
        keep: Columns of categories or numbers. Rows are matched only with rows alike in them. Gaps are allowed, and
            ``transform`` uses these columns where new rows have them.

    Attributes:
        module_: After ``fit``, the trained ``ResidualTranslator``.
        report_: Its ``Report`` on the held-out rows.
        summary_: What the run's ``summary.json`` holds.
    """

    recipe, outputs, module_type = "translate", ("translated.npy", *COMMON_OUTPUTS), ResidualTranslator

    shares: str = "equal"
    keep: Sequence[str] | None = None

    def fit(self, source: Points | CloudsDataModule, target: Points | None = None, **command: Any) -> Self:
        """Train, and measure the result on held-out rows.

        Args:
            source: An array, a tensor, a DataFrame or a file, of shape (n, d). It may also be a ``CloudsDataModule``
                with both clouds, whose own split is then used.
            target: The same, of shape (m, d). Named columns are matched by name.
            command: What only the command passes: its folder, and a decoder for pictures.
        """
        if isinstance(source, CloudsDataModule) != (target is None):
            raise ValueError("give fit a source and a target, or one CloudsDataModule that holds both")
        clouds: Any = (None, source) if target is None else (source, target)
        self._fit(*clouds, **command)
        self._note_columns(clouds[0].columns if is_frame(source) else self.module_.schema.columns, self.module_.dim)
        return self

    def transform(self, rows: Points) -> Any:
        """Translate rows (n, d). They come back as the same kind, and a DataFrame keeps its index and other columns."""
        check_is_fitted(self)
        schema, rows = self.module_.schema, self._as_named(rows)
        points, choice = self._new_rows(rows)
        return schema.restore(self.module_.predict(points, schema.context(rows, choice)), rows, choice)

    def _take(self, folder: Path, module: Any) -> None:
        super()._take(folder, module)
        self._note_columns(module.schema.columns, module.dim)

    def _module_arguments(self) -> dict[str, Any]:
        return {"shares": self.shares}

    def _module_arguments_for(self, data: CloudsDataModule) -> dict[str, Any]:
        if listed(self.keep) != data.keep:
            raise ValueError(f"keep={self.keep} differs from the datamodule's keep={data.keep}; give both the same")
        return {"keep": data.schema.kept or None}

    def _held_out_inputs(self, data: CloudsDataModule, module: Any) -> Tensor:
        assert data.source is not None
        return data.source.held_out

    def _save_outputs(self, run: RunFolder, data: CloudsDataModule, module: Any) -> None:
        rows = self._held_out_inputs(data, module)
        rows = rows.masked_fill(data.gaps["source"].held_out, np.nan) if "source" in data.gaps else rows
        run.save_array("translated.npy", module.predict(rows, data.context("source").held_out))
