"""Categories, times, missing values and precision in a comparison of two tables."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.names import Names
from sw_lightning._common.numerics import commonest_first
from sw_lightning.files import ColumnChoice, Rows, cells_of
from sw_lightning.tables import classes_of, coded, coding_of, compared_columns, infers_kinds

_SHOWN_CLASSES = 12


def shared_classes(
    sets: Sequence[Rows], choice: ColumnChoice, sampled: Sequence[Tensor], aside: Sequence[str]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The class of each pooled row in every other column that both tables have, and the names of the rest.

    A missing value is a class of its own. Times, in which any two periods differ, are among the rest, unless the user
    named them; they are then cut into bins.
    """
    tables = [rows.table for rows in sets if rows.table is not None and rows.roles is not None]
    classes = {}
    rest = []
    for name, kind in compared_columns(tables, choice, aside).items() if infers_kinds(choice) else ():
        places = [Names(table.columns).find(name) for table in tables]
        if kind in ("category", "time") and len(tables) == 2 and None not in places:
            sides = [cells_of(t.iloc[rows.numpy(), at]) for t, rows, at in zip(tables, sampled, places, strict=True)]
            cells = sides[0] + sides[1]
            coding = {"classes": classes_of(*sides)} if kind == "category" else coding_of(name, kind, cells)
            classes[name] = coded(cells, coding)
        elif kind in ("category", "time", "text", "id"):
            rest.append(name)
    return classes, rest


def class_scores(classes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Pearson's statistic for each division of the pooled rows. ``members`` is (rows, divisions).

    Wilson and Hilferty's cube root brings it to the mean and the tail of a numeric column's score, whatever the number
    of classes. Otherwise a column of many classes could never stand out.
    """
    order = classes.argsort(kind="stable")
    sizes = np.unique(classes, return_counts=True)[1]
    counts = np.add.reduceat(members[order], sizes.cumsum() - sizes, dtype=np.int32)
    shares = members.mean(0)
    pearson = ((counts - sizes[:, None] * shares) ** 2 / sizes[:, None]).sum(0) / (shares * (1 - shares))
    variance = 2 / (9 * max(1, len(sizes) - 1))
    normal = (np.cbrt(pearson / max(pearson.mean(), 1e-30)) - 1 + variance) / variance**0.5
    return (1 + np.maximum(7 / 9 + normal * (2 / 9) ** 0.5, 0) ** 3) / 2


def with_classes(features: Tensor, classes: Sequence[np.ndarray]) -> Tensor:
    """Standardised ``features`` (n, d), followed by a 0 or 1 for each common class of each of ``classes`` (n,)."""
    parts = [(features - features.mean(0)) / features.std(0, correction=0).clamp_min(1e-30)]
    for own in classes:
        parts.append(torch.from_numpy(own[:, None] == commonest_first(own)[:_SHOWN_CLASSES]).to(features))
    return torch.cat(parts, dim=1)


_JUDGED_CELLS = 100_000
_JUDGED_ROWS = (100, 2000)
_LEAST_VALUES = 3
_MOST_CHANGE = 1 / 16
_MOST_TIED = 0.2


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
    pooled = torch.cat([x, y])
    count = min(max(_JUDGED_CELLS // x.shape[1], _JUDGED_ROWS[0]), _JUDGED_ROWS[1])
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
