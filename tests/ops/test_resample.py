from functools import partial

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import tensight as ts
from support import reference
from support.offline import CompileForCuda
from support.onnx_cases import onnx_cases
from tensight.backends import get_device

MODES = ["nearest", "bilinear", "bicubic"]
# Planes, a few interleaved channels and many channels last each have their own schedule.
LAYOUTS = [(11, "channels_first"), (3, "channels_last"), (20, "channels_last")]


def run(device, function, x, *args, layout="channels_first", **options):
    """Takes and gives channels first, whatever the layout in between."""
    last = layout == "channels_last"
    x = ts.asarray(np.ascontiguousarray(np.moveaxis(x, -3, -1)) if last else x, device=device)
    args = [ts.asarray(arg, device=device) if isinstance(arg, np.ndarray) else arg for arg in args]
    result = np.asarray(function(x, *args, layout=layout, **options))
    assert result.dtype == x.dtype
    return np.moveaxis(result, -1, -3) if last else result


def images(channels, dtype="float32"):
    return np.random.default_rng(0).normal(size=(2, channels, 13, 21)).astype(dtype)


@pytest.mark.sweep("webgpu", keep=lambda mode, channels: mode == "bilinear" or channels == 11)
@pytest.mark.parametrize(("channels", "layout"), LAYOUTS)
@pytest.mark.parametrize("mode", MODES)
def test_resize_agrees_with_float64(device, mode, channels, layout):
    x = images(channels)
    for size in [(31, 40), (5, 8), (11, 64), (1, 1), (13, 21)]:
        for corners in [False] if mode == "nearest" else [False, True]:
            expected = reference.resize(x, size, mode, corners)
            found = run(device, ts.resize, x, size, mode=mode, align_corners=corners, layout=layout)
            np.testing.assert_allclose(found, expected, atol=2e-6)


@pytest.mark.sweep("webgpu", keep=lambda mode: mode == "bilinear")
@pytest.mark.parametrize(("channels", "layout"), LAYOUTS)
@pytest.mark.parametrize("mode", MODES[1:])
def test_antialiasing_agrees_with_pillow(device, mode, channels, layout):
    x = images(channels)
    for size in [(4, 6), (29, 5), (1, 1)]:
        expected = Image.fromarray(x[1, 2]).resize(size[::-1], Image.Resampling[mode.upper()])
        found = run(device, ts.resize, x, size, mode=mode, antialias=True, layout=layout)
        np.testing.assert_allclose(found[1, 2], expected, atol=2e-6)


def test_nearest_copies_any_dtype_and_can_align_corners(device):
    x = np.array([[[2**31 - 1, 2, -(2**31)]]], np.int32)
    found = run(device, ts.resize, x, (1, 7), mode="nearest", align_corners=True)
    np.testing.assert_array_equal(found, x[..., [0, 0, 1, 1, 1, 2, 2]])
    assert run(device, ts.resize, x > 2, (1, 6), mode="nearest").tolist() == [[[1, 1, 0, 0, 0, 0]]]


def test_integers_are_rounded_and_clipped(device):
    x = np.random.default_rng(0).choice(np.uint8([0, 90, 255]), (3, 9, 9))
    exact = run(device, ts.resize, x.astype(np.float32), 20, mode="bicubic")
    assert exact.min() < -1
    assert exact.max() > 256
    found = run(device, ts.resize, x, 20, mode="bicubic", layout="channels_last")
    assert np.abs(found - exact.clip(0, 255)).max() <= 0.501


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float64", 1e-13), ("float16", 2e-3), (ml_dtypes.bfloat16, 2e-2)]
)
def test_other_floats_keep_their_accuracy(device, dtype, tolerance):
    if not get_device(device).supports(np.dtype(dtype)):
        pytest.skip(f"no {dtype}")
    x, grid = images(8, dtype), np.random.default_rng(1).uniform(-1, 1, (2, 4, 5, 2)).astype(dtype)
    found = run(device, ts.resize, x, (17, 9), mode="bicubic", layout="channels_last")
    expected = reference.resize(x, (17, 9), mode="bicubic")
    np.testing.assert_allclose(found.astype(float), expected, atol=tolerance)
    expected = reference.grid_sample(x, grid)
    np.testing.assert_allclose(run(device, ts.grid_sample, x, grid).astype(float), expected, atol=tolerance)


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_reaches_only_outputs_that_give_it_weight(device, mode):
    x = images(1)
    x[0, 0, 4, 5], x[1, 0, 0, 0] = np.nan, np.inf
    np.testing.assert_array_equal(run(device, ts.resize, x, x.shape[2:], mode=mode), x)


@pytest.mark.sweep(
    "cpu",
    "webgpu",
    keep=lambda mode, outside: (mode, outside) in zip(MODES, ["border", "zeros", "reflection"], strict=True),
)
@pytest.mark.parametrize("outside", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", MODES)
def test_grid_sample_agrees_with_float64(device, mode, outside, monkeypatch):
    monkeypatch.setattr(get_device(device), "parallelism", 1)  # as if the points were many
    grid = np.random.default_rng(1).normal(0, 1.5, (2, 7, 19, 2)).astype(np.float32)
    for (channels, layout), corners in zip(LAYOUTS, [False, True, mode == "bilinear"], strict=True):
        x, options = images(channels), {"mode": mode, "padding_mode": outside, "align_corners": corners}
        for part in (x, x[:, :, :1, :1]):
            expected = reference.grid_sample(part, grid, **options)
            found = run(device, ts.grid_sample, part, grid, layout=layout, **options)
            np.testing.assert_allclose(found, expected, atol=5e-5)


@pytest.mark.parametrize("mode", MODES)
def test_wild_points_read_nothing_out_of_bounds(device, mode):
    x = np.float32([[[1, 2, 3]]])
    grid = np.float32([[[np.nan, 0], [np.inf, 0], [-3e38, 0], [0, np.nan]]])
    for outside, expected in [("zeros", [np.nan, 0, 0, np.nan]), ("border", [np.nan, 3, 1, np.nan])]:
        found = run(device, ts.grid_sample, x, grid, mode=mode, padding_mode=outside)
        np.testing.assert_array_equal(found[0, 0], expected)
    found = run(device, ts.grid_sample, x, grid, mode=mode, padding_mode="reflection")
    assert np.isnan(found[0, 0]).tolist() == [True, True, False, True]


@pytest.mark.sweep("webgpu")
def test_onnx_s_planar_grid_sample_cases(device):
    cases = [case for case in onnx_cases("GridSample") if case.inputs[0].ndim == 4]
    assert len(cases) >= 14
    for name, attributes, inputs, (expected,) in cases:
        mode = {"linear": "bilinear", "cubic": "bicubic", "nearest": "nearest"}[
            attributes.get("mode", "linear")
        ]
        found = run(device, ts.grid_sample, *inputs, **(attributes | {"mode": mode}))
        np.testing.assert_allclose(found, expected, atol=1e-4, err_msg=name)


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize(("channels", "layout"), [*LAYOUTS, (1, "channels_last")])
def test_cropped_arrays_give_the_same_as_copies(device, channels, layout):
    shape = (2, channels, 13, 21) if layout == "channels_first" else (2, 13, 21, channels + 4)
    rng = np.random.default_rng(0)
    view = ts.asarray(rng.normal(size=shape).astype(np.float32), device=device)[:, 1:, 1:, 4:]
    grid = ts.asarray(rng.uniform(-1, 1, (2, 4, 5, 2)).astype(np.float32), device=device)
    smoothly = partial(ts.resize, antialias=True)
    for function, argument in ((ts.resize, (9, 30)), (smoothly, (4, 5)), (ts.grid_sample, grid)):
        found, expected = (function(x, argument, layout=layout) for x in (view, ts.ascontiguousarray(view)))
        np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.sweep("cpu-")
@pytest.mark.parametrize("width", [900, 40, 3])
def test_long_rows_agree_with_pillow(every_path, width):
    x = np.random.default_rng(0).normal(size=(3, 9, 1300)).astype(np.float32)
    found = run(every_path, ts.resize, x, (7, width), antialias=True, layout="channels_last")
    expected = Image.fromarray(x[2]).resize((width, 7), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(found[2], expected, atol=2e-6)


def test_views_and_empty_arrays(device):
    x, grid = images(3), np.random.default_rng(1).uniform(-1, 1, (2, 4, 5, 2)).astype(np.float32)
    view, points = ts.asarray(x, device=device)[:, :, ::-1, 1::2], ts.asarray(grid, device=device)[::-1]
    plain = x[:, :, ::-1, 1::2].copy()
    np.testing.assert_array_equal(ts.resize(view, 9), run(device, ts.resize, plain, 9))
    np.testing.assert_array_equal(
        ts.grid_sample(view, points), run(device, ts.grid_sample, plain, grid[::-1])
    )
    assert ts.resize(view[:0], 9).shape == (0, 3, 9, 9)
    assert ts.grid_sample(view, points[:, :0]).shape == (2, 3, 0, 5)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ts.resize(x, (0, 4)), ValueError, "resize: size must be at least 1"),
        (lambda x: ts.resize(x[0, 0, 0], 4), ValueError, r"resize: x must have shape .* not \(21,\)"),
        (lambda x: ts.resize(x[:, :, :0], 4), ValueError, "no pixels"),
        (lambda x: ts.resize(x, 4, mode="area"), ValueError, "resize: mode"),
        (lambda x: ts.resize(x, 4, mode="nearest", antialias=True), ValueError, "antialias"),
        (lambda x: ts.resize(x.astype("i4"), 4), TypeError, "int32"),
        (
            lambda x: ts.grid_sample(x, np.zeros((3, 4, 4, 2))),
            ValueError,
            r"\(2, height, width, 2\), not \(3,",
        ),
        (lambda x: ts.grid_sample(x, np.zeros((2, 4, 4, 2), int)), TypeError, "grid must hold floats"),
        (lambda x: ts.grid_sample(x, x[..., :2], padding_mode="wrap"), ValueError, "padding_mode"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(images(3))


def test_kernels_compile_as_cuda():
    pytest.importorskip("cupy")
    device = CompileForCuda(80)
    run(device, ts.resize, images(8, "uint8"), 5, antialias=True, layout="channels_last")
    run(device, ts.grid_sample, images(3), images(3)[..., :2], mode="bicubic", padding_mode="reflection")
    assert {cubin.name for cubin in device.built} == {"fill_tap_tables_kernel", "resample_kernel"}
