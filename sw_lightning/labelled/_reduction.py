"""One low-dimensional embedding for several data sets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sw_lightning._common.numerics import orthonormalise
from sw_lightning._common.random import derived_generator

_ITERATIONS = 10
# Keeps the iteration at full rank when the data has fewer dimensions than are asked for.
_RIDGE = 1e-4


def principal_coordinates(clouds: Sequence[Tensor], dim: int) -> list[Tensor]:
    """The clouds in the leading principal axes of their union, or as they are if they have no more than ``dim``.

    Orthogonal iteration from a fixed start depends on the pooled covariance alone. So, unlike a randomised SVD, it is
    blind to the order of rows and of sets, copies no data, and can be differentiated.
    """
    if clouds[0].shape[1] <= dim:
        return list(clouds)
    centre = torch.stack([cloud.sum(0) for cloud in clouds]).sum(0) / sum(map(len, clouds))
    axes = orthonormalise(torch.randn(dim, len(centre), generator=derived_generator("axes")).to(centre))
    for _ in range(_ITERATIONS):
        scores = [cloud @ axes.T - axes @ centre for cloud in clouds]
        parts = [s.T @ cloud - s.sum(0)[:, None] * centre for s, cloud in zip(scores, clouds, strict=True)]
        pulled = torch.stack(parts).sum(0)
        axes = orthonormalise(pulled / pulled.abs().amax().clamp_min(1e-30) + _RIDGE * axes)
    return [cloud @ axes.T - axes @ centre for cloud in clouds]
