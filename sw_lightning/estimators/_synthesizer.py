"""The generator as an estimator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._runs._options import check_fits
from sw_lightning._runs._run import RunFolder
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._training import COMMON_OUTPUTS, TrainingEstimator
from sw_lightning.files import Points, as_fitted
from sw_lightning.modules import SWGenerator


@dataclass(kw_only=True, eq=False, repr=False)
class Synthesizer(TrainingEstimator):
    """Learns to draw new rows like given ones. It is the command ``generate`` as an object.

    Args:
        noise_dim: The dimension of the noise. None takes the preset's.
        samples: The rows of ``samples.npy`` in a saved run.

    The other arguments, and the attributes, are as for ``Translator``. Its ``module_`` is an ``SWGenerator``.
    """

    recipe, outputs, module_type = "generate", ("samples.npy", *COMMON_OUTPUTS), SWGenerator

    noise_dim: int | None = None
    samples: int = 2000

    def fit(self, rows: Points | CloudsDataModule, y: None = None, **command: Any) -> Self:
        """Train on an array, a tensor, a DataFrame or a file of shape (m, d), and measure on held-out rows."""
        check_count("--samples", self.samples)
        check_fits(f"--samples {self.samples}", 16 * self.samples)
        return self._fit(None, rows, **command)

    def sample(self, count: int, seed: int | None = None) -> Any:
        """Draw ``count`` rows, as the kind that was fitted to. A file with named columns gives a DataFrame.

        A DataFrame has every column but ids and free text, with whole counts, known categories and gaps.

        With no ``seed``, each call gives new rows, from a stream that the estimator's own seed began.
        """
        check_is_fitted(self)
        generator = self._stream if seed is None else torch.Generator().manual_seed(seed)
        kind, schema = self._record.kind, self.module_.schema
        is_table = kind == "frame" or (kind in (None, "file") and schema.columns)
        if is_table and schema.completion is not None:
            return as_fitted(self.module_.sample_table(count, generator), schema.completion)
        rows = self.module_.sample(count, generator).cpu()
        if is_table:
            import pandas as pd  # slow to import

            return pd.DataFrame(rows.numpy(), columns=schema.columns)
        return rows if kind == "tensor" else rows.numpy()

    def _take(self, folder: Path, module: Any) -> None:
        super()._take(folder, module)
        self._stream = torch.Generator().manual_seed(self.seed)

    def _module_arguments(self) -> dict[str, Any]:
        return {"noise_dim": self.noise_dim}

    def _held_out_inputs(self, data: CloudsDataModule, module: Any) -> Tensor:
        return torch.randn(len(data.target.held_out), module.noise_dim, generator=torch.Generator().manual_seed(0))

    def _save_outputs(self, run: RunFolder, data: CloudsDataModule, module: Any) -> None:
        run.save_array("samples.npy", module.sample(self.samples, torch.Generator().manual_seed(self.seed)))
