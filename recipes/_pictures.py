"""Folders of pictures as a recipe's input."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning._runs._arguments import chosen_device
from sw_lightning.files import is_table, picture_files, read_photo, read_pictures
from sw_lightning.pictures import Encoder, PCAEncoder, pretrained_encoder
from sw_lightning.recipes import _flags as flags

_LARGEST_KEPT_SIDE = 128
_SIDE = 64
_FITTED_PICTURES = 5000


def is_folder(given: str | None) -> bool:
    path = Path(given or "").expanduser()
    return bool(given) and path.is_dir() and not is_table(path)


def files_in(folder: str) -> list[Path]:
    return [Path(folder).expanduser() / name for name in picture_files(folder)]


def picture_side(options: flags.EncoderFlags, paths: Sequence[Path]) -> int | None:
    """--image-size, or else None for small pictures of one size, which are kept as they are, and 64 for others."""
    if options.image_size is not None:
        check_count("--image-size", options.image_size)
        return options.image_size
    shapes = {read_photo(path).rgb.shape for path in paths[:: max(1, len(paths) // 8)]}
    return None if len(shapes) == 1 and max(shapes.pop()) <= _LARGEST_KEPT_SIDE else _SIDE


def make_encoder(options: flags.EncoderFlags, pictures: Sequence[Path] | Tensor) -> Encoder:
    """The model that ``--encoder`` names, or principal components of up to 5,000 of the files, or of all the images."""
    if options.encoder and options.encoder.lower() != "pca":
        if (device := chosen_device(options)) == "cuda":
            device = f"cuda:{int(os.environ.get('LOCAL_RANK', 0)) % torch.cuda.device_count()}"
        return pretrained_encoder(options.encoder, options.image_size, device)
    check_count("--dim", options.dim)
    if not isinstance(pictures, Tensor):
        rows = sample_rows(torch.arange(len(pictures)), _FITTED_PICTURES, derived_generator("pictures")).tolist()
        pictures = read_pictures([pictures[row] for row in rows], picture_side(options, pictures)) / 255
    return PCAEncoder.fit(pictures, options.dim, options.seed)
