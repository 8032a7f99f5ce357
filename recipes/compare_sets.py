"""Are two unlabelled sets the same? If not, by how much and where do they differ? The demo is the digits' 3s and 8s."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from sw_lightning._common.figures import labelled_grid, literal, looks_like_images, new_figure
from sw_lightning._common.names import shortened
from sw_lightning._common.settings import ColumnChoice, converted, listed
from sw_lightning._runs._messages import is_first_rank
from sw_lightning.comparison import Comparison, compare_rows
from sw_lightning.datamodules import open_labelled
from sw_lightning.files import Rows, read_pictures
from sw_lightning.pictures import encode_pictures
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._pictures import files_in, is_folder, make_encoder, picture_side
from sw_lightning.recipes._start import start
from sw_lightning.tables import read_clouds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LEVEL = 0.05
_SHOWN_COLUMNS = 6
_SHOWN_SIDE = 96


class _Sets(NamedTuple):
    rows: list[Tensor]
    columns: list[str] | None = None
    pictures: Sequence[Tensor | Sequence[Path]] | None = None
    read: Sequence[Rows] = ()


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options, run = start(flags.Compare, arguments, ["columns.csv", "columns.png", "ends.png"])
    names = options.sets or ["the digit 3", "the digit 8"]
    if len(names) != 2:
        raise ValueError(f"compare takes two sets, and was given {len(names)}; for more, labelled ones, use distance")
    sets = _read(options)
    raw = options.raw_units or sets.pictures is not None
    read = sets.read or [Rows(rows.float()) for rows in sets.rows]
    found = compare_rows(
        read,
        converted(options, ColumnChoice),
        options.permutations,
        options.num_slices,
        raw,
        options.seed,
        group=options.group,
    )
    if not is_first_rank():
        return
    run.record.columns = sets.columns
    run.begin()
    run.save_table("columns.csv", [["column", "score", "p_value", "shift", "spread"], *found.columns])
    if sets.pictures is None:
        run.save_figure("columns.png", _histograms(sets, found, names))
    else:
        run.save_image("ends.png", _ends(sets.pictures, found, names))
    value, low, high, _ = found.classifier or (None,) * 4
    results = {name: getattr(found, name) for name in ("sw2", "floor", "excess", "p_value", "rescaled")}
    results |= {
        "accuracy": value,
        "accuracy_low": low,
        "accuracy_high": high,
        "rows": [len(rows) for rows in sets.rows],
    }
    results |= {
        "differing_columns": [one.name for one in found.columns if one.p_value < _LEVEL],
        "gaps": dict(found.gaps),
        "not_compared": list(found.not_compared),
        "ends": [found.x_ends.tolist(), found.y_ends.tolist()],
    }
    run.finish(" and ".join(names), results, _report(found, sets.pictures is not None))


def _read(options: flags.Compare) -> _Sets:
    pictures: list[Tensor] | list[list[Path]]
    if not options.sets:
        images, labels = open_labelled("digits").train
        pictures = [images[labels == digit] for digit in (3, 8)]
    elif all(map(is_folder, options.sets)):
        pictures = list(map(files_in, options.sets))
    elif any(map(is_folder, options.sets)):
        raise ValueError("only one of the sets is a folder of pictures; give two folders, or two files")
    else:
        read = read_clouds(
            options.sets, converted(options, ColumnChoice), options.sets, purpose="compare", aside=listed(options.group)
        )
        if (
            not all(looks_like_images(one.points.shape[1:]) for one in read)
            or read[0].points.shape[1:] != read[1].points.shape[1:]
        ):
            if options.encoder is not None:
                raise ValueError("--encoder is for pictures, and these sets are rows; leave it out")
            return _Sets([one.points.flatten(1) for one in read], read[0].columns, None, read)
        if options.encoder is None:
            return _Sets([one.points for one in read], None, _as_pictures([one.points for one in read]))
        pictures = _as_pictures([one.points for one in read])
    pooled = torch.cat(pictures) if isinstance(pictures[0], Tensor) else [*pictures[0], *pictures[1]]
    if options.encoder is not None:
        rows = encode_pictures(pooled, make_encoder(options, pooled))
    else:
        rows = pooled if isinstance(pooled, Tensor) else read_pictures(pooled, picture_side(options, pooled)) / 255
    return _Sets(list(rows.split(list(map(len, pictures)))), None, pictures)


def _as_pictures(arrays: Sequence[Tensor]) -> list[Tensor]:
    """(N, C, H, W) from 0 to 1, with the range of both sets together."""
    low = min(0.0, *(one.min().item() for one in arrays))
    high = max(1.0, *(one.max().item() for one in arrays))
    laid_out = [
        one[:, None] if one.ndim == 3 else one if one.shape[1] in (1, 3) else one.permute(0, 3, 1, 2) for one in arrays
    ]
    return [(one - low) / (high - low) for one in laid_out]


def _report(found: Comparison, are_pictures: bool) -> str:
    differs = found.p_value < _LEVEL
    lines = [
        f"{'The sets differ' if differs else 'No difference was found'}: p = {found.p_value:.3g}.",
        f"SW2 is {found.sw2:.4g}{', in rescaled columns' if found.rescaled else ''}. "
        f"Equal sets of these sizes would give {found.floor:.4g}, so the excess is {found.excess:.3g}.",
        f"A classifier's accuracy: {found.classifier or 'not measurable with under 30 rows'}.",
    ]
    if found.not_compared:
        lines[0] += f" Not compared: {shortened(found.not_compared)}."
    if are_pictures:
        return "\n".join([*lines, "ends.png shows the pictures at the ends of the most telling slice."])
    named = [
        f"{one.name} (its classes' shares)"
        if math.isnan(one.shift)
        else f"{one.name} (mean {one.shift:+.2f} sd, spread {one.spread:.2f} times"
        + (", missing {:.0%} and {:.0%})".format(*found.gaps[one.name]) if one.name in found.gaps else ")")
        for one in found.columns
        if one.p_value < _LEVEL
    ]
    more = f", and {len(named) - _SHOWN_COLUMNS} more in columns.csv" if len(named) > _SHOWN_COLUMNS else ""
    return "\n".join([*lines, f"Columns that differ: {', '.join(named[:_SHOWN_COLUMNS]) or 'none by itself'}{more}."])


def _ends(pictures: Sequence[Tensor | Sequence[Path]], found: Comparison, names: Sequence[str]) -> Tensor:
    count = min(len(found.x_ends), len(found.y_ends))
    rows = []
    for name, own, ends in zip(names, pictures, (found.x_ends, found.y_ends), strict=True):
        chosen = ends[:count].tolist()
        shown = (
            own[chosen]
            if isinstance(own, Tensor)
            else read_pictures([own[row] for row in chosen], (3, _SHOWN_SIDE, _SHOWN_SIDE)) / 255
        )
        rows.append((name[-30:], shown))
    return labelled_grid(rows)


def _histograms(sets: _Sets, found: Comparison, names: Sequence[str]) -> "Figure":
    shown = [one for one in found.columns if not math.isnan(one.shift)][:_SHOWN_COLUMNS]
    figure = new_figure(3.2 * min(3, len(shown)), 2.8 * -(-len(shown) // 3))
    for index, one in enumerate(shown):
        place = sets.columns.index(one.name) if sets.columns else int(one.name) - 1
        axes = figure.add_subplot(-(-len(shown) // 3), min(3, len(shown)), index + 1)
        values = [rows[~rows[:, place].isnan(), place].double().numpy() for rows in sets.rows]
        axes.hist(
            values, 30, density=True, histtype="stepfilled", alpha=0.5, label=[literal(name[-30:]) for name in names]
        )
        axes.set(title=f"{literal(one.name)}, p = {one.p_value:.2g}", yticks=[])
    figure.axes[0].legend()
    return figure


if __name__ == "__main__":
    main()
