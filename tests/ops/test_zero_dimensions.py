"""0-d arrays and masks, and `axis=None`, wherever NumPy takes them."""

import numpy as np
import pytest

import tensight as ts
from support.arrays import check

REDUCTIONS = ["sum", "max", "min", "argmax", "argmin", "any", "all", "cumsum", "squeeze"]
HOST = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize("axis", [0, -1])
def test_a_0d_array_takes_axis_0_and_minus_1(axis, device):
    host = np.array(3, np.float32)
    x = ts.asarray(host, device=device)
    for name in REDUCTIONS:
        check(getattr(ts, name)(x, axis), getattr(np, name)(host, axis))
    check(ts.argmax(x, axis, keepdims=True), np.argmax(host, axis, keepdims=True))
    check(ts.take(x, [0, 0], axis), np.take(host, [0, 0], axis))


@pytest.mark.parametrize("axis", [1, -2, (0,)])
def test_a_0d_array_takes_no_other_axis(axis):
    with pytest.raises(np.exceptions.AxisError):
        ts.sum(np.array(3.0), axis)


def test_concatenate_flattens_without_an_axis(device):
    parts = [HOST.T, np.array(7, np.int8), HOST[0, ::2], HOST[:0]]
    on_device = [ts.asarray(HOST, device=device).T, *(ts.asarray(x, device=device) for x in parts[1:])]
    check(ts.concatenate(on_device, axis=None), np.concatenate(parts, axis=None))


@pytest.mark.parametrize("flag", [True, False])
def test_a_0d_mask_adds_an_axis_of_one_element_or_none(flag, device):
    x = ts.asarray(HOST, device=device)
    for mask in (flag, np.bool_(flag), np.array(flag), (x.sum() > 0) == flag):
        for index in (
            lambda m: m,
            lambda m: (..., m),
            lambda m: (slice(None), m, 1),
            lambda m: (0, slice(None), m),
            lambda m: (m, None, True),
            lambda m: (m, [1]),
        ):
            check(x[index(mask)], HOST[index(flag)])
        check(x[0, 0, 1][mask], HOST[0, 0, 1, ...][flag])
        changed = x.copy()
        changed[mask] = 5
        check(changed, np.where(flag, 5, HOST))
