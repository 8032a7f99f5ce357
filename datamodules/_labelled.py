"""Labelled data sets: what all share, and those in the user's own files and folders."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset

from sw_lightning._common.checks import check_count
from sw_lightning._common.paths import FileName
from sw_lightning.files import ColumnChoice, Rows, picture_files, read_pictures, read_rows, tidy_labels
from sw_lightning.labelled import Labelled


class LabelledDataModule(LightningDataModule):
    """The base of the labelled datamodules, whose batches are ``(rows, class numbers)``.

    Args:
        classes: The labels to keep. None keeps all.
        shots: Keep this many random training rows of each class.
        max_samples: Keep at most this many random training rows in all.
        batch_size: Rows in a batch, on each device.
        seed: Chooses the rows that are kept.

    Attributes:
        name: What the data is, for reports.
        train: After ``setup``, the chosen rows, in their original order.
        train_rows: Their places in the whole set, counted from 0.
        test: The set's own test split, or else the rows that were not chosen. It may be empty.
        classes: After ``setup``, the labels, sorted. A class number is a place in this list.
        columns: After ``setup``, a table's features by name, or None.
    """

    name: str
    train: Labelled
    train_rows: list[int]
    test: Labelled

    def __init__(
        self,
        *,
        classes: Sequence[Any] | None = None,
        shots: int | None = None,
        max_samples: int | None = None,
        batch_size: int = 256,
        seed: int = 0,
    ) -> None:
        super().__init__()
        for name, count in (("shots", shots), ("max_samples", max_samples), ("batch_size", batch_size)):
            if count is not None:
                check_count(name, count)
        check_count("seed", seed, 0)
        self._wanted = None if classes is None else [str(label).strip() for label in classes]
        self.shots = shots
        self.max_samples = max_samples
        self.batch_size = batch_size
        self.seed = seed
        self.classes: list[Any] = []
        self.columns: list[str] | None = None

    def _read(self) -> tuple[Labelled, Labelled | None]:
        """All training rows, and the test split if there is one. Images may still be bytes."""
        raise NotImplementedError

    def setup(self, stage: str | None = None) -> None:
        if hasattr(self, "train"):
            return
        whole, test = self._read()
        self.classes = np.unique(whole.labels).tolist()
        if self._wanted is not None:
            known = [str(label) for label in self.classes]
            wanted = [label if label in known else label.lower() for label in self._wanted]
            if missing := [label for label in wanted if label not in known] or not wanted:
                raise ValueError(f"{self.name} has no class {missing}; its classes are: {', '.join(known[:30])}")
            self.classes = [label for label in self.classes if str(label) in wanted]
        allowed = np.isin(whole.labels, self.classes)
        chosen = self._choose(whole.labels, allowed)
        self.train = _rows(whole, chosen)
        self.train_rows = np.flatnonzero(chosen).tolist()
        self.test = _rows(whole, allowed & ~chosen) if test is None else _rows(test, np.isin(test.labels, self.classes))

    def _choose(self, labels: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        rows = np.random.default_rng(self.seed).permutation(len(labels))
        rows = rows[allowed[rows]]
        if self.shots is not None:
            by_class = [rows[labels[rows] == label] for label in self.classes]
            for label, members in zip(self.classes, by_class, strict=True):
                if len(members) < self.shots:
                    raise ValueError(
                        f"class {label!r} of {self.name} has {len(members)} rows, fewer than the {self.shots} asked "
                        "for each class; ask for fewer, or leave the class out"
                    )
            rows = rows[np.isin(rows, [members[: self.shots] for members in by_class])]
        return np.isin(np.arange(len(labels)), rows[: self.max_samples])

    def _loader(self, split: str) -> DataLoader[Any]:
        self.setup()
        points, labels = getattr(self, split)
        rows = _WholeBatches(points, torch.from_numpy(np.searchsorted(self.classes, labels)))
        return DataLoader(rows, self.batch_size, shuffle=split == "train", collate_fn=tuple)

    def train_dataloader(self) -> DataLoader[Any]:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")

    def test_dataloader(self) -> DataLoader[Any]:
        return self._loader("test")


class _WholeBatches(TensorDataset):
    def __getitems__(self, indices: list[int]) -> tuple[Tensor, ...]:
        return self[indices]


def _rows(data: Labelled, mask: np.ndarray) -> Labelled:
    points = data.points if mask.all() else data.points[torch.from_numpy(mask)]
    if points.dtype == torch.uint8:
        points = points.to(torch.float32, memory_format=torch.contiguous_format).div_(255)
    return Labelled(points, data.labels[mask])


def as_images(pixels: Tensor) -> Tensor:
    """(N, C, H, W) from (N, H, W), (N, H, W, C) or itself."""
    if pixels.ndim == 4 and pixels.shape[3] <= 4 < pixels.shape[1]:
        return pixels.permute(0, 3, 1, 2)
    return pixels[:, None] if pixels.ndim == 3 else pixels


class LabelledFileDataModule(LabelledDataModule):
    """A file of arrays with images or features and their ``labels``, or a table with a label column.

    An array named ``images`` is laid out as (N, C, H, W), and divided by 255 if it holds whole numbers up to 255.
    Any other array is used as it is.

    Args:
        path: The file. ``file.npz:key`` picks one of several arrays as the points.
        choice: Which columns of a table to read, and which column or array holds the labels.
        selection: See ``LabelledDataModule``.
    """

    def __init__(self, path: FileName, *, choice: ColumnChoice | None = None, **selection: Any) -> None:
        super().__init__(**selection)
        self.name = str(path)
        self._choice = choice

    def _read(self) -> tuple[Labelled, None]:
        rows = read_rows(self.name, self._choice, labelled=True)
        self.columns = rows.columns
        return as_labelled(rows), None


def as_labelled(rows: Rows) -> Labelled:
    assert rows.labels is not None
    points = rows.points
    if rows.key == "images":
        points = as_images(points)
        if points.min() >= 0 and 1 < points.max() <= 255 and not points.frac().any():
            points = points.to(torch.uint8)
    return Labelled(points.contiguous(), rows.labels)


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
        self.name = str(folder)
        self._folder = Path(folder).expanduser()
        self._size = size

    def _read(self) -> tuple[Labelled, None]:
        files = picture_files(self._folder)
        return Labelled(read_pictures([self._folder / path for path in files], self._size), _folder_labels(files)), None


def _folder_labels(files: Sequence[Path]) -> np.ndarray:
    """The class of each of a folder's ``picture_files``: its subfolder's name, or "unlabelled"."""
    return tidy_labels(np.array([path.parts[0] if len(path.parts) > 1 else "unlabelled" for path in files]), len(files))
