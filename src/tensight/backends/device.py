"""What every device offers: memory, compiling, and running a list of launches."""

import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_size_t
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight import symbolic
from tensight.backends.builds import Build, Builders
from tensight.kernel import DType, Kernel, Target, Variant

SMALL_RESULT = 1 << 15
"""On the CPU, a result of up to so many bytes is allocated by the caller's library, and not from the pool."""
Bytes: TypeAlias = NDArray[np.uint8]

_pointer_at, _HEADER_BYTES = c_size_t.from_address, object.__basicsize__


def _address_from_header(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, five times as fast. NumPy's ABI puts the pointer right after the object's header."""
    return _pointer_at(id(array) + _HEADER_BYTES).value


def _address_from_ctypes(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _address_reader() -> Callable[[NDArray[Any]], int]:
    """`_address_from_header` if it works in this Python, and otherwise the slow way. `id` is an address in CPython."""
    probe = np.empty(2)[1:]
    if sys.implementation.name == "cpython" and _address_from_header(probe) == _address_from_ctypes(probe):
        return _address_from_header
    return _address_from_ctypes


address_of = _address_reader()

compile_listeners: list[Callable[[int], None]] = []
"""Each is called with the number of kernels still compiling whenever that changes, and with 0 at the end.

The calls come from the thread that waits for the kernels. Kernels that are in the disk cache do not count.
"""


def _report_compiling(count: int) -> None:
    for listener in compile_listeners:
        listener(count)


class DeviceError(RuntimeError):
    """A device is missing or has failed. The message says why, and what to install if that would help.

    Running out of a device's memory raises `MemoryError` instead.

    Example:
        >>> ts.zeros(3, device="cpu:1")
        Traceback (most recent call last):
        ...
        tensight.backends.device.DeviceError: device 'cpu:1' is not available: this machine has cpu
    """


class Buffer:
    """Memory on a device. One without a `handle` is a placeholder, which gets its memory when a `Program` runs."""

    __slots__ = ("device", "handle", "nbytes", "owner")

    def __init__(self, device: "Device", nbytes: int, handle: Any = None, owner: Any = None) -> None:
        self.device = device
        self.nbytes = nbytes
        self.handle = handle
        """Where it is, such that `handle + n` is where its byte n is. On the CPU and CUDA, an address."""
        self.owner = owner
        """What keeps the memory from being reused. For a placeholder, the `ArraySpec` of its array."""

    def note_write(self) -> None:
        """Tell the library that owns it that it is about to change."""

    def pin(self) -> None:
        """Called before its address goes to another library, which could not follow if the memory moved."""


class BufferRange(NamedTuple):
    """The part of some memory that an array covers, in bytes."""

    memory: Any
    """A `Buffer` as recorded. In the steps that a device prepares, an index into the handles of each run."""
    first: int
    """The offset of the array's first element, which is above `low` if a stride is negative."""
    low: int
    high: int
    """One past the last byte."""


class TritonKernel(NamedTuple):
    """A Triton function, given by name so that Triton is imported only to compile it.

    It takes arrays, numbers and None, and then constants; Triton's options, such as `num_warps`, are launched as
    constants too. An array's alignment is compiled in, and so is what `hint` says of an integer. Integers are
    int64 if any array of the launch needs that.
    """

    module: str
    name: str


_HINTS: list[type[int]] = [type(f"Hint{divisor}", (int,), {"divisor": divisor}) for divisor in (1, 4, 8, 16)]


def hint(number: int) -> int:
    """Mark an integer argument, so that a Triton kernel is specialised on its being 1 or dividing by 4, 8 or 16."""
    if number == 1:
        return symbolic.typed(_HINTS[0], 1)
    divisor = symbolic.gcd(number, 16)
    return number if divisor < 4 else symbolic.typed(_HINTS[divisor.bit_length() - 2], number)


def hints(dtype: DType, *numbers: int) -> list[int]:
    """`hint` for integers that allow vector accesses to an array of `dtype` only together, such as its strides.

    Those that are not 1 are marked with the divisor that they share, up to a vector's length. That makes few variants.
    """
    most = max(16 // dtype.itemsize, 4)
    rests = [number % most for number in numbers if number != 1]
    # Their bits are joined, so that a symbolic plan has one guard for them all.
    bits = reduce(operator.or_, rests, 0)
    kind = next((_HINTS[n] for n in (3, 2, 1) if 2 << n <= most and not bits % (2 << n)), int)
    return [symbolic.typed(_HINTS[0] if number == 1 else kind, number) for number in numbers]


class StridedLayout(NamedTuple):
    """An array's layout as NumPy and CuPy take it."""

    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""


class ArraySpec(NamedTuple):
    """The layout of an array that is to be allocated. It has no gaps, though its axes may be in any order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: DType


Allocator: TypeAlias = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A function that returns the owner of fresh memory, and one that finds that memory's handle.

The first holds sizes only as the arguments of a `partial`, where a symbolic plan can print them.
"""


class LibraryCall(NamedTuple):
    """A Python function of NumPy arrays on the CPU, or of CuPy arrays on CUDA, that writes into some of them."""

    function: Callable[..., object]
    layouts: tuple[StridedLayout, ...] | None
    """The layout of each array, or None if the function takes the device and raw addresses instead."""


class Subplan(NamedTuple):
    """In a symbolic program, a function that launches kernels itself. It takes its buffers' handles and the floats."""

    run: Callable[[list[Any]], None]


class RuntimeWord:
    """A 32-bit kernel argument that is not fixed in the program: each run computes it from that call's floats."""

    __slots__ = ("evaluate",)

    def __init__(self, evaluate: Callable[[Sequence[Any]], int]) -> None:
        self.evaluate = evaluate


class HandleWord(NamedTuple):
    """What a `RuntimeWord` becomes in the steps that a device prepares: the index of the handle that holds its bits."""

    number: int


class Uncompiled(NamedTuple):
    """A step's code as it is recorded. A `Program` compiles all of its steps' together."""

    kernel: Kernel | TritonKernel
    variant: Variant


class Step(NamedTuple):
    """One kernel launch or library call."""

    code: Any
    """A `LibraryCall`, a `Subplan`, or a kernel: `Uncompiled` as recorded, and compiled in the steps to prepare."""
    grid: tuple[int, int]
    args: list[BufferRange | RuntimeWord | HandleWord | int | float]
    work: int = 0
    """Its multiply-adds, if they are enough to count toward the device's `launch_limit`."""


class Device(ABC):
    """The CPU or a GPU: where arrays live and kernels run.

    Get one from `ts.devices()` or from an array's `device`, and pass it wherever a device's name is accepted. `str`
    gives that name, such as "cuda:0", and `description` says what the hardware is.

    Example:
        >>> device = ts.zeros(3, device="cpu").device
        >>> str(device), device.kind
        ('cpu', 'cpu')
        >>> ts.ones(3, device=device).device == device
        True
    """

    target: Target
    description: str
    parallelism: int
    """How many subgroups keep it busy."""
    software = False
    """Whether it is a WebGPU adapter that runs on the CPU, such as Mesa's llvmpipe."""
    tensor_cores = 0
    """Its CUDA capability, 90 for sm_90, if it runs Triton kernels; otherwise 0."""
    buffer_limit = 1 << 42
    """The most bytes in one allocation. The default is more than any memory holds, so absurd sizes fail early."""
    binding_limit = 1 << 62
    """The most bytes that one array of a launch may span."""
    loop_limit = 1 << 62
    """The most loop iterations that one thread may run."""
    launch_limit = 1 << 62
    """The most multiply-adds of one submission, and so of one launch, where the system resets a GPU that stays busy."""
    alignment = 16
    """Arrays whose offsets agree modulo this many bytes can share a program."""
    addressed = True
    """Whether handles are addresses, so that one allocation can serve as many buffers."""
    out_of_memory_errors: tuple[type[Exception], ...] = (MemoryError, OverflowError)
    """What its allocators raise when it is full."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.physical = self
        """This device; or if this is a view made by `with_stream`, the original. The two compare equal."""
        self._compiled: dict[Hashable, Any] = {}

    @property
    def kind(self) -> str:
        """One of "cpu", "cuda" and "webgpu"."""
        return self.target.kind

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Device) and self.physical is other.physical

    def __hash__(self) -> int:
        return id(self.physical)

    def __str__(self) -> str:
        return f"{self.kind}:{self.index}" if self.target.is_gpu else self.kind

    def __copy__(self) -> "Device":
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        return view

    def __repr__(self) -> str:
        return f"<Device {self}: {self.description}>"

    def codes(self, kernels: Sequence[Uncompiled]) -> list[Any]:
        """The compiled kernels. Those that are used for the first time are compiled side by side, and stay loaded."""
        found = list(map(self._compiled.get, kernels))
        if missing := dict.fromkeys(key for key, code in zip(kernels, found, strict=True) if code is None):
            self._compile_all(list(missing))
            return list(map(self._compiled.get, kernels))
        return found

    def _compile_all(self, kernels: list[Uncompiled]) -> None:
        builders = Builders()
        try:
            for key in kernels:
                if isinstance(code := self.compile(*key), Build):
                    builders.add(key, code)
                    _report_compiling(len(builders.unfinished))
                else:
                    self._compiled.setdefault(key, code)
            for built, code in builders.results():
                self._compiled.setdefault(built, code)
                _report_compiling(len(builders.unfinished))
        except BaseException:
            _report_compiling(0)
            raise
        finally:
            builders.close()

    def allocate(self, nbytes: int, like: ArraySpec | None = None) -> Buffer:
        take, handle_of = self.allocator(nbytes, like)
        try:
            owner = take()
        except Exception as error:
            self.translate_error(error, nbytes)
            raise
        return Buffer(self, nbytes, handle_of(owner), owner)

    def readback_allocator(self, nbytes: int) -> Allocator:
        """An allocator for one small result that this thread will `download` before it runs anything else."""
        return self.allocator(nbytes)

    def translate_error(self, error: Exception, nbytes: int) -> None:
        """Raise a clearer error than an allocator's, if there is one."""
        if isinstance(error, self.out_of_memory_errors):
            raise self.out_of_memory(nbytes) from None

    def out_of_memory(self, nbytes: int) -> MemoryError:
        return MemoryError(f"{self}: cannot allocate {nbytes:,} bytes")

    def scratch_bytes(self, code: Any) -> int:
        """The global memory that a Triton kernel needs for each block of its grid."""
        return 0

    def supports(self, dtype: DType) -> bool:
        return True

    def view(self, handle: Any, layout: StridedLayout, owner: object = None, read_only: bool = False) -> Any:
        """Memory as an array of the device's own library, which keeps `owner` alive."""
        raise DeviceError(f"{self} has no array library")

    def stream(self) -> int:
        """The CUDA stream that work goes on now."""
        return 0

    def library_stream(self) -> AbstractContextManager[Any]:
        """A context in which CuPy works on this GPU and on `stream()`. On other devices it does nothing."""
        return nullcontext()

    def with_stream(
        self,
        stream: Callable[[], int],
        allocator: Callable[..., Allocator],
        out_of_memory_error: type[Exception],
    ) -> "Device":
        """A view of this device that uses another library's stream and allocator, such as PyTorch's."""
        return self

    def share_across_streams(self, buffer: Buffer) -> object:
        """Make it safe to use a buffer that belongs to another view of this device, and so to another stream.

        This stream waits for the buffer's now. Returns an owner of the buffer: when that is dropped, the buffer's
        stream waits for this one, so that the memory is not reused too early.
        """
        return buffer

    def held_until_idle(self, owner: object) -> object:
        """Wrap the owner of another library's memory, so that dropping it first waits for the work queued so far."""
        return owner

    def call(self, call: LibraryCall, handles: list[Any]) -> None:
        if call.layouts is None:
            call.function(self, *handles)
        else:
            call.function(*map(self.view, handles, call.layouts))

    def empty_cache(self) -> None:  # noqa: B027 (a device need not have a pool)
        """Free the memory that is kept for reuse."""

    @abstractmethod
    def compile(self, kernel: Any, variant: Variant) -> Any:
        """The kernel's code, or a `Build` that makes it, which may run beside others."""

    @abstractmethod
    def allocator(self, nbytes: int, like: ArraySpec | None = None) -> Allocator:
        """An allocator of uninitialised memory from the device's pool. `like` is the array that it is for, if known."""

    @abstractmethod
    def upload(self, data: Bytes) -> Buffer:
        """A copy of contiguous host bytes."""

    @abstractmethod
    def download(self, handle: Any, data: Bytes) -> None:
        """Copy device memory into `data`, after waiting for the work queued so far."""

    @abstractmethod
    def prepare(self, steps: Sequence[Step]) -> Callable[[list[Any]], None]:
        """A function that runs the steps in order, given the handles that their `BufferRange`s index."""

    def prepare_symbolic(self, steps: Sequence[Step], handles: list[symbolic.Code]) -> symbolic.Code:
        """`prepare` for steps that hold symbolic sizes: the call that runs them, given the names of the handles."""
        return symbolic.Code("{}({})({})", self.prepare, list(steps), handles)

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all the work given to the device is done."""
