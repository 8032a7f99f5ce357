"""Pictures of what a translator or generator makes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from sw_lightning._checks import as_tensor
from sw_lightning._figures import clouds_figure, image_grid, principal_plane
from sw_lightning.callbacks._base import log_figure
from sw_lightning.callbacks._evaluation import EvaluatingCallback

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 12


class SamplePictures(EvaluatingCallback):
    """Logs source, output and target in their principal plane and, given a decoder, as images.

    Args:
        source: Rows to translate, shape (n, d). None for a generator.
        target: Target rows, shape (m, d).
        decoder: Turns latents of shape (N, d), on the CPU, into images of shape (N, H, W) or (N, C, H, W).
        value_range: The decoder's values for black and white.
    """

    def __init__(
        self,
        source: Any,
        target: Any,
        decoder: Callable[[Tensor], Any] | None = None,
        value_range: tuple[float, float] = (0.0, 1.0),
    ) -> None:
        super().__init__(source, target)
        self._decoder, self._value_range = decoder, value_range
        self._plane = principal_plane(*(rows for rows in (self._source, self._target) if rows is not None))

    def clouds(self, pl_module: Any) -> "Figure":
        """The scatter plots, as a matplotlib figure."""
        outputs = self._outputs(pl_module)
        shown = {"generated": outputs} if self._source is None else {"source": self._source, "translated": outputs}
        return clouds_figure({**shown, "target": self._target}, self._plane)

    def images(self, pl_module: Any) -> Tensor | None:
        """A uint8 picture (H, W, 3) whose rows are source and translation, or samples, and then the target."""
        if self._decoder is None:
            return None
        outputs = self._outputs(pl_module).cpu()
        columns = min(_COLUMNS, len(outputs), len(self._target))
        if self._source is None:
            rows = [outputs[: columns * min(4, len(outputs) // columns)]]
        else:
            rows = [self._source[:columns].flatten(1), outputs[:columns]]
        with torch.no_grad():
            latents = torch.cat([*rows, self._target[:columns]])
            decoded = torch.cat([as_tensor(self._decoder(part)).cpu() for part in latents.split(columns)])
        return image_grid(decoded, columns, self._value_range)

    def _evaluate(self, trainer: Any, pl_module: Any, outputs: Tensor) -> None:
        log_figure(trainer, "samples/clouds", lambda: self.clouds(pl_module))
        for logger in trainer.loggers:
            if hasattr(logger.experiment, "add_image") and (grid := self.images(pl_module)) is not None:
                logger.experiment.add_image("samples/images", grid, trainer.global_step, dataformats="HWC")
