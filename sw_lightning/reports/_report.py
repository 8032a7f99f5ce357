"""The report of a fit: its quality, beside that of closed forms on the same rows."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from sw_lightning._common.figures import draw_clouds, literal, new_figure, principal_plane
from sw_lightning._common.random import derived_generator, sample_rows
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
_MOST_NAMED_COLOURS = 10
_SHOWN_ROWS = 2000
# Each table's title, and its columns' headings, fields and formats. A column with no figure is left out.
_TABLES = {
    "On held-out rows": [
        ("C2ST, 50% is best", "c2st", ".1%"),
        ("network", "c2st_network", ".1%"),
        ("components", "c2st_components", ".1%"),
        ("columns", "c2st_columns", ".1%"),
        ("W2", "w2", ".4g"),
        ("SW2", "sw2", ".4g"),
        ("worst column", "worst_column", ".3g"),
        ("displacement", "displacement", ".4g"),
    ],
    "Rows by class": [
        ("kept", "kept", ".1%"),
        ("apart, 50% is best", "apart", ".1%"),
        ("batches explain", "explained", ".1%"),
    ],
}


class StageResult(NamedTuple):
    """One stage of a map.

    Attributes:
        name: The stage's.
        seconds: How long it took to fit.
        quality: That of the rows as they leave it. None if validation turned it down.
    """

    name: str
    seconds: float
    quality: Quality | None


@dataclass(frozen=True, repr=False)
class Report:
    """How good a fit is on held-out rows. It prints as the command's last lines, and is a table in a notebook.

    Attributes:
        qualities: A ``Quality`` for the "model", the untranslated "start", each baseline and "real_rows".
        stages: A ``StageResult`` for each stage, in order.
        worst_column_name: The column that is furthest from the target's.
        kept_step: The step whose weights validation chose.
        notes: What else the user should know, such as values that lie far from the others.
        points: Some rows of each cloud, by name, with two columns for each plane that ``plot`` shows.
        checks: For a generator, the proportion of its rows that are "copied", and the "copied_floor" of real rows. A
            table with other columns or missing values adds "c2st_all_columns", and its baseline
            "c2st_independent_columns".
        changes: For a map, each column's mean absolute change, in its own units.
    """

    qualities: Mapping[str, Quality]
    stages: Sequence[StageResult] = field(default_factory=list)
    worst_column_name: str = ""
    kept_step: int | None = None
    notes: Sequence[str] = ()
    points: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False)
    checks: Mapping[str, float] = field(default_factory=dict)
    changes: Mapping[str, float] = field(default_factory=dict)

    @property
    def worse_than(self) -> dict[str, list[str]]:
        """The measures in which the model is behind, by the baseline that is ahead."""
        rivals = {name: line for name, line in self._in_order().items() if name not in ("model", "real_rows")}
        behind = {name: self.qualities["model"].worse_than(line) for name, line in rivals.items()}
        return {name: measures for name, measures in behind.items() if measures}

    @property
    def verdict(self) -> str:
        """What the figures come to, in a few sentences."""
        lines = list(self.notes)
        if (model := self.qualities.get("model")) is None:
            return "\n".join([*lines, "No rows were held out, so nothing was measured."])
        if model.w2 is not None and model.c2st is None:
            lines.append("A classifier's accuracy needs 30 held-out rows of each cloud; --held-out keeps more.")
        if model.c2st_rows is not None:
            lines.append(
                f"C2ST is that of the strongest classifier, with {model.c2st_rows:,} held-out rows of each cloud."
            )
        kept = {stage.name: stage.quality is not None for stage in self.stages}
        if kept.get("flow matching") is False:
            lines.append("The validation rows preferred a map without the network, so it is left out.")
        elif self.kept_step == 0 and "flow matching" in kept:
            lines.append("SW training did not help on the validation rows, so the weights of flow matching are kept.")
        elif self.kept_step == 0:
            lines.append("The network did not improve on its start for the validation rows, so it is left out.")
        for name, measures in self.worse_than.items():
            *others, last = (_MEASURES[measure] for measure in measures)
            listed = f"{', '.join(others)} and {last}" if others else last
            if measures == ["c2st"] and (model.c2st_low or 0) <= (self.qualities[name].c2st or 0):
                listed += ", though within its interval"
            lines.append(
                f"This model is worse than the {'untranslated rows' if name == 'start' else _NAMES[name]} in {listed}."
            )
        if any("kept" in measures for measures in self.worse_than.values()):
            lines.append(
                "Rows have lost their class. If the classes' proportions differ, name their column with --keep."
            )
        if not self.worse_than:
            lines.append("No baseline is ahead of this model.")
        return "\n".join(lines)

    def _in_order(self) -> dict[str, Quality]:
        return {name: self.qualities[name] for name in _NAMES if name in self.qualities}

    def _tables(self) -> list[pd.DataFrame]:
        tables = []
        for title, columns in _TABLES.items():
            cells = {
                _NAMES[name]: {heading: _cell(line, measure, form) for heading, measure, form in columns}
                for name, line in self._in_order().items()
            }
            tables.append(pd.DataFrame(cells).T.dropna(how="all").dropna(axis=1, how="all").rename_axis(title))
        stages = {}
        has_network = any(line.c2st_network is not None for line in self.qualities.values())
        heading, measure = (
            ("network's C2ST", "c2st_network") if has_network else ("C2ST on components", "c2st_components")
        )
        before = self.qualities.get("start", Quality())
        for name, seconds, after in self.stages:
            earlier, later = getattr(before, measure), after and getattr(after, measure)
            gain = f"{100 * (earlier - later):+.1f}" if earlier and later else None
            stages[name] = {
                heading: _cell(after, measure, ".1%") if after else "not kept",
                "points gained": gain,
                "displacement": after and _cell(after, "displacement", ".4g"),
                "seconds": f"{seconds:.1f}",
            }
            before = after or before
        tables.append(pd.DataFrame(stages).T.rename_axis("After the stage"))
        return [table.fillna("").reset_index() for table in tables if not table.empty]

    def __str__(self) -> str:
        return "\n\n".join([*map(_as_text, self._tables()), self.verdict])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        verdict = [f"<p>{html.escape(line)}</p>" for line in self.verdict.splitlines()]
        return "\n".join([*(table.to_html(index=False) for table in self._tables()), *verdict])

    def plot(self) -> "Figure":
        """A matplotlib figure of the clouds, and of each line's C2ST with its interval.

        It shows the principal plane, and the planes in which the Gaussian map is furthest from the target.
        If rows have labels or batches, it shows them before and after instead, coloured by each of those.
        """
        if "before" in self.points:
            return _labelled_clouds(self.points)
        planes = max((rows.shape[1] // 2 for rows in self.points.values()), default=0)
        figure = new_figure(2.8 * len(self.points) + 4.4, 2.8 * max(1, planes) + 0.4)
        clouds, bars = figure.subfigures(1, 2, squeeze=False, width_ratios=[2.8 * len(self.points) + 0.01, 4.4])[0]
        for plane, row in enumerate(clouds.subfigures(planes, 1, squeeze=False)[:, 0] if planes else []):
            columns = slice(2 * plane, 2 * plane + 2)
            draw_clouds(row, {literal(name): torch.from_numpy(rows[:, columns]) for name, rows in self.points.items()})
            row.supylabel("largest difference in shape" if plane else "principal plane", fontsize="medium")
        axes = bars.subplots()
        for name, one in reversed(self._in_order().items()):
            if one.c2st is not None:
                reach = 100 * np.abs([[one.c2st_low or one.c2st], [one.c2st_high or one.c2st]] - np.array(one.c2st))
                axes.errorbar(
                    100 * one.c2st, _NAMES[name], xerr=reach, fmt="o", color="C1" if name == "model" else "0.4"
                )
        axes.axvline(50, color="0.7", linestyle="--")
        axes.set(xlabel="classifier's accuracy, in per cent; 50 is best")
        return figure

    def summary(self) -> dict[str, Any]:
        """The report's part of ``summary.json``."""
        lines = {name: line._asdict() for name, line in self._in_order().items()}
        marks = {
            f"{measure}_{mark}": lines[name][measure]
            for mark, name in (("start", "start"), ("floor", "real_rows"))
            for measure in ("c2st", "worst_column")
            if name in lines
        }
        return {
            **lines.pop("model", {}),
            **marks,
            **self.checks,
            "changes": dict(self.changes),
            "notes": list(self.notes),
            "worse_than": self.worse_than,
            "worst_column_name": self.worst_column_name,
            "kept_step": self.kept_step,
            "untranslated": lines.pop("start", None),
            "baselines": lines,
            "stages": [
                {"name": name, "seconds": seconds, "quality": line and line._asdict()}
                for name, seconds, line in self.stages
            ],
        }

    @classmethod
    def read(cls, summary: Mapping[str, Any], points: Mapping[str, np.ndarray] | None = None) -> Self | None:
        """The report in a run's summary, with the arrays of its ``report.npz``. None if it has none."""
        if "baselines" not in summary:
            return None
        lines = {"model": summary, "start": summary["untranslated"], **summary["baselines"]}
        return cls(
            {name: line for name, figures in lines.items() if (line := _quality(figures))},
            [StageResult(stage["name"], stage["seconds"], _quality(stage["quality"])) for stage in summary["stages"]],
            summary["worst_column_name"],
            summary["kept_step"],
            summary["notes"],
            points or {},
            {name: summary[name] for name in _CHECKS if name in summary},
            summary.get("changes", {}),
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
        phases = [self.qualities.get("start"), *(stage.quality for stage in self.stages)]
        for place, line in enumerate(filter(None, phases)):
            figures = {"phases/w2": line.w2, "phases/c2st": line.c2st_network}
            logger.log_metrics({name: value for name, value in figures.items() if value is not None}, place)
        if add_text := getattr(getattr(logger, "experiment", None), "add_text", None):
            add_text("report", "\n".join(f"    {line}" for line in str(self).splitlines()), step)
        logger.finalize("success")


def _labelled_clouds(points: Mapping[str, np.ndarray]) -> "Figure":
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


def _quality(figures: Mapping[str, Any] | None) -> Quality | None:
    line = Quality._make(map((figures or {}).get, Quality._fields))
    return None if line == Quality() else line


def _cell(line: Quality, measure: str, form: str) -> str | None:
    if (value := getattr(line, measure)) is None:
        return "not measurable" if measure == "c2st" and line.w2 is not None else None
    if measure == "c2st" and line.c2st_low is not None:
        return f"{value:.1%} ({line.c2st_low:.1%} to {line.c2st_high:.1%})"
    return format(value, form)


def _as_text(frame: pd.DataFrame) -> str:
    """The first two columns are set to the left, and the others to the right."""
    table = [list(frame), *frame.to_numpy().tolist()]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    sides = [str.ljust, str.ljust, *[str.rjust] * (len(widths) - 2)]
    return "\n".join(
        "   ".join(side(cell, width) for side, cell, width in zip(sides, cells, widths, strict=True)).rstrip()
        for cells in table
    )


def before_and_after(
    before: Tensor, after: Tensor, colours: Mapping[str, tuple[Tensor, Sequence[str]]]
) -> dict[str, np.ndarray]:
    """A report's points, with the name of each row's class in each of the ``colours``."""
    plane = principal_plane(before, after)
    index = sample_rows(torch.arange(len(before)), _SHOWN_ROWS, derived_generator("shown"))
    index = index[
        torch.randperm(len(index), generator=derived_generator("shown"))
    ]  # so that no class covers the others
    return {"before": (before[index] @ plane).numpy(), "after": (after[index] @ plane).numpy()} | {
        f"by {name}": np.array([*names, "unknown"])[places[index].nan_to_num(len(names)).long().numpy()]
        for name, (places, names) in colours.items()
    }
