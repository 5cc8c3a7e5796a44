"""Integers that float32 cannot hold, mixed with floats on a device that has no float64."""

import math
import operator
from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tensight as ts
from support.devices import required

COMPARISONS = [operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt]
FLOATS = [0.0, 1e-60, 3.0000001, -2.5, 2.0**24, 2.0**24 + 1, 2.0**31, -(2.0**31), 2.0**40, 2.0**40 + 0.5]
FLOATS += [2.0**63, -(2.0**63), 1e300, math.inf, -math.inf, math.nan]


@cache
def _without_float64(real):
    class Lesser(type(real)):
        def supports(self, dtype):
            return dtype != np.float64 and super().supports(dtype)

    return Lesser(real.index, real.adapter)


@pytest.fixture(params=["uint8", "int32", "int64"])
def integers(request):
    device, limits = _without_float64(required("webgpu")), np.iinfo(request.param)
    if not device.supports(limits.dtype):
        pytest.skip("this adapter has no int64")
    middles = [0, 3, -2, 2**24, 2**31, -(2**31), 2**40, limits.min, limits.max]
    near = [n + step for n in middles for step in (-1, 0, 1) if limits.min <= n + step <= limits.max]
    return ts.asarray(np.array(near, request.param), device=device)


def exactly(operation, first, second):
    """Python compares integers with floats exactly."""
    return np.frompyfunc(operation, 2, 1)(np.asarray(first).astype(object), np.asarray(second).astype(object))


@pytest.mark.filterwarnings("ignore:invalid value")
def test_comparisons_with_floats_are_exact(integers):
    with np.errstate(over="ignore"):
        floats = ts.asarray(np.float32(FLOATS)[:, None], device=integers.device)
    for compare in COMPARISONS:
        for other in [*FLOATS, floats]:
            assert_array_equal(compare(integers, other), exactly(compare, integers, other), str(other))
    for other in [2.0**24, 3.0000001, floats]:
        assert_array_equal(ts.less(other, integers), exactly(operator.lt, other, integers))


def test_a_difference_is_rounded_after_it_cancels(integers):
    host = np.asarray(integers).astype(float)
    for number in (0.25, 3.0000001, 2.0**24 + 0.5, 2.0**40 + 1):
        assert_allclose(integers - number, host - number, rtol=2e-7)
        assert_allclose(number - integers, number - host, rtol=2e-7)
        assert_allclose(-number + integers, host - number, rtol=2e-7)
    floats = ts.asarray(np.float32([[-(2**24)], [0.5]]), device=integers.device)
    assert_allclose(floats + integers, np.asarray(floats) + host, rtol=2e-7)


def test_a_remainder_is_exact_or_refused(integers):
    host = np.asarray(integers)
    assert_array_equal(integers % 2.0, np.float32(host % 2), strict=True)
    assert_array_equal(integers // 2.0, np.float32(host // 2), strict=True)
    if integers.dtype == np.uint8:
        assert_array_equal(integers % 2.5, host % 2.5)
    else:
        with pytest.raises(TypeError, match=r"has no float64.*astype"):
            integers % 2.5


def test_python_integers_beyond_every_dtype_compare_as_they_are(device):
    x = ts.asarray(np.int32([-(2**31), 0, 2**31 - 1]), device=device)
    assert ts.all((x < 2**70) & (x > -(2**70)) & (x != 2**63) & ts.less(-(2**70), x)).item()
