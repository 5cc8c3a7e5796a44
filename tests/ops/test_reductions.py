import numpy as np
import pytest

import tensight as ts
from support.arrays import check, dtypes_of, laid_out, need, random_shape, values
from support.dtypes import bf16
from tensight.kernel import is_float

KINDS = ["sum", "mean", "max", "min", "argmax", "argmin", "any", "all", "cumsum"]


def compare(kind, array, host, **options):
    found = getattr(ts, kind)(array, **options)
    exact = getattr(np, kind)(host.astype(float) if is_float(host.dtype) else host, **options)
    dtype = host.dtype if is_float(host.dtype) and exact.dtype == float else exact.dtype
    dtype = np.dtype(np.int64) if dtype == np.uint64 != host.dtype else dtype
    if kind not in ("sum", "mean", "cumsum") or not is_float(dtype):
        return check(found, exact.astype(dtype))
    assert found.shape == exact.shape
    assert found.dtype == (dtype if array.device.supports(dtype) else np.float32)
    size = getattr(np, kind)(abs(host.astype(float)), **options)
    rounding = {np.dtype("f2"): 2**-10, bf16: 2**-7}.get(found.dtype, 0) * abs(exact)
    error = abs(np.asarray(found).astype(float) - exact)
    assert (
        error <= (1e-14 if found.dtype == float else 1e-6) * size + rounding + 1e-7 * (dtype == "f2")
    ).all()
    return None


@pytest.mark.sweep(
    "webgpu",
    "cpu-",
    keep=lambda every_path, kind: every_path == "webgpu-minimal" and kind in ("sum", "argmax", "cumsum"),
)
@pytest.mark.parametrize("kind", KINDS)
def test_agrees_with_numpy_on_any_shape_layout_and_dtype(every_path, kind):
    rng = np.random.default_rng(KINDS.index(kind))
    dtypes = [
        d
        for d in dtypes_of(every_path)
        if every_path.supports(np.dtype("i8")) or d.kind not in "iu" or d.itemsize == 1
    ]
    for case in range(7 if every_path.software else 16):
        host = values(
            rng, random_shape(rng, 100_000), "f4" if case % 2 else dtypes[rng.integers(len(dtypes))]
        )
        if kind in ("any", "all"):
            host = ((rng.random(host.shape) < 0.01) ^ (kind == "all")).astype(host.dtype)
        axes = rng.permutation(host.ndim)[: rng.integers(1, host.ndim + 1)].tolist()
        axis = None if case % 5 == 0 else axes[0] - host.ndim if kind[:3] in ("arg", "cum") else tuple(axes)
        options = {"axis": axis} if kind == "cumsum" else {"axis": axis, "keepdims": bool(case % 3)}
        compare(kind, laid_out(rng, host, every_path), host, **options)


@pytest.mark.sweep("webgpu", keep=lambda shape: shape[0] in (3, 50_001))
@pytest.mark.parametrize("kind", ["sum", "argmin", "cumsum"])
@pytest.mark.parametrize("shape", [(3, 200_004), (50_001, 8), (700, 900), (999, 13)])
def test_long_axes_are_split_and_joined(device, kind, shape):
    host = np.random.default_rng(0).random(shape, np.float32).round(3)
    for axis in (0, 1, None):
        compare(kind, ts.asarray(host, device=device), host, axis=axis)


@pytest.mark.parametrize(("shape", "dtype"), [((3, 70_001), "f4"), ((9001, 5), "i4")])
def test_long_running_products(device, shape, dtype):
    host = np.random.default_rng(0).choice([-1, 1, 1], shape).astype(dtype)
    host[1, ::1700], host[-1, -2] = 2, 0
    for axis in (0, 1):
        found = ts.cumprod(ts.asarray(host, device=device), axis, dtype)
        np.testing.assert_array_equal(found, host.cumprod(axis, dtype), strict=True)


def test_a_product_overflows_only_if_its_result_does(device):
    counting, swinging = np.arange(70_000, dtype="f4"), np.tile(np.float32([2**100, 2**-100]), 35_000)
    rows = np.stack([counting, np.where(counting, np.float32(0.1), np.inf), swinging, -counting])
    x = ts.asarray(rows, device=device)
    np.testing.assert_array_equal(ts.cumprod(x, 1), rows.cumprod(1), strict=True)
    assert ts.prod(x, 1).tolist() == [0, np.inf, 1, 0]
    assert ts.prod(x[0, 1:]).item() == np.inf


@pytest.mark.parametrize("length", [20, 64, 3000])
def test_a_running_product_comes_back_from_beyond_the_range(device, length):
    """From subnormal factors too, where the device has them."""
    small, powers = -140 if device == "cpu" else -120, np.zeros((2, length))
    powers[0, :20] = [small] * 8 + [127] * 8 + [-8 * small - 8 * 127 - 3, 1, 1, 1]
    powers[1, :20] = powers[0, 19::-1]
    factors = np.float32(2.0**powers) * np.float32([[1], [-1]])
    found = np.asarray(ts.cumprod(ts.asarray(factors, device=device), 1))
    np.testing.assert_array_equal(found[:, 19:], np.sign(factors).cumprod(1)[:, 19:])
    assert (found[0, 1:14] == 0).all()
    assert np.isinf(found[1, 5:17]).all()


def test_more_ones_than_float32_can_count_one_by_one(device):
    ones = ts.broadcast_to(ts.ones((), "f4", device=device), (2**24 + 1000, 2))
    assert ts.sum(ones, axis=0).tolist() == [16778216] * 2


def test_more_ones_than_a_software_adapter_can_loop_over(device):
    assert ts.ones(70_000, "f4", device=device).sum().item() == 70_000


def test_half_precision_sums_accumulate_in_float32(device):
    assert ts.ones(4096, bf16, device=device).sum().item() == 4096
    assert ts.full(100_000, 60_000, "f2", device=device).mean().item() == 60_000


def test_nan_infinity_and_ties(device):
    host = np.full((4, 300), -np.inf, np.float32)
    host[1, [170, 250]], host[2], host[3, 5:] = np.nan, np.resize([-0.0, 0.0], 300), np.inf
    for kind in ("max", "min", "argmax", "argmin", "any", "all"):
        for axis in (0, 1):
            compare(kind, ts.asarray(host, device=device), host, axis=axis)


def test_nothing_to_reduce(device):
    empty = ts.zeros((0, 3), "f4", device=device)
    assert (empty.sum(0).tolist(), empty.any().item(), empty.all().item()) == ([0, 0, 0], False, True)
    assert (empty.max(1).shape, empty.cumsum(0).shape) == ((0,), (0, 3))
    assert np.isnan(empty.mean().item())
    with pytest.raises(ValueError, match=r"max: axis 0 of shape \(0, 3\)"):
        empty.max(0)
    with pytest.raises(np.exceptions.AxisError, match="sum"):
        empty.sum(2)
    assert ts.full((), 3.0, "f4", device=device).argmax().item() == 0


def test_an_array_larger_than_a_binding(minimal_webgpu):
    host = np.zeros((34 << 10, 1 << 10), np.float32)
    host[[5, 30_000], [7, 9]] = 1, 2
    array = ts.asarray(host, device=minimal_webgpu)
    assert (array.sum().item(), array.argmax().item()) == (3, 30_000 * 1024 + 9)
    check(array.max(1), host.max(1))


def test_a_sum_that_could_overflow_without_int64_is_refused(minimal_webgpu):
    ones = ts.ones(9, "i4", device=minimal_webgpu)
    with pytest.raises(TypeError, match="has no int64"):
        ones.sum()
    assert ones.sum(dtype="i4").item() == 9


def compare_top_k(array, host, k, axis, largest):
    ranks = np.nan_to_num(host.astype(float), nan=np.inf, posinf=1e300)
    order = np.argsort(-ranks if largest else ranks, axis, kind="stable").take(range(k), axis)
    found, expected = ts.top_k(array, k, axis, largest=largest), np.take_along_axis(host, order, axis)
    check(found.indices, order)
    check(found.values, expected)
    zeros = expected == 0
    assert np.asarray(found.values)[zeros].tobytes() == expected[zeros].tobytes()


@pytest.mark.sweep("webgpu", keep=lambda dtype: dtype == "f4")
@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((30_000,), 5, "f2"),
        ((9000,), 5000, "f4"),
        ((40_001,), 600, "f2"),
        ((700, 3), 100, "f8"),
        ((90, 40), 40, bf16),
        ((5, 50), 2, "f4"),
    ],
)
def test_top_k_of_long_axes_with_ties_and_special_values(device, shape, k, dtype):
    need(device, dtype)
    rng = np.random.default_rng(0)
    host = rng.normal(0, 9, shape).round()
    host.flat[rng.integers(host.size, size=6)] = [np.nan, np.inf, -np.inf] * 2
    host = host.astype(dtype)
    compare_top_k(ts.asarray(host, device=device), host, k, 0, largest=k != 100)


@pytest.mark.sweep("webgpu", "cpu-", keep=lambda dtype: dtype == "i4")
@pytest.mark.parametrize("dtype", ["i4", "i8", "u1"])
def test_top_k_thresholds_integers_at_the_ends_of_their_range(every_path, dtype):
    need(every_path, dtype)
    limits = np.iinfo(dtype)
    host = np.full((3, 601), limits.min, dtype)
    host[1, ::3], host[2, ::50] = limits.max, limits.max
    for largest in True, False:
        compare_top_k(ts.asarray(host, device=every_path), host, 70, 1, largest)


@pytest.mark.sweep("cpu", "webgpu", keep=lambda every_path, largest: every_path == "cpu" and largest)
@pytest.mark.parametrize("largest", [True, False])
def test_top_k_is_sorted_and_stable(every_path, largest):
    rng = np.random.default_rng(1)
    for case in range(8):
        host = values(rng, random_shape(rng), ["f4", "i1"][case % 2])
        if case == 2:
            host[rng.random(host.shape) < 0.1] = np.nan
        axis = int(rng.integers(-host.ndim, host.ndim))
        k = [host.shape[axis], 1, int(rng.integers(host.shape[axis] + 1))][min(case, 2)]
        compare_top_k(laid_out(rng, host, every_path), host, k, axis, largest)
    with pytest.raises(ValueError, match="k=4 is out of range"):
        ts.top_k([1, 2, 3], 4)
