"""`unique` of many integers, which counts those of a narrow range instead of sorting them."""

import numpy as np
import pytest

import tensight as ts


@pytest.mark.parametrize(
    ("dtype", "least", "span"),
    [
        ("i1", -128, 256),
        ("u2", 65_000, 535),
        ("i4", -(2**31), 60_000),
        ("u4", 2**32 - 9, 9),
        ("i4", 7, 1),
        ("i8", 2**63 - 5000, 5000),
        ("i4", -(2**31), 2**32),
    ],
)
def test_it_agrees_with_numpy(device, dtype, least, span):
    if dtype == "i8" and "webgpu" in str(device):
        pytest.skip("WebGPU has no int64")
    labels = np.random.default_rng(0).integers(least, least + span, (257, 520), dtype)
    given, labels = ts.asarray(labels, device=device)[:, ::2].T, labels[:, ::2].T
    for found, expected in zip(
        *(xp.unique(x, False, True, True) for xp, x in ((ts, given), (np, labels))), strict=True
    ):
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(ts.unique(given), np.unique(labels), strict=True)
    np.testing.assert_array_equal(ts.unique_counts(given).counts, np.unique_counts(labels).counts)
