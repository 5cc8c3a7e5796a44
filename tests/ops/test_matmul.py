from functools import partial

import numpy as np
import pytest

import tensight as ts
from support.arrays import check, laid_out, need, values
from support.devices import build_device
from support.dtypes import bf16
from support.onnx_cases import onnx_cases
from support.products import (
    LAYOUTS,
    ROUNDING,
    SPREADS,
    check_float32_product,
    check_fused_gelu,
    check_whole_range,
    product,
    spread,
)
from support.reference import ACTIVATIONS
from tensight.algorithms.epilogue import Epilogue
from tensight.algorithms.tiles import WorkgroupTiling
from tensight.backends import get_device
from tensight.ops.matmul import lower
from tensight.ops.matmul.kernels import cuda_split, gpu_tiled
from tensight.ops.matmul.problem import MatmulProblem

SHAPES = [
    ((5,), (5,)), ((70_001,), (70_001,)), ((300, 77), (77,)), ((77,), (2, 77, 130)), ((8, 8), (8, 8)),
    ((1001, 4, 4), (1001, 4, 4)), ((333, 3, 5), (333, 5, 2)), ((3001, 3), (3, 3)), ((2, 1, 37, 19), (3, 19, 70)),
    ((131, 200), (200, 267)), ((3, 90, 64), (64, 128)), ((9, 9001), (9001, 11)), ((3, 999), (999, 2)),
    ((150, 1), (1, 90)), ((0, 4), (4, 3)), ((2, 0), (0, 3)),
]  # fmt: skip


def large(device):
    """A size that takes the tensor cores where there are any."""
    return 1024 if get_device(device).tensor_cores else 512 if not get_device(device).software else 160


@pytest.mark.sweep(
    "cpu", "webgpu", keep=lambda device, dtype: dtype == "f4" or (device == "cpu" and dtype in ("f2", "i4"))
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "f2", bf16, "i4", "i1", "?"], ids=lambda d: np.dtype(d).name)
def test_agrees_with_numpy_on_any_shapes_and_strides(device, dtype):
    need(device, dtype)
    rng, dtype = np.random.default_rng(0), np.dtype(dtype)
    for shapes in SHAPES if dtype == "f4" or not get_device(device).software else SHAPES[2::4]:
        a, b = (values(rng, shape, dtype) for shape in shapes)
        found = laid_out(rng, a, device) @ laid_out(rng, b, device)
        assert found.is_contiguous
        if dtype not in ROUNDING:
            check(found, a @ b)
            continue
        a, b = a.astype(float), b.astype(float)
        assert (found.dtype, found.shape) == (dtype, np.shape(a @ b))
        assert (
            abs(np.asarray(found).astype(float) - a @ b)
            <= ROUNDING[dtype] * (abs(a) @ abs(b)) + 1e-7 * (dtype == "f2")
        ).all()


@pytest.mark.sweep("webgpu", "cpu-")
def test_every_path_of_small_and_integer_products(every_path):
    rng = np.random.default_rng(1)
    for shapes in SHAPES[5:11]:
        a, b = (values(rng, shape, "i4") for shape in shapes)
        check(product(every_path, a, b), a @ b)


@pytest.mark.sweep(
    "cpu", "webgpu", keep=lambda every_path, layouts: every_path == "cpu" and "cropped" in layouts
)
@pytest.mark.parametrize(
    ("layouts", "dtype"),
    [
        (("compact", "transposed"), bf16),
        (("transposed", "stepped"), bf16),
        (("stepped", "cropped"), "f4"),
        (("stepped", "transposed"), "f4"),
        (("cropped", "compact"), "f2"),
    ],
    ids=str,
)
def test_strided_operands_are_read_in_place(every_path, layouts, dtype):
    """Gaps hold NaN, and the numbers are whole, so that every order of adding is exact."""
    need(every_path, dtype)
    rng = np.random.default_rng(6)
    for count, m, depth, n in [
        (300, 3, 4, 2),
        (2, 3, 21, 5),
        (9, 19, 5, 21),
        (5, 7, 75, 3),
        (1, 53, 387, 131),
    ]:
        hosts = [rng.integers(-1, 2, (count, *shape)).astype(dtype) for shape in ((m, depth), (depth, n))]
        a, b = (
            LAYOUTS[layout](x, partial(ts.asarray, device=every_path))
            for layout, x in zip(layouts, hosts, strict=True)
        )
        check(a @ b, (hosts[0].astype("f4") @ hosts[1].astype("f4")).astype(dtype))


def test_large_half_precision_products_of_odd_sizes(device):
    rng, n = np.random.default_rng(8), large(device)
    a, b = (rng.integers(-1, 2, shape).astype("f2") for shape in ((n + 1, n - 3), (n - 3, n + 5)))
    check(product(device, a, b), (a.astype("f4") @ b.astype("f4")).astype("f2"))


def test_the_largest_tiles_of_a_gpu(minimal_webgpu, monkeypatch):
    monkeypatch.setattr(gpu_tiled, "choose_tiling", lambda problem: WorkgroupTiling(16, 16, 8, 8))
    a, b = spread(np.random.default_rng(9), (2, 139, 149), "normal")
    check_float32_product(minimal_webgpu, a, b.T)


def test_large_products_on_narrower_vectors():
    a, b = spread(np.random.default_rng(7), (2, 260, 260), "normal")
    check_float32_product(build_device("cpu-neon"), a[:, ::-1], b.T)


@pytest.mark.parametrize("kind", SPREADS)
def test_thin_float32_products_are_accurate_on_any_spread_of_data(device, kind):
    rng = np.random.default_rng(10)
    for m, depth, n in (700, 75, 57), (13, 5001, 21):
        check_float32_product(device, spread(rng, (m, depth), kind), spread(rng, (depth, n), kind))


def test_thin_float32_products_keep_the_whole_range(device):
    check_whole_range(device)


@pytest.mark.parametrize("kind", SPREADS)
def test_float32_is_accurate_on_any_spread_of_data(device, kind):
    rng, n = np.random.default_rng(2), large(device)
    check_float32_product(device, spread(rng, (n + 3, n - 9), kind), spread(rng, (n + 30, n - 9), kind).T)


def flagged_fraction(a, b, monkeypatch):
    """The fraction of the tiles that the split kernel leaves to its fallback."""
    found = []
    monkeypatch.setattr(cuda_split, "_recompute_flagged", lambda *args: found.append(args[3]))
    cuda_split.multiply(MatmulProblem(*(ts.asarray(x, device="cuda") for x in (a, b.T)), 0, 1), Epilogue())
    return np.asarray(found[0]).mean()


def test_exact_zeros_and_nan_need_no_fallback(cupy, monkeypatch):
    a, b = np.triu(spread(np.random.default_rng(2), (2, 1030, 1030), "normal"))
    check_float32_product("cuda", a, b)
    a[5, 700], b[3, 9] = np.nan, np.nan
    np.testing.assert_allclose(product("cuda", a, b), a.astype(float) @ b, atol=1e-4)
    assert flagged_fraction(a, b, monkeypatch) == 0


def test_a_product_whose_tiles_mostly_fail_is_accurate(cupy):
    points = np.linspace(0, 10, 1100)
    kernel = np.exp(-np.minimum((points[:, None] - points) ** 2, 40)).astype("f4")
    for size in 1100, 1099:  # with and without aligned rows
        square = kernel[:size, :size].copy()
        for a, b in (square, square), (square, square.T), (square.T, square):
            check_float32_product("cuda", a, b)
    a = ts.asarray(kernel[:1000, :1080].reshape(10, 100, 4, 270), device="cuda")[:, :90, :, :260]
    wide = np.asarray(a, float)
    np.testing.assert_allclose(
        ts.einsum("abij,cdij->abcd", a, a), np.tensordot(wide, wide, [(2, 3)] * 2), 1e-5
    )


@pytest.mark.parametrize("kind", SPREADS)
def test_ordinary_data_stays_on_the_tensor_cores(cupy, kind, monkeypatch):
    assert flagged_fraction(*spread(np.random.default_rng(2), (2, 2048, 2048), kind), monkeypatch) < 0.01


def test_the_padding_of_tiles_is_not_flagged(cupy, monkeypatch):
    assert flagged_fraction(*spread(np.random.default_rng(2), (2, 1030, 1030), "normal"), monkeypatch) < 1e-4


def test_a_real_network_s_weights(device, shared_data, monkeypatch):
    layers = pytest.importorskip("safetensors.numpy").load_file(
        shared_data.parent / "models/alike-n.safetensors"
    )
    weights = np.concatenate([w.ravel() for w in layers.values() if w.ndim == 4])
    a, b = np.resize(weights, (2, large(device), large(device)))
    check_float32_product(device, a, b)
    if get_device(device).tensor_cores:
        assert flagged_fraction(a, b, monkeypatch) < 1e-3


def test_long_sums_and_batches_stay_accurate(device):
    rng, n = np.random.default_rng(3), large(device)
    check_float32_product(
        device, spread(rng, (n // 4, 20 * n + 1), "positive"), spread(rng, (20 * n + 1, n // 4), "positive")
    )
    dimmed = spread(rng, (5, n // 2, n // 2), "normal") * np.float32([1, 1e-9, 1e9, 1, 1])[:, None, None]
    check_float32_product(device, dimmed, dimmed[::-1])


@pytest.mark.parametrize("remainder", [1, 70])
def test_a_sum_s_short_remainder_counts(device, remainder):
    rng, side = np.random.default_rng(3), large(device) // 2
    a, b = rng.integers(-1, 2, (2, side, 2560 + remainder)).astype("f4")
    problem = MatmulProblem(*(ts.asarray(x, device=device) for x in (a, b)), 0, 1)
    check(lower._split_k(problem, 256, None), a @ b.T)


def test_the_twelfth_bit_is_kept(device):
    a = np.full((large(device),) * 2, 1 + 2**-12, np.float32)
    np.testing.assert_array_equal(product(device, a, np.eye(len(a), dtype="f4")), a)


@pytest.mark.parametrize("rows", [slice(None), slice(77, 78)])
def test_small_elements_that_meet_large_ones_count(device, rows):
    a, b = np.zeros((2, large(device), large(device)), np.float32)
    a[rows, :2], b[:2, 5:9] = (1e10, 1e-10), [[1e-10], [1e10]]
    b[:2, rows] = [[1e-10], [1e10]]
    np.testing.assert_allclose(product(device, a, b), (a[:, :1] > 0) * (b[0] > 0) * 2, rtol=2e-7)


@pytest.mark.parametrize("scales", [(1e15, 1e15), (1e-15, 1e-15), (1e35, 1e-33)])
def test_any_scale(device, scales):
    a, b = spread(np.random.default_rng(4), (2, large(device), large(device)), "normal")
    check_float32_product(device, a * np.float32(scales[0]), b * np.float32(scales[1]))


def test_infinity_and_nan_reach_only_their_rows(device):
    a = np.ones((large(device),) * 2, np.float32)
    b, expected = a.copy(), a * len(a)
    a[3, 7], a[140, 0], expected[3], expected[140] = np.inf, np.nan, np.inf, np.nan
    np.testing.assert_array_equal(product(device, a, b), expected)


@pytest.mark.sweep(
    "cpu",
    "webgpu",
    keep=lambda device, activation, dtype: dtype == "f4" and (device == "cpu" or activation == "gelu"),
)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "sigmoid", "silu", "tanh"])
def test_bias_activation_and_residual(device, activation, dtype):
    rng, n = np.random.default_rng(5), large(device)
    for shapes in [((2, n // 2 + 1, n - 5), (n - 5, n)), ((2, 1, 9, 6), (3, 6, 7)), ((6,), (6, 7))][
        : 3 if activation == "relu" else 1
    ]:
        a, b = ((rng.normal(size=shape) * shapes[0][-1] ** -0.25).astype(dtype) for shape in shapes)
        exact = a.astype(float) @ b.astype(float)
        bias, residual = (
            rng.normal(size=shape).astype(dtype) for shape in (exact.shape[-1:], exact.shape[-2:])
        )
        found = product(device, a, b, bias=bias, activation=activation, residual=residual)
        tolerance = 1e-5 if dtype == "f4" else 4e-3
        np.testing.assert_allclose(
            found, ACTIVATIONS[activation](exact + bias) + residual, rtol=tolerance, atol=tolerance
        )


@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 1), (1, 1)), ((4, 2), (2, 4)), ((64, 64), (64, 1)), ((1100, 1), (1, 700)), ((200, 200), (200, 200)),
        ((40_000, 4, 4), (40_000, 4, 4)), ((9000, 70), (70,)), ((2, 1, 90, 70), (3, 70, 80)), ((9, 9001), (9001, 11)),
    ],
    ids=str,
)  # fmt: skip
def test_half_precision_sums_are_not_rounded_before_the_residual(every_path, shapes):
    """Each sum is 90,000, which a float16 cannot hold."""
    a, b = np.zeros(shapes[0], "f2"), np.full(shapes[1], 300, "f2")
    a[..., 0] = 300
    found = product(every_path, a, b, residual=np.float16([-60_000]))
    assert found.dtype == np.float16
    assert (found == 30_000).all()


def test_a_fused_gelu_is_accurate_far_into_its_tail(device):
    check_fused_gelu(device)


def test_a_product_larger_than_a_binding(minimal_webgpu):
    a, b = np.ones((600_000, 64), np.float32), np.ones((64, 9), np.float32)
    a[-1] = 2
    found = product(minimal_webgpu, a, b)
    assert (found[:-1] == 64).all()
    assert (found[-1] == 128).all()


def test_onnx_s_cases(device):
    cases = onnx_cases("MatMul")
    assert len(cases) >= 3
    for case in cases:
        np.testing.assert_allclose(
            product(device, *case.inputs), case.outputs[0], rtol=1e-5, atol=1e-6, strict=True
        )


def test_numpy_s_matmul_stays_on_the_device(device):
    x = ts.eye(3, dtype="f4", device=device)
    assert np.matmul(x, x).device == np.einsum("ii", x).device == x.device


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3), (4, 2)], {}, r"\(2, 3\) and \(4, 2\)"),
        ([(2, 1), (4, 2)], {}, "inner size"),
        ([(), (3,)], {}, "inner size"),
        ([(2, 3, 3), (4, 3, 3)], {}, r"\(2, 3, 3\) and \(4, 3, 3\)"),
        ([(2, 3), (3, 4)], {"bias": np.ones(3)}, "bias"),
        ([(2, 3), (3, 4)], {"residual": np.ones((3, 4))}, "residual"),
        ([(2, 3), (3, 4)], {"activation": "mish"}, "'mish'"),
    ],
)
def test_bad_arguments_are_named(shapes, options, message):
    with pytest.raises(ValueError, match=f"matmul.*{message}"):
        ts.matmul(*map(np.ones, shapes), **options)
