"""From picture files to rows, with a cache."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.paths import cache_folder, replacing
from sw_lightning.files import read_pictures
from sw_lightning.pictures._encoders import Encoder

_BATCH = 32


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
