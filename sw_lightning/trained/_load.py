"""The model of a stored run."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

from sw_lightning import modules
from sw_lightning._common.paths import FileName
from sw_lightning.color import Look
from sw_lightning.formats import (
    CHECKPOINT,
    CHECKPOINT_KEY,
    CONFIG,
    DECODER,
    StoredRun,
    open_run,
    read_checkpoint,
    read_config,
)
from sw_lightning.harmonize import HarmonizingMap
from sw_lightning.modules import StoredChain
from sw_lightning.pictures import Encoder, PCAEncoder, pretrained_encoder
from sw_lightning.slicers import Clouds, Slicer, slicer_names
from sw_lightning.tables import Encoded, Schema

if TYPE_CHECKING:
    from sw_lightning.modules import DatasetFlow, Method, ParticleFlow, ResidualTranslator, SWGenerator

    Model = ResidualTranslator | SWGenerator | Look | ParticleFlow | DatasetFlow | HarmonizingMap
    Mover = ResidualTranslator | StoredChain | HarmonizingMap

_MODULES = {
    "translate": "ResidualTranslator",
    "generate": "SWGenerator",
    "color": "ParticleFlow",
    "flow": "ParticleFlow",
    "dataset-flow": "DatasetFlow",
}


def load(run: FileName, preset: Method | None = None) -> Model:
    """The model that a run's outputs came from, on the CPU and in eval mode. No code that the run names is imported.

    Args:
        run: The run's folder.
        preset: The ``Method`` that it was trained with, if that is your own. Checkpoints hold no code.

    Returns:
        A ``ResidualTranslator`` to ``predict`` with, an ``SWGenerator`` to ``sample`` from, a colour run's ``Look``,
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


def mover_of(run: StoredRun) -> Mover:
    """What moves rows, for a run of translate or harmonize."""
    chain = StoredChain.of(_checkpoint_of(run)) if run.recipe == "translate" else None
    return chain or cast("Mover", model_of(run))


def model_of(run: StoredRun, preset: Method | None = None) -> Model:
    checkpoint = _checkpoint_of(run)
    settings = dict(checkpoint["hyper_parameters"])
    state = checkpoint["state_dict"]
    if run.recipe == "harmonize":
        harmonizing = HarmonizingMap(Schema(**checkpoint[CHECKPOINT_KEY]["schema"]), settings["seed"])
        harmonizing.load_state_dict(state)
        return harmonizing.eval()
    if settings.get("slicer", "sw").lower() not in slicer_names():
        # Only training needs the user's slicer. Whether it had features shows in the network that it was given.
        settings["slicer"] = Slicer() if "network.1.weight" in state else _WithFeatures()
        state = {key: value for key, value in state.items() if not key.startswith("loss.")}
    if preset is not None:
        settings["preset"] = preset
    with torch.random.fork_rng([]):
        module = getattr(modules, _MODULES[run.recipe])(**settings)
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(state)
    if run.recipe in ("translate", "generate"):
        module.columns = module.columns or run.record.columns
    if run.recipe != "color":
        return module.eval()
    look = Look.fit(settings["source"], module.particles, module.source_weights, run.settings["smoothing"])
    return Look(look.moves, run.settings["strength"], run.settings["keep_luminance"])


def schema_of(model: Mover | SWGenerator) -> Schema:
    """A module that no estimator fitted knows only its columns' names."""
    if isinstance(model, HarmonizingMap):
        return model.schema
    return replace(Schema(**model.table_schema) if model.table_schema else Schema(model.dim), columns=model.columns)


def moved_by(model: Mover, schema: Schema, rows: Encoded) -> Tensor:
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


class _WithFeatures(Slicer):
    def features(self, points: Tensor, clouds: Clouds) -> Tensor | None:
        return None
