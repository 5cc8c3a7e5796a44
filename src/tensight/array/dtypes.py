"""The dtypes that arrays can have, and the type that an operation on them gives."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tensight.backends import Device
from tensight.kernel import DType, bfloat16, f16, f32, i32, is_bfloat16, is_float, u32

NAMES = [
    "bool",
    "int8",
    "uint8",
    "int16",
    "uint16",
    "int32",
    "uint32",
    "int64",
    "uint64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
]
_BUILT_IN = frozenset(np.dtype(name) for name in NAMES if name != "bfloat16")


def named(given: Any) -> DType:
    """As `numpy.dtype`, which knows "bfloat16" only once ml_dtypes is loaded."""
    return bfloat16() if isinstance(given, str) and given == "bfloat16" else np.dtype(given)


def check_dtype(dtype: DType, device: Device) -> None:
    if dtype not in _BUILT_IN and not is_bfloat16(dtype):
        raise TypeError(f"dtype {dtype} is not supported; use one of {', '.join(NAMES)}")
    if dtype.itemsize == 8 and not device.supports(dtype):
        narrower = fitted(dtype, device)
        raise TypeError(f'{device} ({device.description}) has no {dtype}; convert with dtype="{narrower}"')


def as_dtype(given: Any, device: Device) -> DType:
    """A dtype that the caller named, checked."""
    dtype = named(given)
    check_dtype(dtype, device)
    return dtype


def fitted(dtype: Any, device: Device) -> DType:
    """A dtype that NumPy's rules chose: itself, or its 32-bit form on a device that lacks it."""
    chosen: DType = np.dtype(dtype)
    return chosen if device.supports(chosen) else {"f": f32, "u": u32}.get(chosen.kind, i32)


def _as_numpy(types: Sequence[Any]) -> tuple[list[Any], DType]:
    """bfloat16 follows float16's rules, and the two together give float32.

    Returns types that NumPy can promote, and what float16 in its answer stands for.
    """
    dtypes = [item for item in types if isinstance(item, np.dtype)]
    if not any(map(is_bfloat16, dtypes)):
        return list(types), f16
    proxy = f32 if f16 in dtypes else f16
    known = [proxy if isinstance(item, np.dtype) and is_bfloat16(item) else item for item in types]
    return known, bfloat16()


def result_type(types: Sequence[Any], device: Device) -> DType:
    """What dtypes promote to. `int` and `float` stand for Python's numbers, which adapt to the arrays."""
    known, half = _as_numpy(types)
    dtype = np.result_type(*(item if isinstance(item, np.dtype) else item() for item in known))
    return half if dtype == f16 else fitted(dtype, device)


def loop_types(
    ufunc: np.ufunc,
    types: Sequence[Any],
    device: Device,
    result: DType | None = None,
    casting: Any = "same_kind",
) -> list[DType]:
    """The dtypes that NumPy would convert a ufunc's inputs to, and then that of its result, which may be given."""
    (*known, wanted), half = _as_numpy([*types, result])
    if result is not None and result.itemsize == 2 and is_float(result):
        wanted, half = f16, result
    found = ufunc.resolve_dtypes((*known, None), signature=(*[None] * len(known), wanted), casting=casting)
    return [half if dtype == f16 else fitted(dtype, device) for dtype in found]


def check_holds(operation: str, given: Sequence[Any], promoted: Sequence[DType], device: Device) -> None:
    """Refuse to promote uint32 to int32, which `fitted` puts in the place of int64."""
    if any(isinstance(a, np.dtype) and a == u32 and b == i32 for a, b in zip(given, promoted, strict=True)):
        raise TypeError(
            f"{operation}: {device} has no int64 to hold both uint32 and signed integers; convert one with astype"
        )
