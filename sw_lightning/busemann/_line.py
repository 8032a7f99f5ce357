"""Closed forms on the line."""

import torch
from torch import Tensor

from sw_lightning._common.checks import as_tensor, normalised_weights, working_dtype
from sw_lightning._common.numerics import gaussian_spread, widest_float
from sw_lightning.busemann._speed import speed_from
from sw_lightning.transport import sorted_rows, wasserstein_1d


def busemann_1d(points: Tensor, start: Tensor, end: Tensor, *, weights: Tensor | None = None) -> Tensor:
    """``-(1/k) integral (F_1^-1 - F_0^-1)(F^-1 - F_0^-1)``, for a ray between two clouds on the line.

    Args:
        points: The atoms of nu, shape (n,), or (L, n) for L problems at once.
        start: The atoms of mu_0, shape (a,) or (L, a).
        end: The atoms of mu_1, shape (b,) or (L, b). See ``is_ray``.
        weights: Shape (n,), normalised here. None means equal weights.
    """
    given = [as_tensor(values) for values in (points, start, end)]
    points, start, end = (values.to(widest_float(values.device)) for values in given)
    # The integral is an inner product of quantile functions, so the law of cosines gives it.
    squared_speed = wasserstein_1d(start, end)
    to_start, to_end = (wasserstein_1d(points, other, a_weights=weights) for other in (start, end))
    return ((to_end - to_start - squared_speed) / (2 * speed_from(squared_speed))).to(working_dtype(*given))


def busemann_1d_gaussian(
    points: Tensor,
    start: tuple[Tensor | float, Tensor | float],
    end: tuple[Tensor | float, Tensor | float],
    *,
    weights: Tensor | None = None,
) -> Tensor:
    """``-((m_1 - m_0)(mean - m_0) + (s_1 - s_0)(s - s_0)) / k``, for a ray of Gaussians on the line.

    Here s is the integral of the product of nu's quantile function and the standard normal's, summed exactly.

    Args:
        points: The atoms of nu, shape (..., n).
        start: The mean m_0 and standard deviation s_0, each broadcast against the leading dimensions.
        end: m_1 and s_1. A ray needs s_1 >= s_0.
        weights: Shape (n,), normalised here. None means equal weights.
    """
    points = as_tensor(points)
    points = points.to(working_dtype(points))
    if points.ndim == 0 or points.shape[-1] == 0:
        raise ValueError(f"points must have shape (..., atoms) and not be empty, got {tuple(points.shape)}")
    m0, s0, m1, s1 = (torch.as_tensor(value, dtype=points.dtype, device=points.device) for value in (*start, *end))
    if (s0 < 0).any() or (s1 < s0).any():
        raise ValueError(f"a ray needs standard deviations 0 <= start <= end, got {s0.tolist()} and {s1.tolist()}")
    weights = normalised_weights("weights", weights, points.shape[-1], points.device)
    if weights is None:
        mean, spread = points.mean(-1), gaussian_spread(sorted_rows(points))
    else:
        ascending, order = points.sort(-1)
        mean, spread = points @ weights.to(points), gaussian_spread(ascending, weights[order].cumsum(-1)[..., :-1])
    return -((m1 - m0) * (mean - m0) + (s1 - s0) * (spread - s0)) / speed_from((m1 - m0) ** 2 + (s1 - s0) ** 2)
