import numpy as np
import pytest

from tensight import kernel as k
from tensight.array import empty, from_host
from tensight.backends import get_device
from tensight.vision.sift.blur import blur_into, gaussian

SIGMAS = (0, 0.9, 1.25)


def enlarged(line):
    return np.convolve(np.repeat(line, 2), [0.25, 0.5, 0.25], "same")


def blurred(line, sigma):
    radius = round(3.3 * sigma)
    weights = np.exp(-0.5 * (np.arange(-radius, radius + 1) / (sigma or 1)) ** 2)
    return np.convolve(line, weights / weights.sum(), "same")


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize(("left", "top"), [(-7, -5), (21, 9)])
def test_each_layer_is_a_blur_of_the_mirrored_source(device, scale, left, top):
    source, rows, pitch, pad = np.random.default_rng(0).random((25, 590), np.float32), 22, 1120, 600
    layers = empty((len(SIGMAS), rows, pitch), k.f32, get_device(device))
    filters = tuple(gaussian(sigma, enlarge=scale == 2) for sigma in SIGMAS)
    blur_into(layers, from_host(source, layers.device), filters, left, top)
    for layer, sigma in zip(np.asarray(layers), SIGMAS, strict=True):
        expected = np.pad(source.astype(np.float64), ((20, 20), (pad, pad)), "symmetric")
        for axis in (0, 1):
            expected = expected if scale == 1 else np.apply_along_axis(enlarged, axis, expected)
            expected = np.apply_along_axis(blurred, axis, expected, sigma)
        expected = expected[(20 + top) * scale :, (pad + left) * scale :][:rows, :pitch]
        once_mirrored = (2 * source.shape[1] - 10 - left) * scale
        np.testing.assert_allclose(layer[:, :once_mirrored], expected[:, :once_mirrored], atol=1e-6)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("shape", [(1, 1), (2, 40), (40, 3)])
def test_a_source_smaller_than_the_filter_is_never_read_past(device, shape, scale):
    surrounded, inside = (
        np.full((100, 100), np.nan, np.float32),
        np.s_[30 : 30 + shape[0], 30 : 30 + shape[1]],
    )
    surrounded[inside] = 1
    layers = empty((len(SIGMAS), 22, 96), k.f32, get_device(device))
    filters = tuple(gaussian(sigma, enlarge=scale == 2) for sigma in SIGMAS)
    blur_into(layers, from_host(surrounded, layers.device)[inside], filters, -7, -5)
    np.testing.assert_allclose(np.asarray(layers), 1, atol=1e-6)
