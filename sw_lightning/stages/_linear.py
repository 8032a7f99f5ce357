"""Stages that shift and stretch."""

import torch
from torch import Tensor

from sw_lightning._common.gaussians import Symmetric, SymmetricMap, fit_moments
from sw_lightning.stages._batch import Batch
from sw_lightning.stages._stage import Stage

# Fewer rows cannot fix a covariance.
LEAST_STRETCHED_ROWS = 30


class ShiftStage(Stage):
    """``T(x) = x + m' - m``, for the two clouds' means."""

    name = "mean shift"
    shift: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("shift", torch.empty(0))

    def fit(self, training: Batch, validation: Batch | None) -> None:
        self.refit(training)

    def refit(self, rows: Batch) -> None:
        source, target = rows.means()
        self.shift = (target - source).float()

    def forward(self, rows: Tensor) -> Tensor:
        return rows + self.shift

    def inverse(self, rows: Tensor) -> Tensor:
        return rows - self.shift


class GaussianStage(Stage):
    """The map of ``GaussianMap``, for weighted rows too."""

    name = "Gaussian map"
    centres: Tensor
    units: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centres", torch.empty(0))
        self.register_buffer("units", torch.empty(0))
        self.matrix = SymmetricMap(0)

    def fit(self, training: Batch, validation: Batch | None) -> None:
        self.refit(training)

    def refit(self, rows: Batch, stretch: bool = True) -> None:
        """Without ``stretch`` it is only a shift."""
        moments = fit_moments(rows.source, rows.target, weights=(rows.source_weights, rows.target_weights))
        self.centres = torch.stack(moments.means).float()
        self.units = torch.stack([moments.units, moments.units * moments.varies]).float()
        self.matrix = SymmetricMap(len(moments.units), len(moments.transport.core) if stretch else 1)
        if stretch:
            self.matrix.assign(moments.transport)

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addcmul(self.centres[1], self.matrix((rows - self.centres[0]) / self.units[0]), self.units[1])

    def inverse(self, rows: Tensor) -> Tensor:
        matrix = self.matrix
        back = SymmetricMap(rows.shape[1], len(matrix.core)).to(rows)
        back.assign(Symmetric(matrix.core.double(), matrix.rest, matrix.axes).power(-1))
        return torch.addcmul(self.centres[0], back((rows - self.centres[1]) / self.units[0]), self.units[0])
