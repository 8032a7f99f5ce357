import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from sw_lightning.datamodules import ColorCloudDataModule, read_photo

RAMP = np.tile(np.arange(256, dtype=np.uint8), (40, 1))
COLOURS = np.stack([RAMP, RAMP[:, ::-1], RAMP // 2], axis=2)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGB", "webp"), ("RGB", "tif"), ("RGB", "mpo"), ("CMYK", "jpg"), ("CMYK", "tif"), ("P", "gif")],
)
def test_colour_formats(mode, suffix):
    image = Image.fromarray(COLOURS)
    (image.quantize() if mode == "P" else image.convert(mode)).save(f"a.{suffix}")
    assert abs(read_photo(f"a.{suffix}").rgb.astype(int) - COLOURS).mean() < 3


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bit_grey_keeps_its_tones(name):
    Image.fromarray(RAMP.astype(np.uint16) * 257).save(name)
    assert np.array_equal(read_photo(name).rgb, np.stack([RAMP] * 3, axis=2))


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(COLOURS)).save("a.png", exif=exif)
    assert np.array_equal(read_photo("a.png").rgb, COLOURS)


def test_real_files(real_data):
    folder = real_data / "image_formats"
    photos = {path.name: read_photo(path) for path in folder.glob("*/*.*")}
    assert len(photos) > 30 and all(photo.rgb.std() > 10 for photo in photos.values())
    for first, second in [
        ("Landscape_1.jpg", "Landscape_6.jpg"),
        ("Landscape_1.jpg", "Landscape_3.jpg"),
        ("basi6a16.png", "basn6a16.png"),
        ("pil_sample_cmyk.jpg", "pil_sample_rgb.jpg"),
    ]:
        assert abs(photos[first].rgb.astype(int) - photos[second].rgb).mean() < 12, second
    for name in ("basn4a08.png", "basn4a16.png", "basn6a16.png", "tbbn3p08.png", "tbrn2c08.png", "tbwn0g16.png"):
        assert photos[name].alpha.min() == 0 < photos[name].alpha.max(), name


@pytest.mark.parametrize("side", [11_000, 60_000])
def test_a_huge_picture_is_refused_from_its_header(side):
    Image.new("RGB", (1, 1)).save("a.png")
    data = bytearray(Path("a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("a.png").write_bytes(data)
    with pytest.raises(ValueError, match="a.png.*limit of 120 megapixels"):
        read_photo("a.png")


def test_what_is_no_picture_is_named():
    Path("a.jpg").write_text("hello")
    Image.fromarray(COLOURS).save("b.jpg")
    Path("b.jpg").write_bytes(Path("b.jpg").read_bytes()[:900])
    for name, cause in (("a.jpg", "not a picture"), ("b.jpg", "truncated")):
        with pytest.raises(ValueError, match=f"{name}.*{cause}"):
            read_photo(name)


def test_few_colours_are_weighted_by_their_visible_pixels():
    pixels = np.array([[[200, 0, 0, 255]] * 3 + [[0, 0, 90, 255], [9, 9, 9, 0]]], np.uint8)
    Image.fromarray(pixels).save("a.png")
    data = ColorCloudDataModule("a.png", "a.png")
    assert data.source.tolist() == [[0, 0, 90], [200, 0, 0]] and data.source_weights.tolist() == [0.25, 0.75]
    result = data.recolor(torch.tensor([[10.0, 20, 30], [100, 100, 0]]), strength=0.5)
    assert result.rgb[0, 2:4].tolist() == [[150, 50, 0], [5, 10, 60]] and np.array_equal(result.alpha, pixels[..., 3])


def test_recolouring_keeps_offsets_and_leaves_no_bands():
    sky = np.stack([np.tile(np.linspace(100, 160, 600).round().astype(np.uint8), (300, 1))] * 3, axis=2)
    Image.fromarray(sky).save("sky.png")
    data = ColorCloudDataModule("sky.png", "sky.png", colors=10)
    assert len(data.source) == 10 and np.array_equal(data.recolor(data.source + 20).rgb, sky + 20)
    stretched = data.recolor(130 + 4 * (data.source - 130) + 3 * torch.randn(10, 3)).rgb[..., 0]
    assert np.ptp(stretched) > 130 and len(np.unique(stretched)) == np.ptp(stretched) + 1
    assert np.array_equal(data.recolor(data.source + 50, strength=0).rgb, sky)
