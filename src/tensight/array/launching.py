"""Launching kernels on arrays: at once, or into the recording that is being made."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tensight import symbolic
from tensight.array.core import Array, compact_strides
from tensight.array.recording import Recording, recording
from tensight.backends import ArraySpec, Buffer, Device, LibraryCall, Program, RuntimeWord, Step, TritonKernel
from tensight.backends.device import Uncompiled
from tensight.kernel import DType, Kernel, Variant, Word, i32, i64

_INT32_REACH = 2**31 - 2**20  # with room for a kernel to step past the end before it checks
_PASSED_AS: dict[type, type] = {bool: int, RuntimeWord: Word}


def empty(shape: Sequence[int], dtype: DType, device: Device) -> Array:
    """An uninitialised, contiguous array."""
    shape, nbytes = tuple(shape), math.prod(shape) * dtype.itemsize
    like = ArraySpec(shape, compact_strides(shape), dtype)
    if nbytes > device.buffer_limit:
        raise device.out_of_memory(nbytes)
    buffer = device.allocate(nbytes, like) if recording.get() is None else Buffer(device, nbytes, None, like)
    return Array(buffer, dtype, shape, like.strides)


def _flatten(args: tuple[Any, ...], flat: list[Any]) -> tuple[Any, ...]:
    """The arguments' forms, as a `Variant` holds them. Their arrays and numbers go into `flat`."""
    forms: list[Any] = []
    for arg in args:
        if isinstance(arg, tuple):
            forms.append((type(arg), _flatten(arg, flat)))
        elif arg is None:
            forms.append(None)
        else:
            flat.append(arg)
            if type(arg) is Array:
                forms.append(arg.dtype)
            else:
                forms.append(
                    float if isinstance(arg, float) else _PASSED_AS.get(arg.__class__, arg.__class__)
                )
    return tuple(forms)


def launch(
    kernel: Kernel | TritonKernel,
    grid: int | tuple[int, int],
    *args: Any,
    work: int = 0,
    **constants: Hashable,
) -> None:
    """Run a kernel, or record it, on the device of its arrays.

    `grid` is a width, or a width and a height; for a subgroup kernel, the number of subgroups. `work` is a heavy
    launch's multiply-adds, by which WebGPU keeps each submission within the device's `launch_limit`.
    """
    if _is_dry():
        return
    flat: list[Any] = []
    forms, is_wide = _flatten(args, flat), False
    if isinstance(kernel, TritonKernel):
        forms = tuple(
            (form, arg.alignment) if type(arg) is Array else form
            for form, arg in zip(forms, args, strict=True)
        )
    for number, arg in enumerate(flat):
        if type(arg) is Array:
            device, reached = arg.buffer.device, arg.byte_range
            flat[number], span = reached, reached.high - reached.low
            if span > device.binding_limit:
                raise ValueError(
                    f"an array of shape {arg.shape} spans {span:,} bytes, but a kernel on {device} can bind "
                    f"{device.binding_limit:,} (max-storage-buffer-binding-size)"
                )
            is_wide = is_wide or span > _INT32_REACH * arg.dtype.itemsize
        elif not isinstance(arg, float | Word | RuntimeWord) and not -_INT32_REACH <= arg <= _INT32_REACH:
            is_wide = True
    if isinstance(grid, int):
        grid = (
            (kernel.lanes(device.target), grid)
            if isinstance(kernel, Kernel) and kernel.subgroup
            else (grid, 1)
        )
    if 0 in grid:
        return
    is_wide = is_wide or grid[0] > _INT32_REACH or grid[1] > _INT32_REACH
    variant = Variant(forms, symbolic.concrete(tuple(constants.items())), i64 if is_wide else i32)
    _submit(device, Step(Uncompiled(kernel, variant), grid, flat, work), kernel.name)


@contextmanager
def sharing_work(work: int) -> Iterator[None]:
    """The launches that are recorded in the block have so many multiply-adds between them."""
    active = recording.get()
    steps = active.steps if type(active) is Recording else []
    first = len(steps)
    yield
    steps[first:] = [step._replace(work=work // (len(steps) - first)) for step in steps[first:]]


def call_library(function: Callable[..., object], *arrays: Array, by_address: bool = False) -> None:
    """Run or record a function of the arrays as NumPy's, or on CUDA as CuPy's. It writes into some of them."""
    if _is_dry():
        return
    call = LibraryCall(function, None if by_address else tuple(array.layout for array in arrays))
    _submit(arrays[0].device, Step(call, (1, 1), [array.byte_range for array in arrays]), "library call")


def _is_dry() -> bool:
    context = recording.get()
    if context is not None and type(context) is not Recording:
        raise RuntimeError("under compile, a kernel must be launched from a primitive")
    return context is not None and context.is_dry


def _submit(device: Device, step: Step, name: str) -> None:
    context = recording.get()
    if type(context) is not Recording:
        Program(device, [step], [], {}).run([])
    elif device == context.device:
        context.steps.append(step)
        context.names.append(name)
    else:
        raise ValueError(f"a recording on {context.device} cannot hold work on {device}; keep to one device")
