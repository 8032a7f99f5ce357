import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image

from sw_lightning.files import read_photo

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


UPRIGHT = np.random.default_rng(0).integers(0, 256, (30, 50), dtype=np.uint8)
TURNS = {
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: np.transpose,
    6: np.rot90,
    7: lambda a: np.rot90(a, 2).T,
    8: lambda a: np.rot90(a, 3),
}


@pytest.mark.parametrize("orientation", TURNS)
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("white", [255, 65535])
def test_scans_come_out_upright(orientation, compression, white):
    stored = TURNS[orientation](UPRIGHT).astype(np.min_scalar_type(white)) * (white // 255)
    tifffile.imwrite("a.tif", stored, compression=compression, extratags=[(274, "H", 1, orientation)])
    assert np.array_equal(read_photo("a.tif").rgb[..., 0], UPRIGHT)


@pytest.mark.parametrize(
    ("stored", "settings"),
    [
        (255 - UPRIGHT, {"photometric": "miniswhite"}),
        (65535 - 257 * UPRIGHT.astype("u2"), {"photometric": "miniswhite"}),
        (1 - UPRIGHT.astype("f4") / 255, {"photometric": "miniswhite"}),
        (257 * UPRIGHT.astype("u2"), {"byteorder": ">"}),
        (UPRIGHT.astype("u4") * 0x01010101, {}),
        (UPRIGHT.astype("i2") * 128, {}),
        (UPRIGHT.astype("f4"), {}),
        (np.stack([257 * UPRIGHT.astype("u2")] * 3, 2), {"photometric": "rgb"}),
        (np.stack([UPRIGHT] * 3), {"photometric": "rgb", "planarconfig": "separate"}),
        (
            np.stack([257 * UPRIGHT.astype("u2")] * 3),
            {"photometric": "rgb", "planarconfig": "separate", "compression": "zlib"},
        ),
    ],
)
def test_any_depth_has_the_right_levels(stored, settings):
    tifffile.imwrite("a.tif", stored, **settings)
    assert abs(read_photo("a.tif").rgb[..., 1].astype(int) - UPRIGHT).max() <= 1


@pytest.mark.parametrize("missing", [np.nan, np.inf, -9999])
def test_missing_pixels_are_transparent_and_leave_the_rest_alone(missing):
    raster = UPRIGHT.astype("f4") / 255
    raster[0, 0] = missing
    tifffile.imwrite("a.tif", raster, extratags=[(42113, "s", 0, "-9999")])
    photo = read_photo("a.tif")
    assert np.array_equal(photo.rgb[1:, :, 0], UPRIGHT[1:]) and photo.alpha[0, :2].tolist() == [0, 255]


@pytest.mark.parametrize(
    "stored", [UPRIGHT * np.float32(20) - 400, UPRIGHT.astype("i2") - 99, np.zeros((9, 9, 3), "f8")]
)
def test_levels_that_cannot_be_known_are_refused(stored):
    tifffile.imwrite("a.tif", stored, photometric="rgb" if stored.ndim == 3 else None)
    with pytest.raises(ValueError, match="black and white are unknown|colour in floats"):
        read_photo("a.tif")


def test_planes_that_would_be_scrambled_are_refused():
    tifffile.imwrite("a.tif", np.stack([257 * UPRIGHT.astype("u2")] * 3), photometric="rgb", planarconfig="separate")
    with pytest.raises(ValueError, match="one after another"):
        read_photo("a.tif")
