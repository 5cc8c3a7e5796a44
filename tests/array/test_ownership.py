"""An `Array` keeps the memory that it wraps, and respects memory that must not be written."""

import gc
import pickle
import sys
from copy import deepcopy

import numpy as np
import pytest

import tensight as ts
from support import processes
from support.devices import required
from tensight.array.interop import kinds
from tensight.backends import device as device_module


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    required(request.param)
    return request.param


@pytest.mark.parametrize("size", [32, 1024])
def test_a_parameter_s_values_outlive_a_change_of_dtype(place, size):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(size, size, device=place).requires_grad_(False)
    expected, ones = model.weight.cpu().numpy().copy(), torch.ones(size, device=place)
    array, holding = ts.asarray(model.weight), ts.compile(lambda x: ts.multiply(x, model.weight))
    holding(ones)
    model.half()
    reusing = [torch.full((size, size), torch.nan, device=place) for _ in range(4)]
    np.testing.assert_array_equal(np.asarray(array + 0), expected)
    assert holding(ones).cpu().numpy() == pytest.approx(expected, rel=1e-3, abs=1e-7)
    assert reusing[0].isnan().all()


def test_an_array_follows_a_storage_that_grows_and_refuses_one_that_shrank(place):
    torch = pytest.importorskip("torch")
    tensor = torch.arange(1000.0, device=place)
    array = ts.asarray(tensor[3:])
    holding = ts.compile(lambda x: x + array)
    assert holding(array).tolist() == list(range(6, 2000, 2))
    tensor.resize_(1 << 20)
    tensor[3] = -1
    assert array.tolist() == [-1, *range(4, 1000)]
    assert holding(array).tolist() == [-2, *range(8, 2000, 2)]
    tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="shrunk"):
        array.sum()


def test_a_storage_that_numpy_sees_through_an_array_cannot_move():
    torch = pytest.importorskip("torch")
    view = np.asarray(ts.asarray(tensor := torch.arange(4.0)))
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.resize_(1 << 20)
    assert view.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("part", [lambda x: x, lambda x: x[2:]])
def test_a_numpy_array_cannot_be_resized_under_an_array(part):
    host = np.arange(8.0)
    array = ts.asarray(part(host))
    with pytest.raises(ValueError, match="cannot resize"):
        host.resize(1 << 20, refcheck=False)
    assert array.tolist() == part(np.arange(8.0)).tolist()
    del array
    host.resize(16, refcheck=False)


def test_a_jax_array_s_values_outlive_its_deletion_and_are_read_only(place):
    jax = pytest.importorskip("jax")
    there = jax.devices(place)[0]
    source = (jax.device_put(np.arange(1 << 16, dtype="f4"), there) + 0).block_until_ready()
    array = ts.asarray(source)
    with pytest.raises(ValueError, match="read-only"):
        array[1:][0] = 7
    source.delete()
    jax.block_until_ready([jax.device_put(np.full(1 << 16, -1, "f4"), there) + 0 for _ in range(4)])
    assert array.tolist() == list(range(1 << 16))


def test_a_jax_array_may_be_donated_right_after_a_call(cupy):
    jax = pytest.importorskip("jax")
    clear = jax.jit(lambda x: x * 0, donate_argnums=0)
    slow = cupy.RawKernel(
        'extern "C" __global__ void slow() { for (long long t = clock64(); clock64() - t < 50000000;) {} }',
        "slow",
    )
    for _ in range(4):
        x = jax.numpy.ones(1 << 16, device=jax.devices("cuda")[0]).block_until_ready()
        slow((1,), (1,), ())
        total = ts.sum(x)
        clear(x).block_until_ready()
        assert float(total) == 1 << 16


def test_another_library_s_array_is_kept_alive(place):
    class Other:
        def __init__(self, array):
            self.__dict__["array"] = array

        def __dlpack__(self, **options):
            return self.array.__dlpack__(**options)

        def __dlpack_device__(self):
            return self.array.__dlpack_device__()

    array = ts.asarray(Other(ts.arange(1 << 16, dtype="f4", device=place)))
    gc.collect()
    reusing = [ts.full(1 << 16, -1, "f4", device=place) for _ in range(4)]
    assert (array.tolist(), reusing[-1][0].item()) == (list(range(1 << 16)), -1)


def test_an_array_that_was_read_on_pytorch_s_stream_is_not_overwritten_early(cupy):
    torch = pytest.importorskip("torch")
    for _ in range(3):
        ours = ts.ones(1000, "f4", device="cuda")
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            x = torch.ones(1000, device="cuda")
            torch.cuda._sleep(50_000_000)
            total = ts.add(x, ours)
        ours[:] = 5
        stream.synchronize()
        assert total.tolist() == [2] * 1000


@pytest.mark.parametrize("shape", [(3,), (1, 3), (2, 3)])
def test_a_broadcast_view_and_its_views_are_read_only(device, shape):
    host = np.float32([1, 2, 3])
    for source in (host, ts.asarray(host, device=device)):
        view = ts.broadcast_to(source, shape)
        for _ in range(3):
            for target in (view, view[0:1], view.T, ts.transpose(view), ts.expand_dims(view, 0)[0]):
                with pytest.raises(ValueError, match="read-only"):
                    target[0] = 9
        with pytest.raises(ValueError, match="read-only"):
            view += 1
        assert source.tolist() == [1, 2, 3]
        (copy := ts.copy(view))[0] = 9
        assert copy.max() == 9


def test_an_array_on_metal_is_refused_by_name():
    class OnMetal:
        __dlpack__ = None

        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(TypeError, match="sum: an array on Metal"):
        ts.sum(OnMetal())


def test_a_library_whose_import_is_blocked_is_passed_over(monkeypatch):
    class Wanting(np.ndarray):
        requires_grad = True

    for library in ("torch", "cupy", "jax"):
        monkeypatch.setitem(sys.modules, library, None)
    assert kinds._classify(np.ndarray) is kinds.kind_of(np.ndarray)
    assert ts.matmul(np.ones(2).view(Wanting), np.ones(2)) == 2


def test_a_python_whose_objects_are_laid_out_otherwise_gets_addresses_from_numpy(monkeypatch):
    host = np.arange(5.0)[2:]
    assert device_module._address_reader() is device_module._address_from_header
    monkeypatch.setattr(device_module, "_HEADER_BYTES", device_module._HEADER_BYTES + 8)
    assert (
        device_module._address_reader()(host) == host.ctypes.data != device_module._address_from_header(host)
    )


def test_a_pytorch_without_its_private_functions_is_called_publicly(cupy):
    pytest.importorskip("torch")
    program = """
        import torch, tensight as ts
        from tensight.array.interop import torch_arrays
        assert torch_arrays._private("_C._dynamo.guards._empty_strided_cuda")
        del torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getCurrentRawStream
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1000, device="cuda")
            ts.sum(x)
            torch.cuda._sleep(50_000_000)
            print(ts.sum(x + 1).item())
    """
    assert processes.run(program) == "1000.0"


def test_a_device_pickles_as_its_name(device):
    found = required(device)
    assert pickle.loads(pickle.dumps(found)) is deepcopy(found) is found
