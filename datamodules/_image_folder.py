"""A folder of pictures, with one subfolder for each class."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from sw_lightning._checks import check_count
from sw_lightning.datamodules._arrays import FileName
from sw_lightning.datamodules._labelled import Labelled, LabelledDataModule
from sw_lightning.datamodules._photos import read_photo

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".mpo", ".pgm", ".ppm")
_LARGEST_KEPT_SIDE, _FALLBACK_SIDE = 128, 32
_log = logging.getLogger("sw_lightning")


class ImageFolderDataModule(LabelledDataModule):
    """Pictures labelled by their subfolder's name. Transparent parts are white, and all-grey sets have one channel.

    Args:
        folder: The folder. Pictures that lie directly in it form a class of their own.
        size: Crop to a square and resize to this side. None keeps pictures of one size up to 128, and else takes 32.
        selection: See ``LabelledDataModule``.
    """

    def __init__(self, folder: FileName, *, size: int | None = None, **selection: Any) -> None:
        super().__init__(**selection)
        if size is not None:
            check_count("size", size)
        self.name, self._folder, self._size = str(folder), Path(folder).expanduser(), size

    def _read(self) -> tuple[Labelled, None]:
        if not self._folder.is_dir():
            raise FileNotFoundError(f"the folder {self._folder} does not exist; check the path")
        files = [
            path.relative_to(self._folder)
            for entry in sorted(self._folder.iterdir())
            for path in (sorted(entry.rglob("*")) if entry.is_dir() else [entry])
            if path.suffix.lower() in _SUFFIXES
        ]
        files = [path for path in files if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]
        if not files:
            raise ValueError(f"{self._folder} holds no pictures; put them in one subfolder for each class")
        pictures = [self._picture(self._folder / path) for path in files]
        if len({picture.size for picture in pictures}) > 1:
            _log.warning(f"{self._folder}: the pictures differ in size, and are resized to {_FALLBACK_SIDE} pixels.")
            pictures = [ImageOps.fit(picture, (_FALLBACK_SIDE, _FALLBACK_SIDE)) for picture in pictures]
        images = torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)
        labels = np.array([path.parts[0].lower() if len(path.parts) > 1 else "unlabelled" for path in files])
        return Labelled(images[:, :1] if (images == images[:, :1]).all() else images, labels), None

    def _picture(self, path: Path) -> Image.Image:
        picture = read_photo(path).on_white()
        side = self._size or (_FALLBACK_SIDE if max(picture.size) > _LARGEST_KEPT_SIDE else None)
        return picture if side is None else ImageOps.fit(picture, (side, side))
