"""Linear algebra with other libraries' arrays, under `compile`, and with 64-bit indices."""

import numpy as np
import pytest

import tensight as ts
from tensight.array import launching


def well_conditioned(*shape):
    return np.random.default_rng(0).standard_normal(shape, "f4") + 2 * shape[-1] * np.eye(
        *shape[-2:], dtype="f4"
    )


@pytest.mark.parametrize("size", [3, 70])
def test_tensors_come_back_as_tensors(size):
    torch = pytest.importorskip("torch")
    a = torch.from_numpy(well_conditioned(2, size, size)).mT
    torch.testing.assert_close(ts.linalg.inv(a), torch.linalg.inv(a))
    torch.testing.assert_close(ts.linalg.svd(a).S, torch.linalg.svdvals(a), rtol=1e-5, atol=0)
    assert ts.linalg.inv_ex(a[0]).failed.shape == torch.Size([])


def test_numpy_s_functions_stay_on_the_device(device):
    host = well_conditioned(5, 3, 3)
    a = ts.asarray(host, device=device)
    for function in (
        np.linalg.inv,
        np.linalg.det,
        lambda x: np.linalg.svd(x).S,
        lambda x: np.linalg.solve(x, x),
    ):
        assert function(a).device == a.device
        np.testing.assert_allclose(np.asarray(function(a)), function(host), rtol=2e-6, atol=1e-6)


@pytest.mark.sweep("webgpu", keep=lambda size: size == 3)
@pytest.mark.parametrize("size", [3, 13])
def test_the_forms_with_a_mask_replay(device, size):
    @ts.compile
    def norm_of_inverse(a):
        inverse, singular = ts.linalg.inv_ex(a)
        return ts.linalg.svd_ex(inverse).S[:, 0], singular

    for scale in 1, 5:
        a = well_conditioned(9, size, size) * scale
        norm, singular = map(np.asarray, norm_of_inverse(ts.asarray(a, device=device)))
        np.testing.assert_allclose(norm, 1 / np.linalg.svd(a).S[:, -1], rtol=5e-6)
        assert not singular.any()


@pytest.mark.parametrize("size", [2, 12])
def test_kernels_are_right_with_64_bit_indices(device, monkeypatch, size):
    if device == "webgpu":
        pytest.skip("a WebGPU binding is never that long")
    monkeypatch.setattr(launching, "_INT32_REACH", 0)
    host = well_conditioned(23, size, size)
    a = ts.asarray(host, device=device)
    u, values, vt = map(np.asarray, ts.linalg.svd(a))
    np.testing.assert_allclose(u * values[:, None] @ vt, host, atol=1e-4)
    np.testing.assert_allclose(np.asarray(ts.linalg.inv(a)), np.linalg.inv(host), atol=1e-6)
    np.testing.assert_allclose(np.asarray(ts.linalg.det(a)), np.linalg.det(host), rtol=1e-5)
