"""Photographs as people have them, read into 8-bit sRGB."""

import io
import logging
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageCms, ImageOps, UnidentifiedImageError

from sw_lightning.datamodules._arrays import FileName, naming

MAX_PIXELS = 120 * 10**6
"""The largest picture that is read."""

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
            with Image.open(path) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise ValueError(f"at {image.width} by {image.height} {too_large}")
                ImageOps.exif_transpose(image, in_place=True)
                return _deep_grey(image) if image.mode.startswith(("I", "F")) else _colour(image, path)
        except Image.DecompressionBombError as error:
            raise ValueError(too_large) from error
        except (UnidentifiedImageError, SyntaxError) as error:
            raise ValueError("it is not a picture, or is damaged; use PNG, JPEG, WebP or TIFF") from error


def _deep_grey(image: Image.Image) -> Photo:
    """Pillow's own conversion clips 16-bit values at 255."""
    values = np.asarray(image)
    white = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
    grey = (values * np.float32(255 / white)).round().clip(0, 255).astype(np.uint8)
    key = image.info.get("transparency")
    return Photo(np.repeat(grey[..., None], 3, axis=2), None if key is None else (values != key) * np.uint8(255))


def _colour(image: Image.Image, path: Path) -> Photo:
    profile, alpha = image.info.get("icc_profile"), None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = np.array(image.getchannel("A"))
    if image.mode not in ("RGB", "CMYK", "L"):
        image = image.convert("RGB")
    if profile:
        try:
            given = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            if "srgb" not in ImageCms.getProfileDescription(given).lower():
                image = (
                    ImageCms.profileToProfile(image, given, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
                )
        except (ImageCms.PyCMSError, OSError):
            _log.warning(f"{path}: its colour profile cannot be applied, so its values are read as sRGB.")
    return Photo(np.array(image.convert("RGB")), alpha)
