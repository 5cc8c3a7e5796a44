"""CuPy's arrays, and through them any other array in CUDA memory."""

from collections.abc import Callable
from functools import cache
from typing import Any

import cupy

from tensight.array.core import Array, at_address
from tensight.array.dtypes import check_dtype
from tensight.backends import Buffer, Device, get_device


@cache
def _device(index: int) -> Device:
    return get_device(f"cuda:{index}")


def wrap(x: Any, operation: str) -> Array:
    if not isinstance(x, cupy.ndarray):
        x = cupy.from_dlpack(x) if hasattr(x, "__dlpack__") else cupy.asarray(x)
    memory, dtype, itemsize = x.data, x.dtype, x.itemsize
    device = _device(memory.device_id)
    check_dtype(dtype, device)
    for step in (memory.ptr, *x.strides):
        if step % itemsize:
            raise ValueError(f"{operation}: an array of {dtype} on CUDA must be aligned to {itemsize} bytes")
    return at_address(device, memory.ptr, x, dtype, x.shape, tuple([step // itemsize for step in x.strides]))


def describe(x: Any, key: list[Any], handles: list[Any]) -> bool:
    memory = x.data
    key += (cupy.ndarray, x.dtype, x.shape, x.strides, memory.device_id, (address := memory.ptr) & 15)
    handles.append(address & -16)
    return True


def direct(like: Array) -> Callable[[Buffer], Any]:
    return lambda buffer: cupy.ndarray(like.shape, like.dtype, buffer.owner)


def restore(array: Array) -> Any:
    owner = array.buffer.owner
    if type(owner) is cupy.cuda.MemoryPointer and not array.offset and array.is_contiguous:
        return cupy.ndarray(array.shape, array.dtype, owner)
    return array.library_view()
