"""Other libraries' arrays go in, and the same kind comes out, on the same device."""

import numpy as np
import pytest

import tensight as ts
from support.devices import required
from support.dtypes import bf16

HOST = np.arange(24, dtype=np.float32).reshape(4, 6)
CALLS = [
    lambda x: ts.add(x, x[:1]),
    lambda x: ts.multiply(2, x.T[1:]),
    lambda x: ts.sum(x, axis=0),
    lambda x: ts.sum(x),
    lambda x: ts.transpose(x[1:]),
    lambda x: ts.reshape(x[:0], (0, 2)),
    lambda x: ts.astype(x, "int16"),
    lambda x: ts.greater(x, 5),
    lambda x: ts.take(x, ts.argmin(x, axis=0), 1, mode="clip"),
    lambda x: ts.concatenate([x, x]),
    lambda x: ts.zeros_like(x),
    lambda x: ts.matmul(x, x.T),
    lambda x: ts.einsum("ij,ik->kj", x, x),
    lambda x: ts.attention(x, x[:1], x[1:2]),
    lambda x: ts.max_pool2d(x[None], 2),
    lambda x: ts.conv2d(x, x[:2, :2]),
    lambda x: ts.linalg.det(x[:1, 2:3]),
    lambda x: ts.top_k(x, 2).values,
    lambda x: ts.nearest(x, x[1:, :]).indices,
    lambda x: ts.match(x, x).distances,
    ts.fuse(lambda x: x * x + 1),
    ts.compile(lambda x: (x - x.mean()).T),
]


@pytest.fixture(params=["torch-cpu", "torch-cuda", "cupy-cuda", "jax-cpu", "jax-cuda"])
def framework(request):
    """Functions to its arrays and back."""
    name, place = request.param.split("-")
    required(place)
    library = pytest.importorskip(name)
    if name == "torch":
        return lambda x: library.tensor(x, device=place), lambda x: x.cpu().numpy()
    if name == "cupy":
        return library.asarray, library.asnumpy
    return lambda x: library.device_put(x, library.devices(place)[0]), np.asarray


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(params=["cpu", "cuda"])
def place(request):
    required(request.param)
    return request.param


def test_results_are_of_the_caller_s_kind(framework):
    there, back = framework
    x = there(HOST)
    for call in [call for call in CALLS for _ in range(3)]:  # a call that repeats takes a shorter way
        found = call(x)
        assert (type(found), found.device) == (type(x), x.device)
        np.testing.assert_array_equal(back(found), call(HOST), strict=True)
    np.testing.assert_array_equal(back(x), HOST)


def test_host_arrays_come_back_from_another_device(device, torch):
    with ts.on(device):
        assert type(ts.sum(HOST, axis=0)) is np.ndarray
        assert torch.equal(ts.add(torch.ones(2), 1), torch.full((2,), 2.0))


def test_tensors_are_shared_both_ways(torch, place):
    tensor = torch.arange(12.0, device=place).reshape(3, 4)[1:, 1:]
    array = ts.asarray(tensor)
    assert array.device == required(place)
    array[0] = -1
    assert tensor[0].tolist() == [-1] * 3
    assert torch.from_dlpack(array).data_ptr() == ts.transpose(tensor).data_ptr() == tensor.data_ptr()
    assert torch.equal(torch.from_dlpack(array[::-1]), tensor.flip(0))


def test_bfloat16_tensors(torch, place):
    tensor = torch.linspace(-3, 3, 99, device=place).bfloat16()
    assert torch.equal(ts.multiply(tensor, tensor), tensor * tensor)
    assert ts.asarray(tensor).dtype == bf16
    assert torch.equal(torch.from_dlpack(ts.asarray(tensor) + 0), tensor)


def test_a_gradient_is_never_dropped_silently(torch, place):
    tensor = torch.ones(3, device=place, requires_grad=True)
    assert all(call(tensor).requires_grad for call in (ts.exp, ts.transpose, ts.compile(ts.sum)))
    with pytest.raises(RuntimeError, match="has no gradient"):
        ts.asarray(tensor)
    with torch.no_grad():
        assert ts.sum(tensor).item() == 3


def test_jax_tracing_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"exp: cannot be traced by jax\.jit"):
        jax.jit(ts.exp)(1.0)


def test_cuda_arrays_are_shared_through_both_interfaces(cupy):
    class Other:
        def __init__(self, array):
            self.array = array

        @property
        def __cuda_array_interface__(self):
            return self.array.__cuda_array_interface__

    array = ts.asarray(HOST, device="cuda")[:, 1:]
    assert cupy.asarray(array).data.ptr == cupy.from_dlpack(array).data.ptr == ts.asarray(Other(array)).handle
    np.testing.assert_array_equal(cupy.asarray(array).get(), HOST[:, 1:])


def test_pytorch_s_cuda_stream_and_allocator_are_used(cupy, torch):
    ours = ts.ones(1000, "f4", device="cuda")
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1000, device="cuda")
            torch.cuda._sleep(50_000_000)
            x += 1
            before = torch.cuda.memory_allocated()
            total = ts.cumsum(x)
            assert torch.cuda.memory_allocated() >= before + 4000
            assert (total * 2)[-1].item() == 2000
            assert np.asarray(ts.add(x, ours)).sum() == 2000
            del total


def test_operations_are_captured_in_a_pytorch_cuda_graph(cupy, torch):
    def work(x):
        y = ts.max_pool2d(ts.attention(x, x, ts.subtract(x, ts.mean(x, axis=0)))[None], 3, 1, 1)[0]
        y = ts.matmul(ts.conv2d(y, x[:3, :3], padding=1), ts.linalg.inv_ex(x[:8, :8])[0].repeat(16, 16))
        return ts.nearest(ts.tanh(y), x, 2).distances

    x, graph = torch.randn(500, 128, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(4):
        work(x)
    with torch.cuda.graph(graph):
        captured = work(x)
    x.normal_()
    graph.replay()
    assert torch.equal(captured, work(x))


def test_pytorch_s_cuda_memory_running_out_is_a_memory_error(cupy, torch):
    with pytest.raises(MemoryError, match="4,000,000,000,000 bytes"):
        ts.exp(torch.ones(1, device="cuda").expand(10**12))


def test_cuda_past_2_to_the_31_elements(cupy):
    x = ts.ones(2**31 + 7, "i1", device="cuda")
    x[-2] = 5
    assert ((x + x)[-3:].tolist(), x.sum().item(), x.argmax().item()) == ([2, 10, 2], 2**31 + 11, 2**31 + 5)
