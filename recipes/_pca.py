"""Principal components as an encoder and decoder of images."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from sw_lightning.datamodules._arrays import naming, read_arrays

DECODER_FILE = "decoder.npz"


@dataclass(frozen=True)
class PCADecoder:
    """The mean image, and orthonormal components of shape (dim, pixels)."""

    mean: Tensor
    components: Tensor

    @classmethod
    def fit(cls, images: Tensor, dim: int, seed: int) -> Self:
        from sklearn.decomposition import PCA  # slow to import

        fitted = PCA(dim, random_state=seed).fit(images.flatten(1).numpy())
        return cls(torch.from_numpy(fitted.mean_).view(images.shape[1:]), torch.from_numpy(fitted.components_.copy()))

    @classmethod
    def read(cls, path: Path) -> Self:
        with naming(path):
            arrays = read_arrays(path)
            if not {"mean", "components"} <= set(arrays):
                raise ValueError("it is no decoder; make one with sw-lightning encode")
        return cls(torch.from_numpy(arrays["mean"]).float(), torch.from_numpy(arrays["components"]).float())

    def encode(self, images: Tensor) -> Tensor:
        return (images - self.mean).flatten(1) @ self.components.T

    def __call__(self, latents: Tensor) -> Tensor:
        if latents.shape[1] != len(self.components):
            raise ValueError(
                f"the decoder takes {len(self.components)} features and the latents have {latents.shape[1]}; "
                "use the decoder.npz that was written with them"
            )
        return self.mean + (latents @ self.components).view(-1, *self.mean.shape)
