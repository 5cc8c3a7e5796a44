"""Nearest neighbours by float64 brute force."""

import numpy as np

import tensight as ts
from tensight.ops.neighbors.lower import SetPairs
from tensight.ops.neighbors.match import match_sets


def descriptors(rng, count, width, dtype):
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=(count, width)).astype(dtype)
    return rng.integers(0, 256, (count, width), np.uint8).view(dtype)


def with_partners(rng, a, b):
    """`b`, with some of its rows replaced by near copies of rows of `a`."""
    count = min(len(a), len(b)) // 2
    near = a[rng.choice(len(a), count)]
    near = np.where(rng.random(near.shape) < rng.random((count, 1)) * 0.7, b[:count], near)
    return rng.permutation(np.concatenate([near, b[count:]]))


def all_distances(a, b, metric):
    """Infinite for a pair that has no distance."""
    if metric == "hamming":
        return np.bitwise_count(a.view(np.uint8)[:, None] ^ b.view(np.uint8)).sum(2).astype(float)
    a, b = a.astype(float), b.astype(float)
    with np.errstate(invalid="ignore"):
        if metric == "cosine":
            a, b = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
        squares = np.array([((row - b) ** 2).sum(1) for row in a]).reshape(len(a), len(b))
    return np.nan_to_num(squares / 2 if metric == "cosine" else np.sqrt(squares), nan=np.inf, posinf=np.inf)


def check_nearest(device, a, b, k, metric="l2"):
    with ts.on(device):
        distances, indices = ts.nearest(a, b, k, metric=metric)
    assert (distances.dtype, indices.dtype) == (np.float32, np.int32)
    assert distances.shape == indices.shape == (len(a), k)
    table = np.pad(all_distances(a, b, metric), ((0, 0), (0, k)), constant_values=np.inf)
    order = np.argsort(table, axis=1, kind="stable")[:, :k]
    expected = np.take_along_axis(table, order, 1)
    rounding = {"rtol": 1e-6, "atol": 2e-7 if metric == "cosine" else 0}
    np.testing.assert_allclose(distances, expected, **rounding)
    np.testing.assert_array_equal(indices < 0, np.isinf(expected))
    # Another index is right only if its distance is the same to float32 rounding, and it is not a repeat.
    np.testing.assert_allclose(np.take_along_axis(table, indices, 1), expected, **rounding)
    assert all(len(set(row[row >= 0])) == (row >= 0).sum() for row in indices)
    if a.dtype.kind != "f" and b.dtype.kind != "f" and metric != "cosine" and a.shape[1] <= 64:
        np.testing.assert_array_equal(indices, np.where(np.isinf(expected), -1, order))


def check_match(device, a, b, metric="l2", max_distance=None, ratio=None, mutual=False):
    with ts.on(device):
        found = ts.match(a, b, metric=metric, max_distance=max_distance, ratio=ratio, mutual=mutual)
    table = all_distances(a, b, metric)
    nearest = table.argmin(1)
    best, second = np.sort(np.pad(table, ((0, 0), (0, 1)), constant_values=np.inf), axis=1)[:, :2].T
    keep = best < (np.inf if max_distance is None else max_distance)
    if ratio is not None:
        keep &= np.isfinite(second) & (best < ratio * second)
    if mutual:
        keep &= table.argmin(0)[nearest] == np.arange(len(a))
    assert (found.indices.dtype, found.distances.dtype) == (np.int32, np.float32)
    np.testing.assert_array_equal(found.indices, np.stack([np.flatnonzero(keep), nearest[keep]], 1))
    np.testing.assert_allclose(found.distances, best[keep], rtol=1e-6, atol=2e-7 if metric == "cosine" else 0)
    return int(keep.sum())


def check_sets(device, dtype, capacity, changed=None):
    """With `changed`, a function of each set, they are searched as SIFT's are."""
    rng = np.random.default_rng(0)
    first = descriptors(rng, capacity, 128, dtype)
    sets = [first, *(with_partners(rng, first, descriptors(rng, n, 128, dtype)) for n in (131, 0, 1, 2, 389))]
    sets = list(map(changed or np.asarray, sets))
    sizes = np.array([len(rows) for rows in sets])
    a, b = np.array([(0, 1), (5, 0), (2, 0), (0, 2), (0, 3), (3, 0), (1, 4), (1, 5), (0, 5), (1, 1)]).T
    firsts = sizes.cumsum() - sizes
    spans = ts.asarray(np.int32([firsts[a], sizes[a], firsts[b], sizes[b]]), device=device)
    found = match_sets(
        ts.asarray(np.concatenate(sets), device=device), SetPairs(spans, capacity), 0.8, bool(changed)
    )
    indices, distances, counts = map(np.asarray, found)
    for number, count in enumerate(counts):
        alone = ts.match(sets[a[number]], sets[b[number]], ratio=0.8, mutual=True)
        np.testing.assert_array_equal(indices[number, :count], alone.indices)
        np.testing.assert_allclose(distances[number, :count], alone.distances, rtol=1e-6)
    return int(counts.sum())
