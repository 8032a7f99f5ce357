"""Using a finished run: load its model, apply it to new data, or export it."""

from sw_lightning.trained._apply import apply, check_place
from sw_lightning.trained._export import export
from sw_lightning.trained._load import encoder_of, load, model_of, module_of, moved_by, schema_of

__all__ = ["apply", "export", "load"]
