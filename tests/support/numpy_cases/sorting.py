"""Sorting, searching, sets and quantiles."""

import numpy as np

from support.numpy_cases import Case


def cases(rng):
    x = rng.integers(-9, 9, (6, 9)).astype(np.float32)
    holed = np.where(rng.random(x.shape) < 0.1, np.nan, x)
    edges, voxels = np.float32([-3, 0, 0, 4]), rng.integers(0, 3, (40, 3), np.int32)
    labels, few = voxels[:, 0] + 3 * voxels[:, 1], np.int32([7, 2, 11, 2])

    yield Case("sort", holed, axis=0)
    yield Case("sort", holed, axis=None, kind="stable")
    yield Case("sort", x[:0])
    yield Case("argsort", holed, stable=True)
    yield Case("lexsort", (x[0], x[1] // 6))
    yield Case("lexsort", voxels.T)
    yield Case("partition", holed, (2, -3)).given(compared=lambda found: np.asarray(found)[:, [2, -3]])
    yield Case("argpartition", x[0], 4).given(compared=lambda found: x[0][np.asarray(found)[4]])
    yield Case("searchsorted", edges, holed)
    yield Case("searchsorted", x[0], 2.5, "right", np.argsort(x[0]))
    yield Case("digitize", holed, edges)
    yield Case("digitize", holed, edges[::-1]).given(is_sweep=True)
    yield Case("digitize", holed, edges[::-1], right=True).given(is_sweep=True)

    yield Case("unique", holed)
    yield Case("unique", voxels, True, True, True, axis=0)
    yield Case("unique", voxels.T, axis=-1).given(is_sweep=True)
    yield Case("unique", labels[:0], True, True, True).given(is_sweep=True)
    yield Case("unique_all", labels)
    yield Case("unique_counts", holed)
    yield Case("unique_inverse", voxels)
    yield Case("unique_values", labels).given(reference=np.unique)
    yield Case("isin", labels, few)
    yield Case("isin", labels, few[:0], invert=True)
    yield Case("intersect1d", labels, few, return_indices=True)
    yield Case("intersect1d", labels, few)
    yield Case("union1d", labels, few)
    yield Case("setdiff1d", labels, few)

    yield Case("median", holed, axis=1)
    yield Case("median", voxels, keepdims=True).given(is_sweep=True)
    yield Case("median", x[:0], axis=0)
    yield Case("median", np.float32([[1, np.inf], [np.inf, np.inf], [3, 4]]), axis=1)
    yield Case("nanmedian", holed, axis=1)
    yield Case("quantile", x.reshape(2, 3, 9), [0, 0.3, 1], axis=(0, 2), keepdims=True)
    yield Case("nanquantile", holed, 0.3, axis=1, method="midpoint")
    yield Case("percentile", labels, [10, 75], method="nearest")
    yield Case("percentile", labels, [10, 75], method="higher").given(is_sweep=True)
    yield Case("nanpercentile", holed, 40, axis=1, method="lower")
