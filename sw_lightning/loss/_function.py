"""The losses as functions, and the value that a perfect sample would have."""

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import check_count, check_order, wants_portable
from sw_lightning._common.random import derived_generator, derived_seed
from sw_lightning.loss._evaluation import evaluate_any, local_clouds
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
from sw_lightning.loss._objectives import PLAIN, GreatCircles, Objective, settled_target
from sw_lightning.loss._record import reported
from sw_lightning.slicers import Slicer, UniformSlicer, make_slicer

# Building a module takes as long as a tenth of a small loss, and these have no state.
_UNIFORM = UniformSlicer()
_GREAT_CIRCLES = GreatCircles()


def sliced_wasserstein(
    x: Tensor,
    y: Tensor | Law,
    *,
    slicer: str | Slicer = "sw",
    num_slices: int = 50,
    p: float = 2,
    root: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    directions: Tensor | None = None,
    generator: torch.Generator | None = None,
    backend: str = "auto",
) -> Tensor:
    """SW_p^p, the mean over directions theta of ``W_p^p(<theta, x>, <theta, y>)``; SW_p if ``root`` is set.

    The function never talks to other ranks. For the loss of a global batch, use ``SlicedWassersteinLoss``.

    Args:
        x: Shape (n, d), or (..., n, d) for a batch of clouds.
        y: Shape (m, d) or (..., m, d). Leading dimensions broadcast. It may also be a ``Law``. With p = 2 and uniform
            slices, ``Normal``, ``MultivariateNormal`` and ``UniformSphere()`` are taken in closed form. Otherwise n
            fresh rows of it are drawn.
        slicer: A ``Slicer``, or a name from ``sw_lightning.slicers.slicer_names()``.
        num_slices: L.
        p: The cost's order, at least 1.
        root: Take the p-th root. Its gradient is 0 where the clouds coincide.
        x_weights: Shape (n,) or (..., n), normalised here. None means equal weights. A point of weight zero has no
            effect and no gradient, whatever it holds, so clouds of different lengths can be padded.
        y_weights: Shape (m,) or (..., m), likewise.
        directions: Shape (L, d), or (..., L, d) for each pair's own. They are used as given, in place of the slicer's.
            The slicer still weights them.
        generator: The source of randomness, on any device. None follows the global seed.
        backend: "auto" for the device's tuned solver, or "portable" for plain torch.

    Returns:
        One value for each pair, shape (...). It is float64 if either cloud is, and else float32, under autocast too.

    Raises:
        ValueError: If shapes do not fit, a cloud is empty, or weights are negative or all zero.
    """
    chosen = _UNIFORM if slicer == "sw" else make_slicer(slicer)
    weights = (x_weights, y_weights)
    return _loss(PLAIN, x, y, chosen, num_slices, p, root, weights, directions, generator, wants_portable(backend))


def spherical_sliced_wasserstein(
    x: Tensor,
    y: Tensor | Law,
    *,
    slicer: str | Slicer = "sw",
    num_slices: int = 50,
    p: float = 2,
    root: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    directions: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The mean over great circles of W_p^p between the rows' angles on them (Bonet et al., 2023); rooted if ``root``.

    A circle has length 1. For the global batch, use ``SlicedWassersteinLoss(spherical=True)``.

    Args:
        x: Rows of length 1, shape (..., n, d).
        y: The same, shape (..., m, d), or a ``Law`` on the sphere. ``UniformSphere()`` has a closed form for p = 2.
        slicer: "sw", or "qmc" for circles that are spread more evenly.
        directions: Two orthonormal vectors for each circle, shape (L, 2, d) or (..., L, 2, d).

    The other arguments and the result are as for ``sliced_wasserstein``.

    Raises:
        ValueError: If a row on the CPU is not of length 1. A GPU is not waited for, and counts a row by its direction.
    """
    objective = Objective(spherical=True)
    weights = (x_weights, y_weights)
    circles = _GREAT_CIRCLES if slicer == "sw" else GreatCircles(slicer)
    return _loss(objective, x, y, circles, num_slices, p, root, weights, directions, generator)


def unbalanced_sliced_wasserstein(
    x: Tensor,
    y: Tensor | Law,
    *,
    rho: float = 1.0,
    slicer: str | Slicer = "sw",
    num_slices: int = 50,
    p: float = 2,
    root: bool = False,
    x_weights: Tensor | None = None,
    y_weights: Tensor | None = None,
    directions: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The mean over slices of the least ``cost + rho KL(a' | a) + rho KL(b' | b)`` (Bonet et al., 2025); no root.

    On each slice the weights a and b may change to a' and b', so mass that would have to move far is dropped. Each
    slice is solved to convergence, on the CPU. For the global batch, use ``SlicedWassersteinLoss(rho=...)``.

    Args:
        rho: The price of changing mass, in the cost's units. A move that costs much more than it along a slice is not
            made. As it grows, the loss tends to ``sliced_wasserstein``.

    The other arguments and the result are as for ``sliced_wasserstein``. There is no second derivative.

    Raises:
        ValueError: If ``rho`` is not above 0.
    """
    chosen = _UNIFORM if slicer == "sw" else make_slicer(slicer)
    weights = (x_weights, y_weights)
    return _loss(Objective.checked(False, rho), x, y, chosen, num_slices, p, root, weights, directions, generator)


def _loss(
    objective: Objective,
    x: Tensor,
    y: Tensor | Law,
    slicer: Slicer,
    num_slices: int,
    p: float,
    root: bool,
    weights: tuple[Tensor | None, Tensor | None],
    directions: Tensor | None,
    generator: torch.Generator | None,
    portable: bool = False,
) -> Tensor:
    check_order(p)
    check_count("num_slices", num_slices)
    rows, objective = settled_target(x, y, weights[1], objective, p, slicer, generator)
    clouds = local_clouds(x, rows, *weights, p, portable, generator, objective)
    return reported(evaluate_any(clouds, slicer, num_slices, root, directions, objective), objective.law)


_SIMULATIONS = 64
_NODES = 16


def sampling_floor(law: Law, rows: int, dim: int, *, p: float = 2, spherical: bool = False) -> float:
    """The mean SW_p^p (no root) between ``law`` and ``rows`` independent rows of it, in ``dim`` dimensions.

    A loss that has come down to this has nothing left to give. It is exact where the loss has a closed form. Otherwise
    it is the mean of 64 simulations, and holds the noise of the loss's own sample of the distribution too.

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
        raise ValueError(f"law must be a torch.distributions object or UniformSphere(), got {type(law).__name__}")
    check_law(law, dim)
    if p == 2 and spherical and isinstance(law, UniformSphere):
        return 1 / (12 * rows)
    if p == 2 and not spherical and (profile := profile_of(law, dim)) is not None:
        stretches = shift_and_stretch(law, torch.eye(dim, dtype=torch.float64))[1]
        return stretches.square().mean().item() * _floor_of(profile, rows)
    loss = spherical_sliced_wasserstein if spherical else sliced_wasserstein
    generator = derived_generator("floor")
    samples = (sample_law(law, rows, torch.empty(0, dim), derived_seed("floor", turn)) for turn in range(_SIMULATIONS))
    return sum(loss(sample, law, p=p, generator=generator).item() for sample in samples) / _SIMULATIONS


def _floor_of(profile: Profile, rows: int) -> float:
    """The i-th smallest of n values lies at a level of distribution Beta(i, n + 1 - i). Its mean is found by
    quadrature.
    """
    from scipy.special import betaincinv, ndtr

    nodes, weights = np.polynomial.hermite_e.hermegauss(_NODES)
    ranks = np.arange(1, rows + 1)[:, None]
    values = profile.quantiles(torch.from_numpy(betaincinv(ranks, rows + 1 - ranks, ndtr(nodes))))
    means = cell_means(profile, rows, torch.float64, torch.device("cpu"))[0]
    return 2 * profile.variance - 2 * (means * (values @ torch.from_numpy(weights / weights.sum()))).mean().item()
