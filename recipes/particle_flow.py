"""Flow one point cloud into another: a built-in shape, images, or your own arrays."""

from collections.abc import Sequence

from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._flow_pictures import save_animation
from sw_lightning.recipes._flow_task import CURVE, flow_data, train_flow
from sw_lightning.recipes._start import start


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options, run = start(flags.Flow, arguments, ["particles.npy", "flow.gif", "flow.png", *CURVE])
    data = flow_data(options)
    if (finished := train_flow(options, run, data)) is not None:
        particles, monitor, results = finished
        run.save_array("particles.npy", particles)
        save_animation(run, monitor.frames, data.target, data.row_shape)
        run.finish(data.name, results)


if __name__ == "__main__":
    main()
