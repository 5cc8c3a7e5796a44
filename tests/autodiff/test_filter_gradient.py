"""The CPU's kernel for the gradient of a convolution's filters, against sums over windows in NumPy."""

from functools import partial

import numpy as np
import pytest

import tensight as ts
from support.devices import build_device
from support.planning import census

CASES = {
    "several parts": ((3, 5, 41, 37), (24, 5, 3, 3), {"padding": 1}),
    "several bands and panels": ((2, 70, 6, 5), (100, 70, 3, 3), {"padding": 1}),
    "groups": ((2, 6, 17, 19), (18, 3, 3, 2), {"stride": (1, 2), "dilation": (2, 3), "groups": 2}),
    "one position": ((1, 3, 4, 4), (8, 3, 4, 4), {}),
}


def operands(name, dtype="f4"):
    rng, (*shapes, options) = np.random.default_rng(0), CASES[name]
    x, weight = (rng.standard_normal(shape).astype(dtype) for shape in shapes)
    return x, weight, rng.standard_normal(ts.conv2d(x, weight, **options).shape).astype(dtype), options


def expected(x, weight, g, padding=0, stride=(1, 1), dilation=(1, 1), groups=1):
    x = np.pad(x.astype("f8"), [(0, 0)] * 2 + [(padding, padding)] * 2)
    found, (batch, _, height, width) = np.empty(weight.shape), g.shape
    for i, j in np.ndindex(weight.shape[2:]):
        seen = x[..., i * dilation[0] :: stride[0], j * dilation[1] :: stride[1]][..., :height, :width]
        pair = (each.reshape(batch, groups, -1, height * width) for each in (g, seen))
        found[..., i, j] = np.einsum("bgop,bgcp->goc", *pair).reshape(weight.shape[:2])
    return found


def loss(weight, x, g, **options):
    return ts.sum(ts.conv2d(x, weight, **options) * g)


@pytest.mark.parametrize(
    ("name", "path", "dtype"),
    [
        *((name, "cpu", "f4") for name in CASES),
        *(("groups", "cpu", dtype) for dtype in ("f2", "f8")),
        *(("several bands and panels", path, "f4") for path in ("cpu-avx2", "cpu-neon")),
    ],
)
def test_it_is_the_sum_over_windows(name, path, dtype):
    *arrays, options = operands(name, dtype)
    x, weight, g = (ts.asarray(each, device=build_device(path)) for each in arrays)
    found, wanted = ts.grad(partial(loss, **options))(weight, x, g), expected(*arrays, **options)
    assert found.dtype == dtype
    np.testing.assert_allclose(np.asarray(found), wanted, 0, 8 * np.finfo(dtype).eps * abs(wanted).max())


def test_images_may_be_reversed_and_have_their_channels_last():
    x, weight, g, options = operands("groups")
    last = [np.ascontiguousarray(each[..., ::-1].transpose(0, 2, 3, 1))[:, :, ::-1] for each in (x, g)]
    found = ts.grad(partial(loss, layout="channels_last", **options))(weight, *last)
    np.testing.assert_allclose(found, expected(x, weight, g, **options), atol=1e-4)


def test_nan_reaches_only_the_taps_that_see_it():
    x, weight, g, options = operands("several parts")
    x[1, 2, 0, -1] = np.nan
    found = ts.grad(partial(loss, **options))(weight, x, g)
    np.testing.assert_allclose(found, expected(x, weight, g, **options), atol=1e-3)
    assert np.isnan(found).sum() == 4 * len(weight)


def test_its_own_gradients_are_convolutions():
    x, weight, g, options = operands("groups")
    slope = ts.grad(partial(loss, **options))
    to_x, to_g = ts.grad(lambda x, g: ts.sum(slope(weight, x, g) * weight), (0, 1))(x, g)
    np.testing.assert_allclose(to_g, ts.conv2d(x, weight, **options), atol=1e-4)
    np.testing.assert_allclose(to_x, ts.grad(partial(loss, **options), 1)(weight, x, g), atol=1e-4)


def test_new_sizes_share_their_plans():
    x, weight, g, options = operands("several parts")
    slope = ts.grad(partial(loss, **options))
    with census() as made:
        for height in range(28, 41):
            images, gradient = (np.ascontiguousarray(each[:, :, :height]) for each in (x, g))
            wanted = expected(images, weight, gradient, **options)
            np.testing.assert_allclose(slope(weight, images, gradient), wanted, atol=1e-3)
    assert made.traces <= 3
