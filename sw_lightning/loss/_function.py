"""The loss as a function."""

import torch
from torch import Tensor

from sw_lightning._checks import check_count, check_order
from sw_lightning._numerics import safe_power
from sw_lightning.loss._evaluation import evaluate, local_clouds
from sw_lightning.slicers import Slicer, UniformSlicer, make_slicer
from sw_lightning.transport._line import wants_portable

# Building a module takes as long as a tenth of a small loss, and this one has no state.
_UNIFORM = UniformSlicer()


def sliced_wasserstein(
    x: Tensor,
    y: Tensor,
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
        x: Shape (n, d).
        y: Shape (m, d).
        slicer: A ``Slicer``, or a name from ``sw_lightning.slicers.slicer_names()``.
        num_slices: L.
        p: The cost's order, at least 1.
        root: Take the p-th root. Its gradient is 0 where the clouds coincide.
        x_weights: Shape (n,), normalised here. None means equal weights.
        y_weights: Shape (m,), likewise.
        directions: Shape (L, d), used as given in place of the slicer's. The slicer still weights them.
        generator: The source of randomness, on any device. None follows the global seed.
        backend: "auto" for the device's tuned solver, or "portable" for plain torch.

    Returns:
        A scalar: float64 if either cloud is, and float32 otherwise, under autocast too.
    """
    check_order(p)
    check_count("num_slices", num_slices)
    clouds = local_clouds(x, y, x_weights, y_weights, p, wants_portable(backend), generator)
    value, _ = evaluate(clouds, _UNIFORM if slicer == "sw" else make_slicer(slicer), num_slices, directions)
    return safe_power(value, 1 / p) if root else value
