"""The backward kernels for tensor cores agree with the rules that they replace, which run in float64 on the CPU."""

from functools import partial

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from support.offline import CompileForCuda
from tensight.backends.cuda.toolchain import SHARED_BYTES
from tensight.kernel import bfloat16

CASES = {
    "heads of 64": (ts.attention, [(2, 3, 333, 64), (2, 3, 201, 64), (2, 3, 201, 64)]),
    "heads of 40 and 24": (partial(ts.attention, scale=0.3), [(3, 37, 40), (3, 70, 40), (1, 70, 24)]),
    "grouped heads of 128": (ts.attention, [(4, 100, 128), (2, 17, 128), (2, 17, 128)]),
    "heads of 5, side by side": (partial(ts.multi_head_attention, num_heads=3), [(2, 130, 15)] * 3),
    "3x3": (partial(ts.conv2d, padding=1), [(5, 64, 23, 31), (64, 64, 3, 3)]),
    "stem": (partial(ts.conv2d, stride=2, padding=3), [(4, 3, 131, 120), (40, 3, 7, 7)]),
    "grouped and dilated, channels last": (
        partial(ts.conv2d, stride=(1, 2), dilation=(2, 3), groups=2, padding="same", layout="channels_last"),
        [(6, 50, 61, 42), (150, 21, 3, 2)],
    ),
}
TOLERANCES = {"float32": 2e-6, "float16": 3e-3, "bfloat16": 3e-2}


def operands(shapes, dtype):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def gradients(function, *arrays):
    result, pull_back = ts.vjp(function, *arrays)
    return pull_back(operands([result.shape], bfloat16())[0].astype(result.dtype))


def check(function, shapes, dtype, device, slack=1):
    given = operands(shapes, dtype)
    first, second = (gradients(function, *(ts.asarray(x, device=device) for x in given)) for _ in range(2))
    for found, again, expected in zip(
        first, second, gradients(function, *(x.astype("f8") for x in given)), strict=True
    ):
        assert found.tobytes() == again.tobytes()
        tolerance = slack * TOLERANCES[found.dtype.name] * abs(np.asarray(expected)).max()
        np.testing.assert_allclose(np.asarray(found).astype("f8"), expected, 0, tolerance)


@pytest.mark.parametrize("dtype", ["f4", "f2", bfloat16()], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_gradients_are_accurate_and_repeat(name, dtype):
    check(*CASES[name], dtype, required("cuda"))


@pytest.mark.parametrize("name", ["heads of 40 and 24", "3x3"])
def test_second_derivatives(name):
    function, shapes = CASES[name]
    check(ts.grad(lambda *args: ts.sum(function(*args) ** 2), 1), shapes, "f4", required("cuda"), 10)


@pytest.mark.parametrize("size", [1e-25, 1e25])
@pytest.mark.parametrize("name", ["heads of 64", "3x3"])
def test_a_gradient_may_have_any_size(name, size):
    function, shapes = CASES[name]
    check(lambda *args: function(*args) * size, shapes, "f4", required("cuda"))


def test_huge_scores_choose_one_key():
    q, k, v = operands(CASES["heads of 64"][1], "f4")
    q, k, device = q * 1e5, k * 1e5, required("cuda")
    found = gradients(ts.attention, *(ts.asarray(x, device=device) for x in (q, k, v)))[2]
    np.testing.assert_allclose(np.asarray(found), gradients(ts.attention, q, k, v)[2], 1e-5, 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("capability", "dtype"), [(80, "f4"), (89, "f2"), (90, "f4")])
def test_kernels_compile_and_fit_the_card(capability, dtype):
    pytest.importorskip("cupy")
    pytest.importorskip("triton")
    from tensight.algorithms.windows import Window
    from tensight.ops.attention.kernels.cuda_backward import attention_gradients
    from tensight.ops.matmul.kernels.cuda_filter_gradient import filter_gradient

    x = ts.asarray(np.zeros((1, 128, 128, 128), dtype), device=(device := CompileForCuda(capability)))
    attention_gradients(x, x, x, x, x, 1.0), filter_gradient(x, x, Window((1, 1), (1, 1), (1, 1), "same"), 1)
    assert 0 < max(cubin.shared_bytes for cubin in device.built) <= SHARED_BYTES[capability]
