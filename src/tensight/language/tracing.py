"""A user's function as a kernel of the internal language: its grid, and its arguments on both sides of a launch."""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.map.kernel import from_words
from tensight.array import Array, launch
from tensight.array.core import Shape
from tensight.array.scalars import RuntimeNumber
from tensight.backends import Device
from tensight.language.arrays import ArrayRef
from tensight.language.bounds import BoundsCheck, Site
from tensight.language.scope import Scope, active
from tensight.language.values import Value
from tensight.transforms.state import State

_MOST_CHANNELS = 4  # a last axis this short would leave most of a CPU vector's lanes idle


class _Form(NamedTuple):
    """What is compiled in about an argument."""

    dtype: k.DType
    strides: tuple[int | None, ...] | None
    """None for a number, and in place of each stride that is read at run time."""


def _form(x: Array | np.generic | RuntimeNumber) -> _Form:
    """A stride of 1 is compiled in, and on the CPU that of a pixel's few channels, so that loads need no gather."""
    if not isinstance(x, Array):
        return _Form(x.dtype, None)
    strides: list[int | None] = [None] * x.ndim
    if (unit := next((axis for axis in reversed(range(x.ndim)) if x.strides[axis] == 1), None)) is not None:
        strides[unit] = 1
        if unit and not x.device.target.is_gpu and 0 < x.strides[unit - 1] <= _MOST_CHANNELS:
            strides[unit - 1] = int(x.strides[unit - 1])
    return _Form(x.dtype, tuple(strides))


def _packed(x: Array | np.generic | RuntimeNumber | None) -> Any:
    """An argument as `launch` takes it. A number goes as its 32-bit words."""
    if x is None:
        return None
    if isinstance(x, Array):
        return x, x.shape, x.strides
    if isinstance(x, RuntimeNumber):
        return x.words()
    return tuple(map(k.Word, np.frombuffer(x.astype(k.i32) if x.dtype == k.bool_ else x, k.i32).tolist()))


def _vector_axis(grid: Shape, device: Device) -> int | None:
    """The axis along which the CPU's lanes lie. A GPU numbers its threads through all axes, so that none is idle."""
    if device.target.is_gpu or not grid:
        return None
    return len(grid) - 2 if len(grid) > 1 and grid[-1] <= _MOST_CHANNELS else len(grid) - 1


def _thread_index(divisors: Sequence[k.Divisor], ndim: int, vector_axis: int | None) -> tuple[k.Value, ...]:
    x, y = k.position()
    number, places = x if vector_axis is None else y, list[k.Value]()
    for divisor in reversed(divisors):
        number, place = divisor.divide(number)
        places.insert(0, place)
    places = [number, *places][: ndim - (vector_axis is not None)]
    return tuple(places if vector_axis is None else [*places[:vector_axis], x, *places[vector_axis:]])


def float_type(arguments: Sequence[Any]) -> k.DType:
    """The type of Python's floats in a call with these arrays."""
    return k.f64 if any(x is not None and x.dtype == k.f64 for x in arguments) else k.f32


class Specialisation:
    """A function with one set of options, for as long as the Python state that it reads stays as it is now.

    Compiled code and plans are found by its identity.
    """

    def __init__(
        self, function: Callable[..., None], name: str, parameters: Sequence[str], options: dict[str, Any],
        outputs: int, checks_bounds: bool,
    ) -> None:  # fmt: skip
        self.function, self.name, self.parameters, self.options = function, name, parameters, options
        self.outputs, self.checks_bounds = outputs, checks_bounds
        self.watched = State(function, options.values()).watched
        self.sites: dict[Site, int] = {}

        # It holds the user's function, so it has no fingerprint and is traced in each process.
        def body(*args: Any, **constants: Any) -> None:
            self._trace(*args, **constants)

        body.__name__ = re.sub(r"^[\d_]*$|^_*(?=\d)", "user", re.sub(r"\W", "_", name, flags=re.ASCII))
        self._kernel = k.kernel(block=(256, 1))(body)

    def __repr__(self) -> str:
        return self.name

    def launch(self, device: Device, grid: Shape, arguments: Sequence[Any], report: Array | None) -> None:
        if 0 in grid:
            return
        axis = _vector_axis(grid, device)
        others = [size for number, size in enumerate(grid) if number != axis]
        launch(
            self._kernel,
            (math.prod(others), 1) if axis is None else (grid[axis], math.prod(others)),
            tuple(map(_packed, arguments)),
            tuple(map(k.divisor, others[1:])),
            report,
            forms=tuple(None if x is None else _form(x) for x in arguments),
            grid_axes=(len(grid), axis),
            floats=float_type(arguments),
            lacking=tuple(dtype for dtype in (k.i64, k.u64, k.f64) if not device.supports(dtype)),
        )

    def _trace(
        self,
        arguments: tuple[Any, ...],
        divisors: tuple[k.Divisor, ...],
        report: k.Ref | None,
        *,
        forms: tuple[Any, ...],
        grid_axes: tuple[int, int | None],
        floats: k.DType,
        lacking: tuple[k.DType, ...],
    ) -> None:
        def unpacked(number: int, x: Any) -> ArrayRef | Value | None:
            if x is None:
                return None
            dtype, known = forms[number]
            if known is None:
                return Value(from_words(x, dtype))
            ref, shape, given = x
            strides = [fixed or stride for fixed, stride in zip(known, given, strict=True)]
            return ArrayRef(self.parameters[number], ref, dtype, shape, strides, number < self.outputs)

        bounds = None if report is None else BoundsCheck(report, self.sites)
        token = active.set(Scope(lacking, _thread_index(divisors, *grid_axes), floats, bounds))
        try:
            result: object = self.function(
                *(unpacked(*each) for each in enumerate(arguments)), **self.options
            )
        finally:
            active.reset(token)
        if result is not None:
            raise TypeError(f"{self.name}: a kernel returns nothing; write its results into its outputs")
