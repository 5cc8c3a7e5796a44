"""`Array`: a strided view of a buffer on a device."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensight.backends import Buffer, Device, Layout, Window, get_device
from tensight.kernel import DType, bf16

Shape = tuple[int, ...]

_NAMES = "bool int8 uint8 int16 uint16 int32 int64 float16 bfloat16 float32 float64"
DTYPES: tuple[DType, ...] = tuple(bf16 if name == "bfloat16" else np.dtype(name) for name in _NAMES.split())

operations: dict[str, Callable[..., Any]] = {}
"""The operations that `Array`'s own methods need. The layer above fills it."""


def compact_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def check_dtype(dtype: DType, device: Device) -> None:
    if dtype not in DTYPES:
        raise TypeError(f"dtype {dtype} is not supported; use one of {', '.join(map(str, DTYPES))}")
    if not device.supports(dtype):
        narrower = "float32" if dtype.kind == "f" else "int32"
        raise TypeError(f'{device} ({device.description}) has no {dtype}; convert with dtype="{narrower}"')


class Array:
    """An n-dimensional array on a device. Make one with `asarray`; `numpy.asarray` brings it back.

    `strides` and `offset` count elements.
    """

    __slots__ = ("buffer", "dtype", "offset", "shape", "strides")

    def __init__(self, buffer: Buffer, dtype: DType, shape: Shape, strides: Shape, offset: int = 0) -> None:
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset

    @property
    def device(self) -> Device:
        return self.buffer.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, compact_strides(self.shape), strict=True)
        return self.size == 0 or all(size == 1 or stride == compact for size, stride, compact in axes)

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, that its first element's address divides by. Every buffer starts on 16."""
        return math.gcd(self.offset * self.dtype.itemsize, 16)

    @property
    def window(self) -> Window:
        """The bytes of its buffer that it reaches."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                low, high = self.offset, self.offset - 1
                break
            low += min(0, (size - 1) * stride)
            high += max(0, (size - 1) * stride)
        itemsize = self.dtype.itemsize
        return Window(self.buffer, self.offset * itemsize, low * itemsize, (high + 1) * itemsize)

    @property
    def layout(self) -> Layout:
        return Layout(
            self.dtype, self.shape, tuple([stride * self.dtype.itemsize for stride in self.strides])
        )

    def library_view(self) -> Any:
        """The same memory as a NumPy array on the CPU, or as a CuPy array on CUDA."""
        return self.device.view(
            self.buffer.handle + self.offset * self.dtype.itemsize, self.layout, self.buffer
        )

    def restrided(self, shape: Sequence[int], strides: Sequence[int] | None = None, skip: int = 0) -> "Array":
        """A view that starts `skip` elements on. Nothing is checked."""
        strides = compact_strides(shape) if strides is None else tuple(strides)
        return Array(self.buffer, self.dtype, tuple(shape), strides, self.offset + skip)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> "Array":
        """A view, by integers and slices."""
        items = index if isinstance(index, tuple) else (index,)
        if len(items) > self.ndim:
            raise IndexError(f"{len(items)} indices are too many for shape {self.shape}")
        shape, strides, skip = [], [], 0
        for axis, item in enumerate(items):
            size, stride = self.shape[axis], self.strides[axis]
            if isinstance(item, slice):
                picked = range(size)[item]
                shape.append(len(picked))
                strides.append(stride * picked.step)
                skip += stride * picked.start if picked else 0
            elif -size <= operator.index(item) < size:
                skip += stride * (operator.index(item) % size)
            else:
                raise IndexError(f"index {item} is out of bounds for axis {axis} of shape {self.shape}")
        return self.restrided(
            (*shape, *self.shape[len(items) :]), (*strides, *self.strides[len(items) :]), skip
        )

    def to(self, device: str | Device) -> "Array":
        """This array on another device; itself if it is there already."""
        device = get_device(device)
        return self if device is self.device else from_host(self.__array__(), device)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if self.buffer.handle is None:
            raise RuntimeError(
                "an array's values cannot be read on the host while launches are being recorded"
            )
        if self.device.kind == "cpu":
            return np.asarray(self.library_view(), dtype=dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {self.device} cannot become a NumPy array without a copy")
        source = self if self.is_contiguous else operations["copy"](self)
        host = np.empty(self.shape, self.dtype)
        if host.size:
            handle = source.buffer.handle + source.offset * self.dtype.itemsize
            self.device.download(handle, host.reshape(-1).view(np.uint8))
        return np.asarray(host, dtype=dtype)

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device='{self.device}')"


def at_address(
    device: Device, address: int, owner: object, dtype: DType, shape: Shape, strides: Sequence[int]
) -> Array:
    """Another library's memory, which `owner` keeps alive."""
    buffer = Buffer(device, 0, address & -16, owner)
    return Array(buffer, dtype, shape, tuple(strides), (address & 15) // dtype.itemsize)


def from_host(host: NDArray[Any], device: Device, *, copy: bool = False) -> Array:
    """A NumPy array on a device. The CPU shares its memory, unless told to copy."""
    if not host.dtype.isnative:
        host = host.astype(host.dtype.newbyteorder("="))
    check_dtype(host.dtype, device)
    itemsize = host.dtype.itemsize
    if device.kind == "cpu" and not copy:
        address = host.__array_interface__["data"][0]
        if not math.gcd(address, *host.strides) % itemsize:
            return at_address(
                device, address, host, host.dtype, host.shape, [step // itemsize for step in host.strides]
            )
    buffer = device.upload(np.ascontiguousarray(host).reshape(-1).view(np.uint8))
    return Array(buffer, host.dtype, host.shape, compact_strides(host.shape))
