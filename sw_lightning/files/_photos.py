"""Photographs as people have them, read into 8-bit sRGB."""

import io
import logging
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError
from torch import Tensor

from sw_lightning._common.paths import FileName, naming

MAX_PIXELS = 120 * 10**6
"""The largest picture that is read."""

# TIFF's tags.
_BITS = 258
_PHOTOMETRIC = 262
_MAX_VALUE = 281
_SAMPLE_FORMAT = 339
_NO_DATA = 42113
_COMPRESSION = 259
_PLANES = 284
_WHITE_IS_ZERO = 0
# Resampled floats overshoot a little. A picture is taken to reach at least this share of its white.
_OVERSHOOT = 0.1
_LEAST_FILLED = 1 / 8
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".mpo", ".pgm", ".ppm")
_LARGEST_KEPT_SIDE = 128
_FALLBACK_SIDE = 32
_log = logging.getLogger("sw_lightning")


class Photo(NamedTuple):
    """Upright uint8 pixels of shape (H, W, 3), and their opacity of shape (H, W), or None if the file has none."""

    rgb: np.ndarray
    alpha: np.ndarray | None = None

    def image(self) -> Image.Image:
        """As a Pillow image, RGB or RGBA."""
        image = Image.fromarray(self.rgb)
        if self.alpha is not None:
            image.putalpha(Image.fromarray(self.alpha))
        return image

    def on_white(self) -> Image.Image:
        """As an RGB Pillow image, with white behind what is transparent."""
        image = self.image()
        if self.alpha is None:
            return image
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_photo(name: FileName) -> Photo:
    """Read a picture, with its EXIF rotation and colour profile applied. Of several frames, the first.

    Raises:
        ValueError: With one line that names the file, if it is no picture, is damaged or is past ``MAX_PIXELS``.
    """
    path = Path(name).expanduser()
    too_large = f"it is past the limit of {MAX_PIXELS // 10**6} megapixels; scale it down"
    with naming(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # our own limit is a little higher
        try:
            # Given a path, Pillow maps an uncompressed TIFF with its sides already swapped, which scrambles it.
            with path.open("rb") as file, Image.open(file) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"at {image.width} by {image.height} {too_large}")
                _check_planes(getattr(image, "tag_v2", {}))
                ImageOps.exif_transpose(image, in_place=True)
                if image.mode.startswith(("I", "F")):
                    return _deep_grey(image)
                return _colour(image, path)
        except Image.DecompressionBombError as error:
            raise ValueError(too_large) from error
        except (UnidentifiedImageError, SyntaxError) as error:
            if path.suffix.lower() in (".tif", ".tiff"):
                raise ValueError(
                    "it is damaged, or is a TIFF of a kind that cannot be read, such as colour in floats; "
                    "save it as 8- or 16-bit grey or RGB"
                ) from error
            raise ValueError("it is not a picture, or is damaged; use PNG, JPEG, WebP or TIFF") from error


def _check_planes(tags: Mapping[int, Any]) -> None:
    """Pillow would read each 16-bit value of such a file as two pixels."""
    if (
        tags.get(_PLANES) == 2
        and tags.get(_COMPRESSION, 1) == 1
        and len(bits := tags.get(_BITS, ())) > 1
        and bits[0] > 8
    ):
        raise ValueError("its 16-bit channels are stored one after another; save it interleaved, or compressed")


def _deep_grey(image: Image.Image) -> Photo:
    """Pillow's own conversion clips such values at 255. Missing pixels become transparent."""
    values = np.asarray(image)
    tags = getattr(image, "tag_v2", {})
    unsigned = tags.get(_SAMPLE_FORMAT, (1,))[0] == 1
    values = values.view(np.uint32) if tags and unsigned and values.dtype == np.int32 else values
    present = np.isfinite(values)
    for key in (image.info.get("transparency"), str(tags.get(_NO_DATA, "")).strip("\0 ") or None):
        present &= key is None or values != np.float64(key).astype(values.dtype if image.mode == "F" else float)
    if not present.any():
        raise ValueError("all of its pixels are missing")
    white = _white(values[present], image.mode, tags.get(_BITS, (16,))[0], unsigned, tags.get(_MAX_VALUE))
    grey = (np.where(present, values, 0) * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    grey = 255 - grey if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO else grey
    opaque = present.all() and "transparency" not in image.info
    return Photo(np.repeat(grey[..., None], 3, axis=2), None if opaque else present * np.uint8(255))


def _white(values: np.ndarray, mode: str, bits: int, unsigned: bool, stated: tuple[int, ...] | None) -> float:
    """Floats and 32-bit integers have no white of their own, so one is taken only where a usual range plainly fits."""
    low = float(values.min())
    high = float(values.max())
    if mode != "F" and bits <= 16:
        ranges = [(0.0, float(stated[0] if stated and stated[0] >= high else 2 ** (bits - (not unsigned)) - 1))]
    elif mode == "F":
        ranges = [(0.0, 1.0), (_LEAST_FILLED * 255, 255.0)]
    else:
        ranges = [(0.0, 255.0), (_LEAST_FILLED * 65535, 65535.0), *[(_LEAST_FILLED * 2**32, 2.0**32 - 1)] * unsigned]
    slack = _OVERSHOOT if mode == "F" else 0.0
    for least, white in ranges:
        if low >= -slack * white and least <= max(high, 0) <= (1 + slack) * white:
            return white
    raise ValueError(
        f"its values run from {low:g} to {high:g}, so its black and white are unknown; scale them to 0 to 1, and save "
        "missing pixels as NaN"
    )


def _colour(image: Image.Image, path: Path) -> Photo:
    profile = image.info.get("icc_profile")
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = np.array(image.getchannel("A"))
    if getattr(image, "tag_v2", {}).get(_SAMPLE_FORMAT, (1,))[0] == 2:
        raise ValueError("its values are signed bytes, so its black and white are unknown; save it as unsigned")
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        try:
            given = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            image = _in_srgb(image, given)
        except (ImageCms.PyCMSError, OSError):
            _log.warning(f"{path}: its colour profile cannot be applied, so its values are read as sRGB.")
    return Photo(np.array(image.convert("RGB")), alpha)


def _in_srgb(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> Image.Image:
    """A profile is judged by what it does. One that is sRGB but for rounding leaves the pixels exactly as they are."""
    transform = ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), image.mode, "RGB")
    if image.mode == "RGB":
        colours = (51 * np.indices((6, 6, 6), np.uint8)).reshape(3, 1, -1).transpose(1, 2, 0)
        if np.abs(np.array(transform.apply(Image.fromarray(colours)), int) - colours).max() <= 1:
            return image
    return transform.apply(image)


def picture_files(folder: FileName) -> list[Path]:
    """The pictures in a folder and all below it, sorted, as paths relative to it. Hidden files are left out.

    Raises:
        ValueError: If there is none.
    """
    folder = Path(folder).expanduser()
    if not folder.is_dir():
        raise FileNotFoundError(f"the folder {folder} does not exist; check the path")
    found = [
        path.relative_to(folder)
        for entry in sorted(folder.iterdir())
        for path in (sorted(entry.rglob("*")) if entry.is_dir() else [entry])
        if is_picture(path)
    ]
    if not (files := [path for path in found if not any(part.startswith((".", "__MACOSX")) for part in path.parts)]):
        raise ValueError(f"{folder} holds no pictures; put them in it, or in one subfolder for each class")
    return files


def is_picture(path: Path) -> bool:
    """Whether the file's name ends as a picture's does."""
    return path.suffix.lower() in _SUFFIXES


def read_pictures(paths: Sequence[Path], shape: Sequence[int] | int | None = None) -> Tensor:
    """Pictures as uint8 of shape (N, C, H, W), cropped about their centres. Transparent parts are white.

    Args:
        paths: The files.
        shape: (C, H, W), or a square's side. None keeps pictures of one size up to 128, and else takes a side of 32.
            Unless C is given, pictures that are all grey get one channel.
    """
    size = (shape, shape) if isinstance(shape, int) else None if shape is None else (shape[-1], shape[-2])

    def fitted(picture: Image.Image) -> Image.Image:
        wanted = size or ((_FALLBACK_SIDE,) * 2 if max(picture.size) > _LARGEST_KEPT_SIDE else picture.size)
        return picture if wanted == picture.size else ImageOps.fit(picture, wanted)

    pictures = [fitted(read_photo(path).on_white()) for path in paths]
    if len({picture.size for picture in pictures}) > 1:
        _log.warning(f"The pictures differ in size, and are resized to {_FALLBACK_SIDE} pixels.")
        pictures = [ImageOps.fit(picture, (_FALLBACK_SIDE, _FALLBACK_SIDE)) for picture in pictures]
    if isinstance(shape, Sequence) and shape[0] == 1:
        return torch.from_numpy(np.array([picture.convert("L") for picture in pictures]))[:, None]
    images = torch.from_numpy(np.array(pictures)).permute(0, 3, 1, 2)
    if not isinstance(shape, Sequence) and (images == images[:, :1]).all():
        return images[:, :1]
    return images
