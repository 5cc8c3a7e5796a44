"""CuPy's arrays, and through them any other array in CUDA memory."""

from functools import cache, partial
from typing import Any

import cupy

from tensight.array.core import Array, Shape, at_address
from tensight.array.dtypes import check_dtype
from tensight.array.guards import Guard
from tensight.array.interop.kinds import Restorer, Viewer
from tensight.backends import Device, get_device


@cache
def _device(index: int) -> Device:
    return get_device(f"cuda:{index}")


def wrap(x: Any, operation: str) -> Array:
    is_cupy_s, read_only = isinstance(x, cupy.ndarray), False
    if not is_cupy_s and hasattr(x, "__dlpack__"):
        x = cupy.from_dlpack(x)
    elif not is_cupy_s:
        x, read_only = cupy.asarray(x), bool(x.__cuda_array_interface__["data"][1])
    memory, dtype, itemsize = x.data, x.dtype, x.itemsize
    device = _device(memory.device_id)
    check_dtype(dtype, device)
    for step in (memory.ptr, *x.strides):
        if step % itemsize:
            raise ValueError(f"{operation}: an array of {dtype} on CUDA must be aligned to {itemsize} bytes")
    # Any other library reuses freed memory in the order of its own stream, which knows nothing of our kernels.
    owner = x if is_cupy_s else device.held_until_idle(x)
    strides = tuple([step // itemsize for step in x.strides])
    return at_address(device, memory.ptr, owner, dtype, x.shape, strides, read_only)


GUARD = Guard(
    "{x}.dtype, {x}_m.device_id, {x}_a & 15",
    "{x}_a & -16",
    "{x}_m = {x}.data; {x}_a = {x}_m.ptr",
    strides="{x}.strides",
    strides_in_bytes=True,
)


def _over(dtype: Any, shape: Shape, strides: Shape | None, memory: Any, handle: Any = None) -> Any:
    return cupy.ndarray(shape, dtype, memory, strides)


def _view(dtype: Any, shape: Shape, strides: Shape, x: Any) -> Any:
    return cupy.ndarray(shape, dtype, x.data, strides)


def direct(like: Array) -> Restorer:
    return partial(_over, like.dtype, like.shape, None if like.is_contiguous else like.layout.strides)


def restrider(like: Array) -> Viewer:
    return partial(_view, *like.layout)


def restore(array: Array) -> Any:
    owner = array.buffer.owner
    if type(owner) is cupy.cuda.MemoryPointer and not array.offset and array.is_contiguous:
        return cupy.ndarray(array.shape, array.dtype, owner)
    return array.library_view()
