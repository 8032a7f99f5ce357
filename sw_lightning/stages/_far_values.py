"""A few values that lie far from all others, as typing errors and codes for a gap do."""

import torch
from torch import Tensor

_MOST_SHARE, _LEAST_ROWS, _GAP = 0.01, 20, 3.0


def far_values(rows: Tensor) -> Tensor:
    """Which values of ``rows`` (n, d) are far, as booleans of that shape.

    In each column they are at most one in a hundred, or two. They lie over three times as far from the median as any
    other value does. A column in which nine values in ten are the same has none.
    """
    if len(rows) < _LEAST_ROWS:
        return torch.zeros_like(rows, dtype=torch.bool)
    distances = (rows - rows.median(0).values).abs()
    largest = distances.topk(max(2, round(_MOST_SHARE * len(rows))) + 1, dim=0).values
    limits = torch.where(largest[:-1] > _GAP * largest[1:], largest[1:], torch.inf).amin(0)
    return (distances > limits) & ((distances > 0).sum(0) > len(rows) / 10)
