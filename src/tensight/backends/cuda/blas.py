"""cuBLAS's matrix product. CuPy's wrapper costs as much as a mid-sized product, and refuses graph capture."""

import ctypes
import threading
from ctypes import byref, c_double, c_float, c_longlong, c_void_p
from functools import cache
from typing import Any, NamedTuple

from tensight.backends.cuda.driver import INSTALL_TOOLKIT
from tensight.backends.device import Device, DeviceError
from tensight.kernel import DType, f64

_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}  # cudaDataType
_COMPUTE_F32, _COMPUTE_F64 = 68, 70  # CUBLAS_COMPUTE_32F and _64F, so never TF32
_NO_REDUCED_PRECISION_SUMS = 16  # CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
_ANY_ALGORITHM = -1  # CUBLAS_GEMM_DEFAULT
_OUT_OF_MEMORY = 3  # CUBLAS_STATUS_ALLOC_FAILED

_handles = threading.local()


@cache
def _library() -> Any:
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except DynamicLibNotFoundError as error:
        raise DeviceError(f"CUDA's cuBLAS library was not found; {INSTALL_TOOLKIT}") from error


def _check(status: int) -> None:
    if status:
        raise (MemoryError if status == _OUT_OF_MEMORY else DeviceError)(
            f"cuBLAS failed with status {status}"
        )


def _handle(device: Device) -> Any:
    """This thread's handle for the device, on the current stream."""
    handles: dict[Any, Any] = _handles.__dict__
    handle, stream = handles.get(device.index, (None, None))
    if handle is None:
        _check(_library().cublasCreate_v2(byref(handle := c_void_p())))
        _check(_library().cublasSetMathMode(handle, _NO_REDUCED_PRECISION_SUMS))
    if stream != (now := device.stream()):
        _check(_library().cublasSetStream_v2(handle, c_void_p(now)))
        handles[device.index] = handle, now
    return handle


class Matrices(NamedTuple):
    """How a batch of row-major matrices lies in memory."""

    transposed: bool
    pitch: int
    """The leading dimension, in elements."""
    step: int
    """The stride from one matrix to the next, in elements."""


@cache
def _arguments_of(dtype: DType, out_dtype: DType) -> tuple[int, int, int, Any, Any]:
    """cuBLAS's codes for the operands, the result and the arithmetic, and pointers to a one and a zero."""
    number, compute = (c_double, _COMPUTE_F64) if dtype == f64 else (c_float, _COMPUTE_F32)
    return _TYPES[dtype.name], _TYPES[out_dtype.name], compute, byref(number(1)), byref(number(0))


class Gemm:
    """A batched `out = a @ b` of (count, m, k) and (count, k, n) into a contiguous result. Call it with addresses.

    A symbolic plan makes one at each call, so that must be cheap too.
    """

    __slots__ = ("_a", "_b", "_head", "_tail", "_zero")

    def __init__(
        self, dtype: DType, out_dtype: DType, sizes: tuple[int, ...], a: Matrices, b: Matrices
    ) -> None:
        count, m, n, k = sizes
        kind, out_kind, compute, one, self._zero = _arguments_of(dtype, out_dtype)
        # cuBLAS is column-major, so it is asked for the transpose: b^T a^T.
        self._head = (int(b.transposed), int(a.transposed), n, m, k, one)
        self._a, self._b = (kind, a.pitch, c_longlong(a.step)), (kind, b.pitch, c_longlong(b.step))
        self._tail = (out_kind, n, c_longlong(m * n), count, compute, _ANY_ALGORITHM)

    def __call__(self, device: Device, out: int, a: int, b: int) -> None:
        operands = (c_void_p(b), *self._b, c_void_p(a), *self._a, self._zero, c_void_p(out))
        _check(_library().cublasGemmStridedBatchedEx(_handle(device), *self._head, *operands, *self._tail))
