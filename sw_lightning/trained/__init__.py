"""Using a finished run: load its model, apply it to new data, or export it."""

from sw_lightning.trained._apply import apply, check_place
from sw_lightning.trained._export import export
from sw_lightning.trained._run import Model, SavedRun, load

__all__ = ["Model", "SavedRun", "apply", "check_place", "export", "load"]
