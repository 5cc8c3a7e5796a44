"""PyTorch's tensors. On CUDA they bring PyTorch's current stream and its allocator with them."""

from functools import cache, partial
from typing import Any

import torch

from tensight.array.core import Array, at_address
from tensight.array.dtypes import DTYPES
from tensight.backends import Buffer, Device, get_device
from tensight.kernel import DType

_THEIRS = {dtype: getattr(torch, dtype.name) for dtype in DTYPES}
_OURS = {theirs: dtype for dtype, theirs in _THEIRS.items()}


def _allocate(
    place: Any, device: Device, nbytes: int, like: tuple[tuple[int, ...], DType] | None = None
) -> Buffer:
    shape, dtype = (like[0], _THEIRS[like[1]]) if like else (nbytes, torch.uint8)
    try:
        tensor = torch.empty(shape, dtype=dtype, device=place)
    except torch.OutOfMemoryError:  # PyTorch has emptied its pool and tried again
        raise device.out_of_memory(nbytes) from None
    return Buffer(device, nbytes, tensor.data_ptr(), tensor)


@cache
def _device(place: Any) -> Device:
    if place.type == "cpu":
        return get_device("cpu")
    if place.type != "cuda":
        raise TypeError(f"a PyTorch tensor on {place} cannot be used; move it to the CPU or to CUDA")
    # The public `current_stream` builds a Python object, which costs as much as our whole launch.
    stream = partial(torch._C._cuda_getCurrentRawStream, place.index)
    return get_device(f"cuda:{place.index}").borrowing(stream, partial(_allocate, place))


def wrap(tensor: Any, operation: str) -> Array:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{operation}: this has no gradient, but a tensor requires one; pass tensor.detach(), or call it "
            "under torch.no_grad()"
        )
    dtype = _OURS.get(tensor.dtype)
    if dtype is None:
        raise TypeError(f"{operation}: dtype {tensor.dtype} is not supported")
    tensor = tensor.resolve_neg()
    return at_address(
        _device(tensor.device), tensor.data_ptr(), tensor, dtype, tuple(tensor.shape), tensor.stride()
    )


def restore(array: Array) -> Any:
    owner, dtype = array.buffer.owner, _THEIRS[array.dtype]
    if not isinstance(owner, torch.Tensor) or owner.dtype != dtype:
        return torch.from_dlpack(array)
    skip = (array.handle - owner.data_ptr()) // array.dtype.itemsize
    if not skip and owner.shape == array.shape and owner.stride() == array.strides:
        return owner
    if min(array.strides, default=0) < 0:
        return restore(array.copy())
    return owner.as_strided(array.shape, array.strides, owner.storage_offset() + skip if array.size else 0)
