"""The covariance spectrum of a sample, through the smaller of its Gram and covariance matrices."""

from functools import cached_property

import torch
from torch import Tensor

from sw_lightning._common.numerics import full_precision, widest_float


def _square_sum(values: Tensor) -> float:
    return torch.linalg.vector_norm(values, dtype=widest_float(values.device)).item() ** 2


class Spectrum:
    """The pooled covariance S of one or more clouds of shape (points, d).

    Each cloud is centred on its own mean, since a shift between clouds would pass for one huge eigenvalue.

    Attributes:
        dim: d.
        degrees_of_freedom: The number of points less the number of clouds.
        resolution: The variance that rounding alone could give a direction.
    """

    def __init__(self, *clouds: Tensor) -> None:
        clouds = tuple(cloud.detach().flatten(1) for cloud in clouds if len(cloud))
        precision = max(torch.finfo(c.dtype if c.is_floating_point() else torch.float32).eps for c in clouds)
        clouds = tuple(cloud if cloud.dtype == torch.float64 else cloud.float() for cloud in clouds)
        if clouds[0].device.type == "mps":  # which has no float64
            clouds = tuple(cloud.cpu() for cloud in clouds)
        self._centred = torch.cat([cloud - cloud.mean(0) for cloud in clouds])
        self.dim = self._centred.shape[1]
        self.degrees_of_freedom = max(1, len(self._centred) - len(clouds))
        self.resolution = precision**2 * max(_square_sum(cloud) / cloud.numel() for cloud in clouds)

    def _gram(self, centred: Tensor) -> Tensor:
        with full_precision(centred.device):
            return centred @ centred.T if len(centred) <= self.dim else centred.T @ centred

    @cached_property
    def trace(self) -> float:
        """tr S, the total variance."""
        return _square_sum(self._centred) / self.degrees_of_freedom

    @cached_property
    def concentration(self) -> float:
        """tr(S^2) / (tr S)^2, found without an eigendecomposition."""
        scaled = self._centred / (self.trace * self.degrees_of_freedom) ** 0.5
        return self._gram(scaled).square().sum().item()

    @cached_property
    def eigenvalues(self) -> Tensor:
        """The min(points, d) largest eigenvalues of S in float64, descending."""
        return torch.linalg.eigvalsh(self._gram(self._centred.double())).flip(0).clamp_min(0) / self.degrees_of_freedom

    def variance_along(self, directions: Tensor) -> Tensor:
        """theta' S theta for each row of ``directions`` (L, d)."""
        with full_precision(self._centred.device):
            return (directions.to(self._centred) @ self._centred.T).double().square().sum(1) / self.degrees_of_freedom
