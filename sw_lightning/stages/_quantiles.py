"""Quantiles, and the knots of rising functions between them."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from sw_lightning.transport import sorted_rows

_TIED_SHARE = 0.05


def quantiles(values: Tensor, levels: Tensor) -> Tensor:
    """Of each row of ``values`` (lines, n), at ``levels`` (K,). They are values that occur, so ties stay exact."""
    return sorted_rows(values.contiguous())[:, (levels * values.shape[1]).long().clamp_max(values.shape[1] - 1)]


def even_levels(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


def knots(starts: Tensor, ends: Tensor, end_span: int = 0, steepest: Tensor | None = None) -> Tensor:
    """Shape (2, lines, K + 2), for the function that takes ``starts`` (lines, K) to ``ends``.

    Tied starts go to the mean of their ends. Past its last knot the function goes on with the slope of the outer
    ``end_span`` pieces, or with slope 1 if that is 0. ``steepest`` (lines,) limits that slope, which rows that pile up
    at an end would make huge.
    """
    starts = starts.contiguous()
    first, past = (torch.searchsorted(starts, starts, right=side) for side in (False, True))
    sums = pad(ends.double().cumsum(1), (1, 0))
    means = ((sums.gather(1, past) - sums.gather(1, first)) / (past - first)).to(ends.dtype)
    ends = torch.where(past - first > 1, means, ends).cummax(1).values
    inner = torch.stack([starts, ends])
    whole = inner[..., -1:] - inner[..., :1]
    # A constant line has no width, and its knots must still differ in float32.
    level = torch.where(whole[0] > 0, whole[0], 1 + starts[:, :1].abs()).expand(2, -1, -1)
    reaches = [level, level]
    if span := min(end_span, starts.shape[1] - 1):
        outer = inner[..., span, None] - inner[..., :1], inner[..., -1:] - inner[..., -1 - span, None]
        reaches = [torch.where(one[0] > 0, one, torch.where(whole[0] > 0, whole, level)) for one in outer]
    if steepest is not None:
        reaches = [torch.stack([run, rise.minimum(run * steepest[:, None])]) for run, rise in reaches]
    return torch.cat([inner[..., :1] - reaches[0], inner, inner[..., -1:] + reaches[1]], dim=2)


def discrete_columns(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Which columns have a value that over a twentieth of the rows share, and which hold only whole numbers."""
    grid = quantiles(rows.T, even_levels(200))
    commonest = (torch.searchsorted(grid, grid, right=True) - torch.searchsorted(grid, grid)).amax(1) / grid.shape[1]
    # Past 2^23, float32 holds only whole numbers.
    return commonest > _TIED_SHARE + 2 / len(rows), (rows % 1 == 0).all(0) & (rows.abs().amax(0) < 2**23)
