"""What the operations ask of their arguments, and how they report a matrix that failed."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.array import Array, asarray, empty, launch, limits
from tensight.graph import fetched

_SUMMARY = 1024  # the flags that stand for a longer mask
_LONGEST_FETCHED = 1 << 15  # past this, a copy to the host takes longer than a launch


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


def run(function: Callable[..., Any], detour: bool, *args: Any) -> list[Array]:
    """The arrays among a function's results. WebGPU has no library, so it takes a `detour` to the CPU."""
    found = function(*(arg.to("cpu") if detour and isinstance(arg, Array) else arg for arg in args))
    return [part.to(args[0].device) if detour else part for part in found if part is not None]


@k.kernel(subgroup=True)
def _summarise(failed: k.Ref, summary: k.Ref, count: k.Value) -> None:
    lane, subgroup = k.position()
    lanes, seen = k.target().lanes, k.var(0, k.i32)
    for at in k.loop(subgroup * lanes + lane, count, _SUMMARY * lanes):
        seen.set(seen | failed[at].to(k.i32))
    anywhere = k.subgroup.greatest(seen)
    with k.subgroup.once():
        summary[subgroup] = anywhere


def _summary(failed: Array) -> list[Array]:
    """For a mask that is slow to fetch, a short one that is all zeros if it is."""
    if not (failed.device.target.is_gpu and failed.size > _LONGEST_FETCHED and limits.can_bind(failed)):
        return []
    flags = empty((_SUMMARY,), k.i32, failed.device)
    launch(_summarise, _SUMMARY, failed, flags, failed.size)
    return [flags]


def handed_over(found: list[Array], restore: Callable[[Array], Any], raises: bool) -> tuple[Any, ...]:
    """Results that end in a mask. For an operation that `raises`, the mask or else its summary is fetched."""
    if not raises:
        return tuple(map(restore, found))
    *kept, last = *found, *_summary(found[-1])
    return *map(restore, kept), fetched(last)


def _on_host(mask: Any) -> Any:
    return mask if type(mask) is np.ndarray else asarray(mask).__array__()


def raise_if_failed(operation: str, problem: str, *masks: Any) -> None:
    """Wait for a mask of any library's, which its summary may follow, and raise if it marks a matrix."""
    if not np.count_nonzero(_on_host(masks[-1])):
        return
    failed = _on_host(masks[0])
    marked = np.argwhere(failed).tolist()
    if failed.ndim == 0:
        raise LinAlgError(f"{operation}: the matrix {problem}")
    index = marked[0][0] if failed.ndim == 1 else tuple(marked[0])
    others = f" (and {len(marked) - 1} more)" if marked[1:] else ""
    raise LinAlgError(
        f"{operation}: the matrix at index {index} {problem}{others}; "
        f"{operation}_ex returns the others and a mask"
    )
