"""PyTorch's tensors. On CUDA they bring PyTorch's current stream and its allocator with them."""

from collections.abc import Callable
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch

from tensight.array.core import Array, Shape, at_address, compact_strides
from tensight.array.dtypes import NAMES, named
from tensight.array.foreign import host_result
from tensight.backends import Buffer, Device, get_device
from tensight.kernel import DType

_OURS = {getattr(torch, name): named(name) for name in NAMES if name != "bfloat16"}


def _allocator(
    place: Any, device: Device, nbytes: int, like: tuple[Shape, DType] | None = None
) -> Callable[[], Buffer]:
    shape, dtype = (like[0], getattr(torch, like[1].name)) if like else ((nbytes,), torch.uint8)
    # A method of a tensor has fewer arguments to parse than `torch.empty`.
    create, strides = torch.empty(0, dtype=dtype, device=place).new_empty_strided, compact_strides(shape)

    def allocate() -> Buffer:
        try:
            tensor = create(shape, strides)
        except torch.OutOfMemoryError:  # PyTorch has emptied its pool and tried again
            raise device.out_of_memory(nbytes) from None
        return Buffer(device, nbytes, tensor.data_ptr(), tensor)

    return allocate


@cache
def _device(place: Any) -> Device:
    if place.type == "cpu":
        return get_device("cpu")
    if place.type != "cuda":
        raise TypeError(f"a PyTorch tensor on {place} cannot be used; move it to the CPU or to CUDA")
    # The public `current_stream` builds a Python object, which costs as much as our whole launch.
    stream = partial(torch._C._cuda_getCurrentRawStream, place.index)
    return get_device(f"cuda:{place.index}").borrowing(stream, partial(_allocator, place))


def wrap(tensor: Any, operation: str) -> Array:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{operation}: this has no gradient, but a tensor requires one; pass tensor.detach(), or call it "
            "under torch.no_grad()"
        )
    dtype = named("bfloat16") if tensor.dtype is torch.bfloat16 else _OURS.get(tensor.dtype)
    if dtype is None:
        raise TypeError(f"{operation}: dtype {tensor.dtype} is not supported")
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    return at_address(
        _device(tensor.device), tensor.data_ptr(), tensor, dtype, tuple(tensor.shape), tensor.stride()
    )


def describe(tensor: Any, key: list[Any], handles: list[Any]) -> bool:
    if (tensor.requires_grad and torch.is_grad_enabled()) or tensor.is_neg():
        return False
    key += (tensor.dtype, tensor.shape, tensor.stride(), tensor.device, (address := tensor.data_ptr()) & 15)
    handles.append(address & -16)
    return True


def direct(like: Array) -> Callable[[Buffer], Any] | None:
    if like.device.kind == "cuda":
        return attrgetter("owner")
    on_host = host_result(like)
    return lambda buffer: _from_numpy(on_host(buffer))


def _from_numpy(host: Any) -> Any:
    """Several times as fast as DLPack."""
    if host.dtype.kind == "V":
        return torch.from_numpy(host.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(host)


def restore(array: Array) -> Any:
    owner = array.buffer.owner
    if not isinstance(owner, torch.Tensor) or _OURS.get(owner.dtype, array.dtype) != array.dtype:
        is_plain = (
            array.device.kind == "cpu" and min(array.strides, default=0) >= 0 and not array.buffer.read_only
        )
        return _from_numpy(array.library_view()) if is_plain else torch.from_dlpack(array)
    skip = (array.handle - owner.data_ptr()) // array.dtype.itemsize
    if not skip and owner.shape == array.shape and owner.stride() == array.strides:
        return owner
    if min(array.strides, default=0) < 0:
        return restore(array.copy())
    return owner.as_strided(array.shape, array.strides, owner.storage_offset() + skip if array.size else 0)
