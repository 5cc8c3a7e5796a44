"""New arrays. Each is made on `device`: by default that of `ts.on`, or else the CPU."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, operands, replayed
from tensight.array.core import Shape
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.foreign import default_device
from tensight.array.operators import registered
from tensight.backends import Device, get_device
from tensight.ops.copy import fill
from tensight.ops.elementwise.schedule import Ramp, map_into
from tensight.ops.shapes import as_shape

Place = str | Device | None


def _settings(dtype: Any, usual: Any, device: Place) -> tuple[k.DType, Device]:
    place = default_device() if device is None else get_device(device)
    return fitted(usual, place) if dtype is None else as_dtype(dtype, place), place


@replayed
def filled(shape: Shape, value: np.generic, device: Device) -> Array:
    array = empty(shape, value.dtype, device)
    fill(array, value)
    return array


def full(shape: int | Sequence[int], fill_value: Any, dtype: Any = None, *, device: Place = None) -> Array:
    """An array of one number."""
    sizes, value = as_shape(shape), np.asarray(fill_value)
    if min(sizes, default=0) < 0 or value.ndim:
        raise ValueError(f"full: cannot fill shape {sizes} with a value of shape {value.shape}")
    dtype, place = _settings(dtype, value.dtype, device)
    return filled(sizes, np.array([fill_value], as_dtype(dtype, place))[0], place)


def zeros(shape: int | Sequence[int], dtype: Any = None, *, device: Place = None) -> Array:
    """As in NumPy, float64 by default."""
    return full(shape, 0.0, dtype, device=device)


def ones(shape: int | Sequence[int], dtype: Any = None, *, device: Place = None) -> Array:
    """As in NumPy, float64 by default."""
    return full(shape, 1.0, dtype, device=device)


@registered
def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Any:
    """An array of one number, of the shape, kind and device of `x`."""
    (array,), restore = operands("full_like", x)
    return restore(
        full(array.shape, fill_value, array.dtype if dtype is None else dtype, device=array.device)
    )


@registered
def zeros_like(x: Any, dtype: Any = None) -> Any:
    """Zeros of the shape, kind and device of `x`."""
    return full_like(x, 0, dtype)


@registered
def ones_like(x: Any, dtype: Any = None) -> Any:
    """Ones of the shape, kind and device of `x`."""
    return full_like(x, 1, dtype)


def _progression(position: k.Value, start: k.Value, step: k.Value) -> list[k.Value]:
    return [position.to(start.dtype) * step + start]


@replayed
def _arange(count: int, start: np.generic, step: np.generic, dtype: k.DType, device: Device) -> Array:
    array = empty((count,), dtype, device)
    map_into([array], _progression, [Ramp((1,)), start, step])
    return array


def arange(
    start: float, stop: float | None = None, step: float = 1, dtype: Any = None, *, device: Place = None
) -> Array:
    """Evenly spaced numbers from `start` up to, and not including, `stop`."""
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0 or not math.isfinite((stop - start) / step):
        raise ValueError(f"arange: cannot go from {start} to {stop} in steps of {step}")
    whole = all(isinstance(number, int | np.integer) for number in (start, stop, step))
    dtype, place = _settings(dtype, k.i64 if whole else k.f64, device)
    count = max(0, int(-((start - stop) // step)) if whole else math.ceil((stop - start) / step))
    working = fitted(k.i64 if whole else k.f64, place)
    first, stride, _ = np.array([start, step, stop], working)  # raises if the integers do not fit
    return _arange(count, first, stride, dtype, place)


def eye(n: int, m: int | None = None, k: int = 0, dtype: Any = None, *, device: Place = None) -> Array:
    """An (n, m) matrix with ones on diagonal `k`, and zeros elsewhere."""
    matrix = zeros((n, n if m is None else m), dtype, device=device)
    corner = matrix[max(-operator.index(k), 0) :, max(k, 0) :]
    fill(corner.restrided([min(corner.shape)], [sum(corner.strides)]), 1)
    return matrix
