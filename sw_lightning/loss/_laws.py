"""Laws as targets: their samples, and their slices where those have a closed form."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MultivariateNormal, Normal

from sw_lightning._common.modes import same_randomness
from sw_lightning._common.numerics import full_precision, host_double, unit, widest_float


@dataclass(frozen=True)
class UniformSphere:
    """The uniform distribution on the unit sphere, as a target. It takes the dimension of the rows that it is compared
    with.
    """


Law = Distribution | UniformSphere
"""A ``torch.distributions`` object of one row, or of one value that all columns follow independently, or the sphere's.
"""


def is_law(target: object) -> TypeGuard[Law]:
    """Whether ``target`` is a ``Law``, and not a cloud."""
    return isinstance(target, (Distribution, UniformSphere))


def check_law(law: Law, dim: int) -> None:
    if isinstance(law, UniformSphere):
        return
    shape = (*law.batch_shape, *law.event_shape)
    if shape != (dim,) and (law.event_shape or shape not in ((), (1,))):
        raise ValueError(
            f"the distribution {type(law).__name__} draws values of shape {shape}, and x has {dim} features; "
            f"give a distribution of shape ({dim},), or a scalar one for all of them"
        )


def sample_law(law: Law, count: int, like: Tensor, seed: int) -> Tensor:
    """``count`` rows of ``law``, with the width, the type and the device of ``like``. No random state is changed."""
    check_law(law, dim := like.shape[-1])
    dtype = like.dtype if like.dtype == torch.float64 else torch.float32
    with same_randomness(like.device, seed), full_precision(like.device):
        if isinstance(law, UniformSphere):
            return unit(torch.randn(count, dim, dtype=dtype, device=like.device))
        draw = law.rsample if law.has_rsample else law.sample
        is_scalar = not law.event_shape and law.batch_shape.numel() == 1
        return draw(torch.Size((count, dim) if is_scalar else (count,))).reshape(count, dim).to(dtype).to(like.device)


class Profile(NamedTuple):
    """The distribution, of mean 0, that every slice has after a shift and a stretch: the standard normal one, or a
    sphere's.
    """

    sphere_dim: int | None = None

    @property
    def variance(self) -> float:
        return 1 / (self.sphere_dim or 1)

    def quantiles(self, levels: Tensor) -> Tensor:
        if self.sphere_dim is None:
            least = torch.finfo(levels.dtype).eps
            return torch.special.ndtri(levels.clamp(least, 1 - least))
        from scipy.special import betaincinv

        shape = (self.sphere_dim - 1) / 2
        shares = betaincinv(shape, shape, host_double(levels).clamp(0, 1).numpy())
        return torch.from_numpy(2 * shares - 1).to(levels.dtype).to(levels.device)

    def upper_moments(self, levels: Tensor) -> Tensor:
        """The integral of the quantiles from each level to 1."""
        values = self.quantiles(levels.detach())
        if self.sphere_dim is None:
            moments = torch.exp(-values.square() / 2) / math.sqrt(2 * math.pi)
        else:
            shape = (self.sphere_dim - 1) / 2
            beta = math.exp(math.lgamma(0.5) + math.lgamma(shape) - math.lgamma(shape + 0.5))
            moments = (1 - values.square()).clamp_min(0) ** shape / (2 * shape * beta)
        return moments - values * (levels - levels.detach())


@lru_cache(64)
def cell_means(profile: Profile, count: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, float]:
    """The profile's mean in each of ``count`` cells of equal mass, and the variance that is left inside the cells."""
    with torch.inference_mode(False):
        moments = profile.upper_moments(torch.arange(1, count, dtype=torch.float64, device="cpu") / count)
        means = -count * torch.nn.functional.pad(moments, (1, 1)).diff()
        return means.to(dtype).to(device), profile.variance - means.square().mean().item()


def profile_of(law: Law, dim: int) -> Profile | None:
    """None if the distribution's slices have no closed form."""
    if isinstance(law, UniformSphere):
        return Profile(dim) if dim > 1 else None
    return Profile() if type(_unwrapped(law)) in (Normal, MultivariateNormal) else None


def shift_and_stretch(law: Law, directions: Tensor) -> tuple[Tensor, Tensor]:
    """What turns the profile into the distribution's slice along each of ``directions`` (..., d).

    Both have shape (..., 1).
    """

    def here(parameter: Tensor) -> Tensor:
        if parameter.ndim == 0 and parameter.is_cpu:  # a device takes a number without a copy
            return parameter.to(directions.dtype)
        return parameter.to(directions.dtype).to(directions.device, non_blocking=directions.is_cuda)

    if isinstance(law, UniformSphere):
        shift = torch.zeros_like(directions[..., :1])
        spread = directions
    else:
        normal = _unwrapped(law)
        shift = (directions * here(normal.mean)).sum(-1, keepdim=True)
        is_full = isinstance(normal, MultivariateNormal)
        spread = directions @ here(normal.scale_tril) if is_full else directions * here(normal.stddev)  # type: ignore[attr-defined]
    return shift, torch.linalg.vector_norm(spread, dim=-1, keepdim=True)


def _unwrapped(law: Distribution) -> Distribution:
    return law.base_dist if isinstance(law, Independent) else law


def weighted_costs(ascending: Tensor, levels: Tensor, stretch: Tensor, profile: Profile) -> Tensor:
    """W_2^2 from sorted points (..., n), with their cumulative weights, to the stretched profile."""
    wide = widest_float(ascending.device)
    points = ascending.to(wide)
    stretch = stretch[..., 0].to(wide)
    masses = levels.diff(prepend=torch.zeros_like(levels[..., :1]))
    cross = (points.diff() * profile.upper_moments(levels[..., :-1])).sum(-1)
    costs = (masses * points.square()).sum(-1) - 2 * stretch * cross + stretch.square() * profile.variance
    return costs.to(ascending.dtype)
