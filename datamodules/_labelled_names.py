"""From what a user types to a labelled datamodule."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from sw_lightning._common.paths import FileName, split_key
from sw_lightning.datamodules._image_folder import ImageFolderDataModule
from sw_lightning.datamodules._labelled import LabelledDataModule
from sw_lightning.datamodules._labelled_file import LabelledFileDataModule
from sw_lightning.datamodules._public_sets import (
    CIFARDataModule,
    DigitsDataModule,
    FashionMNISTDataModule,
    MNISTDataModule,
)
from sw_lightning.files import ColumnChoice, Rows, aligned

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
