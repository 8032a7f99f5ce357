"""The model of a stored run."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sw_lightning._common.paths import FileName
from sw_lightning.color import Look
from sw_lightning.formats import (
    CHECKPOINT,
    CHECKPOINT_KEY,
    CONFIG,
    DECODER,
    StoredRun,
    below,
    migrate_model,
    open_run,
    read_checkpoint,
    read_config,
)
from sw_lightning.harmonize import HarmonizingMap
from sw_lightning.maps import Generation, Model, Translation
from sw_lightning.pictures import Encoder, PCAEncoder, pretrained_encoder
from sw_lightning.tables import Encoded, Schema

if TYPE_CHECKING:
    from sw_lightning.modules import DatasetFlow, Method, ParticleFlow

    Loaded = Translation | Generation | Look | ParticleFlow | DatasetFlow | HarmonizingMap

_MODULES = {
    "translate": "ResidualTranslator",
    "generate": "SWGenerator",
    "color": "ParticleFlow",
    "flow": "ParticleFlow",
    "dataset-flow": "DatasetFlow",
}


def load(run: FileName, preset: Method | None = None) -> Loaded:
    """The model that a run's outputs came from, on the CPU and in eval mode. No code that the run names is imported.

    Args:
        run: The run's folder.
        preset: The ``Method`` that it was trained with, if that is your own. Checkpoints hold no code.

    Returns:
        A ``Translation`` to ``predict`` with, a ``Generation`` to ``sample`` from, a colour run's ``Look``,
        a ``HarmonizingMap``, or a flow with its ``particles``.

    Raises:
        ValueError: If the folder holds no run, or the run trains no model, is unfinished or is damaged.
    """
    return model_of(open_run(run), preset)


def _checkpoint_of(run: StoredRun) -> dict[str, Any]:
    if run.recipe not in (*_MODULES, "harmonize"):
        raise ValueError(f"{run.folder} is a run of {run.recipe}, which trains no model")
    if not (path := run.folder / CHECKPOINT).exists():
        raise ValueError(f"{path} is missing, so the run stopped before its first checkpoint; finish it with --resume")
    if not run.summary:
        raise ValueError(f"the run in {run.folder} did not finish; finish it by repeating its command with --resume")
    return read_checkpoint(path)


def model_of(run: StoredRun, preset: Method | None = None) -> Loaded:
    checkpoint = _checkpoint_of(run)
    settings, state, saved = (checkpoint[name] for name in ("hyper_parameters", "state_dict", CHECKPOINT_KEY))
    if run.recipe == "harmonize":
        harmonizing = HarmonizingMap(Schema(**saved["schema"]), settings["seed"])
        harmonizing.load_state_dict(state)
        return harmonizing.eval()
    if run.recipe in ("translate", "generate") and "preset" not in saved["own_objects"]:
        model = (
            Translation(settings["dim"])
            if run.recipe == "translate"
            else Generation(None if "picture_shape" in settings else settings["dim"], settings["noise_dim"])
        )
        migrate_model(state, "", settings)
        model.load_state_dict(below(state, "learner.map."))
        model.columns, model.table_schema = saved["columns"] or run.record.columns, saved["schema"]
        return model.eval()
    module = module_of(run, preset)
    if run.recipe != "color":
        return getattr(module, "map", module)
    look = Look.fit(settings["source"], module.particles, module.source_weights, run.settings["smoothing"])
    return Look(look.moves, run.settings["strength"], run.settings["keep_luminance"])


def module_of(run: StoredRun, preset: Method | None = None) -> Any:
    """The run's LightningModule, which can be trained further."""
    checkpoint = _checkpoint_of(run)
    settings = dict(checkpoint["hyper_parameters"]) | ({} if preset is None else {"preset": preset})
    state = checkpoint["state_dict"]
    slicers = import_module("sw_lightning.slicers")
    # Only training needs the user's slicer.
    if run.recipe != "dataset-flow" and str(settings.get("slicer", "sw")).lower() not in slicers.slicer_names():
        settings["slicer"] = slicers.Slicer()
        state = {key: value for key, value in state.items() if not key.startswith("loss.")}
    with torch.random.fork_rng([]):
        module = getattr(import_module("sw_lightning.modules"), _MODULES[run.recipe])(**settings)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(state)
    if run.recipe in ("translate", "generate"):
        module.map.columns = module.map.columns or run.record.columns
    return module.eval()


def schema_of(model: Model | HarmonizingMap) -> Schema:
    """A model that no estimator fitted knows only its columns' names."""
    if isinstance(model, HarmonizingMap):
        return model.schema
    return replace(
        Schema(**model.table_schema) if model.table_schema else Schema(model.dim or 0), columns=model.columns
    )


def moved_by(model: Translation | HarmonizingMap, schema: Schema, rows: Encoded) -> Tensor:
    """The moved features, shape (n, d). A missing value stays NaN."""
    if isinstance(model, HarmonizingMap):
        return model.move(rows)
    context = schema.context(rows.annotations, len(rows.points)) if schema.covariates else None
    return schema.moved(rows.points, lambda whole: model.predict(whole, context))


def encoder_of(run: StoredRun, device: str = "cpu") -> Encoder | None:
    """What turns pictures into this run's rows, or None if that is not known."""
    name = run.settings.get("encoder") or "pca"
    if run.record.picture_shape and name.lower() != "pca":
        return pretrained_encoder(name, run.record.picture_shape[-1], device)
    data = Path(run.settings.get("data") or run.folder)
    for file in (run.folder / DECODER, Path(run.settings.get("decoder") or ""), data / DECODER):
        if file.suffix == ".npz" and file.exists():
            return PCAEncoder.read(file)
    if data != run.folder and read_config(data / CONFIG):
        return encoder_of(open_run(data), device)
    return None
