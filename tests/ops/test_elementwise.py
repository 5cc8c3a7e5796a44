import itertools
import math
import operator

import numpy as np
import pytest

import tensight as ts
from support.arrays import check, dtypes_of, laid_out, need, random_shape, values
from support.dtypes import bf16
from tensight.algorithms.map import schedule

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIAL = [0, -0.0, 1, -1, 2, -2, 3, 0.5, -0.5, 2.5, np.inf, -np.inf, np.nan, 1e-30, 1e30, 80.5]
EXACT = [
    "add",
    "subtract",
    "multiply",
    "maximum",
    "minimum",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "logical_not",
    "negative",
    "positive",
    "absolute",
    "sign",
    "square",
    "isnan",
    "isinf",
    "isfinite",
    "floor",
    "ceil",
    "trunc",
    "remainder",
]
INEXACT = [
    "divide",
    "reciprocal",
    "sqrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "arcsin",
    "arccos",
    "arctan",
    "arctan2",
    "sinh",
    "cosh",
    "tanh",
    "hypot",
    "rint",
    "copysign",
]
OF_INTEGERS = [
    "floor_divide",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "invert",
    "left_shift",
    "right_shift",
]


def compare(device, name, a, b, ulps=0):
    args = (a, b)[: getattr(np, name).nin]
    found = getattr(ts, name)(*(ts.asarray(x, device=device) for x in args))
    expected = getattr(np, name)(*args)
    if ulps and a.dtype == np.float32:
        expected = getattr(np, name)(*(x.astype(float) for x in args)).astype(expected.dtype)
    check(found, expected, ulps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_functions_of_floats_on_special_and_wide_ranging_values(device, dtype):
    need(device, dtype)
    rng = np.random.default_rng(0)
    wide = rng.normal(size=400) * 10 ** rng.uniform(-18, 18 if dtype == "float32" else 150, 400)
    a = np.r_[
        np.repeat(SPECIAL, len(SPECIAL)), rng.normal(size=800) * np.repeat([0.5, 20], 400), wide
    ].astype(dtype)
    b = np.r_[np.tile(SPECIAL, len(SPECIAL)), rng.normal(size=1200) * 3].astype(dtype)
    for name in EXACT + INEXACT:
        compare(device, name, a, b, 4 * (name in INEXACT))
    compare(device, "power", a[abs(b) != 80.5], b[abs(b) != 80.5], 6)
    compare(device, "power", a[b == 80.5], b[b == 80.5], 30)  # the error grows with the exponent
    compare(device, "floor_divide", a, b, 2)


@pytest.mark.sweep("cpu", "webgpu", keep=lambda device, dtype: (device, dtype) == ("cpu", "float16"))
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_functions_of_halves_are_those_of_float32_rounded(device, dtype):
    a, b = (ts.asarray(x, dtype, device) for x in np.random.default_rng(0).normal(size=(2, 100)))
    for name in EXACT + INEXACT:
        args = (a, b)[: getattr(np, name).nin]
        found, expected = getattr(ts, name)(*args), getattr(np, name)(*(np.asarray(x, "f4") for x in args))
        np.testing.assert_allclose(np.asarray(found, "f4"), expected, rtol=2**-8, atol=1e-7, err_msg=name)


@pytest.mark.sweep(
    "cpu", "webgpu", keep=lambda device, dtype: dtype == "int32" or (device, dtype) == ("cpu", "int8")
)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "int64"])
def test_functions_of_integers_wrap_and_divide_as_numpy_s_do(device, dtype):
    need(device, dtype)
    limits = np.iinfo(dtype)
    edges = np.array([0, 1, -1, 2, -7, 7, 9, 31, 33, 100, limits.min, limits.max]).astype(dtype)
    a, b = np.repeat(edges, len(edges)), np.tile(edges, len(edges))
    for name in EXACT + OF_INTEGERS:
        compare(device, name, a, b)
    compare(device, "power", a, b & 15)


def test_functions_of_bools(device):
    a, b = np.array([[0, 0, 1, 1], [0, 1, 0, 1]], bool)
    for name in [
        "add",
        "multiply",
        "maximum",
        "minimum",
        "less",
        "bitwise_xor",
        "invert",
        "logical_or",
        "absolute",
    ]:
        compare(device, name, a, b)
    with pytest.raises(TypeError, match="subtract: not defined for bool and bool"):
        compare(device, "subtract", a, b)


def test_exact_quotients_and_powers_are_exact(device):
    n = np.arange(1, 200, dtype=np.float32)
    check(ts.asarray(n[:, None] * n, device=device) / ts.asarray(n, device=device), n[:, None] + 0 * n)
    check(ts.asarray(n, device=device) ** 3, n * n * n)


def test_broadcasting_and_layouts(every_path):
    rng = np.random.default_rng(1)
    for _ in range(14 if every_path.software else 40):
        shape, dtype = random_shape(rng, 30_000), rng.choice(["f4", "f4", "u1", "f2"])
        other = tuple(1 if rng.random() < 0.3 else size for size in shape)[rng.integers(len(shape)) :]
        a, b = values(rng, shape, dtype), values(rng, other, dtype)
        check(laid_out(rng, a, every_path) - laid_out(rng, b, every_path), a - b)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((160, 288), (1, 0)),
        ((67, 131), (1, 0)),
        ((2, 16, 48, 3), (0, 3, 1, 2)),
        ((3, 37, 41), (1, 2, 0)),
        ((4, 24, 3, 5, 48), (4, 2, 0, 3, 1)),
    ],
)
def test_permuted_copies(every_path, shape, order, dtype):
    need(every_path, dtype)
    host = values(np.random.default_rng(2), shape, dtype)
    check(ts.ascontiguousarray(ts.asarray(host, device=every_path).transpose(order)), host.transpose(order))


def test_a_result_keeps_the_order_that_its_operands_agree_on(device):
    host = values(np.random.default_rng(8), (3, 1, 4, 5), "f4")
    x, transposed = ts.asarray(host, device=device).transpose(2, 1, 3, 0), host.transpose(2, 1, 3, 0)
    for _ in range(3):  # a repeated call goes through the plan cache
        for found, expected in [
            (-x, -transposed),
            (x * x[0], transposed * transposed[0]),
            (x.astype("i4"), transposed.astype("i4")),
        ]:
            check(found, expected)
            assert found.transpose(3, 1, 0, 2).is_contiguous
        assert ts.negative(transposed).transpose(3, 1, 0, 2).flags.c_contiguous
    assert (x + x.copy()).is_contiguous


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_the_schedules_of_large_arrays(every_path, dtype, monkeypatch):
    monkeypatch.setattr(schedule, "_MIN_FOR_EDGE_LAUNCH", {"cuda": 0, "webgpu": 0})
    monkeypatch.setattr(schedule, "_MIN_STREAMED_BYTES", 0)
    host = values(np.random.default_rng(9), (176, 243), dtype)
    x = ts.asarray(host, device=every_path)
    for view in (lambda a: a.reshape(-1)[3:], lambda a: a[:, 1:241], lambda a: a.T, lambda a: a[1:].T):
        check(view(x).copy(), view(host))


def test_a_long_array_gets_the_bits_that_a_short_one_does(device):
    x = ts.asarray(values(np.random.default_rng(10), 4001, "f4"), device=device)
    for function in (ts.exp, ts.sinh, ts.gelu):
        check(function(x)[-99:], np.asarray(function(x[-99:])))


def test_every_pair_of_dtypes_promotes_as_in_numpy(every_path):
    if every_path.kind == "cpu" and every_path.target.lanes < 16 and not every_path.target.pair_dot:
        pytest.skip("promotion does not depend on the vector width")
    rng, known = np.random.default_rng(3), [dtype for dtype in dtypes_of(every_path) if dtype != bf16]
    for first, second in itertools.combinations(known, 2):
        if not every_path.supports(np.result_type(first, second)) and {first.kind, second.kind} == {"i", "u"}:
            continue  # uint32 with a signed type, which raises
        a, b = values(rng, 50, first), values(rng, 50, second)
        check(ts.asarray(a, device=every_path) * ts.asarray(b, device=every_path), a * b, 1)


def test_bfloat16_follows_float16_s_rules(device):
    host = values(np.random.default_rng(4), 4099, bf16)
    x = ts.asarray(host, device=device)
    check(x * x, host * host)
    check(
        ts.asarray(host.astype("f4") * 1.003, device=device).astype(bf16),
        (host.astype("f4") * 1.003).astype(bf16),
    )
    others = [2.5, x.astype("i1"), x.astype("f2"), x.astype("i2")]
    assert [(x + other).dtype for other in others] == [bf16, bf16, np.float32, np.float32]


@pytest.mark.parametrize("dtype", ["u1", "i4", "f2", "f4", "f8"])
def test_python_s_numbers_adapt_and_numpy_s_do_not(device, dtype):
    need(device, "f8")
    host = values(np.random.default_rng(5), 30, dtype)
    x = ts.asarray(host, device=device)
    for number in (3, 3.0, True, 0.1, 0.0, -0.0, np.float32(0.1), np.int64(2**40)):
        check(x * number, host * number)
        check(number - x, number - host)
    assert np.signbit(np.asarray(ts.ones(1, "f4", device=device) * -0.0))
    check(x < 300, host < 300)
    check(x >= -(2**40), host >= -(2**40))


def test_a_python_integer_that_does_not_fit_is_refused():
    with pytest.raises(OverflowError, match="300"):
        ts.add(np.uint8([1]), 300)
    with pytest.raises(ValueError, match="negative integer power"):
        ts.power(np.int32([2]), -1)


def test_operators_in_place_and_not(device):
    host, other = np.int32([5, -7, 12]), np.int32([2, 3, 1])
    for name in [
        "add",
        "sub",
        "mul",
        "floordiv",
        "mod",
        "pow",
        "and_",
        "or_",
        "xor",
        "lshift",
        "rshift",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
    ]:
        x, y, function = (
            ts.asarray(host.copy(), device=device),
            ts.asarray(other, device=device),
            getattr(operator, name),
        )
        check(function(x, y), function(host, other))
        check(function(9, y), function(9, other))
        if in_place := getattr(operator, "i" + name.rstrip("_"), None):
            in_place(x[:], y)
            check(x, function(host, other))
    with pytest.raises(TypeError, match="in place"):
        x /= 2


@pytest.mark.parametrize("dtype", ["u1", "f4"])
def test_an_update_in_place_reaches_each_element_once(every_path, dtype):
    for height, width in (1, 9999), (3, 5003), (200, 64), (200, 77), (700, 5):
        host = (np.arange(height * (width + 3)) % 99).astype(dtype).reshape(height, -1)
        x = ts.asarray(host.copy(), device=every_path)
        for array in x, host:
            view = array[:, 1:-2]
            view += 7
        check(x, host)


def test_where_clip_and_astype(device):
    host = np.float32([-3.7, 0, 2.5, 100.9, np.nan])
    x = ts.asarray(host, device=device)
    check(ts.where(x > 0, x, -1), np.where(host > 0, host, -1))
    check(ts.clip(x, -1, 3), np.clip(host, -1, 3))
    check(x.clip(max=x * 0.5), np.minimum(host, host * 0.5))
    check(x[:4].astype("i1").clip(-1000, 2), np.int8([-3, 0, 2, 2]))
    check(x.astype(bool), host.astype(bool))


def test_adding_one_to_more_zeros_than_a_grid_axis_holds(device):
    assert np.all(np.asarray(ts.zeros(65535 * 256 + 1, "f4", device=device) + 1) == 1)


def test_a_reversed_view_and_an_odd_column_slice(device):
    host = values(np.random.default_rng(6), (300, 64), "f2")
    x = ts.asarray(host, device=device)
    for view in (np.s_[::-1, ::-1], np.s_[:, 3:40]):
        check(x[view] * x[view], host[view] * host[view])
        check(ts.max(x[view], 1), host[view].max(1))


def test_empty_and_zero_dimensional_arrays(device):
    check(ts.zeros((0, 3), "f4", device=device) + ts.ones(3, "f4", device=device), np.zeros((0, 3), "f4"))
    check(ts.exp(ts.zeros((), "f4", device=device)), np.float32(1))


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(ValueError, match=r"add: shapes \(2, 3\) and \(4,\)"):
        ts.add(np.ones((2, 3)), np.ones(4))


def test_a_fused_function_is_one_kernel_with_numpy_s_meaning(device):
    def function(a, b, gain=1.0):
        level = np.where(a > 100, a + a, b.astype("u1"))  # wraps, as it would unfused
        return np.sqrt(abs(b)) * gain + level, level < 50

    rng = np.random.default_rng(7)
    a, b = values(rng, (70, 90), "u1"), abs(values(rng, 90, "f4"))
    arrays, compiled = (
        [ts.asarray(x, device=device) for x in (a, b)],
        ts.asarray(0, device=device).device._compiled,
    )
    before = len(compiled)
    for found, expected in zip(ts.fuse(function)(*arrays, gain=0.5), function(a, b, 0.5), strict=True):
        check(found, expected, 2)
    assert len(compiled) - before == 1


def test_more_arrays_than_an_adapter_can_bind_are_refused(minimal_webgpu):
    with pytest.raises(ValueError, match="can use 8 arrays"):
        ts.fuse(lambda *xs: sum(xs))(*[ts.ones(3, "f4", device=minimal_webgpu)] * 8)


def test_fused_functions_nest_and_may_hold_arrays(device):
    offsets = np.float32([1, 2, 3])
    inner = ts.fuse(lambda x: x + offsets)
    check(ts.fuse(lambda x: inner(x) * inner(-x))(ts.ones(3, "f4", device=device)), offsets**2 - 1)


@pytest.mark.parametrize(
    ("function", "message"), [(lambda x: x if x > 0 else -x, "ts.where"), (ts.sum, "elementwise")]
)
def test_fuse_refuses_what_is_not_elementwise(function, message):
    with pytest.raises(TypeError, match=message):
        ts.fuse(function)(np.ones(3))


@pytest.mark.parametrize("dtype", [np.float16, bf16])
def test_gelu_of_every_half_precision_number_is_nearly_the_nearest(every_path, dtype):
    x = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    x = x[np.isfinite(x.astype("f4"))]
    exact = np.array([value * math.erfc(-value / math.sqrt(2)) / 2 for value in x.astype(float)])
    found = np.asarray(ts.gelu(ts.asarray(x, device=every_path))).astype(float)
    half_unit, least = (2.0**-11, 2.0**-24) if dtype == np.float16 else (2.0**-8, 1e-36)
    np.testing.assert_allclose(found, exact, rtol=half_unit + 1e-4, atol=least)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_corners_of_many_poses(dtype):
    poses = np.random.default_rng(0).standard_normal((1001, 4, 4)).astype(dtype)
    expected, x = poses.copy(), ts.asarray(poses)
    np.testing.assert_array_equal(x[:, :3, :3] * x[:, 3:, :3], poses[:, :3, :3] * poses[:, 3:, :3])
    x[:, :3, :3] += 1
    expected[:, :3, :3] += 1
    np.testing.assert_array_equal(x, expected)
