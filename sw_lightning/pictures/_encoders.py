"""Encoders, which turn pictures into rows and back: principal components, or a pretrained model."""

import json
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.paths import FileName, first_line, from_extra, naming, replacing
from sw_lightning.files import read_arrays
from sw_lightning.pictures._feature_maps import Normalising


class Encoder:
    """Turns pictures of one shape into rows. Pictures are (N, C, H, W), from 0 to 1.

    Attributes:
        shape: (C, H, W), which pictures are cropped and resized to.
        decodes: Whether ``decode`` works.
        identity: Names the encoder's weights and shape for the cache. None if its work is not worth caching.
    """

    shape: tuple[int, ...]
    decodes: bool = False
    identity: str | None = None

    def encode(self, images: Tensor) -> Tensor:
        """Rows of shape (N, d)."""
        raise NotImplementedError

    def decode(self, latents: Tensor) -> Tensor:
        """Pictures for rows of shape (N, d)."""
        raise ValueError("this encoder gives features only; use PCA or an autoencoder to get pictures back")


class PCAEncoder(Encoder):
    """``z = V (image - mean)``, for the mean image and orthonormal components V of shape (dim, pixels)."""

    decodes = True

    def __init__(self, mean: Tensor, components: Tensor) -> None:
        self.mean = mean
        self.components = components
        self.shape = tuple(mean.shape)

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
        mean = self.mean.to(latents.device)
        components = self.components.to(latents.device)
        return mean + (latents @ components).view(-1, *mean.shape)


_AUTOENCODER_SIDE = 64
_SAFELY = {"use_safetensors": True}


def pretrained_encoder(name: str, image_size: int | None = None, device: str = "cpu") -> Encoder:
    """A model by its Hugging Face name or its local folder.

    A diffusers autoencoder gives its latent's mean, and decodes. Any transformers vision model gives its pooled
    features, or its first token if the checkpoint has no pooler. Random masking is switched off.

    Args:
        name: Such as "facebook/dinov2-small" or "stabilityai/sd-vae-ft-mse".
        image_size: The pictures' side. None is the model's own, or 64 for an autoencoder.
        device: Where the model runs.

    Raises:
        ValueError: With the fix, if the ``pretrained`` extra or the model cannot be had.
    """
    hub = from_extra("huggingface_hub", "pretrained", f"the encoder {name}")
    folder = Path(name).expanduser()
    try:
        config = folder / "config.json" if folder.is_dir() else Path(hub.hf_hub_download(name, "config.json"))
        settings = json.loads(config.read_text(encoding="utf-8"))
        kind = _Autoencoder if "_class_name" in settings else _Features
        encoder = kind(str(folder) if folder.is_dir() else name, settings, image_size, device)
    except Exception as error:  # these libraries raise a dozen kinds for a model that is missing or unsuitable
        if isinstance(error.__cause__, ImportError):
            raise
        raise ValueError(
            f"cannot load the encoder {name} ({first_line(error)}); give pca, or the name or folder of a vision model "
            "with safetensors weights and no code of its own, and check the network"
        ) from error
    # A download's folder is named for its revision.
    files = sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in folder.glob("*"))
    encoder.identity = f"{config.absolute().parent} {files} {encoder.shape} processed"
    return encoder


class _Features(Encoder):
    def __init__(self, name: str, settings: dict[str, object], side: int | None, device: str) -> None:
        library = from_extra("transformers", "pretrained", f"the encoder {name}")
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
        model, loaded = library.AutoModel.from_pretrained(
            name, trust_remote_code=False, output_loading_info=True, **_SAFELY
        )
        # A weight that the checkpoint lacks would be random. As NaN, it shows in whatever depends on it.
        missing = {key: weight for key, weight in model.named_parameters() if key in loaded["missing_keys"]}
        for weight in missing.values():
            weight.data.fill_(torch.nan)
        if hasattr(model.config, "mask_ratio"):
            model.config.mask_ratio = 0.0
        self._model = getattr(model, "vision_model", model).float().eval().to(device)
        self._device = device
        self._normalise = Normalising(processor).to(device)
        side = side or self._normalise.side
        self.shape = (3, side, side)
        picture = torch.linspace(0, 1, 3 * side * side).view(1, *self.shape)
        self._pools = True
        self._pools = bool(self.encode(picture).isfinite().all())
        first = self.encode(picture)
        second = self.encode(picture)
        if not first.isfinite().all():
            raise ValueError(f"weights are missing from its checkpoint, such as {next(iter(missing), 'finite ones')}")
        if (first - second).norm() > 1e-3 * first.norm():
            raise ValueError("it is random, and gives one picture different rows")

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        output = self._model(pixel_values=self._normalise(images.to(self._device)))
        pooled = getattr(output, "pooler_output", None) if self._pools else None
        return (output.last_hidden_state[:, 0] if pooled is None else pooled).flatten(1).cpu()


class _Autoencoder(Encoder):
    decodes = True

    def __init__(self, name: str, settings: dict[str, object], side: int | None, device: str) -> None:
        library = from_extra("diffusers", "pretrained", f"the encoder {name}")
        if settings["_class_name"] != "AutoencoderKL":
            raise ValueError(f"it is a {settings['_class_name']}, where an AutoencoderKL is needed")
        model, loaded = library.AutoencoderKL.from_pretrained(
            name, low_cpu_mem_usage=False, output_loading_info=True, **_SAFELY
        )
        if loaded["missing_keys"]:
            raise ValueError(f"weights are missing from its checkpoint, such as {min(loaded['missing_keys'])}")
        self._model = model.eval().to(device)
        side = side or _AUTOENCODER_SIDE
        self._device = device
        shrink = 2 ** (len(self._model.config.block_out_channels) - 1)
        if side % shrink:
            raise ValueError(f"--image-size {side} is not a multiple of {shrink}")
        self.shape = (3, side, side)
        self._latent_shape = (self._model.config.latent_channels, *[side // shrink] * 2)

    @torch.no_grad()
    def encode(self, images: Tensor) -> Tensor:
        return self._model.encode(2 * images.to(self._device) - 1).latent_dist.mean.flatten(1).cpu()

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        parts = latents.reshape(len(latents), *self._latent_shape).to(self._device).split(16)
        return torch.cat([self._model.decode(part).sample.cpu() for part in parts]).add_(1).div_(2).clamp_(0, 1)
