"""The user's own labelled arrays and tables."""

from typing import Any

import torch

from sw_lightning._common.paths import FileName
from sw_lightning.datamodules._labelled import LabelledDataModule, as_images
from sw_lightning.files import ColumnChoice, Rows, read_rows
from sw_lightning.labelled import Labelled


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
        self.name, self._choice = str(path), choice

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
