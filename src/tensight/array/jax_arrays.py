"""JAX's arrays, outside `jax.jit`."""

from importlib import import_module
from typing import Any

import jax
import numpy as np

from tensight.array.core import Array, at_address, compact_strides, from_host
from tensight.array.dtypes import check_dtype
from tensight.backends import get_device


def wrap(x: Any, operation: str) -> Array:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{operation}: cannot be traced by jax.jit, grad or vmap; call it on concrete arrays")
    place = x.device  # a sharding, if it is on several
    if getattr(place, "platform", None) not in ("cpu", "gpu", "cuda"):
        raise TypeError(f"{operation}: a JAX array must be on one CPU or CUDA device, not on {place}")
    if place.platform == "cpu":
        return from_host(np.asarray(x), get_device("cpu"))
    device = get_device(f"cuda:{place.local_hardware_id}")
    if x.is_ready() and x.dtype.kind != "V":  # then no stream needs to wait, which is most of DLPack's cost
        check_dtype(x.dtype, device)
        address = x.__cuda_array_interface__["data"][0]
        array = at_address(device, address, x, x.dtype, x.shape, compact_strides(x.shape))
    else:
        array = import_module("tensight.array.cupy_arrays").wrap(x, operation)
    # JAX reuses memory in the order of its own stream, which knows nothing of our kernels.
    array.buffer.owner = device.held_until_idle(array.buffer.owner)
    return array


def restore(array: Array) -> Any:
    # JAX takes only compact layouts, and its arrays must not change under it.
    is_whole = array.is_contiguous and not array.offset and array.buffer.nbytes
    return jax.dlpack.from_dlpack(array if is_whole else array.copy())
