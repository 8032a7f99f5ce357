"""Which labelled source is nearest to a target, where the target's classes differ."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.checks import Array, check_count
from sw_lightning._common.numerics import full_precision, unit
from sw_lightning._common.random import derived_generator
from sw_lightning.labelled._discriminants import discriminants
from sw_lightning.labelled._sets import LabelledSet, comparable
from sw_lightning.transport import sorted_rows

_TERMS = 4
_SPLITS = 8
# A model that is trained on a source adapts to its centre and scale, so those matter less than its classes' layout.
_FRAME_WEIGHT = 0.1


class RankedSource(NamedTuple):
    """A source's ``name``, its rooted ``distance``, and that distance's standard ``error`` over the source's rows."""

    name: Hashable
    distance: float
    error: float


def rank_sources(
    sources: Mapping[Hashable, tuple[Array, Array]], target: tuple[Array, Array], *, num_slices: int = 64, seed: int = 0
) -> list[tuple[Hashable, float]]:
    """Each source's name and its rooted distance to the target, nearest first.

    Rows are projected on the target's *discriminants*: the directions that part its classes, scaled so that a class has
    a variance of 1. There each source is given the target's centre and spread, and an assignment pairs the classes,
    whatever their names. A target class that is left over takes its nearest. The squared distance is the pairs' mean
    SW_2^2, weighted as the target's classes are, plus a tenth of the squared changes of centre and spread. The noise of
    finite samples is subtracted, so a source's size alone does not change what distance it can expect. The units
    are the target's own, so distances to different targets cannot be compared.

    Args:
        sources: By name, rows of shape (n, d) or images, and one label of any kind for each.
        target: The same. It needs at least two classes.
        num_slices: L.
        seed: Chooses the slices, and the halves from which the noise is estimated.

    Raises:
        ValueError: If there is no source, the sets differ in d, or labels are no classes.
    """
    return [found[:2] for found in ranked_sources(sources, target, num_slices, seed)]


@torch.no_grad()
def ranked_sources(
    sources: Mapping[Hashable, tuple[Array, Array]], target: tuple[Array, Array], num_slices: int = 64, seed: int = 0
) -> list[RankedSource]:
    from scipy.optimize import linear_sum_assignment  # slow to import

    check_count("num_slices", num_slices)
    if not isinstance(sources, Mapping) or not sources:
        raise ValueError("sources must be a dict with at least one entry, as in {'name': (rows, labels)}")
    given = [("the target", target), *((f"the source {name}", source) for name, source in sources.items())]
    wanted, *others = comparable([LabelledSet(*pair, (name, f"the labels of {name}")) for name, pair in given])
    with full_precision(wanted.points.device):
        axes = discriminants(wanted)
        lines = unit(torch.randn(num_slices, len(axes), generator=derived_generator(seed, "lines"))).to(axes) @ axes
        classes = [(lines @ one.points.T)[:, one.order].cpu().double().split(one.sizes, 1) for one in (wanted, *others)]
    centre, spread = _frame(classes[0])
    theirs = _halves(classes[0], seed)
    shares = torch.tensor(wanted.sizes).double() / sum(wanted.sizes)
    found = []
    for name, places in zip(sources, classes[1:], strict=True):
        own_centre, own_spread = _frame(places)
        ours = _halves([(own - own_centre) * (spread / own_spread) + centre for own in places], seed)
        means = [halves.mean((0, 1)) for halves in (theirs, ours)]
        noises = [halves.diff(dim=1).square().sum(-1).mean((0, 1)) / 4 for halves in (theirs, ours)]
        costs = torch.cdist(means[0], means[1]).square() - noises[0][:, None] - noises[1]
        partners = costs.argmin(1)
        rows, columns = linear_sum_assignment(shares[:, None] * costs)
        partners[rows] = torch.from_numpy(columns)
        squared = max(0.0, (shares @ costs[torch.arange(len(costs)), partners]).item())
        squared += _FRAME_WEIGHT * ((own_centre - centre).square().mean() + (own_spread - spread).square()).item()
        of_halves = (ours[:, :, partners] - means[0]).square().sum(-1) @ shares
        error = of_halves.diff(dim=1).square().mean().sqrt().item() / 2
        found.append(RankedSource(name, math.sqrt(squared), math.sqrt(squared + error) - math.sqrt(squared)))
    return sorted(found, key=lambda source: source.distance)


def _frame(places: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The centre (slices, 1) and the spread of classes (slices, n), each of which counts alike."""
    centre = torch.stack([own.mean(1, keepdim=True) for own in places]).mean(0)
    return centre, torch.stack([(own - centre).square().mean() for own in places]).mean().sqrt().clamp_min(1e-30)


def _halves(places: Sequence[Tensor], seed: int) -> Tensor:
    """Shape (splits, 2, classes, features): ``_quantile_features`` of random halves of each class."""
    generator = derived_generator(seed, "halves")
    classes = []
    for own in places:
        half = max(1, own.shape[1] // 2)
        orders = torch.rand(_SPLITS, own.shape[1], generator=generator).argsort(1)
        classes.append(_quantile_features(own[:, torch.stack([orders[:, :half], orders[:, -half:]], dim=1)]))
    return torch.stack(classes, dim=2)


def _quantile_features(values: Tensor) -> Tensor:
    """From (slices, ..., n) to (..., features), whose squared distances are the leading terms of SW_2^2.

    They are the quantile function's coefficients on Legendre's polynomials, the L-moments of Hosking (1990). Unlike
    sample quantiles, those are estimated without bias from any number of rows.
    """
    count = values.shape[-1]
    ranks = torch.arange(count).double()
    powers = [torch.ones(count).double()]
    for order in range(1, min(_TERMS, count)):
        powers.append(powers[-1] * (ranks - order + 1) / (count - order))
    weights = torch.zeros(count, _TERMS).double()
    for order in range(len(powers)):
        terms = (
            (-1) ** (order - k) * math.comb(order, k) * math.comb(order + k, k) * powers[k] for k in range(order + 1)
        )
        weights[:, order] = sum(terms) * math.sqrt((2 * order + 1) / len(values)) / count
    return (sorted_rows(values.contiguous()) @ weights).movedim(0, -2).flatten(-2)
