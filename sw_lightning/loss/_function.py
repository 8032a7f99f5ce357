"""The loss as a function."""

import torch
from torch import Tensor

from sw_lightning._checks import check_count, check_order, wants_portable
from sw_lightning.loss._local import evaluate_any, local_clouds
from sw_lightning.loss._record import reported
from sw_lightning.slicers import Slicer, UniformSlicer, make_slicer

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
        x: Shape (n, d), or (..., n, d) for a batch of clouds.
        y: Shape (m, d) or (..., m, d). Leading dimensions broadcast.
        slicer: A ``Slicer``, or a name from ``sw_lightning.slicers.slicer_names()``.
        num_slices: L.
        p: The cost's order, at least 1.
        root: Take the p-th root. Its gradient is 0 where the clouds coincide.
        x_weights: Shape (n,) or (..., n), normalised here. None means equal weights. A point of weight zero has no
            effect and no gradient, whatever it holds, so clouds of different lengths can be padded.
        y_weights: Shape (m,) or (..., m), likewise.
        directions: Shape (L, d), used as given in place of the slicer's. The slicer still weights them.
        generator: The source of randomness, on any device. None follows the global seed.
        backend: "auto" for the device's tuned solver, or "portable" for plain torch.

    Returns:
        One value for each pair, shape (...). It is float64 if either cloud is, and else float32, under autocast too.

    Raises:
        ValueError: If shapes do not fit, a cloud is empty, or weights are negative or all zero.
    """
    check_order(p)
    check_count("num_slices", num_slices)
    clouds = local_clouds(x, y, x_weights, y_weights, p, wants_portable(backend), generator)
    chosen = _UNIFORM if slicer == "sw" else make_slicer(slicer)
    return reported(evaluate_any(clouds, chosen, num_slices, root, directions))
