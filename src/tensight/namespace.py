"""The rest of the array API standard's namespace: constants, dtypes, and questions about them and about devices."""

import builtins
from math import e, inf, nan, pi
from typing import Any, Literal

import numpy as np
from numpy import bool, float16, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from numpy.typing import DTypeLike, NDArray

from tensight import kernel as k
from tensight import locks
from tensight.array import Array, asarray, dtypes
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import NAMES, fitted, named
from tensight.array.interop.kinds import default_device
from tensight.array.typing import AnyArray, ArrayLike
from tensight.backends import Device, devices, get_device

__all__ = [
    "bool", "bool_", "e", "float16", "float32", "float64", "inf", "int8", "int16", "int32", "int64", "intp", "nan",
    "ndarray", "newaxis", "pi", "uint8", "uint16", "uint32", "uint64",
]  # fmt: skip

newaxis, bool_, intp, ndarray = None, bool, int64, Array
__array_api_version__ = "2025.12"


def _dtype_of(x: Any) -> k.DType:
    return asarray(x).dtype if hasattr(x, "shape") and not isinstance(x, type | np.dtype) else named(x)


def finfo(dtype: DTypeLike | AnyArray, /) -> np.finfo[Any]:
    """The limits of a float type.

    Args:
        dtype: A dtype, or an array.

    Returns:
        A `numpy.finfo`, with `eps`, `max`, `min`, `smallest_normal` and `bits`.

    >>> float(ts.finfo(ts.float16).max)
    65504.0
    """
    found = _dtype_of(dtype)
    info: np.finfo[Any] = (locks.imported("ml_dtypes") if k.is_bfloat16(found) else np).finfo(found)
    return info


def iinfo(dtype: DTypeLike | AnyArray, /) -> np.iinfo[Any]:
    """The limits of an integer type.

    Args:
        dtype: A dtype, or an array.

    Returns:
        A `numpy.iinfo`, with `max`, `min` and `bits`.

    >>> ts.iinfo(ts.uint8).max
    255
    """
    return np.iinfo(_dtype_of(dtype))


@as_in_numpy
def result_type(*given: DTypeLike | ArrayLike) -> np.dtype[Any]:
    """The dtype that arrays, dtypes and Python's numbers promote to, on the device of the arrays.

    >>> ts.result_type(ts.uint8, ts.int8, 3)
    dtype('int16')
    """
    numbers = {builtins.bool: k.bool_, int: int, float: float}
    device = next((x.device for x in given if type(x) is Array), None) or default_device()
    return dtypes.result_type(
        [numbers[x.__class__] if x.__class__ in numbers else _dtype_of(x) for x in given], device
    )


@as_in_numpy
def can_cast(
    source: DTypeLike | AnyArray,
    to: DTypeLike,
    /,
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "safe",
) -> builtins.bool:
    """Whether one dtype converts to another without loss, or by NumPy's other rules.

    >>> ts.can_cast(ts.uint8, ts.int16)
    True
    """
    return np.can_cast(_dtype_of(source), named(to), casting)


@as_in_numpy
def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> builtins.bool:
    """Whether a dtype is another, or of a kind such as "integral" or "real floating", or is any of several.

    >>> ts.isdtype(ts.uint8, "integral")
    True
    """
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return named(dtype) == named(kind)
    return np.isdtype(k.f16 if k.is_bfloat16(named(dtype)) else named(dtype), kind)


def asnumpy(x: ArrayLike) -> NDArray[Any]:
    """An array on the host, as `cupy.asnumpy`.

    Args:
        x: Any library's array, on any device.

    Returns:
        A NumPy array, which shares the memory of one that is on the CPU.

    >>> ts.asnumpy(ts.arange(2))
    array([0, 1])
    """
    return np.asarray(asarray(x))


class __array_namespace_info__:
    """The array API standard's inspection functions."""

    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 64}

    def default_device(self) -> Device:
        return default_device()

    def devices(self) -> tuple[Device, ...]:
        return tuple(devices())

    def default_dtypes(self, *, device: Device | str | None = None) -> dict[str, k.DType]:
        place = get_device(device or default_device())
        usual = {"real floating": k.f64, "integral": k.i64, "indexing": k.i64}
        return {kind: fitted(dtype, place) for kind, dtype in usual.items()}

    def dtypes(self, *, device: Device | str | None = None, kind: Any = None) -> dict[str, k.DType]:
        place = get_device(device or default_device())
        standard = (np.dtype(name) for name in NAMES if "float16" not in name)
        return {x.name: x for x in standard if place.supports(x) and (kind is None or isdtype(x, kind))}
