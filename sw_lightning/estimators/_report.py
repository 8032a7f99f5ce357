"""The report of a translator or generator: its quality, beside that of closed forms on the same rows."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from sw_lightning.datamodules import CloudsDataModule
from sw_lightning.metrics import Quality, baselines, column_errors, quality

_NAMES = {
    "start": "untranslated",
    "mean_shift": "mean shift",
    "gaussian_map": "Gaussian map",
    "gaussian_mixture": "Gaussian mixture",
    "model": "this model",
    "real_rows": "real rows",
}
_MEASURES = {"c2st": "C2ST", "w2": "W2", "sw2": "SW2", "worst_column": "worst column"}
_ROUNDING = 1e-3


def qualities(data: CloudsDataModule, outputs: Tensor) -> dict[str, Quality]:
    """By the keys of ``_NAMES``. All are measured against the held-out target, and none was fitted to it."""
    target = data.target.held_out
    source, inputs = data.source or (None, None)
    clouds = {**baselines(source, data.target.train, inputs, len(outputs)), "model": outputs}
    # A model that is still its closed-form start differs from it by rounding, which can move a classifier's accuracy.
    if ((clouds["gaussian_map"] - outputs).abs() <= _ROUNDING * target.std(0, correction=0)).all():
        clouds["gaussian_map"] = outputs
    clouds |= {} if inputs is None else {"start": inputs}
    return {
        name: quality(clouds[name], target, None if name == "real_rows" else inputs)
        for name in _NAMES
        if name in clouds
    }


def summary(found: Mapping[str, Quality], data: CloudsDataModule, outputs: Tensor) -> dict[str, Any]:
    others = {name: one for name, one in found.items() if name not in ("model", "start")}
    marks = {
        f"{measure}_{mark}": getattr(found[name], measure)
        for mark, name in (("start", "start"), ("floor", "real_rows"))
        for measure in ("c2st", "worst_column")
        if name in found
    }
    behind = {name: found["model"].worse_than(one) for name, one in others.items() if name != "real_rows"}
    worst = int(column_errors(outputs, data.target.held_out).argmax())
    return (
        found["model"]._asdict()
        | marks
        | {
            "worst_column_name": data.columns[worst] if data.columns else str(worst + 1),
            "baselines": {name: one._asdict() for name, one in others.items()},
            "worse_than": {name: measures for name, measures in behind.items() if measures},
        }
    )


def log(trainer: Trainer, found: Mapping[str, Quality]) -> None:
    suffixes = {"model": "", "real_rows": "_floor"}
    values = {
        measure + suffixes.get(name, f"_{name}"): value
        for name, one in found.items()
        for measure, value in one._asdict().items()
        if value is not None and (name == "model" or not measure.startswith("c2st_"))
    }
    for logger in trainer.loggers:
        logger.log_metrics(values, trainer.global_step)
        if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
            add_text("report", "\n".join(f"    {line}" for line in table(found).splitlines()), trainer.global_step)
        logger.finalize("success")


def table(found: Mapping[str, Quality]) -> str:
    lines = [
        f"{'On held-out rows':<18}{'C2ST, 50% is best':<24}{'W2':>10}{'SW2':>10}"
        f"{'worst column':>14}{'displacement':>14}"
    ]
    for name, one in found.items():
        accuracy = (
            "not measurable" if one.c2st is None else f"{one.c2st:.1%} ({one.c2st_low:.1%} to {one.c2st_high:.1%})"
        )
        moved = "" if one.displacement is None else f"{one.displacement:.4g}"
        lines.append(
            f"{_NAMES[name]:<18}{accuracy:<24}{one.w2:>10.4g}{one.sw2:>10.4g}{one.worst_column:>14.3g}{moved:>14}".rstrip()
        )
    return "\n".join(lines)


def verdict(found: Mapping[str, Quality], results: Mapping[str, Any]) -> str:
    lines, model = [], found["model"]
    if model.c2st is None:
        lines.append("A classifier's accuracy needs 30 held-out rows of each cloud; --held-out keeps more.")
    if results["kept_step"] == 0:
        lines.append(
            "Training did not improve on the closed-form start for the validation rows, so the model is that start."
        )
    for name, measures in results["worse_than"].items():
        close = measures == ["c2st"] and (model.c2st_low or 0) <= (found[name].c2st or 0)
        *others, last = (_MEASURES[measure] for measure in measures)
        listed = f"{', '.join(others)} and {last}" if others else last
        lines.append(
            f"This model is worse than the {_NAMES[name]} in {listed}{', though within its interval' * close}."
        )
    return "\n".join(lines) or "No baseline is ahead of this model."
