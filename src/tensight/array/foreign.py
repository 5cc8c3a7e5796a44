"""Taking the caller's arrays in, and giving the same kind back."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tensight.array.core import Array, at_address, check_dtype, from_host, operations
from tensight.backends import Device, get_device

_host_device: ContextVar[Device | None] = ContextVar("host_device", default=None)


@contextmanager
def on(device: str | Device) -> Iterator[Device]:
    """Within the block, operations on host arrays are computed on `device`, and return host arrays."""
    device = get_device(device)
    token = _host_device.set(device)
    try:
        yield device
    finally:
        _host_device.reset(token)


def _is_cupy(x: object) -> bool:
    return "cupy" in sys.modules and isinstance(x, sys.modules["cupy"].ndarray)


def _from_cupy(x: Any) -> Array:
    device = get_device(f"cuda:{x.device.id}")
    check_dtype(x.dtype, device)
    if any(step % x.itemsize for step in (x.data.ptr, *x.strides)):
        raise ValueError(f"a CuPy array of {x.dtype} must be aligned to {x.itemsize} bytes")
    strides = tuple([stride // x.itemsize for stride in x.strides])
    return at_address(device, x.data.ptr, x, x.dtype, x.shape, strides)


def asarray(x: Any, dtype: DTypeLike | None = None, device: str | Device | None = None) -> Array:
    """`x` as an `Array`, sharing its memory where neither the dtype nor the device changes.

    Args:
        x: An `Array`, a NumPy or CuPy array, or anything that `numpy.asarray` takes.
        dtype: The dtype to convert to.
        device: "auto", "cpu", "cuda", "webgpu", a name such as "cuda:1", or None for where `x` is.
    """
    if _is_cupy(x):
        x = _from_cupy(x)
    if isinstance(x, Array) and (device is None or get_device(device) is x.device):
        if dtype is None or x.dtype == dtype:
            return x
        check_dtype(np.dtype(dtype), x.device)
        converted: Array = operations["copy"](x, np.dtype(dtype))
        return converted
    return from_host(np.asarray(x, dtype), get_device("cpu" if device is None else device))


class Operands(NamedTuple):
    arrays: list[Array]
    restore: Callable[[Array], Any]
    """Turns a result into the caller's kind of array."""


def operands(operation: str, *given: Any) -> Operands:
    """An operation's arguments as arrays on one device."""
    arrays = []
    restore: Callable[[Array], Any] = np.asarray
    for x in given:
        if isinstance(x, Array):
            arrays.append(x)
            restore = asarray
        elif _is_cupy(x):
            arrays.append(_from_cupy(x))
            restore = Array.library_view if restore is np.asarray else restore
        else:
            arrays.append(asarray(x, device=_host_device.get()))
    for array in arrays:
        if array.device is not arrays[0].device:
            raise ValueError(
                f"{operation}: the arrays are on different devices, {arrays[0].device} and {array.device}; "
                "move one with ts.asarray(x, device=...)"
            )
    return Operands(arrays, restore)
