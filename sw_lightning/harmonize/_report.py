"""Measuring a ``HarmonizingMap`` on held-out rows, beside doing nothing and the Gaussian map."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from sw_lightning._common.names import shortened
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning.harmonize._map import HarmonizingMap
from sw_lightning.metrics import Quality, apart, batch_share, kept_share
from sw_lightning.reports import Report, before_and_after
from sw_lightning.tables import Schema
from sw_lightning.transport import GaussianMap

_CONFOUNDED = 0.8
_TINY = 30
_MOST_ROWS = 6000


def _features(schema: Schema, context: Tensor) -> list[Tensor]:
    """Each kept column as numbers, with a missing value at its mean."""
    columns = []
    for values, levels in zip(context.T, schema.levels, strict=True):
        part = one_hot(values.nan_to_num().long(), levels).float() if levels else values[:, None]
        columns.append(part.where(~values.isnan()[:, None], part[~values.isnan()].mean(0).nan_to_num()))
    return columns


def confounded(schema: Schema, batches: Tensor, context: Tensor) -> list[str]:
    """A warning for each kept column that the batch nearly decides."""
    known = [~values.isnan() for values in context.T]
    shares = [batch_share(part[own], batches[own]) for part, own in zip(_features(schema, context), known, strict=True)]
    return [
        f"The kept column {name} is confounded with the batch, which explains {share:.0%} of it. "
        "Their effects can hardly be told apart, so some of the batch's may stay."
        for name, share in zip(schema.covariates, shares, strict=True)
        if share > _CONFOUNDED
    ]


def batch_report(
    module: HarmonizingMap,
    rows: Tensor,
    batches: Tensor,
    context: Tensor,
    classes: tuple[str, Tensor, list[str]] | None,
    held: Tensor,
    reference: int | None,
    notes: Sequence[str],
) -> Report:
    """A batch's held-out rows are judged against the other batches' training rows for kept, and held-out rows else."""
    schema = module.schema
    tiny = [name for name, size in zip(schema.batches, batches[~held].bincount().tolist(), strict=True) if size < _TINY]
    unmoved = [
        name
        for number, name in enumerate(schema.batches)
        if not module.chains[number].operations and number != module.anchor and name not in tiny
    ]
    notes = list(notes)
    if tiny:
        notes.append(
            f"These batches have under {_TINY} rows to fit to, and are shifted only as far as those show: "
            f"{shortened(tiny)}."
        )
    if unmoved:
        notes.append(
            f"These batches have no kept class in common with the others, and are not matched: {shortened(unmoved)}."
        )
    index = torch.cat(
        [sample_rows(part.nonzero()[:, 0], _MOST_ROWS, derived_generator("report")) for part in (~held, held)]
    )
    name, labels, label_names = classes or (None, torch.zeros(len(rows)), [])
    fitted = [(rows[~held & (batches == number)]) for number in range(len(schema.batches))]
    centre = sample_rows(
        rows[~held] if reference is None else fitted[reference], _MOST_ROWS, derived_generator("report")
    )
    rows, batches, context, labels, held = (part[index] for part in (rows, batches, context, labels, held))
    lines = {"start": rows, "gaussian_map": rows.clone(), "model": module.moved(rows, batches, context)}
    for number in batches.unique().tolist():
        if number != reference:
            lines["gaussian_map"][batches == number] = GaussianMap(fitted[number], centre)(rows[batches == number])
    known = torch.cat([rows[:, :0], *_features(schema, context)], dim=1)

    numbers = torch.cat(
        [
            rows[:, :0],
            *(
                part - part.mean()
                for part, levels in zip(_features(schema, context), schema.levels, strict=True)
                if not levels
            ),
        ],
        1,
    )

    def identity(moved: Tensor) -> Quality:
        kept = []
        told = []
        # What the kept numbers explain is meant to differ between the batches.
        rest = (
            moved - numbers @ torch.linalg.lstsq(numbers, moved - moved.mean(0)).solution if numbers.numel() else moved
        )
        for number in batches[held].unique().tolist():
            own = held & (batches == number)
            fit_to = ~held & (batches != number)
            others = held & (batches != number)
            if classes is not None and fit_to.any():
                kept.append((kept_share(moved[own], labels[own], moved[fit_to], labels[fit_to]), int(own.sum())))
            if others.any():
                told.append((apart(rest[own], labels[own], rest[others], labels[others]), int(own.sum())))
        given = torch.cat([known, one_hot(labels.nan_to_num().long())], 1)
        return Quality(
            kept=_mean(kept), apart=_mean(told), explained=batch_share(moved[held], batches[held], given[held])
        )

    if classes is None and held.any():
        notes.append(
            "With no --label, apart ignores classes, so unequal shares keep it above 50%, and kept is not known."
        )
    colours = {"batch": (batches.float(), schema.batches)} | ({} if name is None else {name: (labels, label_names)})
    changes, note = schema.changes(rows, lines["model"])
    return Report(
        {line: identity(moved) for line, moved in lines.items()} if held.any() else {},
        notes=[note, *notes],
        changes=changes,
        points=before_and_after(rows, lines["model"], colours),
    )


def _mean(found: Sequence[tuple[float | None, int]]) -> float | None:
    measured = [(value, size) for value, size in found if value is not None]
    return statistics.fmean(*zip(*measured, strict=True)) if measured else None
