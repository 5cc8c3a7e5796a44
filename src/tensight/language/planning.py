"""The launches of one call of a user's kernel, and their place in the plan cache and in a graph."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight.algorithms.copy import copy, fill
from tensight.array import Array, empty
from tensight.array.core import Shape
from tensight.array.dtypes import as_dtype
from tensight.array.scalars import RuntimeNumber, Scalar, pin, size_as_operand
from tensight.backends import Device
from tensight.graph.dispatch import dispatcher, guard_of_hashable, recorded
from tensight.graph.primitives import Primitive
from tensight.language.bounds import NO_FAULT, REPORT_SHAPE
from tensight.language.tracing import Specialisation, float_type
from tensight.ops.indexing import store

_MOST_WEBGPU_ARRAYS = 8


class Output(NamedTuple):
    """Given to a kernel in place of an output, it has the call allocate that array and return it."""

    shape: int | tuple[int, ...] | None = None
    """By default, that of the first input array."""
    dtype: DTypeLike | None = None
    """By default, that of the first input array, or float32 if there is none."""
    fill: float | None = None
    """What its elements start as. With None, any that the kernel does not write are arbitrary."""


def _allocated(output: Any, device: Device) -> Array:
    array = empty(output.shape, output.dtype, device)
    if output.fill is not None:
        fill(array, output.fill)
    return array


def _user_kernel(
    in_place: tuple[Array, ...],
    job: Specialisation,
    device: Device,
    grid: Shape,
    arguments: tuple[Any, ...],
    copied: tuple[bool, ...],
) -> tuple[tuple[Array | None, ...], Array | None]:
    """Returns the new array of each output that has one, and the report on bounds.

    The outputs that it writes `in_place` are among the `arguments` too, but a graph looks for them in front.
    """
    given = [
        copy(x) if is_copied else _allocated(x, device) if type(x) is Output else x
        for x, is_copied in zip(arguments, copied, strict=True)
    ]
    report = _allocated(Output(REPORT_SHAPE, k.i32, NO_FAULT), device) if job.checks_bounds else None
    job.launch(device, grid, given, report)
    return tuple(
        None if new is old else new for new, old in zip(given[: job.outputs], arguments, strict=False)
    ), report


_PURE, _WRITING = Primitive(_user_kernel), Primitive(_user_kernel, writes=True)


def _run_time_number(x: Any, floats: k.DType, device: Device) -> np.generic | RuntimeNumber:
    if isinstance(x, int):
        is_small = -(2**31) <= x < 2**31
        dtype = k.bool_ if type(x) is bool else k.i32 if is_small else as_dtype(k.i64, device)
    else:
        dtype = floats
    if late := (type(x) is Scalar and x.late(dtype)) or size_as_operand(x, dtype):
        return late
    with np.errstate(over="ignore"):
        number: np.generic = dtype.type(pin(x))
    return number


def _completed(name: str, output: Any, first: Array | None, device: Device) -> Output:
    if first is None and output.shape is None:
        raise TypeError(f"{name}: an Output needs a shape, since there is no input array to take one from")
    shape, dtype = ((), k.f32) if first is None else (first.shape, first.dtype)
    shape = shape if output.shape is None else output.shape
    if any(size < 0 for size in shape):
        raise ValueError(f"{name}: an Output cannot have shape {shape}")
    return Output(shape, dtype if output.dtype is None else as_dtype(output.dtype, device), output.fill)


def _call(
    job: Specialisation, device: Device, grid: Shape | None, copied: tuple[bool, ...], *given: Any
) -> tuple[tuple[Array, ...], Array | None]:
    """Returns the arrays that were allocated for `Output`s, and the report on bounds.

    The kernel gets a copy of each argument that is marked in `copied`. An output's is assigned back afterwards.
    """
    first = next((x for x in given[job.outputs :] if type(x) is Array), None)
    arguments: list[Any] = [_completed(job.name, x, first, device) if type(x) is Output else x for x in given]
    arrays: list[Any] = [x for x in arguments if type(x) in (Array, Output)]
    if device.kind == "webgpu" and len(arrays) > (most := _MOST_WEBGPU_ARRAYS - job.checks_bounds):
        raise ValueError(f"{job.name}: on WebGPU this kernel can take {most} arrays, not {len(arrays)}")
    if grid is not None and any(size < 0 for size in grid):
        raise ValueError(f"{job.name}: a grid cannot have shape {grid}")
    arguments = [
        x if x is None or type(x) in (Array, Output) else _run_time_number(x, float_type(arrays), device)
        for x in arguments
    ]
    outputs = list(zip(arguments[: job.outputs], copied, strict=False))
    in_place = tuple(x for x, is_copied in outputs if type(x) is Array and not is_copied)
    made, report = (_WRITING if in_place else _PURE)(
        in_place, job, device, arrays[0].shape if grid is None else grid, tuple(arguments), copied
    )
    for (x, is_copied), new in zip(outputs, made, strict=True):
        if is_copied and new is not None:
            store(x, new, False)
    return tuple(
        new for (x, _), new in zip(outputs, made, strict=True) if new is not None and type(x) is Output
    ), report


def plan_cache(name: str) -> Any:
    """`_call` behind a plan cache of its own, which leaves floats and, once they vary, sizes out of its keys."""
    return dispatcher(name, partial(recorded, _call), _call, _call, guard_of_hashable, takes_floats=True)
