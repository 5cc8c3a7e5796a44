"""Launching kernels on arrays: at once, or into the recording that is being made."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tensight.array.core import Array, compact_strides
from tensight.backends import ArraySpec, Buffer, Device, LibraryCall, Program, Step, TritonKernel
from tensight.kernel import DType, Kernel, Variant, Word, i32, i64

_INT32_REACH = 2**31 - 2**20  # with room for a kernel to step past the end before it checks


class Recording(NamedTuple):
    device: Device
    steps: list[Step]


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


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
            forms.append(
                arg.dtype
                if type(arg) is Array
                else float
                if isinstance(arg, float)
                else int
                if type(arg) is bool
                else type(arg)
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
    flat: list[Any] = []
    forms, reach = _flatten(args, flat), 0
    if isinstance(kernel, TritonKernel):
        forms = tuple(
            (form, arg.alignment) if type(arg) is Array else form
            for form, arg in zip(forms, args, strict=True)
        )
    for number, arg in enumerate(flat):
        if type(arg) is Array:
            device, window = arg.buffer.device, arg.byte_range
            flat[number], span = window, window.high - window.low
            if span > device.binding_limit:
                raise ValueError(
                    f"an array of shape {arg.shape} spans {span:,} bytes, but a kernel on {device} can bind "
                    f"{device.binding_limit:,} (max-storage-buffer-binding-size)"
                )
            reach = max(reach, span // arg.dtype.itemsize)
        elif not isinstance(arg, float | Word) and abs(arg) > reach:
            reach = abs(arg)
    if isinstance(grid, int):
        grid = (
            (kernel.lanes(device.target), grid)
            if isinstance(kernel, Kernel) and kernel.subgroup
            else (grid, 1)
        )
    if 0 in grid:
        return
    variant = Variant(forms, tuple(constants.items()), i64 if max(reach, *grid) > _INT32_REACH else i32)
    code = device.code(kernel, variant)
    if isinstance(kernel, TritonKernel):
        size = device.scratch_bytes(code) * math.prod(grid)
        flat.append(empty((size // 4,), i32, device).byte_range if size else 0)
    _submit(device, Step(code, grid, flat, work))


@contextmanager
def sharing_work(work: int) -> Iterator[None]:
    """The launches that are recorded in the block have so many multiply-adds between them."""
    active = recording.get()
    steps = [] if active is None else active.steps
    first = len(steps)
    yield
    steps[first:] = [step._replace(work=work // (len(steps) - first)) for step in steps[first:]]


def call_library(function: Callable[..., object], *arrays: Array, by_address: bool = False) -> None:
    """Run or record a function of the arrays as NumPy's, or on CUDA as CuPy's. It writes into some of them."""
    call = LibraryCall(function, None if by_address else tuple(array.layout for array in arrays))
    _submit(arrays[0].device, Step(call, (1, 1), [array.byte_range for array in arrays]))


def _submit(device: Device, step: Step) -> None:
    active = recording.get()
    if active is None:
        Program(device, [step], [], []).run([])
    elif device == active.device:
        active.steps.append(step)
    else:
        raise ValueError(f"a recording on {active.device} cannot hold work on {device}; keep to one device")
