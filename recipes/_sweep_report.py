"""A sweep's cells, its table and its basin plot."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from sw_lightning._common.figures import literal, new_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Cell(NamedTuple):
    """One run. ``rate`` is as given, ``lr`` the base rate that it came to, and divergence is infinite distance."""

    slicer: str
    rate: str
    seed: int
    status: str
    w2: float
    sw2: float
    lr: float
    effective_lr: float
    seconds: float


def medians(cells: Sequence[Cell]) -> dict[str, dict[str, dict[str, float]]]:
    """The median over the seeds of each figure, by slicer and rate."""
    table: dict[str, dict[str, dict[str, float]]] = {}
    for slicer, rate in dict.fromkeys(cell[:2] for cell in cells):
        alike = [cell._asdict() for cell in cells if cell[:2] == (slicer, rate)]
        figures = {name: statistics.median(cell[name] for cell in alike) for name in Cell._fields[4:]}
        table.setdefault(slicer, {})[rate] = figures
    return table


def best_rows(cells: Sequence[Cell]) -> list[dict[str, Any]]:
    rows = []
    for slicer, by_rate in medians(cells).items():
        swept = {rate: figures for rate, figures in by_rate.items() if rate != "auto" and figures["w2"] < math.inf}
        for rate in [*sorted(swept, key=lambda rate: swept[rate]["w2"])[:1], "auto"]:
            rows.append({"slicer": slicer, "rate": rate, **by_rate[rate]})
    return rows


def markdown_table(rows: Sequence[dict[str, Any]]) -> str:
    lines = ["| Slicer | Rate | W2 | SW2 | Seconds |", "|---|---|---|---|---|"]
    for row in rows:
        rate = f"auto ({row['lr']:.3g})" if row["rate"] == "auto" else f"{float(row['rate']):g}, the best swept"
        lines.append(f"| `{row['slicer']}` | {rate} | {row['w2']:.4g} | {row['sw2']:.4g} | {row['seconds']:.1f} |")
    return "\n".join(lines) + "\n"


def basin_figure(cells: Sequence[Cell], rate_name: str) -> "Figure":
    """Stars mark ``auto``, and crosses along the top edge the rates that diverged."""
    figure = new_figure(10, 4)
    for axes, measure in zip(figure.subplots(1, 2), ("w2", "sw2"), strict=True):
        for index, (slicer, by_rate) in enumerate(medians(cells).items()):
            colour = f"C{index}"
            auto = by_rate.pop("auto")
            curve = sorted((float(rate), max(figures[measure], 1e-12)) for rate, figures in by_rate.items())
            finite = [point for point in curve if point[1] < math.inf]
            axes.plot(
                [x for x, _ in finite],
                [y for _, y in finite],
                "o--" if index > 9 else "o-",
                c=colour,
                label=literal(slicer),
            )
            diverged = [x for x, y in curve if y == math.inf]
            axes.plot(
                diverged, [0.97 - 0.02 * index] * len(diverged), "x", c=colour, transform=axes.get_xaxis_transform()
            )
            axes.plot(auto["lr"], max(auto[measure], 1e-12), "*", c=colour, markersize=16, markeredgecolor="k")
        axes.plot([], [], "k*", label="auto")
        axes.plot([], [], "kx", label="diverged")
        axes.set(xscale="log", yscale="log", xlabel=rate_name, ylabel=f"final {measure.upper()}")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside right upper")
    return figure
