"""The report of a fit: its quality, beside that of closed forms on the same rows."""

import html
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch

from sw_lightning._common.figures import draw_clouds, literal, new_figure
from sw_lightning.metrics import Quality

if TYPE_CHECKING:
    from matplotlib.figure import Figure

POINTS = "report.npz"
_NAMES = {
    "start": "untranslated",
    "mean_shift": "mean shift",
    "gaussian_map": "Gaussian map",
    "gaussian_mixture": "Gaussian mixture",
    "sliced_map": "sliced map",
    "model": "this model",
    "real_rows": "real rows",
}
_MEASURES = {"c2st": "C2ST", "w2": "W2", "sw2": "SW2", "worst_column": "worst column", "kept": "kept", "apart": "apart"}
_CHECKS = ("copied", "copied_floor", "c2st_all_columns", "c2st_independent_columns")
_IDENTITY_NOISE, _MOST_NAMED_COLOURS = 0.05, 10


class Figures(NamedTuple):
    """One line of a report: a ``Quality``, whose ``c2st`` is that of the better of two classifiers, and so the worse.

    Attributes:
        c2st_components: The accuracy of the classifier that sees principal components.
        c2st_columns: That of the one that sees the plain columns.
        squared_displacement: The mean of ``|T(x) - x|^2``.
    """

    w2: float
    sw2: float
    c2st: float | None
    c2st_low: float | None
    c2st_high: float | None
    worst_column: float
    displacement: float | None
    c2st_components: float | None
    c2st_columns: float | None
    squared_displacement: float | None

    def worse_than(self, other: "Figures") -> list[str]:
        """As for ``Quality``."""
        return Quality(*self[:7]).worse_than(Quality(*other[:7]))


class Identity(NamedTuple):
    """Whether rows stayed who they were. A figure is None where it could not be measured.

    Attributes:
        kept: ``kept_share``. Higher is better.
        apart: ``apart``, which is best at 0.5.
        explained: For a harmoniser, the ``batch_share`` after the kept columns and the labels. It is best at 0.
    """

    kept: float | None
    apart: float | None
    explained: float | None = None


class StageResult(NamedTuple):
    """One stage of a map.

    Attributes:
        name: The stage's.
        seconds: How long it took to fit.
        quality: That of the rows as they leave it. None if validation turned it down.
    """

    name: str
    seconds: float
    quality: Figures | None


@dataclass(frozen=True, repr=False)
class Report:
    """How good a fit is on held-out rows. It prints as the command's last lines, and is a table in a notebook.

    Attributes:
        qualities: ``Figures`` for the "model", for the untranslated "start", for each baseline and for "real_rows".
        stages: A ``StageResult`` for each stage, in order.
        worst_column_name: The column that is furthest from the target's.
        kept_step: The step whose weights validation chose.
        notes: What else the user should know, such as values that lie far from the others.
        identities: An ``Identity`` for some of those lines, if rows have labels. A harmoniser has only these.
        points: Some rows of each cloud in the principal plane, by name, for ``plot``.
        checks: For a generator, the share of its rows that are "copied", and the "copied_floor" of real rows. A table
            with other columns or gaps adds "c2st_all_columns", and its baseline "c2st_independent_columns".
    """

    qualities: Mapping[str, Figures]
    stages: Sequence[StageResult] = ()
    worst_column_name: str = ""
    kept_step: int | None = None
    notes: Sequence[str] = ()
    identities: Mapping[str, Identity] = field(default_factory=dict)
    points: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    checks: Mapping[str, float] = field(default_factory=dict)

    @property
    def worse_than(self) -> dict[str, list[str]]:
        """The measures in which the model is behind, by the baseline that is ahead."""
        rivals = {name: one for name, one in self._in_order().items() if name not in ("model", "real_rows")}
        behind = {name: self.qualities["model"].worse_than(one) for name, one in rivals.items()}
        for name, one in self.identities.items():
            model = self.identities["model"]
            gaps = {"kept": (one.kept or 0) - (model.kept or 0), "apart": (model.apart or 0) - max(0.5, one.apart or 0)}
            if name != "real_rows":
                behind[name] = behind.get(name, []) + [
                    measure for measure, gap in gaps.items() if gap > _IDENTITY_NOISE
                ]
        return {name: measures for name, measures in behind.items() if measures}

    @property
    def verdict(self) -> str:
        """What the figures come to, in a few sentences."""
        lines, model = [], self.qualities.get("model")
        if not (model or self.identities):
            return "\n".join([*self.notes, "No rows were held out, so nothing was measured."])
        if model and model.c2st is None:
            lines.append("A classifier's accuracy needs 30 held-out rows of each cloud; --held-out keeps more.")
        if self.kept_step == 0:
            lines.append("The network did not improve on its start for the validation rows, so it is left out.")
        for name, measures in self.worse_than.items():
            close = (
                model is not None and measures == ["c2st"] and (model.c2st_low or 0) <= (self.qualities[name].c2st or 0)
            )
            *others, last = (_MEASURES[measure] for measure in measures)
            rival = _NAMES[name] + " rows" * (name == "start")
            listed = f"{', '.join(others)} and {last}" if others else last
            lines.append(f"This model is worse than the {rival} in {listed}{', though within its interval' * close}.")
        if any("kept" in measures for measures in self.worse_than.values()):
            lines.append("Rows have lost their class. If the classes' shares differ, name their column with --keep.")
        return "\n".join([*self.notes, *lines, *["No baseline is ahead of this model."] * (not self.worse_than)])

    def _in_order(self) -> dict[str, Figures]:
        return {name: self.qualities[name] for name in _NAMES if name in self.qualities}

    def _tables(self) -> list[list[list[str]]]:
        main = [
            [
                "On held-out rows",
                "C2ST, 50% is best",
                "components",
                "columns",
                "W2",
                "SW2",
                "worst column",
                "displacement",
            ]
        ]
        for name, one in self._in_order().items():
            accuracy = "not measurable" if one.c2st is None else f"{one.c2st:.1%}"
            interval = "" if one.c2st_low is None else f" ({one.c2st_low:.1%} to {one.c2st_high:.1%})"
            figures = (_figure(one.w2), _figure(one.sw2), _figure(one.worst_column, ".3g"), _figure(one.displacement))
            main.append(
                [
                    _NAMES[name],
                    accuracy + interval,
                    *(_figure(part, ".1%") for part in (one.c2st_components, one.c2st_columns)),
                    *figures,
                ]
            )
        stages, before = (
            [["After the stage", "C2ST", "points gained", "displacement", "seconds"]],
            self.qualities.get("start"),
        )
        for name, seconds, found in self.stages:
            if found is None:
                stages.append([name, "not kept", "", "", f"{seconds:.1f}"])
                continue
            gain = (
                None
                if before is None or None in (before.c2st, found.c2st)
                else 100 * ((before.c2st or 0) - (found.c2st or 0))
            )
            stages.append(
                [name, _figure(found.c2st, ".1%"), _figure(gain, "+.1f"), _figure(found.displacement), f"{seconds:.1f}"]
            )
            before = found
        who = [["Who each row is", "kept", "apart, 50% is best", "batches explain"]]
        who += [[_NAMES[name], *(_figure(part, ".1%") for part in one)] for name, one in self.identities.items()]
        who = [cells[: 4 if any(row[3] for row in who[1:]) else 3] for cells in who]
        return [table for table in (main, who, stages) if len(table) > 1]

    def __str__(self) -> str:
        return "\n\n".join([*map(_as_text, self._tables()), self.verdict])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        tables = [row(head, "th") + "".join(row(cells, "td") for cells in body) for head, *body in self._tables()]
        verdict = [f"<p>{html.escape(line)}</p>" for line in self.verdict.splitlines()]
        return "\n".join([*(f"<table>{table}</table>" for table in tables), *verdict])

    def plot(self) -> "Figure":
        """A matplotlib figure of the clouds in their principal plane, and of each line's C2ST with its interval.

        If rows have labels or batches, it shows them before and after instead, coloured by each of those.
        """
        if "before" in self.points:
            return _before_and_after(self.points)
        figure = new_figure(3.2 * len(self.points) + 4.4, 3.3)
        clouds, bars = figure.subfigures(1, 2, squeeze=False, width_ratios=[3.2 * len(self.points) + 0.01, 4.4])[0]
        if self.points:
            draw_clouds(clouds, {literal(name): torch.from_numpy(rows) for name, rows in self.points.items()})
        axes = bars.subplots()
        for name, one in reversed(self._in_order().items()):
            if one.c2st is not None:
                reach = [
                    [100 * (one.c2st - (one.c2st_low or one.c2st))],
                    [100 * ((one.c2st_high or one.c2st) - one.c2st)],
                ]
                axes.errorbar(
                    100 * one.c2st, _NAMES[name], xerr=reach, fmt="o", color="C1" if name == "model" else "0.4"
                )
        axes.axvline(50, color="0.7", linestyle="--")
        axes.set(xlabel="classifier's accuracy, in per cent; 50 is best")
        return figure

    def summary(self) -> dict[str, Any]:
        """The report's part of ``summary.json``."""
        found, model = self.qualities, self.identities.get("model")
        shared = {"notes": list(self.notes), "worse_than": self.worse_than, **(model._asdict() if model else {})}
        shared["identities"] = {name: one._asdict() for name, one in self.identities.items()}
        if not found:
            return shared
        marks = {
            f"{measure}_{mark}": getattr(found[name], measure)
            for mark, name in (("start", "start"), ("floor", "real_rows"))
            for measure in ("c2st", "worst_column")
            if name in found
        }
        return (
            found["model"]._asdict()
            | marks
            | dict(self.checks)
            | shared
            | {
                "worst_column_name": self.worst_column_name,
                "kept_step": self.kept_step,
                "untranslated": found["start"]._asdict() if "start" in found else None,
                "baselines": {
                    name: one._asdict() for name, one in self._in_order().items() if name not in ("model", "start")
                },
                "stages": [
                    {"name": name, "seconds": seconds, "quality": one and one._asdict()}
                    for name, seconds, one in self.stages
                ],
            }
        )

    @classmethod
    def read(cls, summary: Mapping[str, Any], points: bytes | None = None) -> Self | None:
        """The report in a run's summary, with the contents of its ``report.npz``. None if it has none."""
        identities = {name: Identity(**one) for name, one in summary.get("identities", {}).items()}
        shown = {} if points is None else dict(np.load(io.BytesIO(points)))
        if "baselines" not in summary:
            return cls({}, notes=summary["notes"], identities=identities, points=shown) if "notes" in summary else None
        lines = {"model": summary, "start": summary.get("untranslated"), **summary["baselines"]}
        if "untranslated" not in summary and "c2st_start" in summary:
            lines["start"] = {name: summary.get(f"{name}_start") for name in Figures._fields} | {"displacement": 0.0}
        return cls(
            {name: _quality(one) for name, one in lines.items() if one},
            [
                StageResult(one["name"], one["seconds"], one["quality"] and _quality(one["quality"]))
                for one in summary.get("stages", [])
            ],
            summary["worst_column_name"],
            summary["kept_step"],
            summary.get("notes", []),
            identities,
            shown,
            {name: summary[name] for name in _CHECKS if name in summary},
        )

    def log(self, logger: Any, step: int) -> None:
        """Send the figures to a Lightning logger, and the text too if it takes any."""
        suffixes = {"model": "", "real_rows": "_floor"}
        values = {
            measure + suffixes.get(name, f"_{name}"): value
            for name, one in self.qualities.items()
            for measure, value in one._asdict().items()
            if value is not None
            and (name == "model" or measure in ("c2st", "w2", "sw2", "worst_column", "displacement"))
        }
        logger.log_metrics(values, step)
        if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
            add_text("report", "\n".join(f"    {line}" for line in str(self).splitlines()), step)
        logger.finalize("success")


def _before_and_after(points: Mapping[str, np.ndarray]) -> "Figure":
    colours = {name: classes for name, classes in points.items() if name.startswith("by ")}
    figure = new_figure(8.5, 3.4 * len(colours))
    for panels, (name, classes) in zip(
        figure.subplots(len(colours), 2, sharex=True, sharey=True, squeeze=False), colours.items(), strict=True
    ):
        names, places = np.unique(classes, return_inverse=True)
        for axes, stage in zip(panels, ("before", "after"), strict=True):
            axes.scatter(*points[stage].T, s=6, c=[f"C{place % 10}" for place in places], linewidths=0)
            axes.set(title=f"{stage}, {literal(name)}", xticks=[], yticks=[])
        if len(names) <= _MOST_NAMED_COLOURS:
            marks = [axes.scatter([], [], c=f"C{place % 10}") for place in range(len(names))]
            axes.legend(marks, [f" {literal(one)}" for one in names], loc="center left", bbox_to_anchor=(1, 0.5))
    return figure


def _quality(figures: Mapping[str, Any]) -> Figures:
    return Figures._make(figures.get(name) for name in Figures._fields)


def _figure(value: float | None, form: str = ".4g") -> str:
    return "" if value is None else format(value, form)


def _as_text(table: list[list[str]]) -> str:
    """The first two columns are set to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    sides = [str.ljust, str.ljust, *[str.rjust] * (len(widths) - 2)]
    return "\n".join(
        "   ".join(side(cell, width) for side, cell, width in zip(sides, cells, widths, strict=True)).rstrip()
        for cells in table
    )
