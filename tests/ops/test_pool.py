from importlib import metadata
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest
from packaging.version import Version

import tensight as ts
from support import reference
from support.offline import CompileForCuda
from support.onnx_cases import onnx_cases, onnx_padding
from tensight.algorithms.windows import check_window
from tensight.backends import get_device
from tensight.ops.pool.gradient import pool_gradient

FUNCTIONS = {
    ("max", 2): ts.max_pool2d, ("max", 3): ts.max_pool3d, ("avg", 2): ts.avg_pool2d, ("avg", 3): ts.avg_pool3d
}  # fmt: skip


class Case(NamedTuple):
    kind: str
    shape: tuple
    """Channels first."""
    size: tuple
    stride: tuple
    padding: tuple
    options: dict
    dtype: object = "float32"
    layout: str = "channels_first"


def random_case(seed, device):
    """Arguments that PyTorch takes too."""
    rng = np.random.default_rng(seed)
    kind, count = ("max", "avg")[seed % 2], 3 if seed % 3 == 2 else 2
    size = rng.choice([1, 2, 3, 3, 4, 5] if count == 2 else [1, 2, 3], count)
    options = {"ceil_mode": bool(rng.integers(2))}
    dilation = np.ones(count, int)
    if kind == "max":
        dilation = rng.choice([1, 1, 2, 3], count)
        options |= {"dilation": dilation.tolist(), "return_indices": bool(rng.integers(2))}
    else:
        options["count_include_pad"] = bool(rng.integers(2))
    lengths = size * dilation + rng.integers(0, [5, 12, 40][-count:])
    if rng.integers(2):
        lengths[-1] += -lengths[-1] % 8  # rows that a GPU reads in whole vectors
    dtypes = ["float32", "float32", "float16", "float64"] + ["uint8", "int16", "int64"] * (kind == "max")
    dtype = str(rng.choice(dtypes))
    return Case(
        kind,
        (int(rng.integers(1, 4)), int(rng.choice([1, 3, 8, 20])), *lengths.tolist()),
        tuple(size.tolist()),
        tuple(rng.choice([1, 1, 2, 2, 3, 5], count).tolist()),
        tuple(rng.integers(0, size // 2 + 1).tolist()),
        options,
        dtype if get_device(device).supports(np.dtype(dtype)) else "float32",
        str(rng.choice(["channels_first", "channels_last"])),
    )


def run(device, function, x, *args, layout="channels_first", **options):
    """Pool a channels-first batch in either layout, and give channels-first NumPy arrays."""
    last = layout == "channels_last"
    x = ts.asarray(np.ascontiguousarray(np.moveaxis(x, 1, -1)) if last else x, device=device)
    results = function(x, *args, layout=layout, **options)
    results = [np.asarray(r) for r in (results if isinstance(results, tuple) else [results])]
    return [np.moveaxis(result, -1, 1) if last else result for result in results]


def check(device, case):
    rng, count = np.random.default_rng(0), len(case.size)
    x = rng.normal(-1, 3, case.shape)
    # Whole numbers make ties, which indices must break as PyTorch does.
    if case.options.get("return_indices") or np.dtype(case.dtype).kind in "iu":
        x = x.astype(int)
    x = x.astype(case.dtype)
    window = (case.size, case.stride, case.padding)
    found = run(device, FUNCTIONS[case.kind, count], x, *window, layout=case.layout, **case.options)
    expected = getattr(reference, f"{case.kind}_pool")(x, *window, **case.options)
    assert found[0].dtype == x.dtype
    if case.kind == "avg":
        tolerance = {"float64": 1e-14, "float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}[x.dtype.name]
        np.testing.assert_allclose(found[0].astype(float), expected, tolerance, tolerance, err_msg=str(case))
    else:
        for ours, theirs in zip(found, expected if isinstance(expected, tuple) else [expected], strict=True):
            np.testing.assert_array_equal(ours.astype(float), theirs, err_msg=str(case))


@pytest.mark.sweep("cpu", "webgpu", keep=lambda every_path, seed: seed < (6 if every_path == "cpu" else 2))
@pytest.mark.parametrize("seed", range(12))
def test_random_windows_agree_with_float64(every_path, seed, monkeypatch):
    monkeypatch.setattr(every_path, "parallelism", 1)  # or these small arrays would get the smallest tiles
    # Each path draws its own cases, so together they cover more than any one could compile in the time.
    target = every_path.target
    check(every_path, random_case(seed + 12 * (target.lanes + len(target.kind)), every_path))


@pytest.mark.sweep("webgpu", keep=lambda layout: layout == "channels_first")
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize(
    "case",
    [
        Case("max", (2, 8, 24, 48), (3, 3), (2, 2), (1, 1), {}),
        Case("max", (1, 8, 24, 40), (13, 13), (1, 1), (6, 6), {}, "float16"),
        Case("avg", (1, 4, 6, 10, 16), (3, 3, 3), (1, 1, 1), (1, 1, 1), {}),
        Case("avg", (1, 3, 9, 37), (3, 5), (1, 1), (1, 2), {}, ml_dtypes.bfloat16),
        Case("max", (1, 2, 40, 45), (21, 19), (1, 2), (10, 3), {"return_indices": True}),
        Case("max", (1, 2, 140, 150), (130, 150), (3, 1), (35, 0), {"return_indices": True}),
        Case("avg", (2, 3, 70, 150), (66, 131), (1, 7), (20, 50), {"ceil_mode": True}, "float16"),
        Case("max", (2, 2, 3, 7, 8), (1, 3, 1), (1, 1, 1), (0, 1, 0), {"return_indices": True}),
        Case("avg", (2, 2, 5, 7, 8), (3, 1, 1), (1, 1, 1), (1, 0, 0), {}),
        Case("max", (1, 1, 131, 132), (128, 128), (1, 1), (4, 4), {}),
        Case("max", (1, 1, 45, 70), (9, 9), (1, 1), (4, 4), {}),
        Case("max", (1, 2, 9, 9, 12), (7, 7, 7), (2, 1, 1), (3, 3, 3), {}),
    ],
    ids=lambda case: f"{case.kind}-{'x'.join(map(str, case.size))}",
)
def test_common_and_large_windows_agree_with_float64(device, case, layout, monkeypatch):
    monkeypatch.setattr(get_device(device), "parallelism", 1)
    check(device, case._replace(layout=layout))


@pytest.mark.sweep("cpu-")
@pytest.mark.parametrize(
    "case",
    [
        Case("avg", (2, 3, 30, 1100), (11, 11), (11, 11), (5, 5), {"count_include_pad": True, "ceil_mode": True}),
        Case("max", (2, 3, 9, 400), (3, 3), (2, 2), (1, 1), {"dilation": 2}, "uint8", "channels_last"),
        Case("avg", (1, 1, 3, 30, 40), (2, 7, 9), (1, 8, 7), (0, 3, 4), {}),
        Case("avg", (2, 2, 11, 12, 23), (5, 5, 5), (5, 5, 5), (2, 2, 2), {}, "float16"),
    ],
    ids=range(4),
)  # fmt: skip
def test_wide_steps_and_few_channels(every_path, case):
    check(every_path, case)


@pytest.mark.parametrize(
    ("shape", "stride", "layout"),
    [((2, 3, 9, 48), 1, "channels_first"), ((2, 9, 7, 32), 2, "channels_last"), ((2, 9, 7, 11), 1, "channels_last")],
)  # fmt: skip
def test_cropped_arrays_give_the_same_as_copies(device, shape, stride, layout):
    whole = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    for first in (1, 4):
        view = ts.asarray(whole, device=device)[..., first : first - 8]
        found, expected = (
            ts.max_pool2d(x, 3, stride, 1, layout=layout) for x in (view, ts.ascontiguousarray(view))
        )
        np.testing.assert_array_equal(found, expected)


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize(("operator", "kind", "number"), [("MaxPool", "max", 19), ("AveragePool", "avg", 20)])
def test_onnx_s_cases(device, operator, kind, number):
    cases = onnx_cases(operator)
    assert len(cases) >= number
    counts_overhang = Version(metadata.version("onnx")) >= Version("1.24")
    for name, attributes, (x,), expected in cases:
        sizes = attributes["kernel_shape"]
        stride, dilation = (attributes.get(key, [1] * len(sizes)) for key in ("strides", "dilations"))
        padding = onnx_padding(attributes, x.shape[2:], sizes)
        if len(sizes) == 1:
            x, sizes, stride, dilation = x[:, :, None], [1, *sizes], [1, *stride], [1, *dilation]
            padding = padding if isinstance(padding, str) else [0, *padding]
        options = {key: attributes[key] for key in ("ceil_mode", "count_include_pad") if key in attributes}
        if name.endswith("large_count_include_pad_is_1_ceil_mode_is_True") and counts_overhang:
            # It counts what ceil_mode adds as padding, which neither PyTorch nor ONNX Runtime does.
            padding = [(0, 1)] * 3
        options |= {"return_indices": True} if len(expected) > 1 else {}
        found = run(
            device, FUNCTIONS[kind, len(sizes)], x, sizes, stride, padding, dilation=dilation, **options
        )
        if attributes.get("storage_order"):
            found[1] = np.ravel_multi_index(np.unravel_index(found[1], x.shape[2:]), x.shape[2:], order="F")
        for ours, theirs in zip(found, expected, strict=True):
            # Some of ONNX's answers are written out to four decimals.
            np.testing.assert_allclose(ours.reshape(theirs.shape), theirs, 1e-3, 1e-6, err_msg=name)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_a_nan_anywhere_in_a_window_is_its_maximum(device, layout):
    x = np.tile(np.float32([[1, np.inf], [3, 2]]), (40, 8, 1, 1))
    x.reshape(40, 8, 4)[:, range(8), [0, 1, 2, 3] * 2] = [np.nan] * 4 + [-np.nan] * 4
    assert np.isnan(run(device, ts.max_pool2d, x, 2, layout=layout)).all()
    values, indices = run(device, ts.max_pool2d, x, 2, return_indices=True, layout=layout)
    assert np.isnan(values).all()
    assert (indices[..., 0, 0] == [0, 1, 2, 3] * 2).all()


@pytest.mark.parametrize("function", [ts.max_pool2d, ts.avg_pool2d])
def test_a_nan_reaches_only_its_own_windows(device, function):
    x, expected = np.ones((3, 1, 20, 40), np.float32), np.ones((3, 1, 20, 40), np.float32)
    x[1, 0, 0, 0] = x[1, 0, 9, 39] = expected[1, 0, :3, :3] = expected[1, 0, 7:12, 37:] = np.nan
    np.testing.assert_allclose(run(device, function, x, 5, 1, "same")[0], expected, 1e-6)


def test_padding_is_never_the_maximum(device):
    x = np.full((9, 1, 4, 4), -np.inf, np.float32)
    values, indices = run(device, ts.max_pool2d, x, 3, 2, 1, return_indices=True)
    assert (values == -np.inf).all()
    assert (indices == [[0, 1], [4, 5]]).all()
    x = np.tile(np.arange(-16, 0, dtype=np.int8).reshape(4, 4), (9, 1, 1, 1))
    for data in (x, x.astype(np.float32)):
        assert (run(device, ts.max_pool2d, data, 3, 2, 1)[0] == [[-11, -9], [-3, -1]]).all()


def test_ceil_mode_drops_a_window_that_starts_in_the_padding(device):
    x = np.float32([[[[1, 2], [3, 4]]]])
    for counted, expected in [(False, 2.5), (True, 10 / 9)]:
        (found,) = run(device, ts.avg_pool2d, x, 3, 3, 1, ceil_mode=True, count_include_pad=counted)
        assert found.shape == (1, 1, 1, 1)
        assert found.item() == pytest.approx(expected)


def test_same_and_uneven_padding(device):
    x = np.arange(1, 7, dtype=np.float32).reshape(1, 1, 1, 6)
    assert run(device, ts.max_pool2d, x, 1, 3, "same")[0].ravel().tolist() == [1, 4]
    assert run(device, ts.max_pool2d, x, (1, 3), 2, "same")[0].ravel().tolist() == [3, 5, 6]
    assert run(device, ts.max_pool2d, x, (1, 3), 2, [0, (2, 0)])[0].ravel().tolist() == [1, 3, 5]


def test_views_and_missing_or_empty_batches(device):
    x = np.random.default_rng(0).normal(size=(2, 4, 9, 16)).astype(np.float32)
    array = ts.asarray(x, device=device)
    (expected,) = run(device, ts.max_pool2d, x, 3, 2, 1)
    shifted = ts.asarray(np.append(np.float32(0), x), device=device)[1:].restrided(x.shape)
    np.testing.assert_array_equal(ts.max_pool2d(shifted, 3, 2, 1), expected)
    np.testing.assert_array_equal(ts.max_pool2d(array[1], 3, 2, 1), expected[1])
    np.testing.assert_array_equal(ts.max_pool2d(array[::-1, 1::2], 3, 2, 1), expected[::-1, 1::2])
    repeated = array.restrided(x.shape, (0, *array.strides[1:]))
    np.testing.assert_array_equal(ts.max_pool2d(repeated, 3, 2, 1), expected[[0, 0]])
    assert [part.shape for part in ts.max_pool2d(array[:0], 2, return_indices=True)] == [(0, 4, 4, 8)] * 2
    assert ts.avg_pool2d(array[:, :0], 2).shape == (2, 0, 4, 8)


def test_half_precision_is_summed_in_float32(device):
    x = np.full((1, 1, 40, 40), 60000, np.float16)
    assert (run(device, ts.avg_pool2d, x, 20, 10)[0] == 60000).all()
    assert run(device, ts.global_avg_pool, x, keepdims=True)[0].tolist() == [[[[60000]]]]


def test_an_infinity_stays_infinite_in_an_average(device):
    x = np.float32([[[[1, np.inf, 1, -np.inf, 1, 1, 1, 1]]]])
    (found,) = run(device, ts.avg_pool2d, x, (1, 3), 1)
    np.testing.assert_allclose(found.ravel(), [np.inf, np.nan, -np.inf, -np.inf, 1, 1], 1e-6)


def test_global_average_in_either_layout(device):
    x = np.random.default_rng(0).normal(size=(2, 5, 7, 9)).astype(np.float32)
    for options, axes in [
        ({}, (2, 3)),
        ({"layout": "channels_last"}, (1, 2)),
        ({"dimensions": 3}, (1, 2, 3)),
    ]:
        found = ts.global_avg_pool(ts.asarray(x, device=device), **options)
        np.testing.assert_allclose(found, x.mean(axes, np.float64), atol=1e-6)


def test_a_batch_too_large_to_bind_is_pooled_in_parts(minimal_webgpu, monkeypatch):
    monkeypatch.setattr(minimal_webgpu, "binding_limit", 5000)
    check(minimal_webgpu, Case("max", (3, 5, 17, 19), (2, 2), (2, 2), (0, 0), {"return_indices": True}))


def test_planes_past_two_billion_elements_keep_their_values(cupy):
    if cupy.cuda.Device().mem_info[0] < 7 << 30:
        pytest.skip("needs 7 GiB on the GPU")
    numbers = (cupy.arange(2049) % 251).astype(np.float16)[:, None, None]
    x = cupy.broadcast_to(numbers, (2049, 1024, 1024)).copy()
    for function in (ts.max_pool2d, ts.avg_pool2d):
        assert (function(x, 3, 2, 1) == numbers).all()


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: ts.max_pool2d(x, 6), ValueError, r"max_pool2d: .* \(6, 6\) .* no output .* \(4, 5\)"),
        (lambda x: ts.avg_pool2d(x, 0), ValueError, "avg_pool2d: kernel_size must be at least 1, not 0"),
        (lambda x: ts.max_pool2d(x, 2, (1, 0)), ValueError, r"stride must be at least 1, not \(1, 0\)"),
        (lambda x: ts.max_pool2d(x, 2, 1, 2), ValueError, "no element of an input"),
        (lambda x: ts.max_pool2d(x, 2, 1, 3, dilation=6), ValueError, "no element of an input"),
        (lambda x: ts.max_pool3d(x, 2), ValueError, r"max_pool3d: x must have shape .* not \(3, 4, 5\)"),
        (lambda x: ts.avg_pool2d(x.astype(int), 2), TypeError, "x must hold floats, not int64"),
        (lambda x: ts.max_pool2d(x > 0, 2), TypeError, "floats or integers, not bool"),
        (lambda x: ts.global_avg_pool(x.astype(int)), TypeError, "global_avg_pool: x must hold floats"),
        (lambda x: ts.global_avg_pool(x[:, :0]), ValueError, r"\(3, 0, 5\) has no pixels"),
    ],
)
def test_bad_arguments_are_named(call, error, words):
    with pytest.raises(error, match=words):
        call(np.zeros((3, 4, 5), np.float32))


def test_kernels_compile_as_cuda():
    pytest.importorskip("cupy")
    device = CompileForCuda(80)
    x = ts.asarray(np.zeros((2, 8, 140, 16), np.float16), device=device)
    ts.avg_pool2d(x, (130, 3), 2, "same")
    pooled, _ = ts.max_pool3d(x, 2, return_indices=True, layout="channels_last")
    pool_gradient("max_pool3d", pooled, x, check_window("max_pool3d", 3, 2, 2), "max", "channels_last")
    assert {"pool_tiles_kernel", "pool_long_windows_kernel", "gather_pool_gradient_kernel"} <= {
        cubin.name for cubin in device.built
    }
