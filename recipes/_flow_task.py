"""What the particle-flow and colour recipes share with each other and with the sweep."""

from typing import Any

import torch
from jsonargparse import ArgumentParser
from torch import Tensor

from sw_lightning import ParticleFlow, sliced_wasserstein
from sw_lightning._common.random import derived_generator
from sw_lightning._runs._messages import say
from sw_lightning._runs._options import Options, loss_arguments, optimizer_arguments
from sw_lightning._runs._training import rate_results, train
from sw_lightning.callbacks import ESSFCallback, FlowMonitor
from sw_lightning.datamodules import TOY_SHAPES, FlowDataModule, ImageFlowDataModule, ToyFlowDataModule, open_labelled
from sw_lightning.recipes._flow_pictures import curve_figure
from sw_lightning.recipes._options import column_choice
from sw_lightning.recipes._run import Run
from sw_lightning.slicers import span_basis
from sw_lightning.theory import column_units
from sw_lightning.transport import wasserstein_bound

CURVE = ("curve.csv", "curve.png")
_W2_ROWS, _BLOCK_ROWS = 3000, 1000
# Exact W2 takes seconds on thousands of points, so it is then measured less often.
_QUICK_PAIRS = 1000**2
_MOST_SPAN_WORK = 10**11
_COLUMN_RATIO = 4.0


def add_flow_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--shape", type=str, default="swiss-roll", help=f"the built-in target: {', '.join(TOY_SHAPES)}")
    parser.add_argument("--dim", type=int, default=2, help="the dimension that the shape is embedded in")
    parser.add_argument("--points", type=int | None, help="points on each side: 300 for a shape, 50 for images")
    parser.add_argument("--images", type=str | None, help="flow images of this labelled file, folder or data set")
    parser.add_argument("--source-class", type=str | None, help="the class to start from; by default noise")
    parser.add_argument("--target-class", type=str | None, help="the class to flow to; by default any")
    parser.add_argument("--source-weights", type=str | None, help="a file with one weight for each source point")
    parser.add_argument("--target-weights", type=str | None, help="the same for the target")
    parser.add_argument("--target-batch-size", type=int | None, help="target points for each update; by default all")
    parser.add_argument("--raw-units", action="store_true", help="do not rescale your columns, whatever their spreads")
    parser.add_argument(
        "--convention", choices=["mean", "paper"], default="mean", help="paper: the root of the sum cost"
    )


def essf_callbacks(options: Options) -> list[ESSFCallback]:
    return [] if options.no_essf else [ESSFCallback()]


def flow_data(options: Options) -> FlowDataModule:
    if options.source or options.target:
        if not (options.source and options.target) or options.images:
            raise ValueError("give both --source and --target, and no --images with them")
        return FlowDataModule(
            options.source,
            options.target,
            options.source_weights,
            options.target_weights,
            choice=column_choice(options),
        )
    if options.source_weights or options.target_weights:
        raise ValueError("weights are for your own points; give --source and --target too")
    count = {} if options.points is None else {"count": options.points}
    if options.images:
        images = open_labelled(options.images, download=options.download, image_size=options.get("image_size"))
        return ImageFlowDataModule(images, options.source_class, options.target_class, seed=options.seed, **count)
    if options.source_class or options.target_class:
        raise ValueError("classes are chosen from an image set; give --images too, such as --images digits")
    return ToyFlowDataModule(options.shape, options.dim, seed=options.seed, **count)


def build_flow(options: Options, data: FlowDataModule, **settings: Any) -> ParticleFlow:
    """With no slicer given, the flow slices inside the clouds' span if that has at most half the dimensions."""
    chosen = options.clone()
    chosen.slicer = options.slicer or "sw"
    rows, dim = len(data.source) + len(data.target), data.source.shape[1]
    clouds = [data.source, data.target]
    if options.source and not options.get("raw_units", True) and len(data.row_shape) == 1:
        units = column_units(*clouds, ratio=_COLUMN_RATIO).float()
        if (units != 1).any():
            settings["column_units"], clouds = units, [cloud / units for cloud in clouds]
    wants_span = (options.slicer or "subspace").lower() == "subspace" and not options.slicer_options
    if wants_span and rows * dim * min(rows, dim) <= _MOST_SPAN_WORK:
        # Particles never leave the span that they start in, so it is found once.
        basis = span_basis(clouds[0], clouds[1])
        if options.slicer or 2 * basis.shape[1] <= dim:
            chosen.slicer, chosen.slicer_options = "subspace", {"basis": basis}
    for name in ("target_batch_size", "convention", "tolerance"):
        if name in options:
            settings[name] = options[name]
    return ParticleFlow(
        data.source,
        source_weights=data.source_weights,
        **loss_arguments(chosen),
        **optimizer_arguments(options),
        **settings,
    )


def flow_distances(data: FlowDataModule, particles: Tensor) -> dict[str, float]:
    """SW2, and W2: exact for up to 3,000 points of each cloud, and an upper bound for more."""
    particles, target = particles.detach().cpu().double(), data.target.double()
    weights: dict[str, Any] = {"x_weights": data.source_weights, "y_weights": data.target_weights}
    sw2 = sliced_wasserstein(particles, target, num_slices=500, root=True, generator=derived_generator(0), **weights)
    block = _W2_ROWS if max(len(particles), len(target)) <= _W2_ROWS else _BLOCK_ROWS
    return {"w2": wasserstein_bound(particles, target, block=block, **weights), "sw2": sw2.item()}


def train_flow(run: Run, data: FlowDataModule) -> tuple[Tensor, FlowMonitor, dict[str, Any]] | None:
    """Run the flow, and return its particles, its monitor and the summary's figures. None on ranks other than 0."""
    flow = build_flow(run.options, data)
    slicer, basis = flow.hparams["slicer"], flow.hparams["slicer_options"].get("basis")
    if isinstance(basis, torch.Tensor):
        say(f"Slicing inside the clouds' span, {basis.shape[1]} of {len(basis)} dimensions; --slicer sw uses all.")
    if flow.column_units is not None:
        say("The columns' spreads differ, so the loss rescales them; --raw-units does not. Results are in your units.")
    run.record.columns = data.columns
    quick = len(data.source) * len(data.target) <= _QUICK_PAIRS
    monitor = FlowMonitor(lambda particles: flow_distances(data, particles), growth=1.5 if quick else 30)
    trainer = train(run, run.options, flow, data, [*essf_callbacks(run.options), monitor])
    if not trainer.is_global_zero:
        return None
    if flow.converged:
        say(f"Converged after {trainer.global_step} steps.")
    results = {
        "slicer": slicer,
        "converged": flow.converged,
        "stuck": flow.stuck,
        **rate_results(flow, trainer),
        **save_curve(run, monitor),
    }
    results |= {"w2_is_sampled": False, "w2_is_bound": max(len(data.source), len(data.target)) > _W2_ROWS}
    if results["w2_is_bound"]:
        say(f"With more than {_W2_ROWS:,} points, W2 is given as an upper bound.")
    return flow.particles.detach().cpu(), monitor, results


def save_curve(run: Run, monitor: FlowMonitor) -> dict[str, float]:
    """Write the curve, and return its last and first values."""
    first, last = monitor.curve[0], monitor.curve[-1]
    run.save_table("curve.csv", [list(first), *(point.values() for point in monitor.curve)])
    run.save_figure("curve.png", curve_figure(monitor.curve))
    names = [name for name in first if name != "step"]
    return {name: last[name] for name in names} | {f"{name}_start": first[name] for name in names}
