"""Measuring a trained chain on held-out rows, beside closed forms."""

from typing import Any

import torch
from torch import Tensor

from sw_lightning._figures import principal_plane, thinned
from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.estimators._report import Report, StageResult
from sw_lightning.metrics import Quality, baselines, column_errors, quality

_ROUNDING = 1e-3


def measured(data: CloudsDataModule, module: Any, inputs: Tensor) -> Report:
    """``inputs`` are the held-out source, or a generator's noise. Nothing here was fitted to the held-out target."""
    target = data.target.held_out
    source, moved_from = data.source or (None, None)
    traced = {name: rows.cpu() for name, rows in module.chain().trace(inputs.to(module.device)).items()}
    *_, outputs = traced.values()
    known: list[tuple[Tensor, Quality]] = []

    def measure(rows: Tensor, start: Tensor | None = moved_from) -> Quality:
        # Maps that are the same still differ by rounding, which can move a classifier's accuracy.
        for other, found in known:
            if other.shape == rows.shape and ((other - rows).abs() <= _ROUNDING * target.std(0, correction=0)).all():
                return found
        known.append((rows, quality(rows, target, start)))
        return known[-1][1]

    closed = dict(baselines(source, data.target.train, moved_from, len(outputs)))
    real = closed.pop("real_rows")
    found = {"model": measure(outputs), "real_rows": quality(real, target)}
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
        points={name: (thinned(rows) @ plane).numpy() for name, rows in (shown | {"target": target}).items()},
    )
