"""Are two unlabelled sets the same? If not, by how much do they differ, and where?"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.gaussians import column_units
from sw_lightning._common.numerics import host_double, principal_scores, unit
from sw_lightning._common.random import derived_generator, derived_seed, sample_rows
from sw_lightning._common.settings import listed
from sw_lightning.comparison._columns import at_one_precision, class_scores, shared_classes, with_classes
from sw_lightning.comparison._permutations import divisions, group_divisions, p_values, slice_statistics
from sw_lightning.files import ColumnChoice, Points, Rows
from sw_lightning.loss import sliced_wasserstein
from sw_lightning.metrics import Accuracy, c2st
from sw_lightning.tables import classes_of, coded, filled, fit_imputer, read_clouds, required_annotations

_MOST_VALUES = 2**24
_LEAST_LIMIT = 50_000
_MOST_MEMBERSHIPS = 2 * 10**9
_TESTED_SLICES = 64
_TESTED_AXES = 32
_AXIS_ROWS = 2000
_FLOOR_DIVISIONS = 5
_COLUMN_RATIO = 4.0
_ENDS = 8
_PATTERN = "the pattern of missing values"


class ColumnDifference(NamedTuple):
    """How one column differs.

    Attributes:
        name: Its name, or its number counted from 1.
        score: Its test statistic, as a multiple of the mean over all divisions of the pooled rows.
        p_value: The chance that any column would score as high, were the sets the same.
        shift: The second set's mean less the first's, in pooled standard deviations. NaN for a category.
        spread: The second set's standard deviation over the first's. NaN for a category.
    """

    name: str
    score: float
    p_value: float
    shift: float
    spread: float


@dataclass(frozen=True)
class Comparison:
    """The result of ``compare``.

    Attributes:
        sw2: SW_2 (rooted) between the sets.
        floor: The mean SW_2 between random divisions of the pooled rows, at the same two sizes.
        p_value: The chance of so large a difference, were both drawn from one distribution. It is at least 1 /
            (permutations + 1).
        columns: Every column, the most different first.
        direction: The linear slice that tells the sets apart best, a unit vector (d,) in the scaled columns.
        x_ends: The rows of ``x`` that lie furthest towards its own end of that slice.
        y_ends: The same for ``y``.
        rescaled: Whether columns were rescaled, so that ``sw2`` and ``floor`` are not in the data's own units.
        not_compared: The tables' columns that had no part in it: times, text that never repeats, columns that
            are constant in each table, and words that only one has.
        gaps: For each feature that has missing values, their proportion in the two sets.
    """

    sw2: float
    floor: float
    p_value: float
    columns: Sequence[ColumnDifference] = field(repr=False)
    direction: Tensor = field(repr=False)
    x_ends: Tensor = field(repr=False)
    y_ends: Tensor = field(repr=False)
    rescaled: bool = field(repr=False)
    _clouds: tuple[Tensor, Tensor, int] = field(repr=False)
    not_compared: Sequence[str] = ()
    gaps: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    _features: str = field(default="components", repr=False)

    @property
    def excess(self) -> float:
        """``sw2 - floor``, which unlike ``sw2`` is near 0 for equal distributions at any sizes. It may be negative."""
        return self.sw2 - self.floor

    @cached_property
    def classifier(self) -> Accuracy | None:
        """``c2st`` of the sets, categories and missing values included, with its interval. It is found on first use."""
        return c2st(*self._clouds, features=self._features)

    @property
    def accuracy(self) -> float | None:
        """That classifier's balanced accuracy: 0.5 if it cannot tell the sets apart, and None with under 30 rows."""
        return None if self.classifier is None else self.classifier.value


def compare(
    x: Points,
    y: Points,
    *,
    permutations: int = 999,
    num_slices: int = 500,
    raw_units: bool = False,
    seed: int = 0,
    names: Sequence[str] | None = None,
    group: str | None = None,
    choice: ColumnChoice | None = None,
    **columns: Any,
) -> Comparison:
    """Test whether two sets of rows come from one distribution, and measure how far apart they are.

    The test looks along random slices, principal axes, the distance from the centre, and every column. Each family
    gives its largest and its mean statistic, and the least of their p-values is calibrated on the same permutations.
    So the test is exact, for independent rows, or with ``group`` for independent groups.

    A table's categories and missing values count in the test, and not in the distances, for which missing values are
    filled from the pooled rows. A column that one set saved with fewer digits is rounded alike in the other.

    Args:
        x: Shape (n, d), images, a DataFrame or a file. A larger set is sampled, with a warning, to about 17 million
            values or 500,000 rows, but never to under 50,000 rows.
        y: The same, with m rows. Named columns are matched by name.
        permutations: The number of random divisions of the pooled rows.
        num_slices: L, for ``sw2`` and ``floor``.
        raw_units: Measure in the data's own units. Otherwise columns whose spreads differ over fourfold are rescaled to
            that ratio, so that all count. Images are never rescaled.
        seed: Chooses the slices and the divisions.
        names: The columns' names, if the sets do not bring them.
        group: A column such as a person's id. Rows that share its value change sides together, and the classifier gets
            one row of each group in each set.
        choice: Which columns of tables to read, their kinds, and the codes for a missing value.
        columns: Fields of that ``ColumnChoice``, such as ``columns=`` and ``ignore=``.

    Raises:
        ValueError: If a set is empty, an array is not finite, or their columns do not match. Also if a column of
            whole numbers or words has no value in both tables, and no argument says whether it is an id.
    """
    roles = ("the first set", "the second set")
    choice = replace(choice or ColumnChoice(), **columns)
    sets = read_clouds([x, y], choice, roles, purpose="compare", aside=listed(group))
    return compare_rows(sets, choice, permutations, num_slices, raw_units, seed, names, group)


def compare_rows(
    sets: Sequence[Rows],
    choice: ColumnChoice,
    permutations: int,
    num_slices: int,
    raw_units: bool,
    seed: int,
    names: Sequence[str] | None = None,
    group: str | None = None,
) -> Comparison:
    """``compare`` for sets that have been read."""
    check_count("permutations", permutations)
    check_count("num_slices", num_slices)
    most = max(_LEAST_LIMIT, min(_MOST_VALUES // sets[0].points[0].numel(), _MOST_MEMBERSHIPS // (4 * permutations)))
    if max(len(one.points) for one in sets) > most:
        logging.getLogger("sw_lightning").warning(f"Comparing {most:,} random rows of each larger set.")
    sampled = [sample_rows(torch.arange(len(one.points)), most, derived_generator(seed, "rows")) for one in sets]
    pooled = at_one_precision(*(one.points.flatten(1)[rows] for one, rows in zip(sets, sampled, strict=True)))
    n = len(sampled[0])
    if len(pooled) * permutations > _MOST_MEMBERSHIPS:
        raise ValueError(
            f"permutations={permutations:,} is past the limit of {_MOST_MEMBERSHIPS // len(pooled):,} for these sizes"
        )
    titles = list(names or sets[0].columns or map(str, range(1, pooled.shape[1] + 1)))
    if len(titles) != pooled.shape[1]:
        raise ValueError(f"names has {len(titles)} entries, and the sets have {pooled.shape[1]} columns")
    classes, not_compared = shared_classes(sets, choice, sampled, listed(group))
    observed = pooled
    gaps = {name: own.numpy() for name, own in zip(titles, pooled.isnan().T, strict=True) if own.any()}
    if gaps:
        pooled = filled(pooled, fit_imputer(pooled), derived_generator(seed, "gaps"))
    if len(gaps) > 1:
        classes[_PATTERN] = np.unique(np.stack(list(gaps.values()), axis=1), axis=0, return_inverse=True)[1].ravel()
    units = torch.ones(1) if raw_units or sets[0].points.ndim > 2 else column_units(pooled, ratio=_COLUMN_RATIO).float()
    pooled = (pooled - pooled.mean(0)) / units
    rng = np.random.default_rng(derived_seed(seed, "divisions"))
    judged: list[Any] = [slice(n), slice(n, None)]
    if group is None:
        members = divisions(n, len(pooled) - n, permutations + 1, rng)
    else:
        members = group_divisions(groups := _groups(sets, sampled, group), n, permutations + 1, rng)
        judged = [np.unique(groups[side], return_index=True)[1] + (side.start or 0) for side in judged]
    slices = unit(torch.randn(num_slices, pooled.shape[1], generator=derived_generator(seed, "slices")))
    masks = torch.from_numpy(members[:, : 1 + _FLOOR_DIVISIONS].T.astype(bool))
    sw2, *floors = (
        sliced_wasserstein(pooled[mask], pooled[~mask], directions=slices, root=True).item() for mask in masks
    )

    axes, radii = _axes_and_radii(pooled, seed)
    directions = torch.cat([slices[:_TESTED_SLICES], axes])
    families = [*(directions @ pooled.T).split([len(directions) - len(axes), len(axes)]), radii, pooled.T]
    scores = [_standardised(slice_statistics(family.contiguous(), members)) for family in families]
    clouds = (pooled[judged[0]], pooled[judged[1]], seed)
    if classes or gaps:
        scores.append(np.stack([class_scores(own, members) for own in (*classes.values(), *gaps.values())]))
        mixed = with_classes(pooled, [*classes.values(), *gaps.values()])
        across = unit(torch.randn(_TESTED_SLICES, mixed.shape[1], generator=derived_generator(seed, "mixed slices")))
        scores.append(_standardised(slice_statistics(across @ mixed.T, members)))
        clouds = (mixed[judged[0]], mixed[judged[1]], seed)
    chances = p_values(np.array([summary for one in scores for summary in (one.max(0), one.mean(0))]))
    # Each summary gives some division the least p-value that there is. The other summaries break that tie.
    least = chances.min(0) + chances.mean(0) / (2 * len(members.T))

    direction = directions[np.concatenate(scores[:2])[:, 0].argmax()]
    along = pooled @ direction
    along = along if along[:n].mean() >= along[n:].mean() else -along
    ends = [
        rows[side.argsort(descending=True)[:_ENDS]] for rows, side in zip(sampled, (along[:n], -along[n:]), strict=True)
    ]
    by_column = np.concatenate(scores[3:5])
    for name, own in zip(gaps, by_column[len(titles) + len(classes) :], strict=True):
        by_column[titles.index(name)] = np.maximum(by_column[titles.index(name)], own)
    columns = _column_differences(observed, n, by_column[: len(titles) + len(classes)], [*titles, *classes])
    return Comparison(
        sw2,
        float(np.mean(floors)),
        float((least <= least[0]).mean()),
        columns,
        direction,
        ends[0],
        ends[1],
        bool((units != 1).any()),
        clouds,
        not_compared,
        {name: (float(own[:n].mean()), float(own[n:].mean())) for name, own in gaps.items()},
        "columns" if classes or gaps else "components",
    )


def _groups(sets: Sequence[Rows], sampled: Sequence[Tensor], name: str) -> np.ndarray:
    sides = [required_annotations(rows.table, "--group", [name], "a set")[name].to_numpy() for rows in sets]
    cells = np.concatenate([side[rows] for side, rows in zip(sides, sampled, strict=True)])
    if not len(classes := classes_of(*sides)) or (groups := coded(cells.tolist(), {"classes": classes})).min() < 0:
        raise ValueError(f"some rows have no value of {name}, so their group is not known; fill it in, or remove them")
    return np.unique(groups, return_inverse=True)[1]


def _axes_and_radii(pooled: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Neither depends on which set a row is in, or the permutations would not be fair."""
    axes = principal_scores(
        host_double(sample_rows(pooled, _AXIS_ROWS, derived_generator(seed, "axes"))), _TESTED_AXES
    )[2].float()
    scores = pooled @ axes
    standard = (scores / scores.std(0, correction=0).clamp_min(1e-30)).norm(dim=1)
    rest = [(pooled - scores @ axes.T).norm(dim=1)] if axes.shape[1] < pooled.shape[1] else []
    return axes.T, torch.stack([standard, pooled.norm(dim=1), *rest])


def _standardised(statistics: np.ndarray) -> np.ndarray:
    """By the mean over the divisions, which is nearly free of noise, as the spread would not be."""
    return statistics / np.maximum(statistics.mean(1, keepdims=True), 1e-30)


def _column_differences(pooled: Tensor, n: int, scores: np.ndarray, names: Sequence[str]) -> list[ColumnDifference]:
    def spread(rows: Tensor) -> Tensor:
        return (rows - rows.nanmean(0)).square().nanmean(0).sqrt()

    pooled = pooled.double()
    shifts = ((pooled[n:].nanmean(0) - pooled[:n].nanmean(0)) / spread(pooled).clamp_min(1e-30)).nan_to_num().tolist()
    spreads = (spread(pooled[n:]) / spread(pooled[:n])).nan_to_num(1, torch.inf).tolist()
    shifts, spreads = (own + [math.nan] * (len(names) - len(own)) for own in (shifts, spreads))
    largest = scores.max(0)
    return [
        ColumnDifference(
            names[place],
            float(scores[place, 0]),
            float((largest >= scores[place, 0]).mean()),
            shifts[place],
            spreads[place],
        )
        for place in np.argsort(-scores[:, 0], kind="stable").tolist()
    ]
