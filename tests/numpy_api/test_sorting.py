"""Each method of sorting and selecting, at the lengths that choose it; and what NumPy cannot be the reference for."""

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from support.planning import KINDS, survey
from tensight.array import empty

# Ranks; NumPy or a network; NumPy or several tiles of a radix sort.
SHORT, MIDDLE, LONG = (150, 9), (3400, 200), (2, 13001)


def awkward(shape, dtype):
    """Values of the whole range with many ties. Some floats differ only in their last bits."""
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind == "f":
        x, close = rng.standard_normal(shape).astype(dtype), 1 + np.finfo(dtype).eps * np.arange(3)
        ties = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, *close], dtype)
    else:
        ties = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1], dtype)
        x = rng.integers(ties[0], ties[1], shape, dtype)
    return np.where(rng.random(shape) < 0.3, rng.choice(ties, shape), x)


def check_sorts(device, x, axis=-1, descending=False):
    order = np.argsort(np.flip(x, axis) if descending else x, axis, stable=True)
    order = x.shape[axis] - 1 - np.flip(order, axis) if descending else order
    given, expected = ts.asarray(x, device=device), np.take_along_axis(x, order, axis)
    np.testing.assert_array_equal(ts.argsort(given, axis, descending=descending), order)
    found = np.asarray(ts.sort(given, axis, descending=descending))
    np.testing.assert_array_equal(found, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("shape", [SHORT, (1, 1000), LONG], ids=str)
def test_sorts_are_stable_with_nan_last(device, shape):
    check_sorts(device, awkward(shape, "f4"))


def test_descending_sorts_of_columns_are_stable_with_nan_first(device):
    check_sorts(device, awkward(LONG[::-1], "f4"), 0, descending=True)


@pytest.mark.exhaustive
def test_many_rows_of_middling_length(device):
    check_sorts(device, awkward(MIDDLE if str(device).startswith("cuda") else (700, 200), "f4"))


@pytest.mark.sweep(keep=lambda dtype: dtype == "u1")
@pytest.mark.sweep("webgpu", keep=lambda dtype: False)
@pytest.mark.parametrize("dtype", ["u1", "f2", "u4", "i8", "f8"])
def test_long_rows_of_each_dtype(device, dtype):
    if not ts.asarray([0.0], dtype="float32", device=device).device.supports(np.dtype(dtype)):
        pytest.skip(f"{device} has no {dtype}")
    check_sorts(device, awkward(LONG, dtype))


@pytest.mark.exhaustive
def test_radix_sort_fits_any_webgpu_adapter(minimal_webgpu):
    check_sorts(minimal_webgpu, awkward(LONG, "f4"))


@pytest.mark.sweep("webgpu", keep=lambda shape: shape == (5, 700))
@pytest.mark.parametrize("shape", [(5, 700), (2, 40000)], ids=str)
def test_quantiles_of_long_rows(device, shape):
    x = np.random.default_rng(0).integers(0, shape[1], shape).astype(np.float32)
    x[1, ::3] = np.nan
    found = ts.nanquantile(ts.asarray(x, device=device), [0, 0.37, 1], axis=1)
    np.testing.assert_allclose(found, np.nanquantile(x, [0, 0.37, 1], axis=1), 1e-6)


@pytest.mark.sweep("webgpu")
def test_sorting_and_quantiles_compile(device):
    def robust(x, q):
        return ts.sort(x) - ts.median(x, 1, keepdims=True), ts.quantile(x, q), ts.digitize(x, ts.sort(q))

    x, q = np.random.default_rng(0).random(SHORT, np.float32), np.float32([0.9, 0.2])
    expected = np.sort(x) - np.median(x, 1, keepdims=True), np.quantile(x, q), np.digitize(x, np.sort(q))
    found = ts.compile(robust)(*(ts.asarray(each, device=device) for each in (x, q)))
    for pair in zip(found, expected, strict=True):
        np.testing.assert_allclose(*pair, 1e-5)


@pytest.mark.parametrize(
    ("name", "args", "options"),
    [
        ("sort", ([1],), {"kind": "bubble"}),
        ("sort", ([1], 1), {}),
        ("partition", ([1, 2], 2), {}),
        ("lexsort", (([1], [1, 2]),), {}),
        ("searchsorted", ([[1]], 1), {}),
        ("searchsorted", ([1], 1, "middle"), {}),
        ("searchsorted", ([1, 2], 1), {"sorter": [0]}),
        ("digitize", ([1], [1, 3, 2]), {}),
        ("quantile", ([1], 50), {}),
        ("percentile", ([1], 50), {"method": "hazen"}),
    ],
)
def test_errors_name_the_function(name, args, options):
    with pytest.raises(ValueError, match=f"^{name}: "):
        getattr(ts, name)(*args, **options)


@pytest.mark.parametrize("kind", KINDS)
def test_new_sizes_need_few_traces(kind):
    def call(device, n, m):
        x = empty((n,), np.dtype("f4"), device)
        return ts.argsort(x), ts.argpartition(x, m // 4), ts.median(x)

    found = survey(kind, call, np.random.default_rng(0).integers(1500, 2800, (40, 2)).tolist())
    assert found.traces <= 12
    assert not any("sorting" in place or "quantiles" in place for place in found.pins)


@pytest.mark.exhaustive
def test_kernels_compile_for_cuda():
    pytest.importorskip("cupy")
    device = CompileForCuda(80)
    for function, shape in (ts.argsort, SHORT), (ts.argsort, LONG), (ts.median, (5, 700)):
        function(empty(shape, np.dtype("f4"), device), 1)
    assert {"gpu_rank_sort_kernel", "radix_scatter_kernel", "select_rank_kernel"} <= {
        cubin.name for cubin in device.built
    }
