"""Flow one point cloud into another: a built-in shape, images, or your own arrays."""

from collections.abc import Sequence

from sw_lightning._runs._training import settle_devices
from sw_lightning.recipes._console import console
from sw_lightning.recipes._flow_pictures import save_animation
from sw_lightning.recipes._flow_task import CURVE, add_flow_flags, flow_data, train_flow
from sw_lightning.recipes._options import (
    add_column_flags,
    add_labelled_flags,
    add_slicer_flags,
    add_training_flags,
    base_parser,
)
from sw_lightning.recipes._run import Run


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("flow", f"{__doc__} With no --slicer, it slices inside the clouds' span if that is small.")
    parser.add_argument("--source", type=str | None, help="your own starting points")
    parser.add_argument("--target", type=str | None, help="your own target points")
    parser.add_argument("--tolerance", type=float, default=0.0, help="stop once SW is this small")
    add_flow_flags(parser)
    add_column_flags(parser)
    add_labelled_flags(parser)
    add_slicer_flags(parser, default=None)
    add_training_flags(parser, steps=5000)
    run = Run(parser, arguments, ["particles.npy", "flow.gif", "flow.png", *CURVE])
    data = flow_data(run.options)
    settle_devices(run.options)
    if (finished := train_flow(run, data)) is not None:
        particles, monitor, results = finished
        run.save_array("particles.npy", particles)
        save_animation(run, monitor.frames, data.target, data.row_shape)
        run.finish(data.name, results)


if __name__ == "__main__":
    main()
