"""Rising, piecewise-linear functions, which are the exact transport between two laws on a line."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from sw_lightning.transport import sorted_rows


def quantiles(values: Tensor, levels: Tensor) -> Tensor:
    """Of each row of ``values`` (lines, n), at ``levels`` (K,). They are values that occur, so ties stay exact."""
    return sorted_rows(values.contiguous())[:, (levels * values.shape[1]).long().clamp_max(values.shape[1] - 1)]


def even_levels(count: int) -> Tensor:
    return (torch.arange(count) + 0.5) / count


def knots(starts: Tensor, ends: Tensor, end_span: int = 0) -> Tensor:
    """Shape (2, lines, K + 2), for the function that takes ``starts`` (lines, K) to ``ends``.

    Tied starts go to the mean of their ends. Past its last knot the function goes on with the slope of the outer
    ``end_span`` pieces, or with slope 1 if that is 0.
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
    return torch.cat([inner[..., :1] - reaches[0], inner, inner[..., -1:] + reaches[1]], dim=2)


def interpolated(values: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """The functions with those knots, each (lines, K), at ``values`` (lines, n). Swap the knots for the inverse."""
    piece = _pieces(values, starts)
    left, low = starts.gather(1, piece), ends.gather(1, piece)
    width, rise = starts.gather(1, piece + 1) - left, ends.gather(1, piece + 1) - low
    return low + rise * ((values - left) / torch.where(width > 0, width, 1.0))


def _pieces(values: Tensor, starts: Tensor) -> Tensor:
    inner = starts[:, 1:-1]
    if torch.compiler.is_compiling():  # ONNX has no search
        return (values[..., None] >= inner[:, None]).sum(2)
    return torch.searchsorted(inner.contiguous(), values.contiguous(), right=True)


class ColumnFunctions(nn.Module):
    """One such function for each column of the rows."""

    knots: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("knots", torch.empty(0))

    def forward(self, rows: Tensor) -> Tensor:
        return interpolated(rows.T, self.knots[0], self.knots[1]).T

    def inverse(self, rows: Tensor) -> Tensor:
        return interpolated(rows.T, self.knots[1], self.knots[0]).T
