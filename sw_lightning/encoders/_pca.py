"""Principal components as an encoder and decoder of images."""

from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.paths import FileName, naming, replacing
from sw_lightning.encoders._base import Encoder
from sw_lightning.files import read_arrays


class PCAEncoder(Encoder):
    """``z = V (image - mean)``, for the mean image and orthonormal components V of shape (dim, pixels)."""

    decodes = True

    def __init__(self, mean: Tensor, components: Tensor) -> None:
        self.mean, self.components, self.shape = mean, components, tuple(mean.shape)

    @classmethod
    def fit(cls, images: Tensor, dim: int = 64, seed: int = 0) -> Self:
        """The leading ``dim`` components of ``images``, or as many as there are."""
        from sklearn.decomposition import PCA  # slow to import

        fitted = PCA(min(dim, len(images), images[0].numel()), random_state=seed).fit(
            images.flatten(1).numpy(force=True)
        )
        return cls(torch.from_numpy(fitted.mean_).view(images.shape[1:]), torch.from_numpy(fitted.components_.copy()))

    @classmethod
    def read(cls, path: FileName) -> Self:
        """Read what ``save`` wrote."""
        with naming(Path(path)):
            arrays = read_arrays(Path(path))
            if not {"mean", "components"} <= set(arrays):
                raise ValueError("it is no decoder; make one with sw-lightning encode")
        return cls(torch.from_numpy(arrays["mean"]).float(), torch.from_numpy(arrays["components"]).float())

    def save(self, path: FileName) -> None:
        """Write an .npz file of ``mean`` and ``components``."""
        with replacing(Path(path)) as partial:
            np.savez(partial, mean=self.mean.numpy(), components=self.components.numpy())

    def encode(self, images: Tensor) -> Tensor:
        return (images - self.mean.to(images.device)).flatten(1) @ self.components.to(images.device).T

    def decode(self, latents: Tensor) -> Tensor:
        if latents.shape[1] != len(self.components):
            raise ValueError(
                f"the decoder takes {len(self.components)} features and the latents have {latents.shape[1]}; "
                "use the decoder.npz that was written with them"
            )
        mean, components = self.mean.to(latents.device), self.components.to(latents.device)
        return mean + (latents @ components).view(-1, *mean.shape)
