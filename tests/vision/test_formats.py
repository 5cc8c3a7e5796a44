"""Files as cameras and scientific programs save them give the picture."""

import sys

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from support.albums import view
from tensight.vision import read_image, tiff
from tensight.vision.depth import stretched

RGB = np.asarray(view(0).convert("RGB"), np.float64)[:40, :50] * [1, 0.7, 0.4] / 255
RGB[0, :2] = [[0], [1]]
GREY = RGB[..., 0]


def scaled(picture, dtype, low=0, high=None):
    return np.rint(low + picture * ((high or np.iinfo(dtype).max) - low)).astype(dtype)


TIFFS = {
    "planar 16-bit RGB": (RGB, np.moveaxis(scaled(RGB, "u2"), 2, 0), {"planarconfig": "separate"}),
    "planar 8-bit RGB": (RGB, np.moveaxis(scaled(RGB, "u1"), 2, 0), {"planarconfig": "separate"}),
    "big-endian deflated int16": (GREY, scaled(GREY, ">i2", -500, 900), {"compression": "zlib"}),
    "big-endian deflated float32": (GREY, GREY.astype(">f4"), {"compression": "zlib"}),
    "int8": (GREY, scaled(GREY, "i1", -128), {}),
    "white is zero": (GREY, scaled(1 - GREY, "u2"), {"photometric": "miniswhite"}),
    "12 bits": (GREY, scaled(GREY, "u2", 0, 4095), {"bitspersample": 12}),
    "float32 RGB": (RGB, RGB.astype("f4"), {"compression": "lzw", "predictor": True}),
    "int16 RGB": (RGB, scaled(RGB, "i2", -32768), {}),
    "float16": (GREY, GREY.astype("f2"), {}),
    "float64": (GREY, GREY * 300, {"bigtiff": True, "tile": (16, 16)}),
    "uint32": (GREY, scaled(GREY, "u4"), {}),
    "WebP": (RGB, scaled(RGB, "u1"), {"compression": "webp", "compressionargs": {"lossless": True}}),
    "16-bit LZW": (GREY, scaled(GREY, "u2"), {"compression": "lzw"}),
    "further bands": (RGB, scaled(np.dstack([RGB, GREY, GREY]), "u2"), {"extrasamples": [0, 0]}),
    "float alpha": (RGB / 2 + 0.25, np.dstack([RGB * 9, 0 * GREY + 0.5]), {"extrasamples": ["unassalpha"]}),
    "premultiplied": (RGB / 2 + 0.25, np.dstack([RGB, 0 * GREY + 1]) / 2, {"extrasamples": ["assocalpha"]}),
}  # fmt: skip


def written(folder, name, **more):
    picture, samples, options = TIFFS[name]
    options = {"photometric": "rgb" if picture.ndim == 3 else "minisblack"} | options | more
    if name == "12 bits":  # packed by hand, since not every build of tifffile writes it
        tifffile.imwrite(path := folder / "a.tif", np.zeros_like(samples))
        with tifffile.TiffFile(path, mode="r+") as file:
            page, bits = file.pages.first, np.unpackbits(samples.astype(">u2")[..., None].view("u1"), axis=-1)
            (
                page.tags["BitsPerSample"].overwrite(12),
                page.tags["StripByteCounts"].overwrite(samples.size * 3 // 2),
            )
            (
                file.filehandle.seek(page.dataoffsets[0]),
                file.filehandle.write(np.packbits(bits[..., 4:]).tobytes()),
            )
        return path
    tifffile.imwrite(path := folder / "a.tif", samples, **options)
    return path


@pytest.mark.parametrize("name", TIFFS)
def test_a_tiff_gives_the_picture(tmp_path, name):
    assert_allclose(read_image(written(tmp_path, name)), TIFFS[name][0], atol=0.003)


@pytest.mark.parametrize("name", ["big-endian deflated int16", "float64"])
def test_a_deep_tiff_is_turned_upright(tmp_path, name):
    path = written(tmp_path, name, extratags=[(274, "H", 1, 6)])
    assert_allclose(read_image(path), np.rot90(GREY, -1), atol=0.003)


@pytest.mark.parametrize("name", ["planar 16-bit RGB", "big-endian deflated int16", "WebP", "float32 RGB"])
def test_a_truncated_tiff_is_named(tmp_path, name):
    path = written(tmp_path, name)
    path.write_bytes(path.read_bytes()[:-400])
    with pytest.raises(OSError, match=r"a\.tif: the image is truncated or damaged"):
        read_image(path)


def test_without_the_extra_a_tiff_is_right_or_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tiff, "find_spec", lambda name: None)
    for name in ("16-bit LZW", "big-endian deflated int16"):
        assert_allclose(read_image(written(tmp_path, name)), GREY, atol=0.003)
    for name in ("12 bits", "WebP", "float32 RGB"):
        with pytest.raises(OSError, match=r"a\.tif: to read this kind of TIFF, install tensight's `formats`"):
            read_image(written(tmp_path, name))


def test_heic_and_avif(tmp_path, monkeypatch):
    photo = view(0).convert("L").convert("RGB")
    photo.save(tmp_path / "a.avif", quality=100)
    pytest.importorskip("pillow_heif").from_pillow(photo).save(tmp_path / "a.heic", quality=100)
    for name in ("a.avif", "a.heic"):
        assert_allclose(read_image(tmp_path / name), np.asarray(photo) / 255, atol=0.03)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(OSError, match=r"a\.heic: to read HEIC, install tensight's `formats` extra"):
        read_image(tmp_path / "a.heic")


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_a_jpeg_needs_no_end_marker(tmp_path, mode):
    view(0).convert(mode).save(path := tmp_path / "a.jpg")
    whole = read_image(path)
    path.write_bytes(path.read_bytes()[:-2])
    assert_array_equal(read_image(path), whole)


@pytest.mark.parametrize(("gain", "offset", "dtype"), [(16, 0, "u2"), (4, 29000, "u2"), (1e-5, 0.3, "f4")])
def test_narrow_data_is_stretched_whatever_its_hot_pixels(gain, offset, dtype):
    grey = np.asarray(view(0).convert("L"), np.float64)
    deep = (grey * gain + offset).astype(dtype)
    deep[::60, ::60], deep[30::60, ::60] = 65535 if dtype == "u2" else 1, 0
    expected = (grey - grey.min()) / np.ptp(grey)
    assert np.quantile(abs(stretched(deep) / 65535 - expected), 0.99) < 0.03
    deep[:, :30] = 0  # a border without data
    assert np.quantile(abs(stretched(deep) / 65535 - expected)[:, 30:], 0.99) < 0.03
    for wide in (grey.astype("u1") // 16, grey.astype("u2") * 257, np.zeros((1, 1), "u2")):
        assert stretched(wide) is wide
