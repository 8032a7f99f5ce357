"""An upper bound on W_2, for clouds that are too large to solve exactly."""

from collections.abc import Iterator

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, as_points, check_clouds, check_count, normalised_weights
from sw_lightning._common.numerics import host_double, squared_distances
from sw_lightning.transport._exact import optimal_plan
from sw_lightning.transport._matching import DUST

Cloud = tuple[Tensor, Tensor]


def wasserstein_bound(
    x: Array, y: Array, *, x_weights: Array | None = None, y_weights: Array | None = None, block: int = 1000
) -> float:
    """An upper bound on W_2 (rooted): the cost of a coupling that is optimal within blocks of nearby points.

    A second coupling first pairs the points that are each other's nearest, and the cheaper one counts. So the bound is
    tight for clouds that nearly coincide, as at the end of a flow, and exact for clouds that fit in one block.

    Args:
        x: Shape (n, d).
        y: Shape (m, d).
        x_weights: Shape (n,), normalised here. None means equal weights.
        y_weights: Shape (m,), likewise.
        block: The most points of each cloud in a block.
    """
    check_count("block", block, 4)
    clouds = []
    for name, given, weights in (("x", x, x_weights), ("y", y, y_weights)):
        points = host_double(as_points(name, given))
        masses = normalised_weights(f"{name}_weights", weights, len(points), points.device)
        clouds.append((points, points.new_full((len(points),), 1 / len(points)) if masses is None else masses))
    check_clouds(clouds[0][0], clouds[1][0])
    if max(len(points) for points, _ in clouds) <= block:
        return _blockwise(clouds[0], clouds[1], block) ** 0.5
    paired_cost, left, right = _pair_mutual_neighbours(clouds[0], clouds[1])
    costs = [paired_cost + _blockwise(left, right, block)]
    if len(left[0]) > block or len(right[0]) > block or costs[0] > 4 * paired_cost:
        costs.append(_blockwise(clouds[0], clouds[1], block))
    return min(costs) ** 0.5


def _pair_mutual_neighbours(first: Cloud, second: Cloud) -> tuple[float, Cloud, Cloud]:
    from sklearn.neighbors import NearestNeighbors  # slow to import

    (x, a), (y, b) = first, second
    centre = x.mean(0)
    to_y, to_x = (
        torch.from_numpy(NearestNeighbors(n_neighbors=1).fit(among - centre).kneighbors(own - centre)[1][:, 0])
        for own, among in ((x, y), (y, x))
    )
    moved = torch.minimum(a, b[to_y]) * (to_x[to_y] == torch.arange(len(x)))
    cost = (moved @ (x - y[to_y]).square().sum(1)).item()
    return cost, _with_mass(x, a - moved), _with_mass(y, b.index_add(0, to_y, -moved))


def _with_mass(points: Tensor, masses: Tensor) -> Cloud:
    return points[masses > DUST], masses[masses > DUST]


def _blockwise(first: Cloud, second: Cloud, block: int) -> float:
    return sum(
        a.sum().item() * optimal_plan(squared_distances(x, y), a, b).cost(x, y).item()
        for (x, a), (y, b) in _blocks(first, second, block)
    )


def _blocks(first: Cloud, second: Cloud, block: int) -> Iterator[tuple[Cloud, Cloud]]:
    """Halve both clouds along their widest column, at equal masses. A point on the cut is shared between the halves."""
    if not (len(first[0]) and len(second[0])):
        return
    if max(len(first[0]), len(second[0])) <= block:
        yield first, second
        return
    column = (first[0].var(0, correction=0) + second[0].var(0, correction=0)).argmax()
    ordered = [
        (points[order], masses[order]) for points, masses in (first, second) for order in [points[:, column].argsort()]
    ]
    larger = max(ordered, key=lambda cloud: len(cloud[0]))[1]
    cut = larger[: len(larger) // 2].sum()
    below = [(cut - masses.cumsum(0) + masses).clamp_min(0).minimum(masses) for _, masses in ordered]
    (x, a), (y, b) = ordered
    yield from _blocks(_with_mass(x, below[0]), _with_mass(y, below[1]), block)
    yield from _blocks(_with_mass(x, a - below[0]), _with_mass(y, b - below[1]), block)
