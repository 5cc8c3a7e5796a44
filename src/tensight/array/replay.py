"""Recording a function's launches once, and replaying them on other arrays of the same layout."""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

from tensight.array.core import Array
from tensight.array.launching import Recording, recording
from tensight.backends import Buffer, Device, Program

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

PLANS_KEPT = 256
"""For each function. A plan holds no scratch memory."""


class Output(NamedTuple):
    """An array of a recorded result, and which of the inputs and then the outputs it is a view of."""

    array: Array
    source: int | None


class _Plan(NamedTuple):
    program: Program
    result: Any
    only: Array | None
    """The result, if it is one fresh array."""


def _map(function: Callable[[Any], Any], kind: type, tree: Any) -> Any:
    """Apply `function` to each `kind` in nested tuples."""
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple):
        items = [_map(function, kind, item) for item in tree]
        return tuple(items) if type(tree) is tuple else type(tree)(*items)
    return tree


def _describe(args: Any, arrays: list[Array], handles: list[Any]) -> tuple[Any, ...]:
    """All that a recording depends on. Collects the arrays and their handles, too."""
    key: list[Any] = []
    for arg in args:
        kind = type(arg)
        if kind is Array:
            buffer, remainder = arg.buffer, arg.offset and arg.remainder
            handle = (
                buffer.handle if remainder == arg.offset else arg.handle + -remainder * arg.dtype.itemsize
            )
            arrays.append(arg)
            handles.append(arg.handle if handle is None else handle)
            key += (arg.dtype, arg.shape, arg.strides, remainder, id(buffer.device))
        elif kind is str or kind is int or arg is None:
            key.append(arg)
        elif isinstance(arg, tuple):
            key.append(_describe(arg, arrays, handles))
        elif isinstance(arg, Device):
            key.append(id(arg))
        else:  # 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is unequal to itself
            key += (
                kind,
                arg.tobytes() if isinstance(arg, np.generic) else arg.hex() if kind is float else arg,
            )
    return tuple(key)


def record(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> _Plan:
    inputs: list[Buffer] = []

    def stand_in(array: Array) -> Array:
        inputs.append(Buffer(array.device, array.buffer.nbytes))
        return Array(inputs[-1], array.dtype, array.shape, array.strides, array.remainder)

    args = _map(stand_in, Array, args)
    device = inputs[0].device if inputs else next(arg for arg in args if isinstance(arg, Device))
    token = recording.set(made := Recording(device, []))
    try:
        result = function(*args, **options)
    finally:
        recording.reset(token)
    sources = {buffer: number for number, buffer in enumerate(inputs)}

    def output(array: Array) -> Output:
        is_constant = array.buffer.handle is not None
        return Output(array, None if is_constant else sources.setdefault(array.buffer, len(sources)))

    result = _map(output, Array, result)
    only = result.array if isinstance(result, Output) and result.source == len(inputs) else None
    return _Plan(Program(device, made.steps, inputs, list(sources)[len(inputs) :]), result, only)


def _realised(arrays: list[Array], buffers: list[Buffer], output: Output) -> Array:
    array, source = output
    if source is None:
        return array
    if source >= len(arrays):
        return Array(buffers[source - len(arrays)], array.dtype, array.shape, array.strides, array.offset)
    given = arrays[source]
    skip = (given.offset - given.remainder) * given.dtype.itemsize // array.dtype.itemsize
    return Array(given.buffer, array.dtype, array.shape, array.strides, array.offset + skip)


def replayed(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function's Python once for each layout of its arrays; after that, only replay its launches.

    Arrays come as positional arguments, alone or in tuples, and so they return; without any, one argument is
    the device. Other arguments must be hashable. The function must not read values on the host.
    """
    plans: dict[Any, _Plan] = {}
    evicting = threading.Lock()

    @functools.wraps(function)
    def run(*args: Any, **options: Any) -> Any:
        if recording.get() is not None:
            return function(*args, **options)
        arrays: list[Array] = []
        handles: list[Any] = []
        key = _describe(args, arrays, handles)
        if options:
            key += tuple(options.items())
        plan = plans.get(key)
        if plan is None:
            plan = record(function, args, options)
            with evicting:
                if len(plans) >= PLANS_KEPT:
                    del plans[next(iter(plans))]
                plans[key] = plan
        program, result, only = plan
        buffers = program.run(handles)
        if only is not None:
            return Array(buffers[0], only.dtype, only.shape, only.strides, only.offset)
        return _map(functools.partial(_realised, arrays, buffers), Output, result)

    return run
