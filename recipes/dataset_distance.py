"""Measure the distances between two or more labelled data sets."""

import math
from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._common.checks import check_count
from sw_lightning._common.figures import literal, looks_like_images, new_figure
from sw_lightning._common.random import derived_generator, sample_rows
from sw_lightning._common.settings import ColumnChoice, converted
from sw_lightning._runs._arguments import chosen_device
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning._runs._run import Run
from sw_lightning.datamodules import ImageFolderDataModule, Labelled, match_columns, open_labelled
from sw_lightning.labelled import compare_labelled, dataset_distance_matrix, ranked_sources
from sw_lightning.pictures import encode_pictures
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._pictures import files_in, make_encoder
from sw_lightning.recipes._start import settings_of, start

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CLASS_COLUMNS = (
    "first set",
    "second set",
    "class",
    "counterpart",
    "excess",
    "share",
    "counterpart's share",
    "nearest in the second",
    "counterpart's nearest in the first",
)


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    outputs = [
        "distances.csv",
        "errors.csv",
        "distances.png",
        "excess.csv",
        "excess.png",
        "p_values.csv",
        "classes.csv",
        "ranking.csv",
    ]
    options, run = start(flags.Distance, arguments, outputs)
    device = chosen_device(options)
    if options.target is not None:
        return _rank(options, run, device)
    if options.permutations is None:
        options.permutations = 3 if options.method.lower().startswith("otdd") else 99
    check_count("--permutations", options.permutations, 0)
    run.settings = settings_of(options)
    names, sets = (
        (options.sets, _read_sets(options.sets, options, run))
        if options.sets
        else zip(*_digit_variants().items(), strict=True)
    )
    pairs = [(points.to(device), labels) for points, labels in sets]
    settings = {
        name: getattr(options, name)
        for name in ("method", "slicer", "num_slices", "projection", "reduced_dim", "max_samples")
    }
    distances, errors = dataset_distance_matrix(
        pairs, generator=torch.Generator().manual_seed(options.seed), **settings
    )
    if not is_first_rank():
        return
    run.begin()
    _save_matrix(run, "distances", names, distances.cpu(), options.method.upper())
    _save_matrix(run, "errors", names, errors)
    results: dict[str, Any] = {"sets": list(names), "distances": distances.tolist(), "errors": errors.tolist()}
    results["rows_used"] = [min(len(labels), options.max_samples or len(labels)) for _, labels in sets]
    floors = torch.zeros(len(sets), len(sets))
    chances = torch.ones(len(sets), len(sets), dtype=torch.float64)
    classes = []
    for i, j in combinations(range(len(sets)), 2):
        say(f"{distances[i, j]:10.4g} +- {errors[i, j]:<8.2g} {names[i]}  |  {names[j]}")
        if options.permutations:
            found = compare_labelled(
                *pairs[i], *pairs[j], permutations=options.permutations, seed=options.seed, **settings
            )
            floors[i, j] = floors[j, i] = found.floor
            chances[i, j] = chances[j, i] = found.p_value
            classes += [
                [names[i], names[j], *one, found.nearest[one.label], found.nearest_back[one.counterpart]]
                for one in found.classes
            ]
            most = ", ".join(str(one.label) for one in found.classes[:3] if one.excess > 0) or "none"
            is_least = found.p_value * (options.permutations + 1) < 1.5
            least = f", the least that {options.permutations} permutations can give" if is_least else ""
            say(
                f"{'':10} floor {found.floor:.4g}, p = {found.p_value:.3g}{least}; the classes that differ most: {most}"
            )
    if options.permutations:
        excess = distances.cpu() - floors
        _save_matrix(run, "excess", names, excess, "excess over the floor")
        _save_matrix(run, "p_values", names, chances)
        run.save_table("classes.csv", [_CLASS_COLUMNS, *classes])
        results |= {"floors": floors.tolist(), "excess": excess.tolist(), "p_values": chances.tolist()}
    run.finish(", ".join(names) if options.sets else "variants of scikit-learn's digits", results)


def _rank(options: flags.Distance, run: Run, device: str) -> None:
    names = list(dict.fromkeys(options.sets))
    if not names:
        raise ValueError("--target ranks other sets as sources for it; name those too")
    for name in ("method", "slicer", "projection", "permutations"):
        if getattr(options, name) != getattr(flags.Distance(), name):
            raise ValueError(f"--target has a distance of its own; leave out --{name}")
    target, *sources = (
        (rows.to(device), labels) for rows, labels in _read_sets([str(options.target), *names], options, run)
    )
    ranked = ranked_sources(dict(zip(names, sources, strict=True)), target, min(options.num_slices, 256), options.seed)
    if not is_first_rank():
        return
    table, lines = [], []
    for place, one in enumerate(ranked, 1):
        alike = [
            str(number)
            for number, other in enumerate(ranked, 1)
            if number != place and abs(one.distance - other.distance) <= 2 * math.hypot(one.error, other.error)
        ]
        table.append([place, *one, " ".join(alike)])
        tie = f"; cannot be told apart from {', '.join(alike)}" if alike else ""
        lines.append(f"{place:3}. {one.distance:8.4g} +- {one.error:<8.2g} {one.name}{tie}")
    run.begin()
    run.save_table("ranking.csv", [["rank", "source", "distance", "error", "cannot be told apart from"], *table])
    run.finish(f"sources for {options.target}", {"ranking": [one._asdict() for one in ranked]}, "\n".join(lines))


def _read_sets(names: Sequence[str], options: flags.Distance, run: Run) -> list[Labelled]:
    reading: dict[str, Any] = {
        "download": options.download,
        "image_size": options.image_size,
        "choice": converted(options, ColumnChoice),
    }
    opened = [open_labelled(name, **reading) for name in names]
    match_columns(opened)
    run.record.columns = opened[0].columns
    sets = [data.train for data in opened]
    if options.encoder is None:
        return sets
    if not all(looks_like_images(points.shape[1:]) for points, _ in sets):
        raise ValueError("--encoder is for sets of pictures; leave it out")
    if options.encoder.lower() == "pca":
        if len({points.shape[1:] for points, _ in sets}) > 1:
            raise ValueError("the sets' pictures differ in shape; give --image-size, or a pretrained --encoder")
        encoder = make_encoder(options, torch.cat([points for points, _ in sets]))
        return [Labelled(encoder.encode(points), labels) for points, labels in sets]
    encoder = make_encoder(options, [])
    encoded = []
    for data in opened:
        # A model should see a folder's pictures at its own size, and no more of them than will be used.
        rows = sample_rows(
            torch.arange(len(data.train.labels)),
            options.max_samples or len(data.train.labels),
            derived_generator(options.seed),
        )
        files = files_in(data.name) if isinstance(data, ImageFolderDataModule) else None
        pictures = data.train.points[rows] if files is None else [files[row] for row in rows.tolist()]
        encoded.append(Labelled(encode_pictures(pictures, encoder), data.train.labels[rows.numpy()]))
    return encoded


def _save_matrix(run: Run, stem: str, names: Sequence[str], matrix: Tensor, drawn_as: str | None = None) -> None:
    run.save_table(
        f"{stem}.csv", [["", *names], *([name, *row] for name, row in zip(names, matrix.tolist(), strict=True))]
    )
    if drawn_as is not None:
        run.save_figure(f"{stem}.png", _heat_map(names, matrix, drawn_as))


def _digit_variants() -> dict[str, Labelled]:
    images, labels = open_labelled("digits").train
    others = images[1::2]
    other_labels = labels[1::2]
    return {
        "digits": Labelled(images[::2], labels[::2]),
        "other digits": Labelled(others, other_labels),
        "shuffled labels": Labelled(others, np.random.default_rng(0).permutation(other_labels)),
        "mirrored": Labelled(others.flip(3), other_labels),
        "inverted": Labelled(1 - others, other_labels),
    }


def _heat_map(names: Sequence[str], distances: Tensor, title: str) -> "Figure":
    side = min(3.5 + 0.6 * len(names), 16)
    figure = new_figure(side + 1, side)
    axes = figure.subplots()
    figure.colorbar(
        axes.imshow(distances.numpy(), cmap="Blues", vmin=0, vmax=max(distances.max().item(), 1e-30)),
        label=title,
        shrink=0.8,
    )
    short = [literal(name if len(name) <= 24 else f"...{name[-21:]}") for name in names]
    axes.set_xticks(range(len(names)), short, rotation=35, ha="right")
    axes.set_yticks(range(len(names)), short)
    if len(names) <= 20:
        for (i, j), value in np.ndenumerate(distances.numpy()):
            axes.text(
                j, i, f"{value:.3g}", ha="center", va="center", color="w" if value > 0.6 * distances.max() else "k"
            )
    return figure


if __name__ == "__main__":
    main()
