"""Flow one labelled data set into another, and test the result as training data. By default, the three rings."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sw_lightning import DatasetFlow
from sw_lightning._common.checks import check_count
from sw_lightning._common.figures import looks_like_images
from sw_lightning._common.settings import ColumnChoice, converted
from sw_lightning._runs._arguments import chosen_device, optimizer_arguments
from sw_lightning._runs._messages import say
from sw_lightning._runs._training import resolve_devices, train
from sw_lightning.callbacks import FlowMonitor
from sw_lightning.datamodules import FlowDataModule, Labelled, match_columns, open_labelled, three_rings
from sw_lightning.labelled import SLICED_METHODS, kshot_accuracies, match_classes
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._flow_pictures import save_animation
from sw_lightning.recipes._flow_task import CURVE, flow_distances, save_curve
from sw_lightning.recipes._start import settings_of, start
from sw_lightning.theory import effective_dimension

_WOW_ROWS_PER_CLASS = 500


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    outputs = ["flowed.npz", "flow.gif", "flow.png", *CURVE]
    options, run = start(flags.DatasetFlow, arguments, outputs, may_change=["networks", "epochs"])
    check_count("--networks", options.networks, 0)
    check_count("--epochs", options.epochs)
    name, source, target, test = _read_sets(options)
    options.slicer = options.slicer or _default_slicer(options)
    flow = DatasetFlow(
        source.points,
        source.labels,
        target.points,
        target.labels,
        distance=options.method,
        slicer=options.slicer,
        distance_options={"projection": options.projection},
        **{key: getattr(options, key) for key in ("num_slices", "lr", "seed")},
        **optimizer_arguments(options),
    )
    clouds = FlowDataModule(source.points, target.points)

    def measure(particles: Tensor) -> dict[str, float]:
        wow = match_classes(particles.cpu(), source.labels, *target, max_per_class=_WOW_ROWS_PER_CLASS).wow
        return {"wow": wow, **flow_distances(clouds, particles.flatten(1))}

    monitor = FlowMonitor(measure, growth=1.5 if len(source.labels) * len(target.labels) <= 500**2 else 10)
    resolve_devices(options)
    run.settings = settings_of(options)
    trainer = train(flow, None, options, [monitor], run)
    if not trainer.is_global_zero:
        return
    points = flow.particles.detach().cpu().view(-1, *target.points.shape[1:])
    images = looks_like_images(target.points.shape[1:])
    if images and target.points.min() >= 0 and target.points.max() <= 1:
        points = points.clamp(0, 1)
    flowed = Labelled(points, np.array(flow.matched_labels()))
    arrays = {"images" if images and points.max() <= 1 else "points": points.numpy()}
    run.save_arrays("flowed.npz", **arrays, labels=flowed.labels, source_labels=source.labels)
    codes = torch.from_numpy(np.unique(source.labels, return_inverse=True)[1])
    save_animation(run, monitor.frames, target.points, points.shape[1:], codes[monitor.frame_rows(points)])
    results: dict[str, Any] = {"steps": trainer.global_step, "effective_dim": effective_dimension(target.points)}
    results |= {"lr": flow.effective_lr, "back_offs": flow.back_offs, **save_curve(run, monitor)}
    if options.networks and len(test.labels):
        results["accuracy"] = _report_kshot(options, flowed, target, test)
    elif options.networks:
        say("No target rows are left to test on, so there is no k-shot accuracy; --shots leaves some.")
    run.finish(name, results)


def _default_slicer(options: flags.DatasetFlow) -> str:
    """A flow along the discriminants teaches a classifier more, but only uniform slices can reach the target."""
    takes_slicer = options.method.lower() in SLICED_METHODS and options.projection.lower() == "linear"
    return "classes" if options.shots and takes_slicer else "sw"


def _read_sets(options: flags.DatasetFlow) -> tuple[str, Labelled, Labelled, Labelled]:
    """The data's name, the source, the target's shots and its test rows."""
    if not (options.source or options.target):
        if options.shots or options.per_class:
            raise ValueError("--shots and --per-class choose rows of your own sets; give --source and --target too")
        return "three rings", *three_rings(seed=options.seed), three_rings(seed=options.seed + 1)[1]
    if not (options.source and options.target):
        raise ValueError("give both --source and --target, or neither for the rings")
    reading = {name: getattr(options, name) for name in ("download", "image_size", "seed")}
    reading["choice"] = converted(options, ColumnChoice)
    source = open_labelled(options.source, shots=options.per_class, **reading)
    target = open_labelled(options.target, shots=options.shots, **reading)
    match_columns([source, target])
    return f"{source.name} to {target.name}", source.train, target.train, target.test


def _report_kshot(
    options: flags.DatasetFlow, flowed: Labelled, shots: Labelled, test: Labelled
) -> dict[str, list[float]]:
    say(f"Training {3 * options.networks} classifiers, to test on {len(test.labels):,} held-out target rows.")
    seeds = range(options.seed, options.seed + options.networks)
    accuracies = kshot_accuracies(flowed, shots, test, options.epochs, seeds, chosen_device(options))
    for name, values in accuracies.items():
        say(f"  {name.replace('_', ' ')}: {statistics.mean(values):.1%} +- {statistics.pstdev(values):.1%}")
    gains = np.subtract(accuracies["with_flowed"], accuracies["shots_only_equal_updates"])
    error = gains.std(ddof=1) / len(gains) ** 0.5 if len(gains) > 1 else np.inf
    outcome = (
        "helped" if gains.mean() > 2 * error else "hurt" if gains.mean() < -2 * error else "made no clear difference"
    )
    say(f"At equal updates the flow {outcome} for these shots: {100 * gains.mean():+.1f} points.")
    return accuracies


if __name__ == "__main__":
    main()
