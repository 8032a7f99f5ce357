"""The distance between labelled data sets, as a metric."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from sw_lightning._common.checks import choose, encode_labels
from sw_lightning._common.random import derived_seed
from sw_lightning.labelled import METHODS, dataset_distance
from sw_lightning.metrics._rows import RowsMetric


class DatasetDistance(RowsMetric):
    """``dataset_distance`` (rooted) between all labelled rows seen, on the same slices at every call.

    Args:
        method: As for ``dataset_distance``.
        num_slices: L.
        seed: Chooses the slices.
    """

    x_labels: list[Tensor]
    y_labels: list[Tensor]

    def __init__(self, method: str = "swb1dg", num_slices: int = 1000, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.method, self.num_slices, self.seed = choose("method", method, METHODS), num_slices, seed
        self.add_state("x_labels", [], dist_reduce_fx="cat")
        self.add_state("y_labels", [], dist_reduce_fx="cat")

    def update(self, x1: Tensor, labels1: Any, x2: Tensor, labels2: Any) -> None:
        """Add rows of shapes (n, d) and (m, d), with one label of any kind for each."""
        encoded = [encode_labels("labels1", labels1, len(x1)), encode_labels("labels2", labels2, len(x2))]
        self._add_rows(x1, x2)
        for state, (codes, names) in zip((self.x_labels, self.y_labels), encoded, strict=True):
            # A hash gives a label the same number in every batch and on every rank.
            keys = [
                derived_seed(str(int(name) if isinstance(name, float) and name % 1 == 0 else name)) for name in names
            ]
            state.append(torch.tensor(keys, dtype=torch.int64)[codes].to(self.device))

    def _list_dtypes(self) -> dict[str, torch.dtype]:
        return {**super()._list_dtypes(), "x_labels": torch.int64, "y_labels": torch.int64}

    def compute(self) -> Tensor:
        x, y = self._clouds()
        return dataset_distance(
            x,
            dim_zero_cat(self.x_labels),
            y,
            dim_zero_cat(self.y_labels),
            method=self.method,
            num_slices=self.num_slices,
            generator=torch.Generator().manual_seed(self.seed),
        )
