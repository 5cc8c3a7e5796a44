"""What the operations ask of their arguments, and how they report a matrix that failed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensight import kernel as k
from tensight.array import Array, launch, replayed
from tensight.ops.copy import copy, zero_counters
from tensight.ops.linalg.batches import pieces, stacked

_MOST_FLAGS_READ = 1 << 15  # a longer mask is quicker to search on the GPU than to fetch


def check_matrices(operation: str, a: Array, *, square: bool) -> None:
    if a.ndim < 2:
        raise LinAlgError(f"{operation}: a must have at least two dimensions, but has shape {a.shape}")
    if square and a.shape[-1] != a.shape[-2]:
        raise LinAlgError(
            f"{operation}: a must be square in its last two dimensions, but has shape {a.shape}"
        )


def working_dtype(operation: str, **arrays: Array) -> k.DType:
    """float32 if every array is, and otherwise float64, as in NumPy."""
    dtype = k.f32
    for name, array in arrays.items():
        if array.dtype == k.f32:
            continue
        if k.is_float(array.dtype) and array.dtype != k.f64:
            raise TypeError(f"{operation}: {name} is {array.dtype}; convert it to float32 or float64")
        if not array.device.supports(k.f64):
            raise TypeError(
                f"{operation}: {name} is {array.dtype} and needs float64, which {array.device} lacks; "
                "convert it to float32"
            )
        dtype = k.f64
    return dtype


def converted(array: Array, dtype: k.DType) -> Array:
    return array if array.dtype == dtype else copy(array, dtype)


def on_host(function: Callable[..., Any], *arrays: Array | None, **options: Any) -> list[Any]:
    """A function's results for arrays on WebGPU, which has no library of its own, from the host's LAPACK."""
    device = next(array.device for array in arrays if array is not None)
    results = function(*(None if array is None else array.to("cpu") for array in arrays), **options)
    return [None if result is None else result.to(device) for result in results]


@k.kernel(block=(256, 1))
def _note_failure(failed: k.Ref, seen: k.Ref) -> None:
    with k.if_(failed[k.position()[0]]):
        seen[0] = 1


@replayed
def _any(failed: Array) -> Array:
    flags, seen = stacked(failed, 0), zero_counters(1, failed)
    for piece in pieces(flags, 1, 1):
        launch(_note_failure, len(flags[piece]), flags[piece], seen)
    return seen


def raise_if_failed(operation: str, failed: Array, problem: str) -> None:
    """Wait for the mask, and name the first matrix that it marks."""
    long = failed.size > _MOST_FLAGS_READ and failed.device.target.is_gpu
    if not np.count_nonzero(np.asarray(_any(failed) if long else failed)):
        return
    marked = np.argwhere(np.asarray(failed)).tolist()
    if failed.ndim == 0:
        raise LinAlgError(f"{operation}: the matrix {problem}")
    index = marked[0][0] if failed.ndim == 1 else tuple(marked[0])
    others = f" (and {len(marked) - 1} more)" if marked[1:] else ""
    raise LinAlgError(
        f"{operation}: the matrix at index {index} {problem}{others}; "
        f"{operation}_ex returns the others and a mask"
    )
