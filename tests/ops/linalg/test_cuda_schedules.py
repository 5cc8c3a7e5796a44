"""The logic of the schedules that only CUDA takes, run on other devices."""

from itertools import chain

import numpy as np
import pytest
import scipy.linalg

import tensight as ts
from tensight import kernel as k
from tensight.array import launch
from tensight.ops.linalg.kernels import cuda_cusolver, small_matrices


@k.kernel(subgroup=True)
def _by_twins(a, out, *, size):
    lane, subgroup = k.position()
    item = subgroup * k.target().lanes + lane
    matrix = [a.load_wide((item // 2 * size + row) * size, size) for row in range(size)]
    found = small_matrices.svd(matrix, twins=True)
    inverse = small_matrices.solve(matrix, small_matrices.identity(size, a.dtype), twins=True).x
    scaled = [[entry * value for entry, value in zip(row, found.values, strict=True)] for row in found.u]
    out.store_wide(item * 3 * size * size, list(chain(*scaled, *found.vt, *inverse)))


@pytest.mark.parametrize("size", [2, 3])
def test_twin_lanes_both_get_the_whole_result(size):
    a = np.random.default_rng(0).standard_normal((16, size, size))
    out = ts.asarray(np.zeros((32, 3, size, size)))
    launch(_by_twins, 32 // out.device.target.lanes, ts.asarray(a), out, size=size)
    first, second = np.asarray(out)[::2], np.asarray(out)[1::2]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first[:, 0] @ first[:, 1], a, atol=1e-14)
    np.testing.assert_allclose(first[:, 2], np.linalg.inv(a), rtol=1e-10)


def test_rows_are_put_where_the_library_s_pivots_say(monkeypatch):
    def factorise(columns, pivots, failed):
        factors, rows, status = scipy.linalg.lapack.dgetrf(columns.T)
        columns[...], pivots[...], failed[...] = factors.T, rows + 1, status > 0

    def substitute(factors, columns):
        columns[...] = scipy.linalg.lu_solve((factors.T, np.arange(len(factors))), columns.T).T

    monkeypatch.setattr(cuda_cusolver, "_factorise", factorise)
    monkeypatch.setattr(cuda_cusolver, "_substitute", substitute)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 37, 37)), rng.standard_normal((2, 37, 6))[..., ::-2]
    for right, expected in (None, np.linalg.inv(a)), (ts.asarray(b), np.linalg.solve(a, b)):
        x, failed = np.zeros(expected.shape), np.ones(2, bool)
        cuda_cusolver.solve(ts.asarray(a), right, ts.asarray(x), ts.asarray(failed))
        np.testing.assert_allclose(x, expected, atol=1e-11)
        assert not failed.any()
