"""JAX's arrays, outside `jax.jit`."""

from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from tensight import locks
from tensight.array.core import Array, at_address, compact_strides, from_host
from tensight.array.dtypes import check_dtype
from tensight.array.guards import Guard
from tensight.backends import Device, get_device


class _Address(int):
    """Carries what keeps the memory alive, for as long as a call's handles last."""

    owner: object


class _JaxOwner(NamedTuple):
    """The owner of a wrapped array's buffer: the JAX array, which `restore` may return, and what holds its memory."""

    array: Any
    memory: object


@cache
def _device(place: Any) -> Device | None:
    platform = getattr(place, "platform", None)  # on several devices, it is a sharding
    if platform in ("gpu", "cuda"):
        return get_device(f"cuda:{place.local_hardware_id}")
    return get_device("cpu") if platform == "cpu" else None


def _ready_address(x: Any) -> int | None:
    """Known without DLPack, whose cost is mostly that of making one stream wait for another."""
    return int(x.__cuda_array_interface__["data"][0]) if x.is_ready() and x.dtype.kind != "V" else None


def wrap(x: Any, operation: str) -> Array:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{operation}: cannot be traced by jax.jit, grad or vmap; call it on concrete arrays")
    device = _device(x.device)
    if device is None:
        raise TypeError(f"{operation}: a JAX array must be on one CPU or CUDA device, not on {x.device}")
    if device.kind == "cpu":
        return from_host(np.asarray(x), device)
    if (address := _ready_address(x)) is None:
        array: Array = locks.imported("tensight.array.interop.cupy_arrays").wrap(x, operation)
    else:
        check_dtype(x.dtype, device)
        # The array alone would not keep its memory: `delete`, or donating it to a jitted function, frees that.
        owner = device.held_until_idle(x.__dlpack__())
        array = at_address(device, address, owner, x.dtype, x.shape, compact_strides(x.shape), True)
    array.buffer.owner, array.read_only = _JaxOwner(x, array.buffer.owner), True
    return array


def _located(x: Any) -> tuple[int, int, _Address] | None:
    """Its GPU, its address's last bits and its handle, if it is ready on one."""
    device = None if isinstance(x, jax.core.Tracer) else _device(x.device)
    if device is None or device.kind == "cpu" or (address := _ready_address(x)) is None:
        return None
    handle = _Address(address & -16)
    # The call ends by waiting for its kernels. JAX knows nothing of them, and the caller may donate `x` next.
    handle.owner = device.held_until_idle(x)
    return device.index, address & 15, handle


GUARD = Guard(
    "{x}.dtype, {x}_a[:2]", "{x}_a[2]", "if not ({x}_a := {x}_using({x})): return None", _located, "None"
)


def direct(like: Array) -> None:
    """JAX takes memory only through DLPack."""


def restrider(like: Array) -> None:
    """JAX has no views."""


def restore(array: Array) -> Any:
    is_whole, owner = array.is_contiguous and not array.offset, array.buffer.owner
    if (
        is_whole
        and type(owner) is _JaxOwner
        and (owner.array.shape, owner.array.dtype) == (array.shape, array.dtype)
    ):
        return owner.array
    # JAX takes only compact layouts, and its arrays must not change under it.
    return jax.dlpack.from_dlpack(array if is_whole and array.buffer.nbytes else array.copy())
