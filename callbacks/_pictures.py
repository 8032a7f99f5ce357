"""Pictures of what a module makes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from sw_lightning._common.checks import Array, as_tensor
from sw_lightning._common.figures import clouds_figure, labelled_grid, looks_like_images, principal_plane
from sw_lightning._common.random import derived_generator
from sw_lightning.callbacks._base import log_figure, logged_step, writers
from sw_lightning.callbacks._evaluation import EvaluatingCallback, Maker, Schedule
from sw_lightning.modules import SWGenerator

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 12
_MOST_CLASSES = 20


class SamplePictures(EvaluatingCallback):
    """Logs source, output and target in their principal plane and, given a decoder, as rows of images with their names.

    With no arguments it draws the clouds that the module's SW loss compares. A generator with classes gets a row of
    images for each of its first 20.

    Args:
        source: Rows to translate, shape (n, d), or their file. None for a generator.
        target: Target rows, shape (m, d), or their file.
        decoder: Turns latents of shape (N, d), on the CPU, into images of shape (N, H, W) or (N, C, H, W).
        value_range: The decoder's values for black and white.
        samples: A function that makes the outputs. It gets the module, if it takes an argument.
        every_n_epochs: As for ``DistanceMonitor``, and so is ``every_n_steps``.
    """

    def __init__(
        self,
        source: Any = None,
        target: Any = None,
        decoder: Callable[[Tensor], Array] | None = None,
        value_range: tuple[float, float] = (0.0, 1.0),
        *,
        samples: Maker | None = None,
        every_n_epochs: int | None = None,
        every_n_steps: int | None = None,
    ) -> None:
        super().__init__(source, target, samples, Schedule(every_n_epochs, every_n_steps))
        self._decoder = decoder
        self._value_range = value_range
        self._plane: Tensor | None = None

    def _shown(self, outputs: Tensor, target: Tensor) -> dict[str, Tensor]:
        if self._source is None or self._source[0].numel() != target.shape[1]:
            return {"generated": outputs.cpu(), "target": target.cpu()}
        return {"source": self._source.flatten(1).cpu(), "translated": outputs.cpu(), "target": target.cpu()}

    def clouds(self, pl_module: LightningModule) -> "Figure":
        """The scatter plots, as a matplotlib figure."""
        return self._scatter(self._shown(*self._pairs(pl_module)[0]))

    def images(self, pl_module: LightningModule) -> Tensor | None:
        """A uint8 picture (H, W, 3) whose rows are source and translation, or samples, and then the target."""
        if isinstance(pl_module, SWGenerator) and pl_module.num_classes:
            return self._class_grid(pl_module)
        if self._decoder is None:
            return None
        return self._grid(self._shown(*self._pairs(pl_module)[0]))

    def _class_grid(self, module: SWGenerator) -> Tensor | None:
        rows = []
        for label in range(min(module.num_classes or 0, _MOST_CLASSES)):
            samples = module.sample(_COLUMNS, derived_generator("pictures"), label).cpu().float()
            with torch.no_grad():
                images = samples if self._decoder is None else as_tensor(self._decoder(samples.flatten(1)))
            rows.append((f"class {label}", images.cpu()))
        return labelled_grid(rows, self._value_range) if looks_like_images(rows[0][1].shape[1:]) else None

    def _scatter(self, shown: dict[str, Tensor]) -> "Figure":
        if self._plane is None:
            self._plane = principal_plane(*(shown[name] for name in ("source", "target") if name in shown))
        return clouds_figure(shown, self._plane)

    def _grid(self, shown: dict[str, Tensor]) -> Tensor:
        assert self._decoder is not None
        columns = min(_COLUMNS, *map(len, shown.values()))
        rows = []
        for name, cloud in shown.items():
            for part in cloud[: columns * min(4 if name == "generated" else 1, len(cloud) // columns)].split(columns):
                with torch.no_grad():
                    rows.append((name, as_tensor(self._decoder(part.float())).cpu()))
        return labelled_grid(rows, self._value_range)

    def _evaluate(self, trainer: Trainer, pairs: list[tuple[Tensor, Tensor]], is_start: bool) -> dict[str, float]:
        shown = self._shown(*pairs[0])
        log_figure(trainer, "samples/clouds", lambda: self._scatter(shown))
        for writer in writers(trainer, "add_image"):
            if (images := self.images(trainer.lightning_module)) is not None:
                writer.add_image("samples/images", images, logged_step(trainer), dataformats="HWC")
        return {}
