"""Give a photograph the colours of another."""

from collections.abc import Sequence

from PIL import ImageOps

from sw_lightning._common.checks import check_positive, check_strength
from sw_lightning.color import Look
from sw_lightning.datamodules import ColorCloudDataModule
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._flow_pictures import side_by_side
from sw_lightning.recipes._flow_task import CURVE, flow_distances, train_flow
from sw_lightning.recipes._start import start

_PREVIEW = (1200, 480)


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    outputs = ["result.png", "side_by_side.png", *CURVE]
    options, run = start(flags.Color, arguments, outputs, may_change=["strength", "smoothing", "keep_luminance"])
    check_strength(options.strength)
    check_positive("smoothing", options.smoothing)
    data = ColorCloudDataModule(
        options.source,
        options.target,
        colors=options.colors or None,
        equal_weights=options.equal_weights,
        seed=options.seed,
    )
    if (finished := train_flow(options, run, data)) is not None:
        particles, _, results = finished
        look = Look.fit(data.source, particles, data.source_weights, options.smoothing)
        result = look(data.source_photo, options.strength, options.keep_luminance)
        # Smoothing and the strength leave the picture further from the target than the flowed palette is.
        results |= {f"flow_{name}": results[name] for name in ("w2", "sw2")}
        for suffix, photo in [("", result), ("_start", data.source_photo)][: 1 + options.equal_weights]:
            palettes = data.palettes(photo)
            results |= {name + suffix: value for name, value in flow_distances(palettes, palettes.source).items()}
        run.save_image("result.png", result.image(), compress_level=1)
        previews = [photo.on_white() for photo in (data.source_photo, result, data.target_photo)]
        small = [ImageOps.contain(one.reduce(max(1, one.height // (2 * _PREVIEW[1]))), _PREVIEW) for one in previews]
        run.save_image("side_by_side.png", side_by_side(small), compress_level=1)
        run.finish(data.name, results)


if __name__ == "__main__":
    main()
