"""Directions that ignore the data and cover the sphere evenly."""

import math

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

from sw_lightning._common.numerics import orthonormalise, unit
from sw_lightning.slicers._base import Clouds, Slicer
from sw_lightning.theory import essf


class UniformSlicer(Slicer):
    """``sw``: independent uniform directions (Rabin et al., 2012)."""

    def scaling(self, ambient_dim: int, effective_dim: float, p: float) -> float | None:
        return essf(ambient_dim, effective_dim, p)


class QMCSlicer(UniformSlicer):
    """``qmc``: an evenly spread set, randomised afresh at each call (Nguyen, Bariletto and Ho, 2024).

    Every direction is uniform, so the loss is unbiased for SW_p^p, with less variance than ``sw``. In two and three
    dimensions the set is a randomly turned fan or spiral on half the sphere, since opposite directions give the same
    slice. Above that it is a digitally shifted Sobol set, mapped through the normal quantile function.
    """

    def __init__(self) -> None:
        super().__init__()
        self._points: Tensor | None = None

    def directions(self, clouds: Clouds, num_slices: int) -> Tensor:
        if clouds.dim > SobolEngine.MAXDIM:
            raise ValueError(f"qmc supports up to {SobolEngine.MAXDIM} dimensions, got {clouds.dim}; use slicer='sw'")
        if self._points is None or self._points.shape != (num_slices, clouds.dim):
            self._points = _even_set(num_slices, clouds.dim)
        if clouds.dim <= 3:
            rotation = orthonormalise(clouds.random.normal(clouds.dim, clouds.dim))
            return self._points.to(rotation.dtype).to(rotation.device) @ rotation
        shift = (clouds.random.uniform(clouds.dim) * 2**_SOBOL_BITS).long()
        levels = ((self._points.to(shift.device) ^ shift).to(clouds.random.dtype) + 0.5) / 2**_SOBOL_BITS
        return unit(torch.erfinv(2 * levels - 1))  # normal, up to a factor; Apple's MPS has no ndtri


# Few enough that float32 holds every level exactly, and none rounds to 0 or 1.
_SOBOL_BITS = 22


def _even_set(count: int, dim: int) -> Tensor:
    if dim > 3:
        return (SobolEngine(dim).draw(count, dtype=torch.float64) * 2**_SOBOL_BITS).long()
    index = torch.arange(count, dtype=torch.float64)
    if dim == 1:
        return torch.ones_like(index)[:, None]
    if dim == 2:
        angle = math.pi * index / count
        return torch.stack([angle.cos(), angle.sin()], dim=1)
    height = (index + 0.5) / count
    golden_turns = index * math.pi * (3 - math.sqrt(5))
    radius = (1 - height**2).sqrt()
    return torch.stack([radius * golden_turns.cos(), radius * golden_turns.sin(), height], dim=1)
