"""A pretrained model's feature maps, through which gradients reach the pictures."""

from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate, pixel_unshuffle

from sw_lightning._common.modes import in_fast_precision
from sw_lightning._common.paths import first_line, from_extra


class Normalising(nn.Module):
    """What a model's own processor does to colours from 0 to 1, read off its results for black, red, green and blue.

    Attributes:
        side: The height that the processor gives a square picture.
    """

    black: Tensor
    matrix: Tensor

    def __init__(self, processor: Any) -> None:
        super().__init__()
        plain = [Image.new("RGB", (224, 224), colour) for colour in ("#000", "#f00", "#0f0", "#00f")]
        pixels = processor(plain, return_tensors="pt")["pixel_values"].float()
        self.side = pixels.shape[2]
        colours = pixels[:, :, self.side // 2, pixels.shape[3] // 2]
        self.register_buffer("black", colours[0, :, None, None])
        self.register_buffer("matrix", colours[1:] - colours[0])

    def forward(self, pictures: Tensor) -> Tensor:
        return torch.einsum("nchw,ck->nkhw", pictures.expand(-1, 3, -1, -1), self.matrix) + self.black


class FeatureMaps(nn.Module):
    """Three of a pretrained model's hidden states, and the pictures' own patches and layout, for ``SlicedFeatureLoss``.

    It takes pictures (n, C, H, W) with values from 0 to 1. A convolutional model sees them half as large again, and a
    transformer at its own size.

    Args:
        name: A vision model's Hugging Face name or local folder, such as "timm/resnet18.a1_in1k".

    Raises:
        ValueError: With the fix, if the ``pretrained`` extra or the model cannot be had.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        library = from_extra("transformers", "pretrained", f"the model {name}")
        place = str(folder) if (folder := Path(name).expanduser()).is_dir() else name
        try:
            self.normalising = Normalising(library.AutoImageProcessor.from_pretrained(place, trust_remote_code=False))
            model = library.AutoModel.from_pretrained(place, trust_remote_code=False, use_safetensors=True)
            self.model = getattr(model, "vision_model", model).float().eval().to(memory_format=torch.channels_last)
            with torch.no_grad():
                self._is_convolutional = self._states(torch.zeros(1, 3, *[self.normalising.side] * 2))[0].ndim == 4
        except Exception as error:  # these libraries raise a dozen kinds for a model that is missing or unsuitable
            raise ValueError(
                f"cannot load the model {name} ({first_line(error)}); check the name and the network, or give the "
                "folder that a vision model's and its processor's save_pretrained wrote"
            ) from error

    def _states(self, pictures: Tensor) -> list[Tensor]:
        pixels = self.normalising(pictures).contiguous(memory_format=torch.channels_last)
        with in_fast_precision(pictures.device, 128):
            # The first has learned least, and the last knows little but the classes.
            states = self.model(pixel_values=pixels, output_hidden_states=True).hidden_states
        middle = list(states[1:-1] or states)
        return middle[:: -(-len(middle) // 3)]

    def forward(self, pictures: Tensor) -> list[Tensor]:
        size = [round(1.5 * side) for side in pictures.shape[2:]] if self._is_convolutional else self.normalising.side
        height, width = (side // 4 * 4 for side in pictures.shape[2:])
        # In these units, pixels vary about as much as features do.
        plain = 2 * pictures[..., :height, :width]
        layout = avg_pool2d(plain, (height // 4, width // 4)).flatten(1)
        return [*self._states(interpolate(pictures, size, mode="bilinear")), pixel_unshuffle(plain, 4), layout]
