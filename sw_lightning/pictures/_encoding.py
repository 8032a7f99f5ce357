"""From picture files to rows, with a cache."""

import hashlib
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.paths import cache_folder, replacing
from sw_lightning.encoders._base import Encoder
from sw_lightning.files import read_photo

_BATCH = 32
_LARGEST_KEPT_SIDE, _FALLBACK_SIDE = 128, 32
_log = logging.getLogger("sw_lightning")


def read_pictures(paths: Sequence[Path], shape: Sequence[int] | int | None = None) -> Tensor:
    """Pictures as uint8 of shape (N, C, H, W), cropped about their centres. Transparent parts are white.

    Args:
        paths: The files.
        shape: (C, H, W), or a square's side. None keeps pictures of one size up to 128, and else takes a side of 32.
            Unless C is given, pictures that are all grey get one channel.
    """
    size = (shape, shape) if isinstance(shape, int) else None if shape is None else (shape[-1], shape[-2])

    def fitted(picture: Image.Image) -> Image.Image:
        wanted = size or ((_FALLBACK_SIDE,) * 2 if max(picture.size) > _LARGEST_KEPT_SIDE else picture.size)
        return picture if wanted == picture.size else ImageOps.fit(picture, wanted)

    pictures = [fitted(read_photo(path).on_white()) for path in paths]
    if len({picture.size for picture in pictures}) > 1:
        _log.warning(f"The pictures differ in size, and are resized to {_FALLBACK_SIDE} pixels.")
        pictures = [ImageOps.fit(picture, (_FALLBACK_SIDE, _FALLBACK_SIDE)) for picture in pictures]
    if isinstance(shape, Sequence) and shape[0] == 1:
        return torch.from_numpy(np.array([picture.convert("L") for picture in pictures]))[:, None]
    images = torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)
    return images[:, :1] if not isinstance(shape, Sequence) and (images == images[:, :1]).all() else images


def encode_pictures(pictures: Sequence[Path] | Tensor, encoder: Encoder, progress: bool = True) -> Tensor:
    """Rows (N, d) for picture files, or for images (N, C, H, W) from 0 to 1.

    A pretrained model's rows are cached by the pixels that it saw, under ``~/.cache/sw-lightning/encodings``.
    """
    rows = []
    with tqdm(total=len(pictures), unit="picture", desc="encoding", disable=not progress, delay=2) as bar:
        for images in _batches(pictures, encoder.shape):
            rows.append(_cached(encoder.identity, images, encoder.encode))
            bar.update(len(images))
    return torch.cat(rows)


def _batches(pictures: Sequence[Path] | Tensor, shape: Sequence[int]) -> Iterator[Tensor]:
    for start in range(0, len(pictures), _BATCH):
        part = pictures[start : start + _BATCH]
        if not isinstance(part, Tensor):
            yield read_pictures(part, shape) / 255
        elif part.shape[-2:] == tuple(shape[-2:]):
            yield part.expand(-1, *shape)
        else:
            yield (
                torch.nn.functional.interpolate(part, tuple(shape[-2:]), mode="bicubic", antialias=True)
                .clamp(0, 1)
                .expand(-1, *shape)
            )


def _cached(identity: str | None, images: Tensor, encode: Callable[[Tensor], Tensor]) -> Tensor:
    if identity is None:
        return encode(images)
    keys = [
        hashlib.blake2b(identity.encode() + image.contiguous().numpy().tobytes(), digest_size=16) for image in images
    ]
    files = [cache_folder() / "encodings" / f"{key.hexdigest()}.npy" for key in keys]
    rows: dict[int, Tensor] = {}
    for place, file in enumerate(files):
        with suppress(OSError, ValueError, EOFError):
            rows[place] = torch.from_numpy(np.load(file))
    if missing := [place for place in range(len(files)) if place not in rows]:
        for place, row in zip(missing, encode(images[missing]), strict=True):
            rows[place] = row
            with suppress(OSError), replacing(files[place]) as partial:  # a cache that cannot be written is no error
                np.save(partial, row.numpy())
    return torch.stack([rows[place] for place in range(len(files))])
