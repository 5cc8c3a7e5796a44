"""Convolution in place on tensor cores, and `precision("fast")`."""

import numpy as np
import pytest

import tensight as ts
from support import processes, reference
from support.offline import CompileForCuda
from support.planning import PlanOnly
from support.products import reference_attention
from tensight.backends import get_device
from tensight.graph.constants import shared_memory
from tensight.ops.conv import lower

LAST = "channels_last"
# The shape of x with its channels last, the outputs, the filter's size, and the window's options.
LAYERS = [
    ((2, 9, 11, 40), 36, (1, 1), {}),
    ((2, 9, 11, 20), 72, (2, 3), {"stride": (2, 1), "padding": ((0, 3), (2, 1)), "dilation": (1, 2)}),
    # Few outputs with long sums, which several programs share.
    ((1, 3, 5, 708), 36, (1, 1), {}),
    ((1, 4, 5, 76), 64, (3, 3), {"padding": 1}),
]


def as_tf32(x):
    return ((x.view("i4") + 0x1000) & -0x2000).view("f4")


def error(found, expected):
    return np.linalg.norm(np.asarray(found) - expected) / np.linalg.norm(expected)


def convolved(x, weight, **window):
    return reference.conv2d(x.transpose(0, 3, 1, 2), weight, **window).transpose(0, 2, 3, 1)


def check_layer(device, method, shape, outputs, size, window, scale=1.0):
    """With a bias, an activation, a residual and another activation."""
    rng, chosen = np.random.default_rng(0), lower.choose
    x, weight = (rng.standard_normal(s, "f4") for s in (shape, (outputs, shape[-1], *size)))
    x, weight, bias = x * np.float32(scale), weight / np.float32(scale), rng.standard_normal(outputs, "f4")
    sums = convolved(x, weight, **window)
    residual = rng.standard_normal(sums.shape, "f4")

    def layer(x, residual):
        return ts.maximum(ts.hardswish(ts.conv2d(x, weight, bias, layout=LAST, **window)) + residual, 0)

    def finished(sums):
        return np.maximum((sums + bias) * np.clip((sums + bias) / 6 + 0.5, 0, 1) + residual, 0)

    lower.choose = lambda *args, **options: method
    try:
        found = ts.compile(layer)(*(ts.asarray(each, device=device) for each in (x, residual)))
    finally:
        lower.choose = chosen
    rounded = error(finished(convolved(as_tf32(x), as_tf32(weight), **window)), finished(sums))
    assert error(found, finished(sums)) <= (1e-6 if method == "in_place" else 2 * rounded)


@pytest.mark.parametrize("method", ["in_place", "in_place_fast", "in_place_rounding", "tensor_fast"])
@pytest.mark.parametrize("scale", [1, 1e-30, 1e30])
@pytest.mark.parametrize("layer", LAYERS, ids=range(len(LAYERS)))
def test_a_method_keeps_its_accuracy_over_float32_s_range(cupy, method, layer, scale):
    if not get_device("cuda").tensor_cores:
        pytest.skip("no tensor cores")
    check_layer("cuda", method, *layer, scale)


def test_a_small_layer_keeps_its_weights_once():
    device, weight = PlanOnly("cuda"), np.random.default_rng(0).standard_normal((256, 512, 3, 3), "f4")
    layer = ts.compile(lambda x: ts.conv2d(x, weight, padding=1, layout=LAST))
    for side in 7, 14, 19:
        layer(device.array(1, side, side, 512))
    held = [memory.nbytes for (_, owner), memory in shared_memory.items() if owner is device]
    assert sum(held) == weight.nbytes


def check_planes(device, side, outputs=72):
    """A 1x1 layer with its channels first, and weights that are not constant."""
    rng = np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, "f4") for shape in ((3, 40, side, side + 1), (outputs, 40, 1, 1)))
    expected, given = reference.conv2d(x, weight), [ts.asarray(a, device=device) for a in (x, weight)]
    assert error(ts.conv2d(*given), expected) <= 1e-6
    with ts.precision("fast"):
        assert 1e-5 < error(ts.conv2d(*given), expected) <= 5e-4


@pytest.mark.parametrize(("side", "outputs"), [(121, 72), (123, 128), (128, 72), (123, 200)])
def test_a_pointwise_layer_reads_planes_in_place(cupy, side, outputs):
    if get_device("cuda").tensor_cores not in (80, 90):
        pytest.skip("no fast tensor cores")
    check_planes("cuda", side, outputs)


@pytest.mark.parametrize("depth", [900, 9001])
def test_a_fast_product_of_any_length_is_within_twice_tf32_s_error(cupy, depth):
    if get_device("cuda").tensor_cores not in (80, 90):
        pytest.skip("no fast tensor cores")
    a, b = (
        np.random.default_rng(n).standard_normal(s, "f4") for n, s in enumerate([(700, depth), (depth, 501)])
    )
    expected = a.astype(float) @ b
    with ts.on("cuda"), ts.precision("fast"):
        assert 1e-5 < error(ts.matmul(a, b), expected) <= 2 * error(as_tf32(a) @ as_tf32(b), expected)


def check_fast_attention(device, queries, keys, head):
    q, k, v = (
        np.random.default_rng(n).standard_normal((2, size, head), "f4")
        for n, size in enumerate([queries, keys, keys])
    )
    q, k, v, padding = (
        q * np.float32(1e15),
        k * np.float32(1e-15),
        v * np.float32(1e20),
        np.arange(keys) < keys - 9,
    )
    for mask in (None, padding):
        expected = reference_attention(q, k, v, mask)
        with ts.on(device), ts.precision("fast"):
            found = error(ts.attention(q, k, v, mask=mask), expected)
        assert 1e-5 < found <= 2 * error(reference_attention(*map(as_tf32, (q, k, v)), mask), expected)


@pytest.mark.parametrize("sizes", [(50, 49, 32), (700, 333, 64), (200, 200, 80)])
def test_fast_attention_keeps_float32_s_range(cupy, sizes):
    if not get_device("cuda").tensor_cores:
        pytest.skip("no tensor cores")
    check_fast_attention("cuda", *sizes)


@pytest.mark.parametrize("mode", ["exact", "fast"])
def test_a_dense_layer_passes_nan_and_infinity_on(cupy, mode):
    x, weight = np.ones((300, 256), "f4"), np.full((256, 128), 0.1, "f4")
    x[3, 5], x[4, 6], x[5, 7] = np.nan, np.inf, -np.inf
    x.view("i4")[6, 0] = 0x7FFFFFFF  # CUDA's own NaN
    with ts.precision(mode):
        found = ts.compile(lambda x: x @ weight)(ts.asarray(x, device="cuda"))
    np.testing.assert_allclose(found, x @ weight, 1e-3 if mode == "fast" else 1e-5)


@pytest.mark.exhaustive
def test_the_methods_are_right_in_triton_s_interpreter():
    pytest.importorskip("triton")
    program = f"""
        import runpy
        from support.offline import Interpreted
        from tensight.ops.conv.kernels import gpu_tiled
        suite, device = runpy.run_path({__file__!r}), Interpreted(90)
        gpu_tiled.run = lambda *arguments: None  # it needs workgroups
        for method in ("in_place", "tensor_fast"):
            suite["check_layer"](device, method, *suite["LAYERS"][1])
        device.parallelism = 512
        for layer in suite["LAYERS"][2:]:
            suite["check_layer"](device, "in_place", *layer)
        suite["check_fast_attention"](device, 140, 70, 16)
        suite["lower"].choose = lambda *_, is_fast, **__: "in_place_fast" if is_fast else "in_place"
        suite["check_planes"](device, 9)
        print(device.interpreted)
    """
    assert int(processes.run(program, TRITON_INTERPRET="1")) > 2


@pytest.mark.exhaustive
def test_convolution_in_place_compiles_for_a_card_with_little_shared_memory():
    pytest.importorskip("cupy"), pytest.importorskip("triton")
    device, weight = CompileForCuda(89), np.ones((64, 64, 3, 3), "f4")
    with ts.precision("fast"):
        ts.compile(lambda x: ts.conv2d(x, weight, layout=LAST))(
            ts.zeros((1, 80, 80, 64), "f4", device=device)
        )
    assert "conv_in_place" in {cubin.name for cubin in device.built}


@pytest.mark.parametrize("values", ["standard_normal", "random"])
def test_fast_products_are_within_twice_tf32_s_error_and_leave_exact_ones_alone(device, values):
    has_tensor_cores = bool(get_device(device).tensor_cores)
    side, draw = 1024 if has_tensor_cores else 8, getattr(np.random.default_rng(0), values)
    a, b = draw((side, side), "f4") * np.float32(1e20), draw((side, side), "f4") * np.float32(1e-25)
    expected, given = a.astype("f8") @ b, [ts.asarray(x, device=device) for x in (a, b)]
    # Tensor cores also truncate their sums, as they do for TF32, which shows where the terms have one sign.
    bound = 2 * error(as_tf32(a).astype("f8") @ as_tf32(b), expected) + (values == "random") * side * 2.0**-25
    for function in (ts.matmul, lambda a, b: ts.einsum("ij,jk", a, b), ts.compile(lambda a, _: a @ b)):
        with ts.precision("fast"):
            fast = function(*given)
        exact = function(*given)
        assert error(exact, expected) <= 1e-6
        assert 1e-6 < error(fast, expected) <= bound if has_tensor_cores else np.array_equal(fast, exact)


def test_a_large_fast_product_redoes_the_outputs_that_underflow(cupy):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2200, 128), "f4"), rng.standard_normal((128, 2100), "f4")
    a[1500, 0], b[0, 1900:], a[7, 3] = 1e12, 0, np.inf
    with ts.precision("fast"):
        found = np.asarray(ts.matmul(*(ts.asarray(x, device="cuda") for x in (a, b))))
    np.testing.assert_array_equal(found[7], b[3] * np.inf)
    a, found = np.delete(a, 7, 0).astype("f8"), np.delete(found, 7, 0)
    assert (abs(found - a @ b) <= 1e-3 * (abs(a) @ abs(b))).all()


def test_each_precision_has_its_own_plan():
    traces, x = [], np.ones(3, "f4")
    function = ts.compile(lambda x: (traces.append(None), x + 1)[1])
    for mode in ("exact", "fast", "exact", "fast"):
        with ts.precision(mode):
            function(x)
    assert len(traces) == 2


def test_an_unknown_precision_is_refused():
    with pytest.raises(ValueError, match='"exact" or "fast"'), ts.precision("tf32"):
        pass
