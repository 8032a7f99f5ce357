"""Fitting a ``HarmonizingMap``.

Batches join a growing centre one by one, the nearest first, and are then fitted again to all the others. With no
reference, one last linear map gives the whole the mean and the spread that the batches had on average.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sw_lightning._common.gaussians import column_units
from sw_lightning._common.random import derived_generator, sample_rows, seeded
from sw_lightning.harmonize._like_groups import in_like_groups
from sw_lightning.harmonize._map import HarmonizingMap
from sw_lightning.harmonize._stand_ins import stand_ins
from sw_lightning.maps import Covariates, Map, nearest
from sw_lightning.stages import LEAST_STRETCHED_ROWS, Batch, Problem, fit_affine, fit_covariates, k_means, sliced_steps
from sw_lightning.tables import Imputer, filled, fit_imputer

_CENTRE_ROWS = 5000
_BATCH_ROWS = 5000
_LEAST_SLICED_ROWS = 200
_LEAST_SLICED_OVERLAP = 0.5
_MOST_STEPS = 27
_REFERENCE_SHARE = 0.9


def without_missing(model: HarmonizingMap, rows: Tensor, batches: Tensor, training: Tensor) -> Tensor:
    """``rows`` (n, d) with their missing values drawn, as ``fit`` needs them. Only ``training`` (n,) is learnt
    from.
    """
    pooled = fit_imputer(rows[training])
    rows = rows.clone()
    imputers = list[Imputer]()
    for own in (batches == number for number in range(len(model.chains))):
        imputers.append(fit_imputer(rows[own & training], pooled))
        rows[own] = filled(rows[own], imputers[-1], derived_generator("gaps", len(imputers)))
    model.schema = replace(model.schema, imputers=[*imputers, pooled])
    return rows


@torch.no_grad()
def fit_batches(
    model: HarmonizingMap, rows: Tensor, batches: Tensor, context: Tensor, reference: int | None = None, bar: Any = None
) -> None:
    """Fit to ``rows`` (n, d), their ``batches``' numbers (n,) and their kept columns (n, k).

    ``reference`` is the number of a batch that stays where it is. ``bar`` is a tqdm bar, updated twice a batch.
    """
    places = [
        sample_rows((batches == number).nonzero()[:, 0], _BATCH_ROWS, derived_generator("batch"))
        for number in range(len(model.chains))
    ]
    clouds = [rows[own] for own in places]
    contexts = [context[own] for own in places]
    units = column_units(rows).float()
    sizes = torch.tensor([float(len(cloud)) for cloud in clouds])
    # The widest of the larger batches is the likeliest to hold every group.
    widths = torch.stack([(cloud / units).var(0, correction=0).sum() for cloud in clouds]) * (
        sizes / sizes.median()
    ).clamp_max(1)
    first = int(widths.argmax()) if reference is None else reference
    means = torch.stack([cloud.mean(0) / units for cloud in clouds])
    order = [number for number in (means - means[first]).norm(dim=1).argsort().tolist() if number != first]
    model.anchor = torch.tensor(first)
    moved = {first: clouds[first]}
    # With two batches the centre is known at once.
    rounds = [True] if len(order) == 1 else [False, True]
    with seeded(model.seed, "harmonize"):
        for is_last in rounds:
            for number in order:
                _set_centre(model, {other: own for other, own in moved.items() if other != number}, contexts, reference)
                model.chains[number] = chain = _fitted(model, clouds[number], contexts[number], is_last)
                moved[number] = chain(clouds[number], contexts[number])
                if bar is not None:
                    bar.update(2 if len(order) == 1 else 1)
        _set_centre(model, moved, contexts, reference)
        _replace_centre(model)
    if reference is None:
        pooled = [_about_one_mean(own) for own in ([moved[number] for number in range(len(clouds))], clouds)]
        model.common = Map([fit_affine(Batch(*pooled).without_far_values())])


def floors_and_ceilings(rows: Tensor, batches: Tensor) -> Tensor:
    """``Schema.pinned``: a least value of exactly 0 that repeats, and a greatest at which two batches pile up."""
    low, high = rows.nan_to_num(torch.inf).amin(0), rows.nan_to_num(-torch.inf).amax(0)
    at_top = rows == high
    below = rows == rows.where(rows < high, -torch.inf).amax(0)
    piles = torch.zeros(int(batches.max()) + 1, rows.shape[1]).index_add_(0, batches, at_top.float())
    has_ceiling = ((piles > 1).sum(0) > 1) & (at_top.sum(0) > below.sum(0))
    return torch.stack(
        [low.where((low == 0) & ((rows == 0).sum(0) > 1), -torch.inf), high.where(has_ceiling, torch.inf)]
    )


def _replace_centre(model: HarmonizingMap) -> None:
    """The centre is stored so that batches can be added, and must not hold anyone's row."""
    centre = Batch(model.centre, model.centre, model.centre_weights, None, model.centre_context)
    model.centre, model.centre_weights, model.centre_context = stand_ins(centre, model.schema.levels)


@torch.no_grad()
def add_batch(model: HarmonizingMap, name: str, rows: Tensor, context: Tensor) -> None:
    """Fit a new batch to the stored centre. The others keep their maps."""
    index = sample_rows(torch.arange(len(rows)), _BATCH_ROWS, derived_generator("batch"))
    known = model.schema.imputers[:-1]
    pooled = model.schema.imputers[-1:]
    imputer = fit_imputer(rows, *pooled)
    with seeded(model.seed, "harmonize", name):
        whole = filled(rows[index], imputer, derived_generator("gaps", name))
        model.chains.append(_fitted(model, whole, context[index], sliced=True))
    imputers = [*known, imputer, *pooled] if pooled else []
    model.schema = replace(model.schema, batches=[*model.schema.batches, name], imputers=imputers)


def _set_centre(
    model: HarmonizingMap, moved: dict[int, Tensor], contexts: Sequence[Tensor], reference: int | None
) -> None:
    total = sum(map(len, moved.values()))
    # A batch gives rows by its size, and at least half of an equal part, so that a small one's groups are there.
    most = {
        number: max(_CENTRE_ROWS * len(own) // total, _CENTRE_ROWS // (2 * len(moved))) for number, own in moved.items()
    }
    if reference is not None:
        most[reference] = _CENTRE_ROWS
    index = {number: torch.randperm(len(own))[: most[number]] for number, own in moved.items()}
    model.centre = torch.cat([moved[number][own] for number, own in index.items()])
    model.centre_context = torch.cat([contexts[number][own] for number, own in index.items()])
    is_reference = torch.cat([torch.full((len(own),), number == reference) for number, own in index.items()])
    others = min(1.0, (1 / _REFERENCE_SHARE - 1) * int(is_reference.sum()) / max(1, int((~is_reference).sum())))
    model.centre_weights = torch.where(is_reference, 1.0, others or 1.0)


def _fitted(model: HarmonizingMap, rows: Tensor, context: Tensor, sliced: bool) -> Map:
    whole = Batch(rows, model.centre, None, model.centre_weights, context, model.centre_context).without_far_values()
    levels = model.schema.levels
    if len(rows) == 1 or (linear := fit_covariates(whole, levels, free=True)) is None:
        return Map()
    if not levels and len(rows) >= LEAST_STRETCHED_ROWS:  # kept columns say which rows are alike
        alike = in_like_groups(whole, linear(whole.source))
        if alike is not None:
            linear, whole = fit_covariates(alike, levels) or linear, alike
            linear.map = fit_affine(alike, stretch=alike.effective_rows() >= _LEAST_SLICED_ROWS)
    _shrink(linear, linear.balanced(whole if linear.shares is None else linear.shares.advance(whole)))
    if not (
        sliced
        and min(len(rows), whole.effective_rows()) >= _LEAST_SLICED_ROWS
        and linear.overlap >= _LEAST_SLICED_OVERLAP
    ):
        return Map([linear])
    steps = sliced_steps(Problem.of(*linear.advance(whole).split()), _MOST_STEPS)
    return Map([linear] if steps is None else [linear, steps])


def _shrink(linear: Covariates, rows: Batch) -> None:
    """Keep of each column's shift the fraction that these rows prove, less the chance that one odd row made it.

    That is James and Stein's (1961) for all columns together, or more for a column that stands out among them.
    """
    shares, count = rows.shares(), rows.effective_rows()
    shift = shares[0] @ (linear.given(rows.source, rows.source_context)[0] - rows.source)
    # The weights have matched as many groups as the rows can show, so the noise is what is left within those.
    centres = k_means(rows.target, min(8, 1 + len(rows.source) // 15))
    variances = shares[1] @ (rows.target - centres[nearest(rows.target, centres)]).square()
    scores = (shift.square() / variances / sum(own.square().sum() for own in shares)).nan_to_num(0, 1e9)
    noise = torch.minimum(1 / scores[variances > 0].mean().nan_to_num(), 2 * math.log(2 * len(scores)) / scores)
    fractions = (1 - noise).clamp_min(0) * (1 - 1 / count**2)
    linear.map.centres[1] -= (1 - fractions) * shift


def _about_one_mean(clouds: Sequence[Tensor]) -> Tensor:
    return torch.cat([cloud - cloud.mean(0) for cloud in clouds]) + torch.cat(list(clouds)).mean(0)
