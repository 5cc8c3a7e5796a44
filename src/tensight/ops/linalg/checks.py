"""What the operations ask of their arguments, and how they report a matrix that failed."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.linalg import LinAlgError

from tensight import kernel as k
from tensight.array import Array, empty, launch, replayed
from tensight.ops.copy import copy

_SUMMARY = 1024  # the flags that stand for a mask too long to fetch quickly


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


def _on_host(function: Callable[..., Any], *args: Any) -> Any:
    """A function's named tuple of results for arrays on WebGPU, which has no library, from the host's LAPACK."""
    found = function(*(arg.to("cpu") if isinstance(arg, Array) else arg for arg in args))
    return type(found)(*(None if part is None else part.to(args[0].device) for part in found))


@k.kernel(team=True)
def _summarise(failed: k.Ref, summary: k.Ref, count: k.Value) -> None:
    lane, team = k.position()
    lanes, seen = k.target().lanes, k.var(0, k.i32)
    for at in k.loop(team * lanes + lane, count, _SUMMARY * lanes):
        seen.set(seen | failed[at].to(k.i32))
    anywhere = k.team.greatest(seen)
    with k.team.once():
        summary[team] = anywhere


@replayed
def _summarised(function: Callable[..., Any], *args: Any) -> tuple[Any, Array]:
    """A function's results, and an array that is quick to fetch and all zeros unless one of them `failed`."""
    found = function(*args)
    failed = found.failed
    if not failed.device.target.is_gpu or not 8 * _SUMMARY < failed.size < failed.device.window_limit:
        return found, failed
    summary = empty((_SUMMARY,), k.i32, failed.device)
    launch(_summarise, _SUMMARY, failed, summary, failed.size)
    return found, summary


def run(operation: str, problem: str | None, function: Callable[..., Any], detour: bool, *args: Any) -> Any:
    """A function's results. With a `problem` to report, wait for them, and raise if their mask marks a matrix."""
    if detour:
        found = _on_host(function, *args)
        summary = found.failed
    elif problem:
        found, summary = _summarised(function, *args)
    else:
        return function(*args)
    if problem and np.count_nonzero(np.asarray(summary)):
        _raise(operation, problem, found.failed)
    return found


def _raise(operation: str, problem: str, failed: Array) -> NoReturn:
    marked = np.argwhere(np.asarray(failed)).tolist()
    if failed.ndim == 0:
        raise LinAlgError(f"{operation}: the matrix {problem}")
    index = marked[0][0] if failed.ndim == 1 else tuple(marked[0])
    others = f" (and {len(marked) - 1} more)" if marked[1:] else ""
    raise LinAlgError(
        f"{operation}: the matrix at index {index} {problem}{others}; "
        f"{operation}_ex returns the others and a mask"
    )
