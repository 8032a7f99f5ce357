"""The logger that ``--logger`` names."""

import csv
import inspect
import warnings
from collections.abc import Callable
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from sw_lightning._common.checks import choose
from sw_lightning._runs._arguments import import_object
from sw_lightning._runs._messages import is_first_rank


def logger_maker(name: str) -> Callable[[Path], Logger | bool]:
    if ":" not in name:
        makers: dict[str, Callable[[Path], Logger | bool]] = {
            "tensorboard": lambda folder: TensorBoardLogger(folder, "tensorboard", version="", default_hp_metric=False),
            "csv": _AppendingCSVLogger,
            "none": lambda folder: False,
        }
        return makers[choose("logger", name, makers)]
    kind = import_object(name)
    if not (isinstance(kind, type) and issubclass(kind, Logger)):
        raise ValueError(f"{name} is not a Lightning logger; name one, as in lightning.pytorch.loggers:WandbLogger")
    takes_folder = "save_dir" in inspect.signature(kind).parameters
    return lambda folder: kind(**{"save_dir": str(folder)} if takes_folder else {})


class _AppendingCSVLogger(CSVLogger):
    """Lightning's would delete the rows of the run that is being resumed."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, "csv", version="")
        if is_first_rank():
            path = Path(self.log_dir, "metrics.csv")
            earlier = list(csv.DictReader(path.read_text(encoding="utf-8").splitlines())) if path.exists() else []
            with warnings.catch_warnings(action="ignore"):
                self.experiment.metrics += earlier
