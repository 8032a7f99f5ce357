"""What the particle-flow and colour recipes share with each other and with the sweep."""

from copy import copy
from typing import Any

import torch
from torch import Tensor

from sw_lightning import ParticleFlow, sliced_wasserstein
from sw_lightning._common.random import derived_generator
from sw_lightning._common.settings import ColumnChoice, converted
from sw_lightning._runs._arguments import loss_arguments, optimizer_arguments
from sw_lightning._runs._messages import say
from sw_lightning._runs._run import Run
from sw_lightning._runs._training import rate_results, resolve_devices, train
from sw_lightning.callbacks import ESSFCallback, FlowMonitor
from sw_lightning.datamodules import FlowDataModule, ImageFlowDataModule, ToyFlowDataModule, open_labelled
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._flow_pictures import curve_figure
from sw_lightning.recipes._start import settings_of
from sw_lightning.settings import LossSettings
from sw_lightning.slicers import span_basis
from sw_lightning.theory import column_units
from sw_lightning.transport import wasserstein_bound

CURVE = ("curve.csv", "curve.png")
_W2_ROWS = 3000
_BLOCK_ROWS = 1000
# Exact W2 takes as long as a hundred steps on more points, so it is then measured less often.
_QUICK_PAIRS = 500**2
_MOST_SPAN_WORK = 10**11
_COLUMN_RATIO = 4.0


def essf_callbacks(options: LossSettings) -> list[ESSFCallback]:
    return [] if options.no_essf else [ESSFCallback()]


def flow_data(options: flags.FlowFlags) -> FlowDataModule:
    if options.source or options.target:
        if not (options.source and options.target) or options.images:
            raise ValueError("give both --source and --target, and no --images with them")
        return FlowDataModule(
            options.source,
            options.target,
            options.source_weights,
            options.target_weights,
            choice=converted(options, ColumnChoice),
        )
    if options.source_weights or options.target_weights:
        raise ValueError("weights are for your own points; give --source and --target too")
    count = {} if options.points is None else {"count": options.points}
    if options.images:
        images = open_labelled(options.images, download=options.download, image_size=options.image_size)
        return ImageFlowDataModule(images, options.source_class, options.target_class, seed=options.seed, **count)
    if options.source_class or options.target_class:
        raise ValueError("classes are chosen from an image set; give --images too, such as --images digits")
    return ToyFlowDataModule(options.shape, options.dim, seed=options.seed, **count)


def build_flow(options: LossSettings, data: FlowDataModule, **settings: Any) -> ParticleFlow:
    """With no slicer given, the flow slices inside the clouds' span if that has at most half the dimensions."""
    chosen = copy(options)
    chosen.slicer = options.slicer or "sw"
    rows = len(data.source) + len(data.target)
    dim = data.source.shape[1]
    clouds = [data.source, data.target]
    if isinstance(options, flags.FlowFlags):
        settings |= {name: getattr(options, name) for name in ("target_batch_size", "convention", "tolerance")}
    if isinstance(options, flags.FlowFlags) and options.source and not options.raw_units and len(data.row_shape) == 1:
        units = column_units(*clouds, ratio=_COLUMN_RATIO).float()
        if (units != 1).any():
            settings["column_units"] = units
            clouds = [cloud / units for cloud in clouds]
    wants_span = str(options.slicer or "subspace").lower() == "subspace" and not options.slicer_options
    if wants_span and rows * dim * min(rows, dim) <= _MOST_SPAN_WORK:
        # Particles never leave the span that they start in, so it is found once.
        basis = span_basis(clouds[0], clouds[1])
        if options.slicer or 2 * basis.shape[1] <= dim:
            chosen.slicer = "subspace"
            chosen.slicer_options = {"basis": basis}
    return ParticleFlow(
        data.source,
        source_weights=data.source_weights,
        **loss_arguments(chosen),
        **optimizer_arguments(options),
        **settings,
    )


def flow_distances(data: FlowDataModule, particles: Tensor) -> dict[str, float]:
    """SW2, and W2: exact for up to 3,000 points of each cloud, and an upper bound for more."""
    particles = particles.detach().cpu().double()
    target = data.target.double()
    weights: dict[str, Any] = {"x_weights": data.source_weights, "y_weights": data.target_weights}
    sw2 = sliced_wasserstein(particles, target, num_slices=500, root=True, generator=derived_generator(0), **weights)
    block = _W2_ROWS if max(len(particles), len(target)) <= _W2_ROWS else _BLOCK_ROWS
    return {"w2": wasserstein_bound(particles, target, block=block, **weights), "sw2": sw2.item()}


def train_flow(
    options: LossSettings, run: Run, data: FlowDataModule
) -> tuple[Tensor, FlowMonitor, dict[str, Any]] | None:
    """Run the flow, and return its particles, its monitor and the summary's figures. None on ranks other than 0."""
    resolve_devices(options)
    run.settings = settings_of(options)  # type: ignore[arg-type]
    flow = build_flow(options, data)
    slicer = flow.hparams["slicer"]
    basis = flow.hparams["slicer_options"].get("basis")
    if isinstance(basis, torch.Tensor):
        say(f"Slicing inside the clouds' span, {basis.shape[1]} of {len(basis)} dimensions; --slicer sw uses all.")
    if flow.column_units is not None:
        say("The columns' spreads differ, so the loss rescales them; --raw-units does not. Results are in your units.")
    run.record.columns = data.columns
    quick = len(data.source) * len(data.target) <= _QUICK_PAIRS
    monitor = FlowMonitor(lambda particles: flow_distances(data, particles), growth=1.5 if quick else 100)
    trainer = train(flow, data, options, [*essf_callbacks(options), monitor], run)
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
    first = monitor.curve[0]
    last = monitor.curve[-1]
    run.save_table("curve.csv", [list(first), *(point.values() for point in monitor.curve)])
    run.save_figure("curve.png", curve_figure(monitor.curve))
    names = [name for name in first if name != "step"]
    return {name: last[name] for name in names} | {f"{name}_start": first[name] for name in names}
