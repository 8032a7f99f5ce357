"""Columns of categories in a comparison of two tables."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sw_lightning.files import Cells, classes_of, encoded

_MOST_CLASSES = 500


def shared_categories(tables: Sequence[Cells], kept: Sequence[Tensor]) -> tuple[dict[str, np.ndarray], list[str]]:
    """The class of each pooled row for every category that both tables have, and the names of the other columns.

    A gap is a class of its own. A column whose values hardly repeat is an id or free text.
    """
    by_key = [{name.casefold(): name for name in table} for table in tables]
    categories, others = {}, []
    for key, name in (by_key[1] | by_key[0]).items():
        sides = [table[names[key]] for table, names in zip(tables, by_key, strict=True) if key in names]
        classes = classes_of(cell for side in sides for cell in side)
        if len(sides) < 2 or len(classes) > min(_MOST_CLASSES, sum(map(len, sides)) / 3):
            others.append(name)
            continue
        places = torch.cat([encoded(side, classes)[rows] for side, rows in zip(sides, kept, strict=True)])
        categories[name] = np.unique(places.nan_to_num(-1).numpy(), return_inverse=True)[1]
    return categories, others


def chi_squares(classes: np.ndarray, members: np.ndarray) -> np.ndarray:
    """Pearson's statistic, up to a factor, for each division of the pooled rows. ``members`` is (rows, divisions)."""
    order, sizes = classes.argsort(kind="stable"), np.bincount(classes)
    counts = np.add.reduceat(members[order], sizes.cumsum() - sizes, dtype=np.int32)
    return ((counts - sizes[:, None] * members[:, 0].mean()) ** 2 / sizes[:, None]).sum(0)
