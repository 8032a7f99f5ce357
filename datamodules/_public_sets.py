"""Data sets by name: CIFAR (Krizhevsky, 2009), MNIST (LeCun et al., 1998) and Fashion-MNIST (Xiao et al., 2017)."""

import gzip
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sw_lightning._common.paths import FileName, cache_folder, naming, split_key
from sw_lightning.datamodules._labelled import (
    ImageFolderDataModule,
    Labelled,
    LabelledDataModule,
    LabelledFileDataModule,
    as_images,
    as_labelled,
)
from sw_lightning.files import ColumnChoice, Rows, aligned, read_rows, tidy_labels


class _TorchvisionDataModule(LabelledDataModule):
    def __init__(self, kind: str, data_dir: FileName | None, download: bool, **selection: Any) -> None:
        super().__init__(**selection)
        self._kind = kind
        self._download = download
        self._folder = cache_folder() if data_dir is None else Path(data_dir).expanduser()
        self.name = kind if data_dir is None else str(data_dir)

    def _open(self, train: bool, download: bool = False) -> Any:
        from torchvision import datasets  # slow to import

        try:
            return getattr(datasets, self._kind)(self._folder, train=train, download=download)
        except (RuntimeError, OSError) as error:
            if download:
                raise OSError(f"could not download {self._kind} ({str(error).splitlines()[0]}); try again") from error
            raise self._missing() from error

    def _missing(self) -> FileNotFoundError:
        return FileNotFoundError(
            f"{self._folder} holds no complete {self._kind}; check the path, or ask for a download"
        )

    def prepare_data(self) -> None:
        if self._download:
            self._open(train=True, download=True)


class CIFARDataModule(_TorchvisionDataModule):
    """CIFAR-10 or CIFAR-100, as images of shape (3, 32, 32) with values from 0 to 1.

    Args:
        data_dir: torchvision's root folder, or an .npz file of ``images`` and ``labels``. None is the download folder.
            torchvision checks each file's checksum before it reads it.
        variant: 10 or 100.
        download: Fetch the files if they are missing.
        selection: See ``LabelledDataModule``.
    """

    def __init__(
        self, data_dir: FileName | None = None, variant: int = 10, *, download: bool = False, **selection: Any
    ) -> None:
        if variant not in (10, 100):
            raise ValueError(f"variant must be 10 or 100, got {variant!r}")
        super().__init__(f"CIFAR{variant}", data_dir, download, **selection)

    def _read(self) -> tuple[Labelled, Labelled | None]:
        if self._folder.is_file():
            return as_labelled(read_rows(self._folder, labelled=True)), None
        train, test = (
            Labelled(as_images(torch.from_numpy(split.data)), np.array(split.targets))
            for split in (self._open(train=True), self._open(train=False))
        )
        return train, test


class MNISTDataModule(_TorchvisionDataModule):
    """MNIST, as images of shape (1, 28, 28) with values from 0 to 1.

    Args:
        data_dir: torchvision's root folder, or a folder of IDX files, gzipped or not. If it has only the test files,
            they serve as the training rows. None is the download folder.
        download: Fetch the files if they are missing.
        selection: See ``LabelledDataModule``.
    """

    _KIND = "MNIST"

    def __init__(self, data_dir: FileName | None = None, *, download: bool = False, **selection: Any) -> None:
        super().__init__(self._KIND, data_dir, download, **selection)

    def _read(self) -> tuple[Labelled, Labelled | None]:
        for folder in (self._folder / self._kind / "raw", self._folder):
            splits = [split for prefix in ("train", "t10k") if (split := _read_idx_split(folder, prefix)) is not None]
            if splits:
                return splits[0], splits[1] if len(splits) > 1 else None
        raise self._missing()


class FashionMNISTDataModule(MNISTDataModule):
    """Fashion-MNIST, with the arguments of ``MNISTDataModule``."""

    _KIND = "FashionMNIST"


class DigitsDataModule(LabelledDataModule):
    """scikit-learn's 1,797 digits, of shape (1, 8, 8), which need no download. See ``LabelledDataModule``."""

    name = "scikit-learn's digits"

    def _read(self) -> tuple[Labelled, None]:
        from sklearn.datasets import load_digits  # slow to import

        digits = load_digits()
        return Labelled(as_images(torch.from_numpy(digits.images).float() / 16), digits.target), None


def _read_idx_split(folder: Path, prefix: str) -> Labelled | None:
    found = [sorted(folder.glob(f"{prefix}-{part}?idx?-ubyte*")) for part in ("images", "labels")]
    if not found[0]:
        return None
    if not found[1]:
        raise FileNotFoundError(f"{found[0][0]} has no {prefix}-labels-idx1-ubyte beside it; copy that file too")
    with naming(found[0][0]):
        images = as_images(torch.from_numpy(_read_idx(found[0][0])))
    with naming(found[1][0]):
        return Labelled(images, tidy_labels(_read_idx(found[1][0]), len(images)).astype(np.int64))


def _read_idx(path: Path) -> np.ndarray:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    if len(data) < 8 or data[:3] != b"\0\0\x08":
        raise ValueError("it is not an IDX file of bytes; download it again")
    shape = np.frombuffer(data, ">u4", data[3], 4).tolist()
    values = np.frombuffer(data, np.uint8, offset=4 + 4 * len(shape))
    if len(values) != math.prod(shape):
        raise ValueError(f"it is truncated, with {len(values):,} of {math.prod(shape):,} bytes; download it again")
    return values.reshape(shape).copy()


_NAMES = ("digits", "mnist", "fashion-mnist", "cifar10", "cifar100")


def open_labelled(
    name: FileName,
    *,
    download: bool = False,
    image_size: int | None = None,
    choice: ColumnChoice | None = None,
    **selection: Any,
) -> LabelledDataModule:
    """Read a labelled data set, and return its datamodule, already set up.

    Args:
        name: A file, a folder (of pictures, of IDX files, or torchvision's CIFAR), or one of "digits", "mnist",
            "fashion-mnist", "cifar10" and "cifar100". A path that exists wins over a name.
        download: Fetch a named set if it is missing.
        image_size: For a folder of pictures.
        choice: For a table: which columns to read, and which holds the labels.
        selection: See ``LabelledDataModule``.
    """
    path = split_key(name)[0]
    data: LabelledDataModule
    if path.is_dir():
        data = _from_folder(path, image_size, selection)
    elif path.exists():
        data = LabelledFileDataModule(name, choice=choice, **selection)
    else:
        data = _from_name(str(name), download, selection)
    data.prepare_data()
    data.setup()
    return data


def match_columns(sets: Sequence[LabelledDataModule]) -> None:
    """Put the columns of set-up tables in the first one's order, by name.

    Raises:
        ValueError: If their names differ.
    """
    named = [data for data in sets if data.columns]
    for data in named[1:]:
        like = Rows(named[0].train.points, named[0].columns)
        data.train, data.test = (
            split._replace(points=aligned(Rows(split.points, data.columns), data.name, like, named[0].name).points)
            for split in (data.train, data.test)
        )
        data.columns = like.columns


def _from_folder(folder: Path, image_size: int | None, selection: dict[str, Any]) -> LabelledDataModule:
    for variant, inner in ((10, "cifar-10-batches-py"), (100, "cifar-100-python")):
        if folder.name == inner or (folder / inner).is_dir():
            return CIFARDataModule(folder.parent if folder.name == inner else folder, variant, **selection)
    for inner in (".", "raw"):
        if any((folder / inner).glob("*-images?idx3-ubyte*")):
            return MNISTDataModule(folder / inner, **selection)
    return ImageFolderDataModule(folder, size=image_size, **selection)


def _from_name(name: str, download: bool, selection: dict[str, Any]) -> LabelledDataModule:
    key = name.lower().replace("-", "").replace("_", "")
    if key == "digits":
        return DigitsDataModule(**selection)
    if key in ("mnist", "fashionmnist"):
        return (MNISTDataModule if key == "mnist" else FashionMNISTDataModule)(download=download, **selection)
    if key in ("cifar10", "cifar100"):
        return CIFARDataModule(variant=int(key.removeprefix("cifar")), download=download, **selection)
    raise FileNotFoundError(f"{name} does not exist; give a file, a folder, or one of: {', '.join(_NAMES)}")
