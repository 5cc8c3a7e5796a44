"""Finding, taking and counting. Functions that write in place are in `numpy_api/test_selection.py`."""

import numpy as np

from support.numpy_cases import Case


def cases(rng):
    x = rng.normal(size=(7, 9)).astype("f4")
    mask, labels, weights = x > 0, rng.integers(0, 6, 63), rng.random(63).astype("f4")
    special = np.float32([0, -0.0, np.nan, 1, np.inf])

    yield Case("nonzero", mask)
    yield Case("nonzero", special)
    yield Case("nonzero", mask[:0])
    yield Case("flatnonzero", mask)
    yield Case("argwhere", mask)
    yield Case("argwhere", np.array(True))
    yield Case("take_along_axis", x, np.argsort(x)[:, :4] - 9, 1)
    yield Case("take_along_axis", x, labels[:2, None], axis=0).given(is_sweep=True)
    yield Case("take_along_axis", x, labels, None).given(is_sweep=True)
    yield Case("compress", mask[0, :5], x, axis=1)
    yield Case("compress", [True, False, True], x)
    yield Case("extract", mask, x)
    yield Case("delete", x, [0, -1, 0], 1)
    yield Case("delete", x, slice(1, None, 2), axis=0).given(is_sweep=True)
    yield Case("delete", x, mask.ravel())
    yield Case("delete", x, 3).given(is_sweep=True)
    yield Case("repeat", x, 3, axis=0)
    yield Case("repeat", x, 0)
    yield Case("repeat", x, np.array([0, 2, 0, 0, 3, 1, 0]), 0)
    yield Case("repeat", x, [1] * 8 + [2], -1).given(is_sweep=True)

    yield Case("bincount", labels)
    yield Case("bincount", labels, weights, minlength=9)
    yield Case("bincount", labels[:0], minlength=2)
    yield Case("bincount", labels.astype("u1"), minlength=256).given(is_sweep=True)
    # Values on the edges, and as near to them as float32 gets.
    tenths = (np.arange(-2, 13) / 10).astype("f4")
    near = np.concatenate(
        [tenths, np.nextafter(tenths, np.float32(2)), np.nextafter(tenths, np.float32(-2)), special]
    )
    near = near[(near == 0) | ~(abs(near) < 1e-30)]  # WebGPU may take subnormal numbers for zero
    yield Case("histogram", near, 10, (0, 1))
    yield Case("histogram", near, np.arange(11) / 10)
    yield Case("histogram", near, [-np.inf, 0.1, 0.1, 0.9, np.inf])
    yield Case("histogram", x)
    yield Case("histogram", x[:0])
    yield Case("histogram", x.ravel(), 5, weights=weights, density=True).given(is_sweep=True)
    yield Case("histogram", labels, 5).given(is_sweep=True)
    yield Case("histogram2d", x[0], x[1], bins=(3, 4))
    yield Case("histogram2d", x[0], x[1], [-1, 0, 2], density=True).given(is_sweep=True)
    yield Case("histogramdd", x[:3], [2] * 9, [(-2, 2)] + [None] * 8).given(is_sweep=True)
    yield Case("histogramdd", [x[0], x[1], x[2]], 2)
