"""The classifier two-sample test (Lopez-Paz and Oquab, 2017)."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import Array, check_clouds, choose
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.names import matched_clouds
from sw_lightning._common.numerics import host_double, principal_scores
from sw_lightning._common.random import derived_generator, sample_rows

_LEAST_ROWS = 30
_MOST_ROWS = 1500
_COMPONENTS = 64
_MOST_COLUMNS = 1024
_FOLDS = 3


class Accuracy(NamedTuple):
    """The result of ``c2st``.

    Attributes:
        value: The share of rows that were assigned to the right cloud. 0.5 means that the clouds cannot be told apart.
        low: The lower end of its 95% interval (Wilson's).
        high: The upper end.
        rows: The number of rows of each cloud that were used.
    """

    value: float
    low: float
    high: float
    rows: int

    def __str__(self) -> str:
        return f"{self.value:.1%} ({self.low:.1%} to {self.high:.1%})"


def c2st(x: Array, y: Array, seed: int = 0, *, features: str = "components") -> Accuracy | None:
    """How often a classifier tells a row of ``x`` (n, d) from one of ``y`` (m, d), on rows that it did not train on.

    Boosted trees see equally many rows of each cloud, at most 1,500, in three folds. Their features are the 64 leading
    principal components of both clouds, those components' standardised norm, and the norm of the rest. More rows make a
    better classifier, so compare accuracies only at equal sizes. DataFrames are matched by their columns' names.

    Args:
        x: The first cloud.
        y: The second.
        seed: Chooses the rows and the folds.
        features: "columns" shows the trees the plain columns, up to 1,024 of them, in place of the "components". They
            then see other faults, such as fractions in counts or negative amounts.

    Returns:
        None if either cloud has under 30 rows, where the accuracy is not measurable.

    Raises:
        ValueError: If the clouds are empty, not finite, or differ in d.
    """
    from scipy.stats import binomtest
    from sklearn.ensemble import HistGradientBoostingClassifier  # slow to import
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    plain = choose("features", features, ("components", "columns")) == "columns"
    clouds = [cloud.cpu() for cloud in matched_clouds(x=x, y=y)[1]]
    check_clouds(clouds[0], clouds[1])
    if (rows := min(*map(len, clouds), _MOST_ROWS)) < _LEAST_ROWS:
        return None
    generator = derived_generator("c2st", seed)
    pooled = torch.cat([host_double(one[torch.randperm(len(one), generator=generator)[:rows]]) for one in clouds])
    shown = sample_rows(pooled.T, _MOST_COLUMNS, generator).T if plain else _features(pooled)
    truth = np.arange(2 * rows) >= rows
    trees = HistGradientBoostingClassifier(
        max_iter=60, max_bins=63, min_samples_leaf=min(20, rows // 6), random_state=0
    )
    folds = StratifiedKFold(_FOLDS, shuffle=True, random_state=seed % 2**32)
    value = float((cross_val_predict(trees, shown.numpy(), truth, cv=folds) == truth).mean())
    low, high = binomtest(round(2 * rows * value), 2 * rows).proportion_ci(method="wilson")
    return Accuracy(value, float(low), float(high), rows)


def _features(pooled: Tensor) -> Tensor:
    scores, radii, _ = principal_scores(pooled / column_units(pooled), _COMPONENTS)
    return torch.cat([scores, radii], dim=1)
