"""Measuring a trained chain on held-out rows, beside closed forms."""

from typing import Any

import torch
from torch import Tensor

from sw_lightning._figures import principal_plane, thinned
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._report import Figures, Report, StageResult
from sw_lightning.metrics import baselines, c2st, column_errors, quality
from sw_lightning.stages import SlicedMap, far_values

_ROUNDING, _NAMED_VALUES = 1e-3, 3


def measured(data: CloudsDataModule, module: Any, inputs: Tensor) -> Report:
    """``inputs`` are the held-out source, or a generator's noise. Nothing here was fitted to the held-out target."""
    target = data.target.held_out
    source, moved_from = data.source or (None, None)
    traced = {name: rows.cpu() for name, rows in module.chain().trace(inputs.to(module.device)).items()}
    *_, outputs = traced.values()
    known: list[tuple[Tensor, Figures]] = []

    def measure(rows: Tensor) -> Figures:
        # Maps that are the same still differ by rounding, which can move a classifier's accuracy.
        for other, found in known:
            if other.shape == rows.shape and ((other - rows).abs() <= _ROUNDING * target.std(0, correction=0)).all():
                return found
        known.append((rows, figures(rows, target, moved_from)))
        return known[-1][1]

    closed = dict(baselines(source, data.target.train, moved_from, len(outputs)))
    real = closed.pop("real_rows")
    if source is not None and moved_from is not None:
        closed["sliced_map"] = SlicedMap(source, data.target.train)(moved_from)
    if module.kept_step == 0:
        del traced["network"]
    found = {"model": measure(outputs), "real_rows": figures(real, target)}
    found |= {
        name: measure(rows) for name, rows in (closed | ({} if moved_from is None else {"start": moved_from})).items()
    }
    stages = [
        StageResult(name, seconds, measure(traced[name]) if name in traced else None)
        for name, seconds in module.stage_seconds.items()
    ]
    worst = int(column_errors(outputs, target).argmax())
    shown = {"generated": outputs} if moved_from is None else {"source": moved_from, "translated": outputs}
    plane = principal_plane(*filter(torch.is_tensor, (moved_from, target)))
    return Report(
        found,
        stages,
        data.columns[worst] if data.columns else str(worst + 1),
        module.kept_step,
        _far_value_notes(data, bool(module.method.before)),
        points={name: (thinned(rows) @ plane).numpy() for name, rows in (shown | {"target": target}).items()},
    )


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
