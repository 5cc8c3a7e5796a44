"""JAX's arrays, outside `jax.jit`."""

from typing import Any

import jax
import numpy as np

from tensight.array.core import Array, from_host
from tensight.backends import get_device


def wrap(x: Any, operation: str) -> Array:
    if isinstance(x, jax.core.Tracer):
        raise TypeError(f"{operation}: cannot be traced by jax.jit, grad or vmap; call it on concrete arrays")
    if len(x.devices()) != 1 or x.device.platform not in ("cpu", "gpu", "cuda"):
        raise TypeError(f"{operation}: a JAX array must be on one CPU or CUDA device, not on {x.devices()}")
    if x.device.platform == "cpu":
        return from_host(np.asarray(x), get_device("cpu"))
    from tensight.array import cupy_arrays

    array = cupy_arrays.wrap(x, operation)
    # JAX reuses memory in the order of its own stream, which knows nothing of our kernels.
    array.buffer.owner = array.device.held_until_idle(array.buffer.owner)
    return array


def restore(array: Array) -> Any:
    # JAX takes only compact layouts, and its arrays must not change under it.
    is_whole = array.is_contiguous and not array.offset and array.buffer.nbytes
    return jax.dlpack.from_dlpack(array if is_whole else array.copy())
