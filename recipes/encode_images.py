"""Turn pictures into latents, by principal components or a pretrained model, for the other recipes."""

import re
from collections.abc import Sequence

import torch

from sw_lightning._common.figures import labelled_grid, looks_like_images
from sw_lightning._runs._messages import is_first_rank, say
from sw_lightning.datamodules import ImageFolderDataModule, open_labelled
from sw_lightning.files import read_pictures
from sw_lightning.formats import DECODER
from sw_lightning.pictures import PCAEncoder, encode_pictures
from sw_lightning.recipes import _flags as flags
from sw_lightning.recipes._console import console
from sw_lightning.recipes._pictures import files_in, make_encoder
from sw_lightning.recipes._start import start

_SHOWN = 12


@console()
def main(arguments: Sequence[str] | None = None) -> None:
    options, run = start(
        flags.Encode, arguments, ["latents.npy", "labels.npy", "files.csv", DECODER, "reconstructions.png"]
    )
    data = open_labelled(
        options.data, **{name: getattr(options, name) for name in ("download", "image_size", "max_samples", "seed")}
    )
    images, labels = data.train
    if not looks_like_images(images.shape[1:]) or len(images) < 2:
        raise ValueError(f"{data.name} has shape {tuple(images.shape)}; give at least two grey or RGB images")
    encoder = make_encoder(options, images)
    paths = (
        list(map(files_in(data.name).__getitem__, data.train_rows)) if isinstance(data, ImageFolderDataModule) else None
    )
    latents = encoder.encode(images) if isinstance(encoder, PCAEncoder) else encode_pictures(paths or images, encoder)
    if not is_first_rank():
        return
    run.record.picture_shape = list(encoder.shape)
    run.begin()

    run.save_array("latents.npy", latents)
    run.save_array("labels.npy", labels)
    if paths is not None:
        run.save_table("files.csv", [["file", "label"], *zip(map(str, paths), labels.tolist(), strict=True)])
    files: dict[str, str] = {}
    for label in data.classes:
        stem = re.sub(r"[^\w-]", "_", str(label))[:100]
        while f"classes/{stem}.npy" in files.values():
            stem += "_"
        files[str(label)] = f"classes/{stem}.npy"
        run.save_array(files[str(label)], latents[torch.from_numpy(labels == label)])
    if encoder.decodes:
        decoded = encoder.decode(latents[:_SHOWN])
        shown = (
            images[:_SHOWN]
            if paths is None or isinstance(encoder, PCAEncoder)
            else read_pictures(paths[:_SHOWN], encoder.shape) / 255
        )
        if shown.shape != decoded.shape:
            shown = torch.nn.functional.interpolate(shown, decoded.shape[2:], mode="bilinear").expand_as(decoded)
        run.save_image("reconstructions.png", labelled_grid([("picture", shown), ("decoded", decoded)]))
    kept = None
    if isinstance(encoder, PCAEncoder):
        run.claim(DECODER)
        encoder.save(run.folder / DECODER)
        kept = (latents.var(0).sum() / images.var(0).sum()).item()
    share = "" if kept is None else f", with {kept:.1%} of the variance"
    say(f"{len(images):,} images became latents of {latents.shape[1]} dimensions{share}.")
    run.finish(data.name, {"dim": latents.shape[1], "variance_kept": kept, "class_files": files})


if __name__ == "__main__":
    main()
