"""PyTorch's tensors. On CUDA they bring PyTorch's current stream and its allocator with them."""

from functools import cache, partial, reduce
from typing import Any

import torch

from tensight.array.core import Array, Shape
from tensight.array.dtypes import NAMES, named
from tensight.array.guards import Guard
from tensight.array.interop.kinds import Restorer, Viewer, host_result
from tensight.array.recording import Trace, recording
from tensight.backends import Allocator, ArraySpec, Buffer, Device, get_device
from tensight.backends.device import SMALL_RESULT

_OURS = {getattr(torch, name): named(name) for name in NAMES if name != "bfloat16"}


class _Storage(Buffer):
    """A tensor's memory. It holds the storage, since `model.half()` and the like give the tensor another.

    `resize_` moves a storage's own memory, so its address is asked for each time.
    """

    __slots__ = ("_end", "_start", "_storage")

    def __init__(self, device: Device, tensor: Any) -> None:
        self.device, self.nbytes, self.owner = device, 0, tensor
        self._storage = tensor.untyped_storage()
        self._start, self._end = (tensor.data_ptr() & -16) - self._storage.data_ptr(), self._storage.nbytes()

    @property
    def handle(self) -> Any:
        if self._storage.nbytes() < self._end:
            raise RuntimeError("this array shares a PyTorch tensor's storage, which has since been shrunk")
        return self._storage.data_ptr() + self._start

    def pin(self) -> None:
        if self.device.kind == "cpu":  # PyTorch refuses to resize a storage that NumPy has seen
            torch.empty(0, dtype=torch.uint8, device="cpu").set_(self._storage).numpy()


def _private(path: str) -> Any:
    """One of PyTorch's private functions, which are quicker than its public ones. None in a version without it."""
    return reduce(lambda inside, name: getattr(inside, name, None), path.split("."), torch)


def _allocator(place: Any, nbytes: int, like: ArraySpec | None = None) -> Allocator:
    shape, strides, dtype = like or ((nbytes,), (1,), named("uint8"))
    kind = getattr(torch, dtype.name)
    # What PyTorch's own compiler calls: it takes half the time, but knows only the current GPU.
    if torch.cuda.device_count() == 1 and (quick := _private("_C._dynamo.guards._empty_strided_cuda")):
        take = partial(quick, shape, strides, kind)
    else:
        take = partial(torch.empty(0, dtype=kind, device=place).new_empty_strided, shape, strides)
    return take, torch.Tensor.data_ptr


@cache
def _device(place: Any) -> Device:
    if place.type == "cpu":
        return get_device("cpu")
    if place.type != "cuda":
        raise TypeError(f"a PyTorch tensor on {place} cannot be used; move it to the CPU or to CUDA")
    # The public `current_stream` builds a Python object, which costs as much as our whole launch.
    current = _private("_C._cuda_getCurrentRawStream") or (
        lambda at: torch.cuda.current_stream(at).cuda_stream
    )
    return get_device(f"cuda:{place.index}").with_stream(
        partial(current, place.index), partial(_allocator, place), torch.cuda.OutOfMemoryError
    )


def _held_state(tensor: Any) -> int:
    """Its address, which `tensor.data = other` changes; or -1 if a call would now lose its gradient."""
    return -1 if tensor.requires_grad and torch.is_grad_enabled() else int(tensor.data_ptr())


def wrap(tensor: Any, operation: str) -> Array:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{operation}: this has no gradient, but a tensor requires one; pass tensor.detach(), or call it "
            "under torch.no_grad()"
        )
    if isinstance(trace := recording.get(), Trace):  # then the function holds it
        trace.watch(partial(_held_state, tensor), _held_state(tensor))
    dtype = named("bfloat16") if tensor.dtype is torch.bfloat16 else _OURS.get(tensor.dtype)
    if dtype is None:
        raise TypeError(f"{operation}: dtype {tensor.dtype} is not supported")
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    buffer, offset = _Storage(_device(tensor.device), tensor), (tensor.data_ptr() & 15) // dtype.itemsize
    return Array(buffer, dtype, tuple(tensor.shape), tensor.stride(), offset)


GUARD = Guard(
    "{x}.dtype, {x}.device, {x}_a & 15, host_device()",
    "{x}_a & -16",
    "if {x}.requires_grad and {x}_using() or {x}.is_neg(): return None\n{x}_a = {x}.data_ptr()",
    torch.is_grad_enabled,
    "{x}.stride()",
)


def _owner(owner: Any, handle: Any) -> Any:
    return owner


def _view(shape: Shape, strides: Shape, tensor: Any) -> Any:
    return tensor.as_strided(shape, strides)


def result_allocator(result: Buffer) -> Allocator | None:
    """On the CPU, a small result is a tensor from the start, which is quicker than converting a NumPy array."""
    quick = _private("_C._dynamo.guards._empty_strided_cpu")
    if not (quick and result.device.kind == "cpu" and result.owner and 0 < result.nbytes <= SMALL_RESULT):
        return None
    shape, strides, dtype = result.owner
    return partial(quick, shape, strides, getattr(torch, dtype.name)), torch.Tensor.data_ptr


def direct(like: Array) -> Restorer:
    if like.device.kind == "cuda" or result_allocator(like.buffer):
        return _owner
    return host_result(like, _from_numpy if like.dtype.kind == "V" else torch.from_numpy)


def restrider(like: Array) -> Viewer:
    return partial(_view, like.shape, like.strides)


def _from_numpy(host: Any) -> Any:
    """Several times as fast as DLPack."""
    if host.dtype.kind == "V":
        return torch.from_numpy(host.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(host)


def restore(array: Array) -> Any:
    owner = array.buffer.owner
    if not isinstance(owner, torch.Tensor) or _OURS.get(owner.dtype, array.dtype) != array.dtype:
        is_plain = array.device.kind == "cpu" and min(array.strides, default=0) >= 0 and not array.read_only
        return _from_numpy(array.library_view()) if is_plain else torch.from_dlpack(array)
    skip = (array.handle - owner.data_ptr()) // array.dtype.itemsize
    if not skip and owner.shape == array.shape and owner.stride() == array.strides:
        return owner
    if min(array.strides, default=0) < 0:
        return restore(array.copy())
    return owner.as_strided(array.shape, array.strides, owner.storage_offset() + skip if array.size else 0)
