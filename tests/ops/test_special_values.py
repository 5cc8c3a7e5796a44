"""Elementwise functions on signed zeros, infinities, NaN and the ends of each dtype's range."""

import numpy as np
import pytest

import tensight as ts
from support.arrays import need
from tensight.ops.elementwise.rules import RULES

UFUNCS = [name for name in RULES if isinstance(getattr(np, name, None), np.ufunc)]


def specials(dtype):
    if np.dtype(dtype).kind != "f":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        some = [low, low + 1, -64, -3, -2, -1, 0, 1, 2, 3, 7, 8, 31, 32, 63, 64, high - 1, high]
        return np.array([n for n in some if n >= low], dtype)
    limits = np.finfo(dtype)
    sizes = np.array([0, limits.tiny * 16, 0.25, 0.5, 1, 1.5, 2, 3, 1000, limits.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def differences(name, dtype, device):
    """The arguments at which a function is not NumPy's, with both results."""
    ufunc = getattr(np, name)
    args = [x.ravel() for x in np.meshgrid(*[specials(dtype)] * ufunc.nin)]
    if name == "power" and np.dtype(dtype).kind != "f":
        args = [x[args[1] >= 0] for x in args]
    with np.errstate(all="ignore"):
        try:
            expected = ufunc(*args)
        except TypeError:
            return []
        found = np.asarray(getattr(ts, name)(*(ts.asarray(x, device=device) for x in args)))
        assert found.dtype == expected.dtype
        same = found == expected
        if expected.dtype.kind == "f":
            limits = np.finfo(expected.dtype)
            flushed = limits.tiny if device == "webgpu" else limits.smallest_subnormal
            if name == "logaddexp":  # near a result of 0 its two terms cancel, in NumPy too
                flushed = float(limits.eps)
            ulps = 400 if name == "power" else 4
            same = np.isclose(*np.float64([found, expected]), ulps * float(limits.eps), flushed, True)
            signed = (expected == 0) & (found == 0)
            # Of two zeros, NumPy's choice depends on the processor or on the dtype.
            if name in ("maximum", "minimum", "fmax", "fmin") or (name, dtype) == ("nextafter", "float16"):
                signed &= args[0] != args[1]
            same &= ~signed | (np.signbit(found) == np.signbit(expected))
        elif name == "reciprocal":  # NumPy's 1 / 0 is whatever the processor makes of infinity
            same |= args[0] == 0
    return [tuple(x[n].item() for x in (*args, found, expected)) for n in np.flatnonzero(~same)]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("name", ["floor_divide", "remainder", "rint"])
def test_rounding_keeps_the_sign_of_zero(name, dtype, device):
    need(device, dtype)
    assert differences(name, dtype, device) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "dtype", ["float16", "float32", "float64", "int8", "uint8", "int32", "int64", "uint32", "uint64"]
)
def test_every_function_is_numpy_s_on_special_values(dtype, device):
    need(device, dtype)
    assert {name: found for name in UFUNCS if (found := differences(name, dtype, device))} == {}
