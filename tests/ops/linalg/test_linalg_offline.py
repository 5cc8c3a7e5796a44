"""The kernels must compile as CUDA where no GPU can run them."""

import numpy as np
import pytest

import tensight as ts
from support.offline import CompileForCuda
from tensight.ops.linalg.kernels import gpu_blocked_lu


@pytest.mark.exhaustive
def test_every_kernel_compiles_as_cuda(monkeypatch):
    pytest.importorskip("cupy")
    device = CompileForCuda(80, tensor_cores=False)
    for shape, dtype in ((3, 3), "f4"), ((8, 8), "f8"), ((20, 20), "f8"):
        a = ts.asarray(np.zeros((5, *shape), dtype), device=device)
        ts.linalg.svd_ex(a)
        ts.linalg.inv_ex(a)
        ts.linalg.solve_ex(a, ts.asarray(np.zeros((shape[0], 9), dtype), device=device))
        ts.linalg.det(a)
    ts.linalg.svd_ex(ts.asarray(np.zeros((300, 3), "f4"), device=device))
    monkeypatch.setitem(gpu_blocked_lu.LARGEST, "cuda", 66)
    for size in 65, 67:
        ts.linalg.inv_ex(ts.asarray(np.zeros((size, size), "f4"), device=device))
    names = {cubin.name.removesuffix("_kernel") for cubin in device.built}
    assert {
        "svd_per_lane",
        "solve_per_lane",
        "solve_per_column",
        "det_per_lane",
        "jacobi_svd",
        "qr_factorise_tiles",
        "qr_apply_q",
        "blocked_lu_factorise",
        "blocked_lu_substitute",
        "pivots_to_permutation",
        "permute_rows",
    } <= names
