"""The public data-set distances."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import Array, check_count, choose
from sw_lightning._common.numerics import safe_power
from sw_lightning._common.random import Draws, derived_generator
from sw_lightning.labelled._otdd import check_otdd_size, squared_otdd
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.labelled._sliced import SLICED_METHODS, Slicing

METHODS = (*SLICED_METHODS, "otdd", "otdd-gaussian")


class DistanceMatrix(NamedTuple):
    """Rooted distances of shape (sets, sets), and their standard errors over the slices.

    The errors are 0 for OTDD, and NaN with a single slice. They leave out the noise of the data's own sampling.
    """

    distances: Tensor
    errors: Tensor


def dataset_distance(
    x1: Array,
    labels1: Array,
    x2: Array,
    labels2: Array,
    *,
    method: str = "swb1dg",
    slicer: str = "sw",
    num_slices: int = 1000,
    generator: torch.Generator | None = None,
    projection: str = "linear",
    reduced_dim: int = 10,
    moment_rates: Sequence[float] = (1, 2, 3, 4, 5),
    max_samples: int | None = None,
) -> Tensor:
    """A rooted distance between two labelled data sets, differentiable in the points. Label names play no part.

    The sliced methods send each point to ``a <theta, x> + b Q(its class)``, and return the root of the mean W_2^2
    between those numbers. OTDD is the root of the least mean of ``|x - x'|^2 + W_2^2(class, class')``, not halved.

    Args:
        x1: Shape (n, d), or images.
        labels1: One label of any kind for each row.
        x2: Shape (m, d).
        labels2: Likewise.
        method: "swb1dg" or "swbg" (Bonet et al., 2025), "sotdd" (Nguyen et al., 2025), "otdd" with the exact label
            cost, or "otdd-gaussian" (Alvarez-Melis and Fusi, 2020).
        slicer: "sw" for uniform directions, as published, or "qmc" for evenly spread ones. "classes" draws them in the
            span of the second set's discriminants, which are the directions that part its classes.
        num_slices: L.
        generator: None follows the global seed.
        projection: "linear", or "conv" for images.
        reduced_dim: "swbg" takes class moments in this many principal components of both sets together.
        moment_rates: "sotdd" draws one moment order for each of these Poisson rates.
        max_samples: Use at most this many random rows of each set. None uses all.
    """
    sets = [LabelledSet(x1, labels1, ("x1", "labels1")), LabelledSet(x2, labels2, ("x2", "labels2"))]
    slicing = Slicing(num_slices, projection, reduced_dim, moment_rates, slicer)
    return _matrix(sets, method, slicing, generator, max_samples).distances[0, 1]


def dataset_distance_matrix(
    sets: Sequence[tuple[Array, Array]],
    *,
    method: str = "swb1dg",
    slicer: str = "sw",
    num_slices: int = 1000,
    generator: torch.Generator | None = None,
    projection: str = "linear",
    reduced_dim: int = 10,
    moment_rates: Sequence[float] = (1, 2, 3, 4, 5),
    max_samples: int | None = None,
) -> DistanceMatrix:
    """``dataset_distance`` between all of ``sets``, each a pair (points, labels), which are projected only once.

    "swbg" fits one embedding to all the sets, so its values differ slightly from those of single pairs. The
    slicer "classes" takes the last set's discriminants.
    """
    if len(sets) < 2:
        raise ValueError(f"a distance matrix needs at least two data sets, got {len(sets)}")
    labelled = [LabelledSet(x, y, (f"set {i}", f"the labels of set {i}")) for i, (x, y) in enumerate(sets, 1)]
    return _matrix(
        labelled, method, Slicing(num_slices, projection, reduced_dim, moment_rates, slicer), generator, max_samples
    )


def check_feasible(sets: Sequence[LabelledSet], method: str, slicing: Slicing) -> None:
    if method in SLICED_METHODS:
        slicing.check_shapes(sets)
    elif slicing.slicer != "sw":
        raise ValueError(f"{method} is solved exactly, with no slices; leave out slicer={slicing.slicer!r}")
    else:
        for pair in combinations(sets, 2):
            check_otdd_size(*pair)


def squared_samples(
    sets: Sequence[LabelledSet], method: str, slicing: Slicing, generator: torch.Generator | None
) -> Tensor:
    """For each pair of sets, a row whose mean is the squared distance."""
    if method in SLICED_METHODS:
        return slicing.costs(method, sets, generator)
    return torch.stack([squared_otdd(*pair, method == "otdd-gaussian") for pair in combinations(sets, 2)])[:, None]


def _matrix(
    sets: list[LabelledSet], method: str, slicing: Slicing, generator: torch.Generator | None, max_samples: int | None
) -> DistanceMatrix:
    method = choose("method", method, METHODS)
    sets = comparable(sets)
    if max_samples is not None:
        check_count("max_samples", max_samples)
        seed = Draws(generator, torch.float32, torch.device("cpu")).seed()
        sets = [sampled(one, max_samples, seed) for one in sets]
    check_feasible(sets, method, slicing)
    costs = squared_samples(sets, method, slicing, generator)
    distances = safe_power(costs.mean(1), 0.5)
    spread = costs.detach().std(1, correction=0) / (costs.shape[1] - (method in SLICED_METHODS)) ** 0.5
    errors = torch.where(distances > 0, spread / (2 * distances.detach()), 0.0)

    def square(values: Tensor) -> Tensor:
        upper = values.new_zeros(len(sets), len(sets)).index_put(
            tuple(torch.triu_indices(len(sets), len(sets), 1)), values
        )
        return (upper + upper.T).to(sets[0].points.dtype)

    return DistanceMatrix(square(distances), square(errors))


def sampled(labelled: LabelledSet, most: int, seed: int) -> LabelledSet:
    """Sets of one size keep the same rows, so that a set stays at distance 0 from itself."""
    if len(labelled.points) <= most:
        return labelled
    kept = torch.randperm(len(labelled.points), generator=derived_generator(seed))[:most]
    return LabelledSet(
        labelled.points[kept].view(most, *labelled.row_shape), np.array(labelled.labels(), object)[kept.numpy()]
    )
