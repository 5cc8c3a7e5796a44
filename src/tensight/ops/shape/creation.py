"""New arrays. Each is made on `device`: by default that of `ts.on`, or else the CPU."""

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import fill
from tensight.algorithms.map.schedule import IndexRamp, map_into
from tensight.algorithms.views import as_shape, broadcast
from tensight.array import Array, asarray, operands
from tensight.array import empty as allocate
from tensight.array.core import Shape
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.interop.kinds import default_device
from tensight.array.recording import NotRecordable, recording
from tensight.array.scalars import size_as_operand
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import Device, get_device
from tensight.graph import operation, primitive


def _device(device: str | Device | None) -> Device:
    return default_device() if device is None else get_device(device)


def _as_number(given: Any) -> Any:
    """A 0-d array as a scalar, since the key of a cached plan cannot hold an array."""
    return given if given.__class__ in (int, float) else np.asarray(given)[()]


def _dtype(given: Any, usual: Any, device: Device) -> k.DType:
    """The dtype that the caller gave, or else the `usual` one, in 32 bits if the device lacks it."""
    return fitted(usual, device) if given is None else as_dtype(given, device)


@primitive
def _full(shape: Shape, value: Any, dtype: Any, device: Device) -> Array:
    if min(shape, default=0) < 0:
        raise ValueError(f"full: cannot fill shape {shape}")
    usual = np.dtype(value.__class__) if symbolic.is_symbolic(value) else np.asarray(value).dtype
    array = allocate(shape, as_dtype(_dtype(dtype, usual, device), device), device)
    fill(array, value)
    return array


def full(
    shape: int | Sequence[int],
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    device: str | Device | None = None,
) -> Array:
    """A new array filled with one number.

    Args:
        shape: A size, or one for each axis.
        fill_value: A number, or a 0-d array.
        dtype: By default that of `fill_value`, in 32 bits on a device without 64.
        device: Where to make it. By default that of `ts.on`, or else the CPU.

    Returns:
        A row-major `Array`.

    >>> ts.full((2, 2), 7).tolist()
    [[7, 7], [7, 7]]
    """
    if type(fill_value) is Array or (
        not isinstance(fill_value, int | float) and np.ndim(cast(Any, fill_value))
    ):
        values = asarray(fill_value, dtype, device if type(fill_value) is Array else _device(device))
        return cast(Array, broadcast("full", values, as_shape(shape)).copy())
    return _full(as_shape(shape), _as_number(fill_value), dtype, _device(device))


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, *, device: str | Device | None = None
) -> Array:
    """A new array of zeros.

    Args:
        shape: A size, or one for each axis.
        dtype: By default float64, or float32 on a device without it.
        device: Where to make it. By default that of `ts.on`, or else the CPU.

    Returns:
        A row-major `Array`.

    >>> ts.zeros(3, "float32")
    Array([0., 0., 0.], shape=(3,), dtype=float32, device='cpu')
    """
    return full(shape, 0.0, dtype, device=device)


def ones(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, *, device: str | Device | None = None
) -> Array:
    """A new array of ones.

    Args:
        shape: A size, or one for each axis.
        dtype: By default float64, or float32 on a device without it.
        device: Where to make it. By default that of `ts.on`, or else the CPU.

    Returns:
        A row-major `Array`.

    >>> ts.ones(3, "float32")
    Array([1., 1., 1.], shape=(3,), dtype=float32, device='cpu')
    """
    return full(shape, 1.0, dtype, device=device)


@operation
def full_like(
    x: ArrayT | HostData,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    device: str | Device | None = None,
) -> ArrayT:
    """A new array filled with one number, like another.

    Args:
        x: The array whose shape and device it has.
        fill_value: A number, or a 0-d array.
        dtype: By default that of `x`.
        shape, device: Those of the result; by default those of `x`.

    Returns:
        A row-major array of the same library as `x`.

    >>> ts.full_like(np.zeros(3), 2.5)
    array([2.5, 2.5, 2.5])
    """
    (array,), restore = operands("full_like", x)
    place = array.device if device is None or get_device(device) == array.device else get_device(device)
    if place != array.device and recording.get() is not None:
        raise NotRecordable(
            f"full_like: an array cannot be made on {place} in a function that runs on {array.device}"
        )
    filled = full(
        array.shape if shape is None else shape,
        fill_value,
        array.dtype if dtype is None else dtype,
        device=place,
    )
    return cast(ArrayT, restore(filled))


@operation
def zeros_like(
    x: ArrayT | HostData,
    dtype: DTypeLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    device: str | Device | None = None,
) -> ArrayT:
    """A new array of zeros, like another.

    Args:
        x: The array whose shape and device it has.
        dtype: By default that of `x`.
        shape, device: Those of the result; by default those of `x`.

    Returns:
        A row-major array of the same library as `x`.

    >>> ts.zeros_like(np.array([4, 5, 6]))
    array([0, 0, 0])
    """
    return full_like(x, 0, dtype, shape=shape, device=device)


@operation
def ones_like(
    x: ArrayT | HostData,
    dtype: DTypeLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    device: str | Device | None = None,
) -> ArrayT:
    """A new array of ones, like another.

    Args:
        x: The array whose shape and device it has.
        dtype: By default that of `x`.
        shape, device: Those of the result; by default those of `x`.

    Returns:
        A row-major array of the same library as `x`.

    >>> ts.ones_like(np.array([4, 5, 6]))
    array([1, 1, 1])
    """
    return full_like(x, 1, dtype, shape=shape, device=device)


def _progression(position: k.Value, start: k.Value, step: k.Value) -> list[k.Value]:
    return [position.to(start.dtype) * step + start]


@primitive
def _arange(given: tuple[float, ...], dtype: Any, device: Device) -> Array:
    start, stop, step = given
    is_integer = all(isinstance(number, int | np.integer) for number in given)
    if step == 0 or not (is_integer or abs((stop - start) / step) < math.inf):
        raise ValueError(f"arange: cannot go from {start} to {stop} in steps of {step}")
    count = max(
        0, symbolic.index(-((start - stop) // step)) if is_integer else math.ceil((stop - start) / step)
    )
    is_unsigned = is_integer and dtype is not None and as_dtype(dtype, device).kind == "u" and min(given) >= 0
    working = fitted(k.u64 if is_unsigned else k.i64 if is_integer else k.f64, device)
    # NumPy raises if an integer does not fit.
    first, stride, _ = (size_as_operand(x, working) or np.array([x], working)[0] for x in (start, step, stop))
    array = allocate((count,), _dtype(dtype, working, device), device)
    map_into([array], _progression, [IndexRamp((1,)), first, stride])
    return array


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    dtype: DTypeLike | None = None,
    *,
    device: str | Device | None = None,
) -> Array:
    """Evenly spaced numbers from `start` up to, and not including, `stop`.

    Args:
        start: The first number. If it is given alone, it is `stop`, and the numbers start from 0.
        stop: The bound.
        step: The spacing, which may be negative but not 0.
        dtype: By default int64 if all three are integers, and otherwise float64; in 32 bits on a device without 64.
        device: Where to make it. By default that of `ts.on`, or else the CPU.

    Returns:
        A 1-D `Array`.

    >>> ts.arange(4).tolist()
    [0, 1, 2, 3]
    >>> ts.arange(1, 0, -0.25).tolist()
    [1.0, 0.75, 0.5, 0.25]
    """
    given = (0, start, step) if stop is None else (start, stop, step)
    return _arange(tuple(map(_as_number, given)), dtype, _device(device))


@primitive
def _eye(rows: int, columns: int, diagonal: int, dtype: Any, device: Device) -> Array:
    matrix = zeros((rows, columns), dtype, device=device)
    corner = matrix[max(-diagonal, 0) :, max(diagonal, 0) :]
    fill(corner.restrided([min(corner.shape)], [sum(corner.strides)]), 1)
    return matrix


def eye(
    n: int,
    m: int | None = None,
    k: int = 0,
    dtype: DTypeLike | None = None,
    *,
    device: str | Device | None = None,
) -> Array:
    """A matrix with ones on a diagonal, and zeros elsewhere.

    Args:
        n: The number of rows.
        m: The number of columns; by default `n`.
        k: Which diagonal: 0 is the main one, and a positive number is above it.
        dtype: By default float64, or float32 on a device without it.
        device: Where to make it. By default that of `ts.on`, or else the CPU.

    Returns:
        An (n, m) `Array`.

    >>> ts.eye(2, 3, k=1).tolist()
    [[0.0, 1.0, 0.0], [0.0, 0.0, 1.0]]
    """
    return _eye(
        symbolic.index(n), symbolic.index(n if m is None else m), symbolic.index(k), dtype, _device(device)
    )


@as_in_numpy
def empty(
    shape: int | Sequence[int], dtype: DTypeLike | None = None, *, device: str | Device | None = None
) -> Array:
    """An `Array` to be filled. It holds zeros, so that even a program that forgets to fill it repeats bit for bit.

    >>> ts.empty((2, 3)).shape
    (2, 3)
    """
    return zeros(shape, dtype, device=device)


@as_in_numpy
def empty_like(
    x: ArrayT | HostData,
    dtype: DTypeLike | None = None,
    *,
    shape: int | Sequence[int] | None = None,
    device: str | Device | None = None,
) -> ArrayT:
    """`empty`, with the shape, dtype, device and library of `x`.

    >>> ts.empty_like([1, 2]).shape
    (2,)
    """
    return zeros_like(x, dtype, shape=shape, device=device)
