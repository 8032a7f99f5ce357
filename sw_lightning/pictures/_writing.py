"""Writing pictures, so that a failure leaves none."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from PIL import Image
from torch import Tensor
from tqdm.auto import tqdm

from sw_lightning._common.paths import replacing
from sw_lightning.files import is_picture


def wants_pictures(output: Path) -> bool:
    return output.is_dir() or not output.suffix or is_picture(output)


def as_images(images: Tensor) -> Iterator[Image.Image]:
    for image in (255 * images).round().clamp(0, 255).byte():
        yield Image.fromarray((image if image.ndim == 2 else image.permute(1, 2, 0).squeeze(2)).numpy())


def write_pictures(output: Path, names: Sequence[Path], images: Iterable[Image.Image], bar: tqdm) -> int:
    """Into a folder as PNG, under their own relative paths, or as the one picture that ``output`` names."""
    if is_picture(output) and not output.is_dir():
        if len(names) > 1:
            raise ValueError(f"{len(names)} pictures cannot be written to {output}; give a folder as --output")
        (image,) = images
        with replacing(output) as partial:
            is_jpeg = output.suffix.lower() in (".jpg", ".jpeg")
            (image.convert("RGB") if is_jpeg and image.mode == "RGBA" else image).save(partial, quality=95)
        return 1
    if not wants_pictures(output):
        raise ValueError(f"cannot write pictures to {output}; give a picture's name or a folder as --output")
    plain = [name.with_suffix(".png") for name in names]
    targets = plain if len(set(plain)) == len(plain) else [name.with_name(f"{name.name}.png") for name in names]
    staging = output.resolve().with_name(f".partial-{output.resolve().name}")
    try:
        for target, image in zip(targets, images, strict=True):
            (staging / target).parent.mkdir(parents=True, exist_ok=True)
            image.save(staging / target, compress_level=1)
            bar.update()
        for target in targets:
            (output / target).parent.mkdir(parents=True, exist_ok=True)
            (staging / target).replace(output / target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return len(targets)
