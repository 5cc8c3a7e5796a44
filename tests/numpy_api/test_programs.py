"""Whole programs that were written for NumPy or for the array API standard."""

import copy

import numpy as np
import pytest

import tensight as ts
from examples import harris, icp
from support import processes
from tensight.algorithms import reduce


@pytest.mark.sweep("webgpu")
def test_harris_finds_numpy_s_corners(device):
    image = np.kron(np.random.default_rng(0).random((6, 8), np.float32), np.ones((9, 9), np.float32))
    corners, responses = harris.harris_corners(ts.asarray(image, device=device), 12)
    expected = harris.harris_corners(image, 12)
    assert str(corners.device).startswith(device)
    np.testing.assert_array_equal(np.asarray(corners), expected[0])
    np.testing.assert_allclose(np.asarray(responses), expected[1], 1e-4)


@pytest.mark.sweep("webgpu")
def test_icp_finds_the_motion(device):
    source, target, rotation, translation = icp.scene(300)
    found = icp.icp(*(ts.asarray(cloud, "float32", device) for cloud in (source, target)))
    assert str(found[0].device).startswith(device)
    assert np.allclose(found[0], rotation, atol=1e-3)
    assert np.allclose(found[1], translation, atol=1e-3)


def test_einops_keeps_arrays_on_their_device(device):
    einops, host = pytest.importorskip("einops.array_api"), np.arange(48, dtype="f4").reshape(4, 6, 2)
    x = ts.asarray(host, device=device)
    for call in (
        lambda x: einops.rearrange(x, "(h a) w c -> c h (a w)", a=2),
        lambda x: einops.reduce(x, "(h 2) (w 2) c -> h w c", "mean"),
        lambda x: einops.repeat(x, "h w c -> h (w 2) c"),
        lambda x: einops.pack([x, x[..., 0]], "h w *")[0],
    ):
        assert call(x).device == x.device
        np.testing.assert_array_equal(np.asarray(call(x)), call(host), strict=True)


@pytest.mark.exhaustive
def test_scikit_learn_s_pca_keeps_arrays_on_their_device(device):
    pytest.importorskip("sklearn")
    program = f"""
        import numpy as np, sklearn, tensight as ts
        from sklearn.decomposition import PCA
        host = np.random.default_rng(0).standard_normal((90, 4), np.float32) * np.float32([4, 3, 2, 1])
        for solver in ("full", "covariance_eigh"):
            expected = PCA(2, svd_solver=solver).fit_transform(host)
            with sklearn.config_context(array_api_dispatch=True):
                x = ts.asarray(host, device={device!r})
                found = PCA(2, svd_solver=solver).fit(x).transform(x)
            assert type(found) is ts.Array and found.device == x.device
            np.testing.assert_allclose(np.asarray(found), expected, atol=1e-4)
        print("done")
    """
    assert processes.run(program, SCIPY_ARRAY_API="1") == "done"


IDIOMS = """
f"{x.mean():.3f} {x[0, 0]:8.1e} {x[0]}", round(x[0, 1], 2), x.item(7), x.item(1, 2), x[1, 1] in x, x.itemsize
x.flatten(), x.T.ravel(), x.reshape(2, -1, order="F"), x.swapaxes(0, 1), x.diagonal(), x.trace(), x.dot(x.T)
x.std(), x.var(0), x.prod(1), x.round(1), x.real, x.imag, x.repeat(2, 0), x.compress([True, False, True], 0)
x.view("int32"), x.view("uint8")[:, 3::4], x.tobytes(), (x > 0).nonzero(), np.where(x > 0), x.argsort(0), divmod(x, 2)
x.sort(0), x, x.fill(3), x
(first := x[0, 0]), (row := list(x[1])), x.fill(0), first, row, x[0, 0, ...].fill(1), x
np.sum((x > 0).astype("u1"), 1, out=np.zeros_like(x[:, 0], "u1")), np.quantile(x[0].astype("f8"), 0.3, method="nearest")
np.add(x, 1, out=x) is x, np.sum(x, 0, out=x[0]), x.max(1, out=x[:, 0]), np.matmul(x[:, :4], x[:, :4], out=x[:, 2:]), x
np.add.reduce(x), np.maximum.reduce(x, axis=1), np.add.accumulate(x), np.subtract.outer(x[0], x[1])
np.add.at(x, ([0, 0], [1, 1]), 1), np.multiply(x, 2, out=x, where=x > 0), np.add(host, x, out=host.copy())
np.maximum.accumulate(x, 1), np.iscomplexobj(x), np.copyto(h := host.copy(), x), np.add.at(h, x.argmax(1) % 4, x), h
x + host, host[:, :4] @ x, np.where(host > 0, x, 0), np.concatenate([x, host]), np.copy(x, order="C")
np.zeros(3, "f4", like=x), np.arange(3, like=x), np.shape(x), np.ndim(x), np.array([x[0, 0], x.sum()])
"""


@pytest.mark.sweep("webgpu")
@pytest.mark.parametrize("line", IDIOMS.strip().splitlines())
def test_numpy_s_idioms(device, line):
    host = np.random.default_rng(0).standard_normal((4, 6), np.float32)
    found, expected = (
        eval(line, {"np": np, "x": x, "host": host[::-1]})
        for x in (ts.array(host, device=device), host.copy())
    )
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, str | bytes | bool | None):
            assert ours == theirs
        else:
            assert not isinstance(ours, ts.Array) or str(ours.device).startswith(device)
            np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (np.fft.fft, "no numpy.fft.fft"),
        (lambda x: np.resize(x, 2), "no numpy.resize"),
        (lambda x: np.add.reduceat(x, [0]), "no numpy.add.reduceat"),
        (lambda x: np.std(x, mean=x), "mean"),
        (lambda x: setattr(x, "shape", (9,)), "shape cannot be set"),
        (lambda x: x.byteswap(), "byteswap"),
        (lambda x: np.sum(x, out=x), r"out is float64 of shape \(3,\)"),
    ],
)
def test_what_is_missing_is_named(call, words):
    with pytest.raises((TypeError, AttributeError, ValueError), match=words):
        call(ts.ones(3))


def test_copies_are_made_when_asked_for():
    host = np.ones(3)
    x = ts.asarray(host, copy=False)
    copies = ts.asarray(host, copy=True), ts.asarray(x, copy=True), ts.array(x), copy.copy(x), x.get()
    host[0] = 5
    assert [float(each[0]) for each in (x, *copies)] == [5, 1, 1, 1, 1, 1]
    for refused in (lambda: ts.asarray(host, "f4", copy=False), lambda: ts.asarray([1], copy=False)):
        with pytest.raises(ValueError, match="copy"):
            refused()


def test_grids_from_slices():
    np.testing.assert_array_equal(np.asarray(ts.mgrid[:2, 1:7:2]), np.mgrid[:2, 1:7:2], strict=True)
    for pair in zip(ts.ogrid[:2, 0:1:3j], np.ogrid[:2, 0:1:3j], strict=True):
        np.testing.assert_array_equal(*map(np.asarray, pair), strict=True)


@pytest.mark.parametrize("place", [None, 0, 150_000, 299_999])
def test_any_and_all_that_stop_early_see_every_element(device, place, monkeypatch):
    monkeypatch.setitem(reduce._LEAST_TO_STOP, device, 1 << 17)
    host = np.zeros(300_000, bool)
    if place is not None:
        host[place] = True
    x = ts.asarray(host, device=device)
    assert bool(x.any()) == (place is not None) != bool((~x).all())
