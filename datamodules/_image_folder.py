"""A folder of pictures, with one subfolder for each class."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from sw_lightning._common.checks import check_count
from sw_lightning._common.paths import FileName
from sw_lightning.datamodules._labelled import Labelled, LabelledDataModule
from sw_lightning.encoders import read_pictures
from sw_lightning.files import picture_files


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
        files = picture_files(self._folder)
        return Labelled(read_pictures([self._folder / path for path in files], self._size), _folder_labels(files)), None


def _folder_labels(files: Sequence[Path]) -> np.ndarray:
    """The class of each of a folder's ``picture_files``: its subfolder's name in lower case, or "unlabelled"."""
    return np.array([path.parts[0].lower() if len(path.parts) > 1 else "unlabelled" for path in files])
