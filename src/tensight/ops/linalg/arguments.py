"""What the public functions share: checking matrices, choosing their dtype, and calling a primitive."""

from collections.abc import Callable
from typing import Any

from numpy.linalg import LinAlgError

from tensight import kernel as k
from tensight.array import Array


def needs_host(a: Array, has_kernels: Callable[..., object], *args: Any) -> bool:
    """Whether these matrices are on WebGPU, and `has_kernels(a, *args)` is false."""
    return a.device.kind == "webgpu" and a.size > 0 and not has_kernels(a, *args)


def run(primitive: Callable[..., Any], on_host: bool, *args: Any) -> list[Array]:
    """Call a primitive, and return those of its results that are not None.

    `on_host` copies the arguments to the CPU and the results back. WebGPU needs that for matrices that no kernel
    takes, because it has no library like cuSOLVER.
    """
    results = primitive(*(arg.to("cpu") if on_host and isinstance(arg, Array) else arg for arg in args))
    return [result.to(args[0].device) if on_host else result for result in results if result is not None]


def check_matrices(name: str, a: Array, *, square: bool) -> None:
    if a.ndim < 2:
        raise LinAlgError(f"{name}: a must have at least two dimensions, but has shape {a.shape}")
    if square and a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"{name}: a must be square in its last two dimensions, but has shape {a.shape}")


def working_dtype(name: str, **arrays: Array) -> k.DType:
    """float32 if every array is, and otherwise float64, as in NumPy."""
    dtype = k.f32
    for argument, array in arrays.items():
        if array.dtype == k.f32:
            continue
        if k.is_float(array.dtype) and array.dtype != k.f64:
            raise TypeError(f"{name}: {argument} is {array.dtype}; convert it to float32 or float64")
        if not array.device.supports(k.f64):
            raise TypeError(
                f"{name}: {argument} is {array.dtype} and needs float64, which {array.device} lacks; "
                "convert it to float32"
            )
        dtype = k.f64
    return dtype
