"""Measuring a trained chain on held-out rows, beside closed forms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.figures import principal_plane, thinned
from sw_lightning._common.random import derived_generator, sample_rows, seeded
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._report import Figures, Identity, Report, StageResult
from sw_lightning.estimators._whole_rows import checked_rows
from sw_lightning.files import limited
from sw_lightning.metrics import apart, baselines, c2st, column_errors, kept_share, quality
from sw_lightning.stages import Batch, SharesStage, SlicedMap, far_values, thinning

_ROUNDING, _NAMED_VALUES, _SHOWN_ROWS = 1e-3, 3, 2000
_LEAST_CLUSTERED_ROWS, _FORCED_SHARE = 60, 0.05


def measured(data: CloudsDataModule, module: Any, inputs: Tensor) -> Report:
    """``inputs`` are the held-out source, or a generator's noise. Nothing here was fitted to the held-out target."""
    target, source = data.target.held_out, data.source and data.source.train
    contexts = [data.context(side).held_out for side in ("source", "target")] if data.keep else [None, None]
    held = Batch(inputs, target, None, None, *contexts).each(lambda part: part.to(module.device))
    traced = {name: rows.cpu() for name, rows in module.chain().trace(held.source, held.source_context).items()}
    *_, outputs = traced.values()
    if module.kept_step == 0:
        del traced["network"]
    lines = {"model": outputs, **baselines(source, data.target.train, None if source is None else inputs, len(outputs))}
    if source is not None:
        lines |= {"start": inputs, "sliced_map": SlicedMap(source, data.target.train)(inputs)}
    # Baselines are rounded and bounded as the model is, or that alone would put it ahead.
    lines = {
        name: rows if name in ("start", "real_rows") else limited(rows, module.schema.limits)
        for name, rows in lines.items()
    }
    notes, identities, points = _far_value_notes(data, bool(module.method.before)), dict[str, Any](), dict[str, Any]()
    if data.gaps:
        notes.append("Gaps in the held-out rows were filled, from the rest of each row, to measure these figures.")
    checks, said = checked_rows(data, module.schema, outputs) if source is None else ({}, [])
    notes += said
    if source is not None and (classes := data.classes()) is not None:
        identities, points = _who_changed(data, lines, *classes)
    weighted = module.before.advance(held)
    ours: slice | Tensor = slice(None)
    theirs = ours
    if weighted.source_weights is not None:
        ours, theirs = thinning(weighted.source_weights).cpu(), thinning(weighted.target_weights).cpu()
        notes.append(
            "C2ST and the distances are of rows that were thinned to the common shares that the model aims at."
        )
        real = (
            module.before.advance(Batch(inputs[:2], lines["real_rows"]).each(lambda part: part.to(module.device)))
            if not data.keep
            else None
        )
        lines["real_rows"] = target[:0] if real is None else lines["real_rows"][thinning(real.target_weights).cpu()]
    elif source is not None:
        notes += _unequal_share_notes(Batch(source, data.target.train))
    real_rows, moved_from = lines.pop("real_rows"), None if source is None else inputs[ours]
    known: list[tuple[Tensor, Figures]] = []

    def measure(rows: Tensor) -> Figures:
        # Maps that are the same still differ by rounding, which can move a classifier's accuracy.
        for other, found in known:
            if ((other - rows).abs() <= _ROUNDING * target.std(0, correction=0)).all():
                return found
        known.append((rows, figures(rows[ours], target[theirs], moved_from)))
        return known[-1][1]

    found = {name: measure(rows) for name, rows in lines.items()}
    found |= {"real_rows": figures(real_rows[: len(outputs[ours])], target[theirs])} if len(real_rows) else {}
    stages = [
        StageResult(
            name, round(seconds, 1), measure(limited(traced[name], module.schema.limits)) if name in traced else None
        )
        for name, seconds in module.stage_seconds.items()
    ]
    worst = int(column_errors(outputs[ours], target[theirs]).argmax())
    shown = {"generated": outputs} if source is None else {"source": inputs, "translated": outputs}
    plane = principal_plane(target) if source is None else principal_plane(inputs, target)
    points = points or {name: (thinned(rows) @ plane).numpy() for name, rows in (shown | {"target": target}).items()}
    name = data.columns[worst] if data.columns else str(worst + 1)
    return Report(found, stages, name, module.kept_step, notes, identities, points, checks)


def _who_changed(
    data: CloudsDataModule, lines: Mapping[str, Tensor], name: str, names: list[str], classes: Sequence[Any]
) -> tuple[dict[str, Identity], dict[str, np.ndarray]]:
    (known, target), own, (known_classes, theirs) = data.target, classes[0].held_out, classes[1]
    found = {
        line: Identity(kept_share(lines[line], own, known, known_classes), apart(lines[line], own, target, theirs))
        for line in ("start", "gaussian_map", "model")
    }
    found["real_rows"] = Identity(
        kept_share(target, theirs, known, known_classes), apart(known, known_classes, target, theirs)
    )
    sides = (torch.arange(len(own) + len(theirs)) >= len(own)).float()
    colours = {"set": (sides, ["source", "target"]), name: (torch.cat([own, theirs]), names)}
    return found, before_and_after(torch.cat([lines["start"], target]), torch.cat([lines["model"], target]), colours)


def before_and_after(
    before: Tensor, after: Tensor, colours: Mapping[str, tuple[Tensor, Sequence[str]]]
) -> dict[str, np.ndarray]:
    """A report's points, with the name of each row's class in each of the ``colours``."""
    plane, index = (
        principal_plane(before, after),
        sample_rows(torch.arange(len(before)), _SHOWN_ROWS, derived_generator("shown")),
    )
    index = index[
        torch.randperm(len(index), generator=derived_generator("shown"))
    ]  # so that no class covers the others
    return {"before": (before[index] @ plane).numpy(), "after": (after[index] @ plane).numpy()} | {
        f"by {name}": np.array([*names, "unknown"])[places[index].nan_to_num(len(names)).long().numpy()]
        for name, (places, names) in colours.items()
    }


def _unequal_share_notes(rows: Batch) -> list[str]:
    if min(len(rows.source), len(rows.target)) < _LEAST_CLUSTERED_ROWS:
        return []
    with seeded("shares"):
        (stage := SharesStage()).fit(rows.without_far_values(), None)
    if stage.forced < _FORCED_SHARE + (1 / len(rows.source) + 1 / len(rows.target)) ** 0.5:
        return []
    return [
        f"The sets hold separate groups in different shares, so matching them turns about {stage.forced:.0%} of the "
        "rows into another group. If rows should stay who they are, use --shares free or --keep."
    ]


def figures(outputs: Tensor, target: Tensor, inputs: Tensor | None = None) -> Figures:
    found, plain = quality(outputs, target, inputs), c2st(outputs, target, features="columns")
    components, moved = (
        found.c2st,
        None if inputs is None else (outputs - inputs).double().square().sum(1).mean().item(),
    )
    if plain is not None and plain.value > (components or 0):
        found = found._replace(c2st=plain.value, c2st_low=plain.low, c2st_high=plain.high)
    return Figures(*found, components, plain and plain.value, moved)


def _far_value_notes(data: CloudsDataModule, left_out: bool) -> list[str]:
    notes = []
    for side, split in (("source", data.source), ("target", data.target)):
        if split is None:
            continue
        rows = torch.cat([split.train, split.held_out])
        places = far_values(rows).nonzero().tolist()
        distances = (rows - rows.median(0).values).abs()
        ratios = distances / distances.median(0).values.clamp_min(1e-30)
        places.sort(key=lambda place, ratios=ratios: -ratios[*place])  # type: ignore[misc]
        named = [
            f"{rows[row, column].item():,.7g} in column {data.columns[column] if data.columns else column + 1}"
            for row, column in places[:_NAMED_VALUES]
        ]
        if named:
            more = f", and {len(places) - len(named)} more" * (len(places) > len(named))
            effect = "The fit gives such rows no say" if left_out else "They may ruin this preset's map"
            notes.append(f"The {side} has outliers, far from its other values: {', '.join(named)}{more}. {effect}.")
    return notes
