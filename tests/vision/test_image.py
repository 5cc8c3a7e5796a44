import struct
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image

import tensight as ts
from tensight.vision.image import MAX_PIXELS, as_mask, as_pixels, read_image

DEEP_GREY = np.array([[0, 256], [32768, 65535]], dtype=np.uint16)


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, dtype=np.uint8)


def save(path, pixels, **options):
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)
    return path


def exif(orientation):
    tags = Image.Exif()
    tags[ExifTags.Base.Orientation] = orientation
    return tags


def png_claiming(path, width, height):
    """A PNG of one pixel whose header gives another size."""
    data = bytearray(save(path, noise(1, 1)).read_bytes())
    data[16:24] = struct.pack(">II", width, height)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    return path


class FakeCudaArray:
    def __init__(self, shape, typestr):
        self.shape = shape
        self.__cuda_array_interface__ = {"shape": shape, "typestr": typestr, "data": (0, False), "version": 3}


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        *[(name, (5, 7)) for name in ("a.png", "a.tif", "a.pgm", "a.bmp")],
        *[(name, (5, 7, 3)) for name in ("a.png", "a.tif", "a.ppm", "a.bmp", "a.webp")],
    ],
)
def test_lossless_files_are_read_exactly(tmp_path, name, shape):
    pixels = noise(*shape)
    path = save(tmp_path / name, pixels, lossless=True)
    assert_array_equal(as_pixels(str(path)), pixels, strict=True)
    assert_array_equal(read_image(path), pixels.astype(np.float32) * np.float32(1 / 255), strict=True)


def test_the_format_comes_from_the_contents_not_the_name(tmp_path):
    assert_array_equal(as_pixels(save(tmp_path / "a.jpg", noise(3, 3), format="PNG")), noise(3, 3))


def test_a_jpeg_2_high_and_4_wide_with_orientation_6_is_4_high_and_2_wide(tmp_path):
    assert read_image(save(tmp_path / "a.jpg", noise(2, 4, 3), exif=exif(6))).shape == (4, 2, 3)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_once(tmp_path, name, orientation):
    stored = noise(2, 4, 3)
    upright = {
        2: stored[:, ::-1],
        3: stored[::-1, ::-1],
        4: stored[::-1],
        5: stored.swapaxes(0, 1),
        6: np.rot90(stored, -1),
        7: stored[::-1, ::-1].swapaxes(0, 1),
        8: np.rot90(stored),
    }.get(orientation, stored)
    path = save(tmp_path / name, stored, exif=exif(orientation), lossless=True)
    assert_array_equal(as_pixels(path), upright)


def test_unreadable_exif_is_ignored(tmp_path):
    assert_array_equal(as_pixels(save(tmp_path / "a.png", noise(2, 4), exif=b"nonsense")), noise(2, 4))


def test_a_pillow_image_is_taken_as_given(tmp_path):
    with Image.open(save(tmp_path / "a.png", noise(2, 4), exif=exif(6))) as image:
        assert_array_equal(as_pixels(image), noise(2, 4))


@pytest.mark.parametrize(
    ("name", "dtype"), [("a.png", "<u2"), ("a.pgm", "<u2"), ("a.tif", "<u2"), ("a.tif", ">u2")]
)
def test_16_bit_grey_is_scaled_over_the_full_range(tmp_path, name, dtype):
    path = save(tmp_path / name, DEEP_GREY.astype(dtype))
    assert_array_equal(as_pixels(path), DEEP_GREY, strict=True)
    assert_array_equal(read_image(path), DEEP_GREY.astype(np.float32) * np.float32(1 / 65535), strict=True)
    assert read_image(path).max() == 1


def test_a_pgm_is_scaled_by_its_own_maximum(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P5 3 1 1000\n" + struct.pack(">3H", 0, 500, 1000))
    assert_allclose(read_image(tmp_path / "a.pgm"), [[0, 0.5, 1]], atol=1e-4)


def test_a_float_tiff_in_range_is_unchanged(tmp_path):
    pixels = np.float32([[0.125, 0.3]])
    assert_array_equal(read_image(save(tmp_path / "a.tif", pixels)), pixels, strict=True)


@pytest.mark.parametrize(
    "pixels", [np.float32([[0, 51, 255]]), np.float32([[-1, -0.6, 1]]), np.int32([[-100, 20, 500]])]
)
def test_a_tiff_with_no_agreed_range_is_fitted_not_clipped(tmp_path, pixels):
    assert_allclose(read_image(save(tmp_path / "a.tif", pixels)), [[0, 0.2, 1]], atol=1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_float_tiff_that_is_not_finite_is_named(tmp_path, value):
    with pytest.raises(ValueError, match=r"a\.tif: holds NaN or infinity"):
        read_image(save(tmp_path / "a.tif", np.float32([[0, value]])))


def test_one_bit_files_are_black_and_white(tmp_path):
    assert_array_equal(read_image(save(tmp_path / "a.png", np.array([[False, True]]))), [[0, 1]])


@pytest.mark.parametrize("name", ["a.jpg", "a.tif"])
def test_cmyk_becomes_rgb(tmp_path, name):
    red = Image.new("CMYK", (8, 8), (0, 255, 255, 0))
    assert_allclose(read_image(save(tmp_path / name, red))[4, 4], [1, 0, 0], atol=0.02)


@pytest.mark.parametrize(
    ("options", "first"),
    [({}, [255, 0, 0]), ({"transparency": 0}, [128] * 3), ({"transparency": b"\x33\xff"}, [153, 102, 102])],
)
def test_a_palette_gives_its_colours_and_transparency(tmp_path, options, first):
    image = Image.frombytes("P", (2, 1), b"\0\1")
    image.putpalette([255, 0, 0, 0, 0, 255])
    assert_array_equal(as_pixels(save(tmp_path / "a.png", image, **options)), [[first, [0, 0, 255]]])


@pytest.mark.parametrize(("channels", "shape"), [(2, (6, 5)), (4, (6, 5, 3))])
def test_colour_under_transparent_pixels_is_hidden(tmp_path, channels, shape):
    pixels = noise(6, 5, channels)
    pixels[:3, :, -1], pixels[3:, :, -1] = 0, 255
    result = as_pixels(save(tmp_path / "a.png", pixels))
    assert result.shape == shape
    assert_array_equal(result[:3], 128)
    assert_array_equal(result[3:], pixels[3:, :, :-1].squeeze())


@pytest.mark.parametrize(
    ("pixels", "key", "expected"),
    [
        (np.uint8([[7, 9]]), 7, [[128, 9]]),
        (np.uint16([[700, 900]]), 700, [[32768, 900]]),
        (np.uint8([[[1, 2, 3], [1, 2, 4]]]), (1, 2, 3), [[[128, 128, 128], [1, 2, 4]]]),
    ],
)
def test_a_transparent_colour_key_is_honoured(tmp_path, pixels, key, expected):
    assert_array_equal(as_pixels(save(tmp_path / "a.png", pixels, transparency=key)), expected)


def test_partial_alpha_blends_in_every_row_of_a_large_array():
    pixels = noise(700, 600, 4) / 255
    expected = pixels[..., :3] * pixels[..., 3:] + 0.5 * (1 - pixels[..., 3:])
    assert_allclose(as_pixels(pixels), expected, atol=1e-6)


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.png"):
        read_image(tmp_path / "absent.png")
    with pytest.raises(OSError, match=tmp_path.name):
        read_image(tmp_path)


@pytest.mark.parametrize("contents", [b"", b"Dear reader,\n"])
def test_a_file_that_is_no_image_is_named(tmp_path, contents):
    (tmp_path / "a.jpg").write_bytes(contents)
    with pytest.raises(OSError, match=r"a\.jpg: not a readable JPEG"):
        read_image(tmp_path / "a.jpg")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp", "a.ppm", "a.bmp"])
@pytest.mark.parametrize("share", [0.002, 0.01, 0.5, 0.95])
def test_a_truncated_file_is_named_in_one_line(tmp_path, name, share):
    path = save(tmp_path / name, noise(64, 64, 3))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(OSError, match=name) as caught:
        read_image(path)
    assert "\n" not in str(caught.value)


def test_a_file_past_the_pixel_limit_is_refused_from_its_header(tmp_path):
    with pytest.raises(ValueError, match=r"a\.png: 25001x10000 is over the limit of 250,000,000 pixels"):
        read_image(png_claiming(tmp_path / "a.png", 25_001, 10_000))


def test_a_file_at_the_pixel_limit_gets_as_far_as_decoding(tmp_path):
    with warnings.catch_warnings(action="error"), pytest.raises(OSError, match="truncated or damaged"):
        read_image(png_claiming(tmp_path / "a.png", MAX_PIXELS // 10_000, 10_000))


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.webp"])
def test_pillows_own_limit_is_neither_applied_nor_changed(tmp_path, monkeypatch, name):
    path = save(tmp_path / name, noise(200, 200, 3))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    with warnings.catch_warnings(action="error"), ThreadPoolExecutor(4) as pool:
        assert all(image.shape == (200, 200, 3) for image in pool.map(read_image, [path] * 16))
    with pytest.raises(OSError, match="not a readable"):
        read_image(__file__)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.array([[False, True]]), np.uint8([[0, 255]])),
        (np.uint8([[[3], [4]]]), np.uint8([[3, 4]])),
        (np.uint8([[[1, 2, 3, 255]]]), np.uint8([[[1, 2, 3]]])),
        (DEEP_GREY.astype(">u2"), DEEP_GREY),
        (DEEP_GREY[::-1].T, DEEP_GREY[::-1].T.copy()),
        (np.float16([[0.25, 1]]), np.float32([[0.25, 1]])),
        (np.array([[0.25, 1]], dtype=">f4"), np.float32([[0.25, 1]])),
        ([[-0.125, 1.25]], np.float32([[-0.125, 1.25]])),
    ],
)
def test_host_arrays_become_contiguous_native_pixels(given, expected):
    pixels = as_pixels(given)
    assert_array_equal(pixels, expected, strict=True)
    assert pixels.flags.c_contiguous


def test_an_array_already_in_form_is_not_copied():
    pixels = noise(4, 5, 3)
    assert np.shares_memory(as_pixels(pixels), pixels)


@pytest.mark.parametrize(
    ("image", "error", "advice"),
    [
        (np.float32([[0, np.nan]]), ValueError, "NaN or infinity"),
        (np.float32([[0, np.inf]]), ValueError, "NaN or infinity"),
        (np.float32([[0, 255]]), ValueError, "divide by"),
        (noise(3, 8, 9), ValueError, r"\(3, 8, 9\) looks channels-first"),
        (noise(8, 9, 2), ValueError, r"not \(8, 9, 2\)"),
        (noise(1, 8, 9, 3), ValueError, "one image"),
        (noise(8), ValueError, r"not \(8,\)"),
        (noise(0, 8), ValueError, "empty"),
        (Image.new("L", (0, 8)), ValueError, "empty"),
        (np.broadcast_to(np.uint8(0), (20_000, 20_000)), ValueError, "over the limit"),
        (np.int64([[0, 255]]), TypeError, "int64 is not supported; convert"),
        (np.complex64([[0, 1]]), TypeError, "complex64"),
        (None, TypeError, "not NoneType"),
        (FakeCudaArray((3, 8, 9), "<f4"), ValueError, "channels-first"),
        (FakeCudaArray((8, 9), "<f8"), TypeError, "float64"),
    ],
)
def test_unusable_arrays_get_advice(image, error, advice):
    with pytest.raises(error, match=advice):
        as_pixels(image)


def test_device_arrays_are_checked_and_returned_as_they_are():
    for image in (ts.asarray(noise(5, 6, 4), device="cpu"), FakeCudaArray((5, 6, 1), "<f2")):
        assert as_pixels(image) is image
    for mask in (ts.asarray(noise(5, 6), device="cpu"), FakeCudaArray((5, 6), "|b1")):
        assert as_mask(mask, (5, 6)) is mask
    with pytest.raises(TypeError, match="int32"):
        as_pixels(ts.asarray(np.int32([[1]]), device="cpu"))
    with pytest.raises(TypeError, match="bool or uint8"):
        as_mask(FakeCudaArray((5, 6), "<f4"), (5, 6))


@pytest.mark.parametrize("values", [[False, True, True], [0, 256, -1], [0.0, 0.25, 255.0]])
def test_any_nonzero_mask_value_keeps(values):
    assert_array_equal(as_mask([values], (1, 3, 3)), np.array([[False, True, True]]), strict=True)


def test_a_mask_file_leaves_out_black_and_transparent_pixels(tmp_path):
    pixels = np.uint8([[[0, 0, 0, 255], [255, 255, 255, 0], [0, 0, 1, 255]]])
    assert_array_equal(as_mask(save(tmp_path / "a.png", pixels), (1, 3)), [[False, False, True]])


def test_a_mask_of_the_wrong_shape_names_both_shapes(tmp_path):
    for mask in (noise(6, 5), ts.asarray(noise(6, 5), device="cpu"), save(tmp_path / "a.png", noise(6, 5))):
        with pytest.raises(ValueError, match=r"\(6, 5\).*\(5, 6\)"):
            as_mask(mask, (5, 6))
