"""Normalising operations on values whose sums or squares would overflow or vanish."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensight as ts
from support.arrays import need

floats = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64])
# An axis for one thread, for a group of them, with a large stride, and too long for one pass.
layouts = pytest.mark.parametrize(("length", "axis"), [(4, 1), (768, 1), (100, 0), (70_001, 1)])


def at_all_scales(dtype, length):
    """Rows of values from 1 to 4, some with signs; a power of two for each row; and their exact products."""
    limits, rng = ml_dtypes.finfo(dtype), np.random.default_rng(0)
    exponents = [limits.minexp + 4, limits.minexp * 4 // 5, 0, limits.maxexp // 2, limits.maxexp - 2]
    rows = rng.uniform(1, 3.9, (10, length)).astype(dtype).astype(float)
    rows[5:] *= rng.choice([-1, 1], (5, length))
    scales = 2.0 ** np.array(exponents * 2)[:, None]
    return rows, scales, (rows * scales).astype(dtype)


def along(function, x, axis, device, **options):
    """The function of each row of `x`, with the rows laid along `axis` on the device."""
    need(device, x.dtype)
    given = ts.asarray(np.ascontiguousarray(x if axis else x.T), device=device)
    found = np.asarray(function(given, axis=axis, **options)).astype(float)
    return found if axis else found.T


def tolerance(dtype):
    return float(ml_dtypes.finfo(dtype).eps) * (1 if np.dtype(dtype).itemsize == 2 else 8)


def standardised(rows, eps=0.0):
    centred = rows - rows.mean(1, keepdims=True)
    centred -= centred.mean(1, keepdims=True)
    return centred / np.sqrt(np.mean(centred**2, 1, keepdims=True) + eps)


def test_layer_norm_of_1e19(device):
    found = ts.layer_norm(ts.asarray(np.float32([1, 2, 3, 4]) * np.float32(1e19), device=device))
    assert_allclose(found, [-1.3416408, -0.4472136, 0.4472136, 1.3416408], rtol=1e-6)


@floats
@layouts
def test_layer_norm_does_not_depend_on_the_scale(dtype, length, axis, device):
    rows, _, x = at_all_scales(dtype, length)
    found = along(ts.layer_norm, x, axis, device, eps=0)
    assert_allclose(found, standardised(rows), rtol=tolerance(dtype), atol=tolerance(dtype))


@pytest.mark.parametrize("eps", [1e-5, 1e-60])
@pytest.mark.parametrize("length", [768, 70_001])
def test_eps_keeps_its_meaning_at_every_scale(eps, length, device):
    _, _, x = at_all_scales(np.float32, length)
    x[3], x[4] = 1e30, -3e38  # beside these, eps vanishes
    expected = standardised(x.astype(float), eps)
    errors = np.abs(along(ts.layer_norm, x, 1, device, eps=eps) - expected)
    if device == "webgpu":  # it may round a subnormal result to zero
        errors[np.abs(expected) < np.finfo(np.float32).tiny] = 0
    assert (errors.max(1) <= 1e-6 * np.abs(expected).max(1)).all()


@layouts
def test_layer_norm_resolves_a_spread_of_a_few_ulps(length, axis, device):
    steps = np.random.default_rng(0).integers(0, 4, (3, length))
    steps[:, 0] = 5
    x = ((1e7 + steps) * 2.0 ** np.array([[-100], [0], [100]])).astype(np.float32)
    assert_allclose(along(ts.layer_norm, x, axis, device, eps=0), standardised(1.0 * steps), atol=1e-5)


def test_layer_norm_refuses_a_negative_eps():
    with pytest.raises(ValueError, match="eps must be 0 or more"):
        ts.layer_norm(np.ones(3), eps=-1)


@floats
@layouts
def test_a_mean_is_finite_though_the_sum_is_not(dtype, length, axis, device):
    rows, scales, x = at_all_scales(dtype, length)
    largest = float(ml_dtypes.finfo(dtype).max)
    x[2], x[7, -1], x[6, 0] = largest, -np.inf, np.nan
    found = along(ts.mean, x, axis, device)
    assert found[2] == pytest.approx(largest, rel=tolerance(dtype))
    assert_array_equal(found[6:8], [np.nan, -np.inf])
    rest = [0, 1, 3, 4, 8, 9]
    assert_allclose(found[rest] / scales[rest, 0], rows.mean(1)[rest], atol=3 * tolerance(dtype))


@pytest.mark.parametrize("window", [(2, 2), (3, 1, 1), (21, 1, 10)])
def test_average_pooling_near_the_largest_float(window, device):
    x = np.random.default_rng(0).uniform(0.5, 1, (2, 24, 40)).astype("f4")
    found = ts.avg_pool2d(ts.asarray(x * np.float32(-3e38), device=device), *window)
    assert_allclose(found, ts.avg_pool2d(x.astype(float), *window) * -3e38, rtol=2e-6)


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_global_avg_pool_near_the_largest_float(layout, device):
    x = np.random.default_rng(0).uniform(1e38, 3e38, (2, 9, 9, 9)).astype(np.float32)
    expected = x.mean((2, 3) if layout == "channels_first" else (1, 2), dtype=float)
    assert_allclose(ts.global_avg_pool(ts.asarray(x, device=device), layout=layout), expected, rtol=1e-6)


@floats
@pytest.mark.parametrize("length", [4, 70_001])
def test_normalize_and_softmax_at_every_scale(dtype, length, device):
    rows, _, x = at_all_scales(dtype, length)
    limits = {"rtol": tolerance(dtype), "atol": float(ml_dtypes.finfo(dtype).tiny)}
    assert_allclose(along(ts.normalize, x, 1, device), rows / np.linalg.norm(rows, axis=1)[:, None], **limits)
    wide = x.astype(float)
    with np.errstate(over="ignore"):
        powers = np.exp(wide - wide.max(1, keepdims=True))
    assert_allclose(along(ts.softmax, x, 1, device), powers / powers.sum(1, keepdims=True), **limits)


@floats
def test_hypot_at_every_scale(dtype, device):
    need(device, dtype)
    rows, scales, x = at_all_scales(dtype, 16)
    halves = [ts.asarray(half, device=device) / 2 for half in (x[:, :8], x[:, 8:])]
    found = np.asarray(ts.hypot(*halves)).astype(float)
    assert_allclose(found / scales, np.hypot(rows[:, :8], rows[:, 8:]) / 2, rtol=tolerance(dtype))


@pytest.mark.parametrize("scale", [1e-30, 1e37])
def test_batch_norm_at_any_scale(scale, device):
    network = ts.nn.Sequential(ts.nn.BatchNorm2d([2.5 * scale], [scale**2], eps=0))
    x = ts.asarray(np.arange(1, 5).reshape(1, 2, 2) * scale, "float32", device=device)
    assert_allclose(network(x), [[[-1.5, -0.5], [0.5, 1.5]]], rtol=1e-6)


@pytest.mark.parametrize("scale", [2.0**-100, 2.0**100])
def test_a_function_s_descriptors_do_not_depend_on_their_scale(scale, device):
    rng = np.random.default_rng(0)
    scores, maps = rng.random((32, 32), np.float32), rng.standard_normal((40, 8, 8), np.float32)

    def descriptors(maps):
        image = np.zeros((32, 32), np.uint8)
        return np.asarray(
            ts.vision.extract(image, extractor=lambda _: (scores, maps), device=device).descriptors
        )

    found = descriptors(maps * np.float32(scale))
    assert len(found)
    assert_array_equal(found, descriptors(maps))
    assert_allclose(np.linalg.norm(found, axis=1), 1, rtol=1e-6)
