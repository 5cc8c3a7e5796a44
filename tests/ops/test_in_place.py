"""`x += y` and `out=x` take one pass, in which no element may be computed twice."""

import numpy as np
import pytest

import tensight as ts
from support.counting import counting

VIEWS = {
    "odd": ((70_001,), np.s_[:]),
    "long": ((600_011,), np.s_[1:]),
    "short rows": ((3001, 3), np.s_[:]),
    "cropped": ((67, 131), np.s_[1:-1, 2:]),
    "stepped": ((67, 131), np.s_[::-1, ::2]),
    "tiny": ((5, 7), np.s_[:, 1:]),
}


@pytest.mark.parametrize("dtype", ["f4", "u1"])
@pytest.mark.parametrize("view", VIEWS)
def test_each_element_changes_once(device, view, dtype):
    shape, index = VIEWS[view]
    host = np.random.default_rng(0).integers(0, 9, shape).astype(dtype)
    whole = ts.asarray(host.copy(), device=device)
    other = host[index].copy()
    for xp, x, y in (np, host[index], other), (ts, whole[index], ts.asarray(other, device=device)):
        x += y
        x *= 3
        x += y[:1]
        xp.subtract(x, y, out=x)
        xp.add(x, x, out=x)
    np.testing.assert_array_equal(whole, host, strict=True)


def test_operands_that_overlap_or_are_transposed_are_read_first(device):
    host = np.arange(70 * 70, dtype="f4").reshape(70, 70)
    array = ts.asarray(host.copy(), device=device)
    for xp, x in (np, host), (ts, array):
        x += x.T
        x[1:] -= x[:-1]
        x += x.copy().T
        xp.add(x, x[0], out=x)
    np.testing.assert_array_equal(array, host)


def test_it_is_one_launch(device):
    x, y = (ts.ones((3, 5, 7, 2, 16), "f4", device=device) for _ in range(2))
    with counting() as counts:
        x += y
        ts.multiply(x, 0.5, out=x)
    assert (counts.launches, x.max().item()) == (2, 1)


@pytest.mark.parametrize("update", [lambda xp, x: x.__iadd__(1), lambda xp, x: xp.add(x, 1, out=x)])
def test_an_element_that_windows_share_changes_once(update):
    expected, found = np.zeros((2, 40), "f4")
    for xp, host in (np, expected), (ts, found):
        update(xp, xp.asarray(np.lib.stride_tricks.sliding_window_view(host, 20, writeable=True)))
    np.testing.assert_array_equal(found, expected)


def test_shapes_that_do_not_fit_name_the_step_that_fails(device):
    x = ts.ones((3, 1), "f4", device=device)
    with pytest.raises(ValueError, match=r"add: shapes \(3, 1\) and \(4, 1\) do not broadcast"):
        x += ts.ones((4, 1), "f4", device=device)
    with pytest.raises(ValueError, match=r"assignment: shape \(3, 2\) does not broadcast"):
        x += ts.ones((3, 2), "f4", device=device)
