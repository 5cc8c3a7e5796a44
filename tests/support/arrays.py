"""Random arrays of any layout, on a device and on the host alike."""

import numpy as np
import pytest

import tensight as ts
from support.dtypes import DTYPES, bf16
from tensight.backends import get_device
from tensight.kernel import is_float


def dtypes_of(device):
    return [dtype for dtype in DTYPES if get_device(device).supports(dtype)]


def need(device, dtype):
    if not get_device(device).supports(np.dtype(dtype)):
        pytest.skip(f"this adapter has no {np.dtype(dtype)}")


def values(rng, shape, dtype):
    dtype = np.dtype(dtype)
    if is_float(dtype):
        return np.asarray(rng.normal(size=shape) * 4).astype(dtype)
    return np.asarray(
        rng.integers(-120, 120, shape) if dtype.kind != "b" else rng.random(shape) < 0.5
    ).astype(dtype)


def laid_out(rng, host, device):
    """The same values on the device, with their axes permuted, strided, reversed or offset in memory."""
    order = rng.permutation(host.ndim) if rng.random() < 0.5 else np.arange(host.ndim)
    plain = rng.random() < 0.4
    steps = [1 if plain else int(rng.choice([1, 1, 1, 2, -1, -3])) for _ in order]
    margins = [0 if plain else int(rng.integers(3)) for _ in order]
    sizes = [host.shape[axis] for axis in order]
    store = np.ones(
        [size * abs(step) + margin for size, step, margin in zip(sizes, steps, margins, strict=True)],
        host.dtype,
    )
    crop, stride = (
        tuple(slice(margin, None) for margin in margins),
        tuple(slice(None, None, step) for step in steps),
    )
    store[(*crop, ...)][(*stride, ...)] = host.transpose(order)
    return ts.asarray(store, device=device)[crop][stride].transpose(np.argsort(order).tolist())


def random_shape(rng, most=6000):
    ndim = int(rng.integers(1, 5))
    while True:
        shape = tuple(rng.choice([1, 2, 3, 4, 5, 8, 17, 32, 48, 67, 130, 1000, 2500], ndim).tolist())
        if np.prod(shape) <= most:
            return shape


def check(found, expected, ulps=0):
    """The dtype is NumPy's, or its 32-bit form where the device lacks that."""
    expected = np.asarray(expected)
    if isinstance(found, ts.Array) and not found.device.supports(expected.dtype):
        expected = expected.astype(expected.dtype.kind + "4")
    found = np.asarray(found)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    if ulps and is_float(found.dtype):
        import ml_dtypes

        limits = ml_dtypes.finfo(found.dtype)
        tolerances = {"rtol": ulps * float(limits.eps), "atol": 2 * float(limits.tiny)}
        np.testing.assert_allclose(found.astype(float), expected.astype(float), **tolerances)
    else:
        np.testing.assert_array_equal(*(x.astype("f4") if x.dtype == bf16 else x for x in (found, expected)))
