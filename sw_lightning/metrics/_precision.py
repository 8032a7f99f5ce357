"""The precision at which two sets were saved, which is no difference between their laws."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

_JUDGED_CELLS, _JUDGED_ROWS, _LEAST_VALUES, _MOST_CHANGE, _MOST_TIED = 100_000, (100, 2000), 3, 1 / 16, 0.2


def _to_decimals(count: int, values: Tensor) -> Tensor:
    return values.double().round(decimals=count).float()


def _to_digits(count: int, values: Tensor) -> Tensor:
    steps = 10 ** (count - 1 - values.double().abs().clamp_min(1e-30).log10().floor())
    return ((values * steps).round() / steps).float()


def _to_type(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype).float()


_ROUNDINGS: list[Callable[[Tensor], Tensor]] = [
    *(partial(_to_decimals, count) for count in range(7)),
    *(partial(_to_digits, count) for count in range(2, 7)),
    *(partial(_to_type, dtype) for dtype in (torch.float16, torch.bfloat16)),
]


def at_one_precision(x: Tensor, y: Tensor) -> Tensor:
    """``x`` (n, d) and ``y`` (m, d) as one tensor, with each column rounded as coarsely as either set was saved.

    Rounding that would hide something real is left out: what is large beside the spread, and fractions in counts.
    """
    pooled, count = torch.cat([x, y]), min(max(_JUDGED_CELLS // x.shape[1], _JUDGED_ROWS[0]), _JUDGED_ROWS[1])
    samples = [side[:: -(-len(side) // count)] for side in (x, y)]
    changes = [torch.stack([(rounded(one) - one).abs().nanmean(0) for rounded in _ROUNDINGS]) for one in samples]
    for coarse, own, other, rows in zip(
        samples, changes, changes[::-1], (pooled[len(x) :], pooled[: len(x)]), strict=True
    ):
        change, best = other.where(own == 0, 0).nan_to_num().max(0)
        for place in change.nonzero()[:, 0].tolist():
            values = coarse[:, place][~coarse[:, place].isnan()]
            counts = values.unique(return_counts=True)[1]
            if len(counts) < _LEAST_VALUES or change[place] > _MOST_CHANGE * values.std():
                continue
            if (values % 1).any() or counts.max() < _MOST_TIED * len(values):
                rows[:, place] = _ROUNDINGS[best[place]](rows[:, place])
    return pooled
