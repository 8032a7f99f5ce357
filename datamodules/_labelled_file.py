"""The user's own labelled arrays and tables."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sw_lightning.datamodules._arrays import (
    TABLE_SUFFIXES,
    FileName,
    choose_points,
    naming,
    read_arrays,
    split_key,
    tidy_labels,
    to_points,
)
from sw_lightning.datamodules._labelled import Labelled, LabelledDataModule, as_images

_LABEL_NAMES = ("labels", "label", "y", "targets", "target", "classes", "class", "category")


class LabelledFileDataModule(LabelledDataModule):
    """An .npz or .pt file with images or features and their ``labels``, or a CSV or TSV file with a label column.

    An array named ``images`` is laid out as (N, C, H, W), and divided by 255 if it holds whole numbers up to 255.
    Any other array is used as it is.

    Args:
        path: The file. ``file.npz:key`` picks one of several arrays as the points.
        selection: See ``LabelledDataModule``.
    """

    def __init__(self, path: FileName, **selection: Any) -> None:
        super().__init__(**selection)
        self.name = str(path)

    def _read(self) -> tuple[Labelled, None]:
        return read_labelled_file(*split_key(self.name)), None


def read_labelled_file(path: Path, key: str | None = None) -> Labelled:
    with naming(path):
        if path.suffix.lower() in TABLE_SUFFIXES:
            from sw_lightning.datamodules._tables import read_table  # pandas is slow to import

            array, columns = read_table(path)
            labels = columns[next(iter(columns)) if len(columns) == 1 else _label_name(columns, "column")]
        else:
            arrays = read_arrays(path)
            labels = arrays.pop(_label_name(arrays, "array"))
            key = choose_points(arrays, key, path)
            array = arrays[key]
        points = to_points(array)
        labels = _plain_labels(tidy_labels(labels, len(points)))
    if key == "images":
        points = as_images(points)
        if points.min() >= 0 and 1 < points.max() <= 255 and (array.dtype.kind in "iu" or not points.frac().any()):
            points = points.to(torch.uint8)
    return Labelled(points.contiguous(), labels)


def _label_name(names: Collection[str], kind: str) -> str:
    for name in _LABEL_NAMES:
        if name in names:
            return name
    found = f" among {', '.join(names)}" if len(names) > 1 else ""
    raise ValueError(f"it has no {kind} named 'labels'{found}; save the labels with the points, under that name")


def _plain_labels(labels: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, however they were saved."""
    missing = labels == "" if labels.dtype.kind == "U" else labels != labels
    if missing.any():
        raise ValueError(f"row {missing.argmax()} (counted from 0) has no label; fill it in, or remove the row")
    if labels.dtype.kind == "U" and all(label.lstrip("-").removesuffix(".0").isdecimal() for label in set(labels)):
        labels = labels.astype(float) if np.char.str_len(labels).max() < 16 else labels
    return labels.astype(np.int64) if labels.dtype.kind == "f" and not (labels % 1).any() else labels
