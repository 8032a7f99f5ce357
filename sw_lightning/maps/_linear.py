"""Linear operations."""

import torch
from torch import Tensor

from sw_lightning._common.gaussians import Matrix, Symmetric
from sw_lightning.maps._operation import Operation, Tensors


class Subspace(Tensors):
    """Coordinates ``(x - centre) @ project`` on a few axes. ``lift`` takes a change in them back to the columns."""

    holds = "centre project lift"

    def forward(self, rows: Tensor) -> Tensor:
        return (rows - self.centre) @ self.project

    def moved(self, rows: Tensor, change: Tensor) -> Tensor:
        """``rows`` with their coordinates changed by this much, and the rest as it was."""
        return rows + change @ self.lift


class Affine(Operation):
    """``centres[1] + matrix((x - centres[0]) / units[0]) * units[1]``, for a symmetric matrix."""

    name = "Gaussian map"
    holds = "centres units"

    def __init__(self, matrix: Matrix | None = None, **tensors: Tensor) -> None:
        super().__init__(**tensors)
        self.matrix = matrix or Matrix()

    def forward(self, rows: Tensor) -> Tensor:
        return torch.addcmul(self.centres[1], self.matrix((rows - self.centres[0]) / self.units[0]), self.units[1])

    def inverse(self, rows: Tensor) -> Tensor:
        back = matrix = self.matrix
        if matrix.core is not None:
            back = Matrix(*Symmetric(matrix.core.double(), matrix.rest, matrix.axes).power(-1)).to(rows)
        return torch.addcmul(self.centres[0], back((rows - self.centres[1]) / self.units[0]), self.units[0])
