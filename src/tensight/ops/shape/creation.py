"""New arrays. Each is made on `device`: by default that of `ts.on`, or else the CPU."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import fill
from tensight.algorithms.map.schedule import Ramp, map_into
from tensight.algorithms.views import as_shape
from tensight.array import Array, empty, operands
from tensight.array.core import Shape
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.interop.kinds import default_device
from tensight.array.operators import registered
from tensight.backends import Device, get_device
from tensight.graph import operation, primitive

Place = str | Device | None


def _place(device: Place) -> Device:
    return default_device() if device is None else get_device(device)


def _as_number(given: Any) -> Any:
    """A plan's key cannot hold an array, even one without axes."""
    return given if type(given) in (int, float) else np.asarray(given)[()]


def _dtype(given: Any, usual: Any, device: Device) -> k.DType:
    return fitted(usual, device) if given is None else as_dtype(given, device)


@primitive
def _full(shape: Shape, value: Any, dtype: Any, device: Device) -> Array:
    if min(shape, default=0) < 0:
        raise ValueError(f"full: cannot fill shape {shape}")
    array = empty(shape, as_dtype(_dtype(dtype, np.asarray(value).dtype, device), device), device)
    fill(array, value)
    return array


def full(shape: int | Sequence[int], fill_value: Any, dtype: Any = None, *, device: Place = None) -> Array:
    """An array of one number."""
    value = _as_number(fill_value)
    if type(value) is np.ndarray:
        raise ValueError(f"full: cannot fill shape {shape} with a value of shape {value.shape}")
    return _full(as_shape(shape), value, dtype, _place(device))


def zeros(shape: int | Sequence[int], dtype: Any = None, *, device: Place = None) -> Array:
    """As in NumPy, float64 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: int | Sequence[int], dtype: Any = None, *, device: Place = None) -> Array:
    """As in NumPy, float64 by default."""
    return full(shape, 1.0, dtype, device=device)


@registered
@operation
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    """An array of one number, of the shape, kind and device of `x`."""
    (array,), restore = operands("full_like", x)
    return restore(
        full(array.shape, fill_value, array.dtype if dtype is None else dtype, device=array.device)
    )


@registered
@operation
def zeros_like(x: Any, dtype: Any = None) -> Any:
    """Zeros of the shape, kind and device of `x`."""
    return full_like(x, 0, dtype)


@registered
@operation
def ones_like(x: Any, dtype: Any = None) -> Any:
    """Ones of the shape, kind and device of `x`."""
    return full_like(x, 1, dtype)


def _progression(position: k.Value, start: k.Value, step: k.Value) -> list[k.Value]:
    return [position.to(start.dtype) * step + start]


@primitive
def _arange(given: tuple[float, ...], dtype: Any, device: Device) -> Array:
    start, stop, step = given
    if step == 0 or not math.isfinite((stop - start) / step):
        raise ValueError(f"arange: cannot go from {start} to {stop} in steps of {step}")
    whole = all(isinstance(number, int | np.integer) for number in given)
    count = max(0, int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step))
    working = fitted(k.i64 if whole else k.f64, device)
    first, stride, _ = np.array([start, step, stop], working)  # raises if the integers do not fit
    array = empty((count,), _dtype(dtype, working, device), device)
    map_into([array], _progression, [Ramp((1,)), first, stride])
    return array


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: Place = None
) -> Array:
    """Evenly spaced numbers from `start` up to, and not including, `stop`."""
    given = (0, start, step) if stop is None else (start, stop, step)
    return _arange(tuple(map(_as_number, given)), dtype, _place(device))


@primitive
def _eye(rows: int, columns: int, diagonal: int, dtype: Any, device: Device) -> Array:
    matrix = zeros((rows, columns), dtype, device=device)
    corner = matrix[max(-diagonal, 0) :, max(diagonal, 0) :]
    fill(corner.restrided([min(corner.shape)], [sum(corner.strides)]), 1)
    return matrix


def eye(n: int, m: int | None = None, k: int = 0, dtype: Any = None, *, device: Place = None) -> Array:
    """An (n, m) matrix with ones on diagonal `k`, and zeros elsewhere."""
    return _eye(
        operator.index(n), operator.index(n if m is None else m), operator.index(k), dtype, _place(device)
    )
