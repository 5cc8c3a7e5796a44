"""The logic of the kernels that only CUDA uses, run on other devices."""

from itertools import chain

import numpy as np
import pytest
import scipy.linalg

import tensight as ts
from tensight import kernel as k
from tensight.array import launch
from tensight.ops.linalg.kernels import cuda_cusolver, small_matrices


@k.kernel(subgroup=True)
def _factorise_in_two_lanes(a, out, *, size):
    lane, subgroup = k.position()
    thread = subgroup * k.target().lanes + lane
    matrix = [a.load_wide((thread // 2 * size + row) * size, size) for row in range(size)]
    found = small_matrices.svd(matrix, two_lanes=True)
    inverse = small_matrices.solve(matrix, small_matrices.identity(size, a.dtype), two_lanes=True).x
    scaled = [[entry * value for entry, value in zip(row, found.values, strict=True)] for row in found.u]
    out.store_wide(thread * 3 * size * size, list(chain(*scaled, *found.vt, *inverse)))


@pytest.mark.parametrize("size", [2, 3])
def test_both_lanes_of_a_matrix_get_the_whole_result(size):
    a = np.random.default_rng(0).standard_normal((16, size, size))
    out = ts.asarray(np.zeros((32, 3, size, size)))
    launch(_factorise_in_two_lanes, 32 // out.device.target.lanes, ts.asarray(a), out, size=size)
    first, second = np.asarray(out)[::2], np.asarray(out)[1::2]
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first[:, 0] @ first[:, 1], a, atol=1e-14)
    np.testing.assert_allclose(first[:, 2], np.linalg.inv(a), rtol=1e-10)


def test_rows_are_put_where_the_library_s_pivots_say(monkeypatch):
    def factorise(matrix, pivots, failed):
        factors, rows, status = scipy.linalg.lapack.dgetrf(matrix.T)
        matrix[...], pivots[...], failed[...] = factors.T, rows + 1, status > 0

    def substitute(factors, rhs):
        rhs[...] = scipy.linalg.lu_solve((factors.T, np.arange(len(factors))), rhs.T).T

    monkeypatch.setattr(cuda_cusolver, "_factorise", factorise)
    monkeypatch.setattr(cuda_cusolver, "_substitute", substitute)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((2, 37, 37)), rng.standard_normal((2, 37, 6))[..., ::-2]
    for right, expected in (None, np.linalg.inv(a)), (ts.asarray(b), np.linalg.solve(a, b)):
        x, failed = np.zeros(expected.shape), np.ones(2, bool)
        cuda_cusolver.solve(ts.asarray(a), right, ts.asarray(x), ts.asarray(failed))
        np.testing.assert_allclose(x, expected, atol=1e-11)
        assert not failed.any()
