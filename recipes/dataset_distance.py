"""Measure the distances between two or more labelled data sets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning._figures import literal, new_figure
from sw_lightning.datamodules import Labelled, open_labelled
from sw_lightning.labelled import METHODS, dataset_distance_matrix
from sw_lightning.recipes._console import console, say
from sw_lightning.recipes._options import add_labelled_flags, base_parser
from sw_lightning.recipes._run import Run
from sw_lightning.recipes._training import chosen_device

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("distance", __doc__)
    parser.add_argument(
        "sets", nargs="*", help="files, folders or names such as mnist; by default variants of the digits"
    )
    parser.add_argument("--method", type=str, default="swb1dg", help=", ".join(METHODS))
    parser.add_argument("--num-slices", type=int, default=1000, help="more slices make the errors smaller")
    parser.add_argument("--projection", choices=["linear", "conv"], default="linear", help="conv is for images")
    parser.add_argument("--reduced-dim", type=int, default=10, help="principal components for swbg's class moments")
    parser.add_argument("--max-samples", type=int | None, help="random rows of each set; by default all")
    add_labelled_flags(parser)
    run = Run(parser, arguments, ["distances.csv", "errors.csv", "distances.png"])
    options, device = run.options, chosen_device(run.options)
    if options.sets:
        reading = {name: options[name] for name in ("download", "image_size")}
        names, sets = options.sets, [open_labelled(name, **reading).train for name in options.sets]
    else:
        names, sets = zip(*_digit_variants().items(), strict=True)
    distances, errors = dataset_distance_matrix(
        [(points.to(device), labels) for points, labels in sets],
        generator=torch.Generator().manual_seed(options.seed),
        **{name: options[name] for name in ("method", "num_slices", "projection", "reduced_dim", "max_samples")},
    )
    run.begin()
    for file, matrix in (("distances.csv", distances), ("errors.csv", errors)):
        run.save_table(file, [["", *names], *([name, *row] for name, row in zip(names, matrix.tolist(), strict=True))])
    run.save_figure("distances.png", _heat_map(names, distances.cpu(), options.method))
    for i, j in torch.triu_indices(len(names), len(names), 1).T.tolist():
        say(f"{distances[i, j]:10.4g} +- {errors[i, j]:<8.2g} {names[i]}  |  {names[j]}")
    results: dict[str, Any] = {"sets": list(names), "distances": distances.tolist(), "errors": errors.tolist()}
    results["rows_used"] = [min(len(labels), options.max_samples or len(labels)) for _, labels in sets]
    run.finish(", ".join(names) if options.sets else "variants of scikit-learn's digits", results)


def _digit_variants() -> dict[str, Labelled]:
    images, labels = open_labelled("digits").train
    others, other_labels = images[1::2], labels[1::2]
    return {
        "digits": Labelled(images[::2], labels[::2]),
        "other digits": Labelled(others, other_labels),
        "shuffled labels": Labelled(others, np.random.default_rng(0).permutation(other_labels)),
        "mirrored": Labelled(others.flip(3), other_labels),
        "inverted": Labelled(1 - others, other_labels),
    }


def _heat_map(names: Sequence[str], distances: Tensor, method: str) -> "Figure":
    side = min(3.5 + 0.6 * len(names), 16)
    figure = new_figure(side + 1, side)
    axes = figure.subplots()
    figure.colorbar(axes.imshow(distances.numpy(), cmap="Blues", vmin=0), label=method.upper(), shrink=0.8)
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
