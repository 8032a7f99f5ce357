"""Opening a run's folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.paths import FileName, first_line
from sw_lightning._runs._files import CHECKPOINT, CONFIG, DECODER, Record, read_config
from sw_lightning.color import Look
from sw_lightning.encoders import Encoder, PCAEncoder, pretrained_encoder
from sw_lightning.files import Schema, names_read_in_format_1
from sw_lightning.formats import CHECKPOINT_KEY, check_format
from sw_lightning.modules import DatasetFlow, Method, ParticleFlow, ResidualTranslator, SWGenerator
from sw_lightning.slicers import Clouds, Slicer, slicer_names
from sw_lightning.stages import HarmonizingMap

Model = ResidualTranslator | SWGenerator | Look | ParticleFlow | DatasetFlow | HarmonizingMap
"""What ``load`` returns."""

_MODULES: dict[str, Any] = {
    "translate": ResidualTranslator,
    "generate": SWGenerator,
    "harmonize": HarmonizingMap,
    "color": ParticleFlow,
    "flow": ParticleFlow,
    "dataset-flow": DatasetFlow,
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
        ValueError: If the folder holds no run, the run trains no model, or its checkpoint is missing or damaged.
    """
    return SavedRun(run).model(preset)


class SavedRun:
    """A run's folder, of any released format.

    Attributes:
        folder: Where it is.
        recipe: The command that made it, such as "translate".
        settings: Its flags.
    """

    def __init__(self, folder: FileName) -> None:
        self.folder = Path(folder).expanduser()
        if (config := read_config(self.folder / CONFIG)) is None:
            raise ValueError(f"{self.folder} holds no run; give the folder that a recipe wrote, with {CONFIG} in it")
        self.recipe, self.settings, self._record = config.recipe, config.settings, Record.read(self.folder)

    def model(self, preset: Method | None = None) -> Model:
        """See ``load``."""
        if self.recipe not in _MODULES:
            raise ValueError(f"{self.folder} is a run of {self.recipe}, which trains no model")
        path = self.folder / CHECKPOINT
        if not path.exists():
            raise ValueError(
                f"{path} is missing, so the run stopped before its first checkpoint; finish it with --resume"
            )
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            settings, state = dict(checkpoint["hyper_parameters"]), checkpoint["state_dict"]
        except Exception as error:  # torch raises half a dozen kinds
            raise ValueError(f"{path} is damaged ({first_line(error)}); restore it, or train again") from error
        if self.recipe == "harmonize":
            check_format(str(path), checkpoint[CHECKPOINT_KEY]["format"])
            (harmonizing := HarmonizingMap(Schema(**settings["schema"]), settings["seed"])).load_state_dict(state)
            return harmonizing.eval()
        if settings.get("slicer", "sw").lower() not in slicer_names():
            # Only training needs the user's slicer. Whether it had features shows in the network that it was given.
            settings["slicer"] = Slicer() if "network.1.weight" in state else _WithFeatures()
            state = {key: value for key, value in state.items() if not key.startswith("loss.")}
        with torch.random.fork_rng([]):
            module = _MODULES[self.recipe](**settings | ({} if preset is None else {"preset": preset}))
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(state)
        if self.recipe in ("translate", "generate") and module.schema.columns is None:
            module.schema = replace(module.schema, columns=self.columns)
        if self.recipe != "color":
            return module.eval()
        look = Look.fit(settings["source"], module.particles, module.source_weights, self.settings["smoothing"])
        return Look(look.moves, self.settings["strength"], self.settings.get("keep_luminance", False))

    @property
    def columns(self) -> list[str] | None:
        """The features' names, or None. A run of format 1 has them only while its table is where it was."""
        if self._record is not None:
            return self._record.columns
        first = self.settings.get("source") or self.settings.get("target")
        return None if first is None else names_read_in_format_1(first)

    def encoder(self, device: str = "cpu") -> Encoder | None:
        """What turns pictures into this run's rows, or None if that is not known."""
        shape, name = self._record and self._record.picture_shape, self.settings.get("encoder") or "pca"
        if shape and name.lower() != "pca":
            return pretrained_encoder(name, shape[-1], device)
        data, decoder = Path(self.settings.get("data") or self.folder), self.settings.get("decoder") or ""
        for file in (self.folder / DECODER, Path(decoder), data / DECODER):
            if file.suffix == ".npz" and file.exists():
                return PCAEncoder.read(file)
        return SavedRun(data).encoder(device) if data != self.folder and read_config(data / CONFIG) else None


class _WithFeatures(Slicer):
    def features(self, points: Tensor, clouds: Clouds) -> Tensor | None:
        return None
