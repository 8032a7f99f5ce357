"""Turn a labelled image set or folder into PCA latents, with a decoder for the translator and generator recipes."""

import re
from collections.abc import Sequence

import torch

from sw_lightning._checks import check_count
from sw_lightning._figures import image_grid, looks_like_images
from sw_lightning.datamodules import open_labelled
from sw_lightning.recipes._console import console, say
from sw_lightning.recipes._options import add_labelled_flags, base_parser
from sw_lightning.recipes._pca import DECODER_FILE, PCADecoder
from sw_lightning.recipes._run import Run

_SHOWN = 12


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    parser = base_parser("encode", __doc__, accelerator=False)
    parser.add_argument("--data", type=str, default="digits", help="a labelled file, a folder, or a data set's name")
    parser.add_argument("--dim", type=int, default=64, help="the most components to keep")
    parser.add_argument("--max-samples", type=int | None, help="encode only this many random images")
    add_labelled_flags(parser)
    run = Run(parser, arguments, ["latents.npy", "labels.npy", "classes", DECODER_FILE, "reconstructions.png"])
    options = run.options
    check_count("--dim", options.dim)
    data = open_labelled(
        options.data, **{name: options[name] for name in ("download", "image_size", "max_samples", "seed")}
    )
    images, labels = data.train
    if not looks_like_images(images.shape[1:]) or len(images) < 2:
        raise ValueError(f"{data.name} has shape {tuple(images.shape)}; give at least two grey or RGB images")
    run.begin()

    decoder = PCADecoder.fit(images, min(options.dim, len(images), images[0].numel()), options.seed)
    latents = decoder.encode(images)
    run.save_array("latents.npy", latents)
    run.save_array("labels.npy", labels)
    run.save_arrays(DECODER_FILE, mean=decoder.mean.numpy(), components=decoder.components.numpy())
    files: dict[str, str] = {}
    for label in data.classes:
        stem = re.sub(r"[^\w-]", "_", str(label))[:100]
        while f"classes/{stem}.npy" in files.values():
            stem += "_"
        files[str(label)] = f"classes/{stem}.npy"
        run.save_array(files[str(label)], latents[torch.from_numpy(labels == label)])
    shown = torch.cat([images[:_SHOWN], decoder(latents[:_SHOWN])])
    run.save_image("reconstructions.png", image_grid(shown, len(shown) // 2))
    kept = (latents.var(0).sum() / images.var(0).sum()).item()
    say(f"{len(images):,} images became latents of {latents.shape[1]} dimensions, with {kept:.1%} of the variance.")
    run.finish(data.name, {"dim": latents.shape[1], "variance_kept": kept, "class_files": files})


if __name__ == "__main__":
    main()
