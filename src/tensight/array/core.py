"""`Array`: a strided view of a buffer on a device."""

import math
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tensight import symbolic
from tensight.array import dlpack
from tensight.array.dtypes import as_dtype, check_dtype
from tensight.array.operators import Operators, method, operations
from tensight.array.recording import NotRecordable, Trace, recording, recording_into
from tensight.backends import Buffer, BufferRange, Device, StridedLayout, address_of, get_device
from tensight.kernel import DType

Shape = tuple[int, ...]


def compact_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= size or 1
    return tuple(strides[::-1])


def _in_place(name: str) -> Callable[["Array", Any], "Array"]:
    return lambda self, other: operations["update"](self, name, other)


class _Fields(Operators):
    """An `Array` while it is being made, whose fields can be set at full speed."""

    __slots__ = ("buffer", "dtype", "offset", "read_only", "shape", "strides")
    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int
    read_only: bool


class Array(_Fields):
    """An n-dimensional array on a device. Make one with `asarray`; `numpy.asarray` brings it back.

    `strides` and `offset` count elements.
    """

    __slots__ = ()

    def __new__(
        cls,
        buffer: Buffer,
        dtype: DType,
        shape: Shape,
        strides: Shape,
        offset: int = 0,
        read_only: bool = False,
    ) -> Self:
        self: Any = _Fields()
        self.buffer = buffer
        self.dtype = dtype
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.read_only = read_only
        self.__class__ = cls
        return self  # type: ignore[no-any-return]

    def __setattr__(self, name: str, value: Any) -> None:
        """NumPy programs may assign to `shape` or `dtype`, after which a kernel would read past the array's end."""
        if name != "read_only":
            raise AttributeError(
                f"an Array's {name} cannot be set; reshape, view and astype give another array"
            )
        object.__setattr__(self, name, value)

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
        compact = compact_strides(self.shape)
        if self.strides == compact or 0 in self.shape:
            return True
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, compact, strict=True))

    @property
    def fills_buffer(self) -> bool:
        """Whether it is its whole buffer, with the axes in some order."""
        order = sorted(range(self.ndim), key=lambda axis: -self.strides[axis])
        is_dense = min(self.strides, default=0) >= 0 and self.permuted(order).is_contiguous
        return is_dense and not self.offset and self.nbytes == self.buffer.nbytes

    @property
    def alignment(self) -> int:
        """The bytes, up to 16, that its first element's address divides by. Every buffer starts on 16."""
        return symbolic.gcd(self.offset * self.dtype.itemsize, 16)

    @property
    def remainder(self) -> int:
        """The part of its offset that a program is specific to. The rest goes into its handle."""
        return int(self.offset % (self.buffer.device.alignment // self.dtype.itemsize))

    @property
    def byte_range(self) -> BufferRange:
        """The bytes of its buffer that it reaches."""
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size == 0:
                low, high = self.offset, self.offset - 1
                break
            if stride < 0:
                low += (size - 1) * stride
            else:
                high += (size - 1) * stride
        itemsize = self.dtype.itemsize
        return BufferRange(self.buffer, self.offset * itemsize, low * itemsize, (high + 1) * itemsize)

    @property
    def span_bytes(self) -> int:
        """From the lowest byte that it reaches to the highest."""
        reached = self.byte_range
        return reached.high - reached.low

    @property
    def layout(self) -> StridedLayout:
        return StridedLayout(
            self.dtype, self.shape, tuple([stride * self.dtype.itemsize for stride in self.strides])
        )

    @property
    def handle(self) -> Any:
        """Where its first element is."""
        if self.buffer.handle is None:
            raise NotRecordable
        return self.buffer.handle + self.offset * self.dtype.itemsize

    def library_view(self) -> Any:
        """The same memory as a NumPy array on the CPU, or as a CuPy array on CUDA."""
        _refuse_in_trace()
        return self.buffer.device.view(self.handle, self.layout, self.buffer, self.read_only)

    def restrided(self, shape: Sequence[int], strides: Sequence[int] | None = None, skip: int = 0) -> "Array":
        """A view that starts `skip` elements on. Nothing is checked."""
        strides = compact_strides(shape) if strides is None else tuple(strides)
        return Array(self.buffer, self.dtype, tuple(shape), strides, self.offset + skip, self.read_only)

    def permuted(self, order: Sequence[int]) -> "Array":
        return self.restrided([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    @property
    def T(self) -> "Array":
        return self.permuted(range(self.ndim)[::-1])

    @property
    def mT(self) -> "Array":
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two axes, not shape {self.shape}")
        return self.permuted([*range(self.ndim - 2), -1, -2])

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a 0-d array")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        # Elements are copies, and one copy serves them all.
        source = self.copy() if len(self) and self.ndim == 1 else self
        return (source[number, ...] for number in range(len(self)))

    def __getitem__(self, index: Any) -> "Array":
        """As in NumPy: a view by integers, slices, None and `...`; a copy by integer arrays and masks.

        One element is a copy too, as NumPy's scalar is; `x[0, ...]` is a view of it.
        """
        items = index if type(index) is tuple else (index,)
        shape, strides, skip, axis = list[int](), list[int](), 0, 0
        for number, item in enumerate(items):
            if item is None:
                shape.append(1)
                strides.append(0)
            elif item is Ellipsis:
                later = items[number + 1 :]
                if not all(other is None or _is_basic(other) for other in later):
                    break
                end = max(axis, len(self.shape) - sum(other is not None for other in later))
                shape += self.shape[axis:end]
                strides += self.strides[axis:end]
                axis = end
            elif not _is_basic(item):
                break
            elif axis == len(self.shape):
                raise IndexError(f"too many indices for shape {self.shape}")
            else:
                size, stride = self.shape[axis], self.strides[axis]
                if type(item) is slice:
                    start, count, step = _sliced(size, item)
                    shape.append(count)
                    strides.append(stride * step)
                    skip += stride * start if count else 0
                elif -size <= item < size:
                    skip += stride * symbolic.index(item) + (stride * size if item < 0 else 0)
                else:
                    raise IndexError(f"index {item} is out of bounds for axis {axis} of shape {self.shape}")
                axis += 1
        else:
            shape += self.shape[axis:]
            strides += self.strides[axis:]
            skip += self.offset
            view = Array(self.buffer, self.dtype, tuple(shape), tuple(strides), skip, self.read_only)
            is_element = not shape and len(items) == axis > 0 and Ellipsis not in items
            return view.copy() if is_element else view
        picks: Array = operations["pick"](self, items)
        return picks

    __setitem__ = method("assign")
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "subtract", "multiply", "divide"))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, ("floor_divide", "remainder", "power"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("bitwise_and", "bitwise_or", "bitwise_xor"))
    __ilshift__, __irshift__ = map(_in_place, ("left_shift", "right_shift"))
    __imatmul__ = _in_place("matmul")

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return operations["reshape"](self, shape[0] if len(shape) == 1 else shape, **options)

    def flatten(self, order: str = "C") -> Any:
        return self.reshape(self.size, order=order, copy=True)

    def compress(self, condition: Any, axis: int | None = None) -> Any:
        return operations["compress"](condition, self, axis)

    def fill(self, value: Any) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **options: Any) -> None:
        self[...] = operations["sort"](self, operator.index(axis), **options)

    def partition(self, kth: Any, axis: int = -1) -> None:
        self[...] = operations["partition"](self, kth, operator.index(axis))

    def view(self, dtype: DTypeLike | None = None) -> "Array":
        """The same memory as another dtype. If that has another size, the last axis must be contiguous."""
        new = self.dtype if dtype is None else as_dtype(dtype, self.device)
        shape, strides, old_size, size = self.shape, self.strides, self.dtype.itemsize, new.itemsize
        if size != old_size:
            steps = (step for length, step in zip(shape[:-1], strides, strict=False) if length > 1)
            is_cut = not shape or (strides[-1] != 1 and shape[-1] > 1)
            if is_cut or any(n * old_size % size for n in (self.offset, shape[-1], *steps)):
                raise ValueError(
                    f"view: {self.dtype} of shape {shape} and strides {strides} cannot be seen as {new}"
                )
            shape = (*shape[:-1], shape[-1] * old_size // size)
            strides = (*(step * old_size // size for step in strides[:-1]), 1)
        return Array(self.buffer, new, shape, strides, self.offset * old_size // size, self.read_only)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> "Array":
        return self

    @property
    def imag(self) -> Any:
        return operations["imag"](self)

    def transpose(self, *axes: Any) -> Any:
        return operations["transpose"](self, axes[0] if len(axes) == 1 else axes or None)

    def to(self, device: str | Device) -> "Array":
        """This array on another device; itself if it is there already."""
        device = get_device(device)
        if device == self.device:
            return self
        context = recording.get()
        moved: Array = (
            context.moved(self, device) if isinstance(context, Trace) else from_host(self.__array__(), device)
        )
        return moved

    def to_device(self, device: str | Device, /, *, stream: None = None) -> "Array":
        """`to`, by the array API standard's name."""
        if stream is not None:
            raise ValueError("to_device: it takes no stream; work goes on the current one")
        return self.to(device)

    def get(self) -> NDArray[Any]:
        """A copy in NumPy, as in CuPy."""
        return np.array(self._values()) if self.device.kind == "cpu" else self.__array__()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if (context := recording.get()) is not None and isinstance(context, Trace):
            known = context.evaluated(self)
            with recording_into(None):
                return np.array(known, dtype)
        device, handle = self.buffer.device, self.handle
        if device.target.kind == "cpu":
            if not copy:
                self.buffer.pin()
            return np.asarray(self.library_view(), dtype=dtype, copy=copy)
        if copy is False:
            raise ValueError(f"an array on {device} cannot become a NumPy array without a copy")
        if not self.is_contiguous:
            return np.asarray(self.copy(), dtype)
        host = np.empty(self.shape, self.dtype)
        if host.size:
            device.download(handle, host.reshape(-1).view(np.uint8))
        return np.asarray(host, dtype)

    def _values(self) -> NDArray[Any]:
        """For reading at once, which need not pin the memory."""
        is_direct = not self.device.target.is_gpu and recording.get() is None
        values: NDArray[Any] = self.library_view() if is_direct else self.__array__()
        return values

    def item(self, *index: int) -> Any:
        if index:
            return (self.reshape(-1) if len(index) == 1 else self)[(*index, ...)].item()
        if self.size != 1:
            _refuse_in_trace()
            raise ValueError(f"only an array of one element is a scalar, not one of shape {self.shape}")
        return self._values().item()

    def tolist(self) -> Any:
        return self._values().tolist()

    def tobytes(self) -> bytes:
        return self._values().tobytes()

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def __format__(self, spec: str) -> str:
        return format(self._values(), spec) if spec else str(self)

    def __str__(self) -> str:
        is_recorded = self.buffer.handle is None or isinstance(recording.get(), Trace)
        return repr(self) if is_recorded else str(self._values())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __complex__(self) -> complex:
        return complex(self.item())

    def __copy__(self) -> Any:
        return self.copy()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise TypeError(f"only a 0-d integer array is an index, not {self.dtype} of shape {self.shape}")
        return operator.index(self.item())

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled, (self.__array__(), str(self.device))

    def __repr__(self) -> str:
        details = f"shape={self.shape}, dtype={self.dtype}, device='{self.device}')"
        if self.buffer.handle is None or isinstance(recording.get(), Trace):
            return f"Array(<being recorded>, {details}"
        return f"Array({np.array2string(self._values(), separator=', ', prefix='Array(')}, {details}"

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_code(self.device)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        dlpack.device_code(self.device)
        # PyTorch aborts on negative strides, and would write to memory that is marked read-only.
        unsafe = self.read_only or any(stride < 0 for stride in self.strides)
        if unsafe and copy is False:
            raise BufferError("a reversed or read-only array can only be exported as a copy")
        self.buffer.pin()
        return dlpack.export((self.copy() if unsafe or copy else self).library_view(), self.device, options)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if self.device.kind != "cuda":
            raise AttributeError(f"an array on {self.device} has no __cuda_array_interface__")
        _refuse_in_trace()
        return {
            "version": 3,
            "shape": self.shape,
            "typestr": self.dtype.str,
            "strides": None if self.is_contiguous else self.layout.strides,
            "data": (self.handle if self.size else 0, self.read_only),
            "stream": self.device.stream() or 1,  # the interface calls the default stream 1
        }


def _refuse_in_trace() -> None:
    """Even an array that a traced function only holds may have other values by the time that it runs."""
    if (context := recording.get()) is not None and isinstance(context, Trace):
        raise NotRecordable


def _is_basic(item: object) -> bool:
    return type(item) in (slice, int, symbolic.Size) or isinstance(item, np.integer)


def _sliced(size: int, item: slice) -> tuple[int, int, int]:
    """The start, count and step of what a slice picks."""
    if recording.get() is None:
        picked = range(size)[item]
        return picked.start, len(picked), picked.step
    # The same, in arithmetic that leaves a symbolic size symbolic.
    if not (step := 1 if item.step is None else symbolic.index(item.step)):
        raise ValueError("slice step cannot be zero")
    first, last = (0, size) if step > 0 else (size - 1, -1)

    def clamped(given: Any, default: int) -> int:
        if given is None:
            return default
        at = symbolic.index(given) + (size if given < 0 else 0)
        return min(max(at, min(first, last)), max(first, last))

    start, stop = clamped(item.start, first), clamped(item.stop, last)
    distance = stop - start if step > 0 else start - stop
    return start, max((distance + abs(step) - 1) // abs(step), 0), step


def _unpickled(host: NDArray[Any], device: str) -> Array:
    return from_host(host, get_device(device), copy=True)


def at_address(
    device: Device, address: int, owner: object, dtype: DType, shape: Shape, strides: Shape, read_only: bool
) -> Array:
    """Another library's memory, which `owner` keeps alive."""
    buffer = Buffer(device, 0, address & -16, owner)
    return Array(buffer, dtype, shape, strides, (address & 15) // dtype.itemsize, read_only)


def _held(host: NDArray[Any]) -> object:
    """NumPy refuses to `resize` an array that has a weak reference, even when told not to count references."""
    root = host
    while isinstance(root.base, np.ndarray):
        root = root.base
    return host, weakref.ref(root)


def from_host(host: NDArray[Any], device: Device, *, copy: bool = False) -> Array:
    """A NumPy array on a device. The CPU shares its memory, unless told to copy. In a trace, a constant."""
    if not host.dtype.isnative:
        host = host.astype(host.dtype.newbyteorder("="))
    check_dtype(host.dtype, device)
    if (context := recording.get()) is not None and isinstance(context, Trace):
        constant: Array = context.constant(host, device)
        return constant
    if device.target.kind == "cpu" and not copy:
        address, itemsize = address_of(host), host.itemsize
        if not math.gcd(address, *host.strides) % itemsize:
            strides = tuple([step // itemsize for step in host.strides])
            return at_address(
                device, address, _held(host), host.dtype, host.shape, strides, not host.flags.writeable
            )
    buffer = device.upload(np.ascontiguousarray(host).reshape(-1).view(np.uint8))
    return Array(buffer, host.dtype, host.shape, compact_strides(host.shape))
