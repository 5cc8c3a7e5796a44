"""Launching kernels on arrays, and recording a function's launches to replay them."""

import functools
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec, TypeVar

from tensight.array.core import Array, compact_strides
from tensight.backends import Buffer, Device, LibraryCall, Program, Step, TritonKernel
from tensight.kernel import DType, Kernel, Variant, Word, i32, i64

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_INT32_REACH = 2**31 - 2**20  # with room for a kernel to step past the end before it checks
_PLANS_KEPT = 128

_recording: ContextVar[list[Step] | None] = ContextVar("recording", default=None)


def empty(shape: Sequence[int], dtype: DType, device: Device) -> Array:
    """An uninitialised, contiguous array."""
    nbytes = math.prod(shape) * dtype.itemsize
    buffer = device.allocate(nbytes) if _recording.get() is None else Buffer(device, nbytes)
    return Array(buffer, dtype, tuple(shape), compact_strides(shape))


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
    kernel: Kernel | TritonKernel, grid: int | tuple[int, int], *args: Any, **constants: Hashable
) -> None:
    """Run a kernel, or record it, on the device of its arrays.

    `grid` is a width, or a width and a height; for a team kernel, the number of teams.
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
            device, window = arg.buffer.device, arg.window
            flat[number], span = window, window.high - window.low
            if span > device.window_limit:
                raise ValueError(
                    f"an array of shape {arg.shape} spans {span:,} bytes, but a kernel on {device} can bind "
                    f"{device.window_limit:,} (max-storage-buffer-binding-size)"
                )
            reach = max(reach, span // arg.dtype.itemsize)
        elif not isinstance(arg, float | Word) and abs(arg) > reach:
            reach = abs(arg)
    if isinstance(grid, int):
        grid = (device.target.lanes, grid) if isinstance(kernel, Kernel) and kernel.team else (grid, 1)
    if 0 in grid:
        return
    variant = Variant(forms, tuple(constants.items()), i64 if max(reach, *grid) > _INT32_REACH else i32)
    code = device.code(kernel, variant)
    if isinstance(kernel, TritonKernel):
        size = device.scratch_bytes(code) * math.prod(grid)
        flat.append(empty((size // 4,), i32, device).window if size else 0)
    _submit(device, Step(code, grid, flat))


def call_library(function: Callable[..., object], *arrays: Array) -> None:
    """Run or record a function of the arrays as NumPy's, or on CUDA as CuPy's. It writes into some of them."""
    call = LibraryCall(function, tuple(array.layout for array in arrays))
    _submit(arrays[0].device, Step(call, (1, 1), [array.window for array in arrays]))


def _submit(device: Device, step: Step) -> None:
    steps = _recording.get()
    if steps is None:
        Program(device, [step], [], []).run([])
    else:
        steps.append(step)


class _Output(NamedTuple):
    """An array of a recorded result, and which of the inputs and then the outputs it is a view of."""

    array: Array
    source: int | None


class _Plan(NamedTuple):
    program: Program
    result: Any


def _map(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    """Apply `function` to each `kind` in nested tuples."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple):
        items = [_map(function, kind, item) for item in tree]
        return tuple(items) if type(tree) is tuple else type(tree)(*items)
    return tree


def _describe(args: Any, arrays: list[Array]) -> tuple[Any, ...]:
    """All that a recording depends on. Collects the arrays, too."""
    key = []
    for arg in args:
        if type(arg) is Array:
            arrays.append(arg)
            device = arg.buffer.device
            key.append((arg.dtype, arg.shape, arg.strides, arg.offset and _remainder(arg), device))
        else:
            key.append(_describe(arg, arrays) if isinstance(arg, tuple) else arg)
    return tuple(key)


def _remainder(array: Array) -> int:
    """The part of an array's offset that a program is specific to. The rest goes into its handle."""
    return array.offset % (array.buffer.device.alignment // array.dtype.itemsize)


def _record(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> _Plan:
    inputs: list[Buffer] = []

    def stand_in(array: Array) -> Array:
        inputs.append(Buffer(array.device, array.buffer.nbytes))
        return Array(inputs[-1], array.dtype, array.shape, array.strides, _remainder(array))

    steps: list[Step] = []
    token = _recording.set(steps)
    try:
        result = function(*_map(stand_in, Array, args), **options)
    finally:
        _recording.reset(token)
    sources = {buffer: number for number, buffer in enumerate(inputs)}

    def output(array: Array) -> _Output:
        is_constant = array.buffer.handle is not None
        return _Output(array, None if is_constant else sources.setdefault(array.buffer, len(sources)))

    result = _map(output, Array, result)
    return _Plan(Program(inputs[0].device, steps, inputs, list(sources)[len(inputs) :]), result)


def replayed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function's Python once for each layout of its arrays; after that, only replay its launches.

    Arrays come as positional arguments, alone or in tuples, and so they return. Other arguments must be
    hashable. The function must not read values on the host.
    """
    plans: dict[Any, _Plan] = {}
    evicting = threading.Lock()

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if _recording.get() is not None:
            return function(*args, **options)
        arrays: list[Array] = []
        key = (_describe(args, arrays), *options.items())
        plan = plans.get(key)
        if plan is None:
            plan = _record(function, args, options)
            with evicting:
                if len(plans) >= _PLANS_KEPT:
                    del plans[next(iter(plans))]
                plans[key] = plan
        skips = [array.offset and array.offset - _remainder(array) for array in arrays]
        handles = [
            array.buffer.handle + skip * array.dtype.itemsize
            for array, skip in zip(arrays, skips, strict=True)
        ]
        buffers = plan.program.run(handles)

        def real(output: _Output) -> Array:
            array, source = output
            if source is None:
                return array
            if source >= len(arrays):
                return Array(
                    buffers[source - len(arrays)], array.dtype, array.shape, array.strides, array.offset
                )
            skip = skips[source] * arrays[source].dtype.itemsize // array.dtype.itemsize
            return Array(arrays[source].buffer, array.dtype, array.shape, array.strides, array.offset + skip)

        return _map(real, _Output, plan.result)

    return run
