"""Categories, times and gaps in a comparison of two tables."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.numerics import commonest_first
from sw_lightning.files import PASSING_KINDS, Column, coded, coding_of

_SHOWN_CLASSES = 12


def shared_classes(
    tables: Sequence[Sequence[Column]], kept: Sequence[Tensor]
) -> tuple[dict[str, np.ndarray], list[str]]:
    """The class of each pooled row in every other column that both tables have, and the names of the rest.

    A gap is a class of its own, and times are cut into bins. Ids and free text are among the rest.
    """
    by_key = [{column.name.casefold(): column for column in table} for table in tables]
    classes, rest = {}, []
    for key, first in (by_key[1] | by_key[0]).items():
        sides = [columns[key] for columns in by_key if key in columns]
        kinds = {side.kind for side in sides} - {*PASSING_KINDS}
        if len(sides) < 2 or not kinds:
            rest.append(first.name)
            continue
        cells = [side.cells[row] for side, rows in zip(sides, kept, strict=True) for row in rows.tolist()]
        try:
            coding = coding_of(first.name, "category" if "category" in kinds else min(kinds), cells)
        except ValueError:  # times that are written in two ways
            rest.append(first.name)
            continue
        classes[first.name] = coded(cells, coding)
    return classes, rest


def class_scores(classes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Pearson's statistic for each division of the pooled rows. ``members`` is (rows, divisions).

    Wilson and Hilferty's cube root brings it to the mean and the tail of a numeric column's score, whatever the number
    of classes. Otherwise a column of many classes could never stand out.
    """
    order, sizes = classes.argsort(kind="stable"), np.unique(classes, return_counts=True)[1]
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
