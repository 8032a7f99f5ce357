"""What a loss against a law would be for a perfect sample."""

import numpy as np
import torch

from sw_lightning._common.checks import check_count
from sw_lightning._common.random import derived_generator, derived_seed
from sw_lightning.loss._function import sliced_wasserstein, spherical_sliced_wasserstein
from sw_lightning.loss._laws import (
    Law,
    Profile,
    UniformSphere,
    cell_means,
    check_law,
    is_law,
    profile_of,
    sample_law,
    shift_and_stretch,
)

_SIMULATIONS, _NODES = 64, 16


def sampling_floor(law: Law, rows: int, dim: int, *, p: float = 2, spherical: bool = False) -> float:
    """The mean SW_p^p (no root) between ``law`` and ``rows`` independent rows of it, in ``dim`` dimensions.

    A loss that has come down to this has nothing left to give. It is exact where the loss has a closed form. Otherwise
    it is the mean of 64 simulations, and holds the noise of the loss's own sample of the law too.

    Args:
        law: The target.
        rows: n, over all ranks.
        dim: d.
        p: The cost's order.
        spherical: For ``spherical_sliced_wasserstein``.
    """
    check_count("rows", rows)
    check_count("dim", dim)
    if not is_law(law):
        raise ValueError(f"law must be a torch.distributions law or UniformSphere(), got {type(law).__name__}")
    check_law(law, dim)
    if p == 2 and spherical and isinstance(law, UniformSphere):
        return 1 / (12 * rows)
    if p == 2 and not spherical and (profile := profile_of(law, dim)) is not None:
        stretches = shift_and_stretch(law, torch.eye(dim, dtype=torch.float64))[1]
        return stretches.square().mean().item() * _floor_of(profile, rows)
    loss, generator = spherical_sliced_wasserstein if spherical else sliced_wasserstein, derived_generator("floor")
    samples = (sample_law(law, rows, torch.empty(0, dim), derived_seed("floor", turn)) for turn in range(_SIMULATIONS))
    return sum(loss(sample, law, p=p, generator=generator).item() for sample in samples) / _SIMULATIONS


def _floor_of(profile: Profile, rows: int) -> float:
    """The i-th smallest of n values lies at a level of law Beta(i, n + 1 - i). Its mean is found by quadrature."""
    from scipy.special import betaincinv, ndtr

    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    ranks = np.arange(1, rows + 1)[:, None]
    values = profile.quantiles(torch.from_numpy(betaincinv(ranks, rows + 1 - ranks, ndtr(nodes))))
    means = cell_means(profile, rows, torch.float64, torch.device("cpu"))[0]
    return 2 * profile.variance - 2 * (means * (values @ torch.from_numpy(weights / weights.sum()))).mean().item()
