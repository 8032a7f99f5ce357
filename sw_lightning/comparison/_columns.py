"""Categories, times, missing values and precision in a comparison of two tables."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.names import Names, folded
from sw_lightning._common.numerics import commonest_first
from sw_lightning.files import ColumnChoice, Rows, texts_of
from sw_lightning.tables import PASSING_KINDS, classes_of, coded, coding_of, other_kinds, stated_kinds

_SHOWN_CLASSES = 12


def shared_classes(
    sets: Sequence[Rows], choice: ColumnChoice, sampled: Sequence[Tensor]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The class of each pooled row in every other column that both tables have, and the names of the rest.

    A missing value is a class of its own. Ids and free text are among the rest. So are times, in which any two periods
    differ, unless their kind is stated; they are then cut into bins.
    """
    sides: dict[str, list[tuple[str, str, list[str]]]] = {}
    for rows, indices in reversed(list(zip(sets, sampled, strict=True))):
        for index, kind in other_kinds(rows, choice).items():
            assert rows.table is not None
            name = Names(rows.table.columns).title(index)
            if kind == "time" and index not in stated_kinds(choice, Names(rows.table.columns)):
                kind = "id"
            sides.setdefault(folded(name), []).insert(
                0, (name, kind, texts_of(rows.table.iloc[indices.numpy(), index]))
            )
    classes = {}
    rest = []
    for columns in sides.values():
        name = columns[0][0]
        kinds = {kind for _, kind, _ in columns} - {*PASSING_KINDS}
        if len(columns) < 2 or not kinds:
            rest.append(name)
            continue
        cells = [cell for _, _, side in columns for cell in side]
        if "category" in kinds:
            classes[name] = coded(cells, {"classes": classes_of(*(side for _, _, side in columns))})
            continue
        try:
            classes[name] = coded(cells, coding_of(name, min(kinds), cells))
        except ValueError:  # times that are written in two ways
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
    pearson = ((counts - sizes[:, None] * members[:, 0].mean()) ** 2 / sizes[:, None]).sum(0)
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
