import math

import numpy as np
import pytest
from scipy.special import log_softmax

import tensight as ts
from support.arrays import check, laid_out, need, random_shape, values
from support.dtypes import bf16
from support.products import ROUNDING
from support.reference import layer_norm, normalize, softmax

REFERENCES = {
    "softmax": softmax,
    "log_softmax": log_softmax,
    "layer_norm": layer_norm,
    "normalize": normalize,
}


@pytest.mark.sweep("webgpu", "cpu-")
@pytest.mark.parametrize("name", REFERENCES)
def test_agrees_with_float64(every_path, name):
    rng = np.random.default_rng(0)
    for dtype in ("f4", "f4", "f4", "f2", bf16, "f8")[: 6 if every_path.supports(np.dtype("f8")) else 5]:
        host = values(rng, random_shape(rng, 20_000), dtype)
        axis = -1 if rng.random() < 0.6 else 0
        found = getattr(ts, name)(laid_out(rng, host, every_path), axis=axis)
        assert found.dtype == host.dtype
        tolerance = ROUNDING[host.dtype]
        np.testing.assert_allclose(
            np.asarray(found).astype(float), REFERENCES[name](host.astype(float), axis), tolerance, tolerance
        )


@pytest.mark.sweep("webgpu", keep=lambda shape: shape[0] in (301, 9, 5, 2))
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((301, 3), 1),
        ((37, 13), 1),
        ((9, 75), 1),
        ((3, 5000), 1),
        ((5, 200, 19), 1),
        ((2, 40_004), 1),
        ((2100, 3), 0),
        ((4200, 9), 0),
    ],
)
def test_axes_of_every_length(device, shape, axis):
    rng = np.random.default_rng(0)
    host, (weight, bias) = rng.standard_normal(shape, "f4"), rng.standard_normal((2, shape[axis]), "f4")
    along = (slice(None), *[None] * (len(shape) - axis - 1))
    with ts.on(device):
        np.testing.assert_allclose(ts.softmax(host, axis), softmax(host.astype(float), axis), 2e-6)
        np.testing.assert_allclose(ts.log_softmax(host, axis), log_softmax(host.astype(float), axis), 2e-6)
        expected = layer_norm(host.astype(float), axis) * weight[along] + bias[along]
        np.testing.assert_allclose(ts.layer_norm(host, weight, bias, axis=axis), expected, atol=3e-6)


@pytest.mark.parametrize("function", [ts.softmax, ts.cumsum])
def test_a_result_lies_in_memory_as_its_operand_does(device, function):
    host = np.random.default_rng(0).standard_normal((5, 7, 33), "f4")
    transposed = ts.asarray(host, device=device).transpose(2, 0, 1)
    for axis in range(3):
        found = function(transposed, axis)
        assert found.strides == transposed.strides
        np.testing.assert_allclose(found, function(host.transpose(2, 0, 1).copy(), axis), atol=1e-5)


def test_hard_rows(device):
    with ts.on(device):
        found = ts.softmax(np.float32([[1e30, 0, -np.inf], [np.nan, 0, 0], [-1e4, -1e4, -np.inf]]))
        check(found, np.float32([[1, 0, 0], [np.nan] * 3, [0.5, 0.5, 0]]), 2)
        found = ts.log_softmax(np.float32([[0, -30, -np.inf], [np.nan, 0, 0], [1e30, 1e30, 0]]))
        expected = [[-math.exp(-30), -30, -np.inf], [np.nan] * 3, [-math.log(2), -math.log(2), -1e30]]
        np.testing.assert_allclose(found, expected, 4e-6)
        found = ts.normalize(np.float32([[3e30, 4e30], [3e-30, 4e-30], [0, 0], [np.nan, 1]]))
        check(found, np.float32([[0.6, 0.8], [0.6, 0.8], [0, 0], [np.nan] * 2]), 4)
        x, weight, bias = np.random.default_rng(1).normal(size=(3, 700)).astype("f4")
        x += 1e5
        np.testing.assert_allclose(
            ts.layer_norm(x, weight, bias), layer_norm(x.astype(float), 0) * weight + bias, atol=3e-6
        )


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_gelu_is_the_exact_one(device, dtype):
    need(device, dtype)
    x = np.linspace(-6, 6, 999, dtype=dtype)
    exact = [value * math.erfc(-value / 2**0.5) / 2 for value in x.tolist()]
    check(ts.gelu(ts.asarray(x, device=device)), np.array(exact, dtype), 16 if dtype == "f4" else 400)


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="softmax: needs floats"):
        ts.softmax(np.int32([1]))
    with pytest.raises(ValueError, match=r"layer_norm: bias of shape \(2,\)"):
        ts.layer_norm(np.ones((2, 3)), bias=np.ones(2))
