"""Distributions on the sphere, and schedules for their concentration."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.numerics import unit
from sw_lightning._common.random import Draws


def check_kappa(kappa: float) -> None:
    if not isinstance(kappa, int | float) or not 0 <= kappa < math.inf:
        raise ValueError(f"kappa must be a finite number of at least 0, got {kappa!r}")


def sample_power_spherical(locations: Tensor, kappa: float, generator: torch.Generator | None = None) -> Tensor:
    """Draw from the density proportional to ``(1 + <mu, theta>)^kappa`` (De Cao and Aziz, 2020).

    Args:
        locations: Unit vectors mu, shape (L, d).
        kappa: The concentration. The mean of ``<mu, theta>`` is ``kappa / (kappa + d - 1)``.
        generator: None follows the global seed.

    Returns:
        One draw for each location, shape (L, d), differentiable in the locations.
    """
    check_kappa(kappa)
    count, dim = locations.shape
    if dim == 1:
        return locations
    draws = Draws(generator, locations.dtype, locations.device)
    return _at_cosines(locations, 2 * draws.numpy().beta((dim - 1) / 2 + kappa, (dim - 1) / 2, count) - 1, draws)


def sample_von_mises_fisher(locations: Tensor, kappa: float, generator: torch.Generator | None = None) -> Tensor:
    """Draw from the density proportional to ``exp(kappa <mu, theta>)``, by rejection (Wood, 1994).

    Arguments and result are as for ``sample_power_spherical``. On a line both return the locations, since a
    direction and its opposite are the same slice.
    """
    check_kappa(kappa)
    count, dim = locations.shape
    if dim == 1:
        return locations
    draws = Draws(generator, locations.dtype, locations.device)
    rng = draws.numpy()
    freedom = dim - 1
    b = freedom / (2 * kappa + math.hypot(2 * kappa, freedom))
    mode = (1 - b) / (1 + b)
    cosines = np.empty(0)
    while len(cosines) < count:
        z = rng.beta(freedom / 2, freedom / 2, 2 * count)
        proposed = (1 - (1 + b) * z) / (1 - (1 - b) * z)
        log_ratio = kappa * (proposed - mode) + freedom * np.log((1 - mode * proposed) / (1 - mode**2))
        cosines = np.concatenate([cosines, proposed[log_ratio >= -rng.standard_exponential(2 * count)]])
    return _at_cosines(locations, cosines[:count], draws)


def orthogonal_directions(locations: Tensor, draws: Draws) -> Tensor:
    """A uniform unit vector orthogonal to each location."""
    vectors = draws.normal(*locations.shape)
    for _ in range(2):  # once more, for a draw that was nearly parallel to its location
        vectors = unit(vectors - (vectors * locations).sum(1, keepdim=True) * locations)
    return vectors


def _at_cosines(locations: Tensor, cosines: np.ndarray, draws: Draws) -> Tensor:
    sines = draws.tensor(np.sqrt(np.maximum(1 - cosines**2, 0)))
    return draws.tensor(cosines)[:, None] * locations + sines[:, None] * orthogonal_directions(locations, draws)


@dataclass
class KappaSchedule:
    """``kappa = g start + (1 - g) end``, where ``g = (1 - call / (length - 1))^10``. Constant with no end."""

    start: float
    end: float | None
    length: int | None
    calls: int = 0

    def __post_init__(self) -> None:
        check_kappa(self.start)
        if (self.end is None) != (self.length is None):
            raise ValueError(f"give both kappa_end and kappa_steps or neither, got {self.end} and {self.length}")
        if self.end is not None and self.length is not None:
            check_kappa(self.end)
            check_count("kappa_steps", self.length, 2)

    def next(self, advance: bool) -> float:
        if self.end is None or self.length is None:
            return self.start
        share = max(0.0, 1 - self.calls / (self.length - 1)) ** 10
        self.calls += advance
        return share * self.start + (1 - share) * self.end
