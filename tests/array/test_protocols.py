import pickle

import numpy as np
import pytest

import tensight as ts
from support.arrays import check

HOST = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_numpy_s_functions_stay_on_the_device(device):
    x = ts.asarray(HOST, device=device)
    calls = [
        lambda x: np.add(x, 1),
        lambda x: np.float32(2) * np.exp(x - x),
        lambda x: np.sum(x, axis=0, keepdims=True),
        np.transpose,
        lambda x: np.reshape(x, -1),
        lambda x: np.concatenate([x, x], axis=1),
        lambda x: np.where(x > 2, x, np.clip(x, 1, 2)),
    ]
    for call in calls:
        assert call(x).device == x.device
        check(call(x), call(HOST))


@pytest.mark.parametrize(
    "call", [np.fft.fft, np.frexp, np.subtract.reduce, lambda x: np.add.reduceat(x, [0])]
)
def test_a_numpy_function_that_we_lack_raises(call):
    with pytest.raises(TypeError, match=r"tensight has no (numpy|subtract)\."):
        call(ts.asarray(HOST))


def test_scalars_iteration_repr_and_pickling(device):
    x = ts.asarray(HOST, device=device)
    assert (float(x[1, 2]), int(x[0, 1]), bool(x[0, 0]), "abc"[x[0].argmax()]) == (5, 1, False, "c")
    assert [row.tolist() for row in x] == HOST.tolist()
    assert (
        repr(x)
        == f"Array([[0., 1., 2.],\n       [3., 4., 5.]], shape=(2, 3), dtype=float32, device='{x.device}')"
    )
    with pytest.raises(ValueError, match=r"shape \(2, 3\)"):
        bool(x)
    again = pickle.loads(pickle.dumps(x.T))
    assert again.device == x.device
    check(again, HOST.T)


def test_dlpack_shares_memory_unless_that_is_unsafe():
    x = ts.asarray(HOST.copy())
    assert np.shares_memory(np.from_dlpack(x.T), np.asarray(x))
    assert np.from_dlpack(x[::-1]).strides == (12, 4)
    with pytest.raises(BufferError):
        x[::-1].__dlpack__(copy=False)


def test_webgpu_arrays_cannot_be_shared(minimal_webgpu):
    with pytest.raises(BufferError, match="webgpu:0"):
        np.from_dlpack(ts.asarray(HOST, device=minimal_webgpu))


def test_a_masked_array_is_refused():
    with pytest.raises(TypeError, match="sum: a masked array"):
        ts.sum(np.ma.array([1, 2], mask=[0, 1]))


def test_running_out_of_memory_names_the_size_and_leaves_the_device_usable(device):
    with pytest.raises(MemoryError, match="4,000,000,000,000,000 bytes"):
        ts.zeros(10**15, "f4", device=device)
    assert ts.ones(3, "f4", device=device).sum().item() == 3


@pytest.mark.parametrize("index", [5, -1, slice(None, None, 2), [4, 0, 1], np.arange(6) > 2])
def test_flat_reads_and_writes_a_view_in_row_major_order(device, index):
    x, host = ts.array(HOST, device=device).T, HOST.copy().T
    before = x.flat[index]
    x.flat[index] = host.flat[index] = 9 if type(index) is int else [7, 8]
    assert before.tolist() == HOST.T.flat[index].tolist()
    assert list(x.flat) == np.asarray(x.flat).tolist() == list(host.flat)
    assert (x.flat == 7).tolist() == (host.flat == 7).tolist()
    with pytest.raises(IndexError):
        x.flat[6] = 0


def test_numpy_saves_arrays_and_makes_indices_from_them(device, tmp_path):
    x = ts.asarray(HOST, device=device)
    np.save(tmp_path / "x.npy", x)
    np.savez(tmp_path / "x.npz", x=x)
    np.savetxt(tmp_path / "x.txt", x)
    with np.load(tmp_path / "x.npz") as archive:
        for found in np.load(tmp_path / "x.npy"), archive["x"], np.loadtxt(tmp_path / "x.txt"):
            assert found.tolist() == HOST.tolist()
    for indices in np.diag_indices_from, np.triu_indices_from, np.tril_indices_from:
        assert x[indices(x[:, :2])].tolist() == HOST[indices(HOST[:, :2])].tolist()


def test_an_element_as_a_key_says_how_to_get_its_number():
    with pytest.raises(TypeError, match=r"unhashable.*x\.item\(\)"):
        {1: "a"}[ts.asarray([1])[0]]
