"""What every device offers: memory, compiling, and running a list of launches."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from ctypes import c_size_t
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tensight.kernel import DType, Kernel, Target, Variant

Bytes: TypeAlias = NDArray[np.uint8]

_pointer_at, _HEADER_BYTES = c_size_t.from_address, object.__basicsize__


def _peek_address(array: NDArray[Any]) -> int:
    """`array.ctypes.data`, five times as fast. NumPy's ABI puts the pointer right after the object's header."""
    return _pointer_at(id(array) + _HEADER_BYTES).value


def _ask_address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def _address_reader() -> Callable[[NDArray[Any]], int]:
    """The fast way, if this Python lays its objects out as it expects. Only in CPython is `id` an address at all."""
    probe = np.empty(2)[1:]
    is_laid_out = sys.implementation.name == "cpython" and _peek_address(probe) == _ask_address(probe)
    return _peek_address if is_laid_out else _ask_address


address_of = _address_reader()


class DeviceError(RuntimeError):
    """A device is missing, or cannot go on."""


class Buffer:
    """Memory on a device. One without a `handle` stands for memory that a recording will be given later."""

    __slots__ = ("device", "handle", "nbytes", "owner")

    def __init__(self, device: "Device", nbytes: int, handle: Any = None, owner: Any = None) -> None:
        self.device = device
        self.nbytes = nbytes
        self.handle = handle
        """Where it is, such that `handle + n` is where its byte n is. On the CPU and CUDA, an address."""
        self.owner = owner
        """What keeps the memory from being reused. Without a handle, the `ArraySpec` that it is for."""

    def pin(self) -> None:
        """Called before its address goes to another library, which could not follow if the memory moved."""


class BufferRange(NamedTuple):
    """The part of some memory that an array covers, in bytes."""

    memory: Any
    """A `Buffer` in a launch; in a program's step, the number of one of the handles that it is run with."""
    first: int
    low: int
    high: int


class TritonKernel(NamedTuple):
    """A Triton function, given by name so that Triton is imported only to compile it.

    It takes arrays, numbers and None, and then constants; Triton's options, such as `num_warps`, are launched as
    constants too. An array's alignment is compiled in, and so is what `hint` says of an integer. Integers are
    int64 if any array of the launch needs that.
    """

    module: str
    name: str


_HINTS = [type(f"Hint{divisor}", (int,), {"divisor": divisor}) for divisor in (1, 4, 8, 16)]


def hint(number: int) -> int:
    """An argument for which a Triton kernel may know that it is 1, or that it divides by 4, 8 or 16."""
    kinds = (
        [_HINTS[0]]
        if number == 1
        else [kind for n, kind in enumerate(_HINTS) if n and number % (2 << n) == 0]
    )
    hinted: int = kinds[-1](number) if kinds else number
    return hinted


class StridedLayout(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""


class ArraySpec(NamedTuple):
    """An array that fills its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    dtype: DType


Allocator: TypeAlias = tuple[Callable[[], Any], Callable[[Any], Any]]
"""A function that returns the owner of fresh memory, and one that finds that memory's handle."""


class LibraryCall(NamedTuple):
    """A Python function of NumPy arrays on the CPU, or of CuPy arrays on CUDA, that writes into some of them."""

    function: Callable[..., object]
    layouts: tuple[StridedLayout, ...] | None
    """None if it takes the device and addresses instead."""


class LateWord:
    """A launch's 32-bit argument that each run works out from the floats that it is given."""

    __slots__ = ("evaluate",)

    def __init__(self, evaluate: Callable[[Sequence[Any]], int]) -> None:
        self.evaluate = evaluate


class HandleWord(NamedTuple):
    """In a program's step, a `LateWord`: the number of the handle that holds its bits."""

    number: int


class Step(NamedTuple):
    code: Any
    """What the device compiled, or a `LibraryCall`."""
    grid: tuple[int, int]
    args: list[BufferRange | LateWord | HandleWord | int | float]
    work: int = 0
    """Its multiply-adds, if they are enough to count toward the device's `launch_limit`."""


class Device(ABC):
    """A place where arrays live and kernels run. `str` gives its name, such as "cuda:0"."""

    target: Target
    description: str
    parallelism: int
    """How many subgroups keep it busy."""
    software = False
    """Whether it only imitates a GPU."""
    tensor_cores = 0
    """Its CUDA capability, 90 for sm_90, if it runs Triton kernels; otherwise 0."""
    buffer_limit = 1 << 42
    """No array is planned for past this many bytes, which no memory holds."""
    binding_limit = 1 << 62
    """The most bytes that one array of a launch may span."""
    loop_limit = 1 << 62
    """The most loop iterations that one item may run."""
    launch_limit = 1 << 62
    """The most multiply-adds of one submission, and so of one launch, where the system resets a GPU that stays busy."""
    alignment = 16
    """Arrays whose offsets agree modulo this many bytes can share a program."""
    addressed = True
    """Whether handles are addresses, so that one allocation can serve as many buffers."""
    shortages: tuple[type[Exception], ...] = (MemoryError, OverflowError)
    """What its allocators raise when it is full."""

    def __init__(self, index: int = 0) -> None:
        self.index = index
        self.physical = self
        """The device itself, where this is a view of it through another library. The two are equal."""
        self._compiled: dict[tuple[Kernel | TritonKernel, Variant], Any] = {}

    @property
    def kind(self) -> str:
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

    def code(self, kernel: Kernel | TritonKernel, variant: Variant) -> Any:
        code = self._compiled.get((kernel, variant))
        if code is None:
            code = self._compiled.setdefault((kernel, variant), self.compile(kernel, variant))
        return code

    def allocate(self, nbytes: int, like: ArraySpec | None = None) -> Buffer:
        take, handle_of = self.allocator(nbytes, like)
        try:
            owner = take()
        except Exception as error:
            self.explain(error, nbytes)
            raise
        return Buffer(self, nbytes, handle_of(owner), owner)

    def readable(self, nbytes: int) -> Allocator:
        """For one small result that this thread will `download` before it runs anything else."""
        return self.allocator(nbytes)

    def explain(self, error: Exception, nbytes: int) -> None:
        """Raise a clearer error than an allocator's, if there is one."""
        if isinstance(error, self.shortages):
            raise self.out_of_memory(nbytes) from None

    def out_of_memory(self, nbytes: int) -> MemoryError:
        return MemoryError(f"{self}: cannot allocate {nbytes:,} bytes")

    def scratch_bytes(self, code: Any) -> int:
        """What each program of a Triton kernel needs."""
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
        """A block in which the device's own library works on that stream."""
        return nullcontext()

    def borrowing(
        self, stream: Callable[[], int], allocator: Callable[..., Allocator], shortage: type[Exception]
    ) -> "Device":
        """This device with another library's stream and allocator."""
        return self

    def on_loan(self, buffer: Buffer) -> object:
        """An owner for a buffer of another view of this device, which has its own stream.

        Work here waits for that stream now, and that stream waits for this one when the owner is dropped.
        """
        return buffer

    def held_until_idle(self, owner: object) -> object:
        """An owner that, when dropped, waits for the work given so far before it lets `owner` go."""
        return owner

    def call(self, call: LibraryCall, handles: list[Any]) -> None:
        if call.layouts is None:
            call.function(self, *handles)
        else:
            call.function(*map(self.view, handles, call.layouts))

    @abstractmethod
    def compile(self, kernel: Any, variant: Variant) -> Any: ...

    @abstractmethod
    def allocator(self, nbytes: int, like: ArraySpec | None = None) -> Allocator:
        """For uninitialised memory from the device's pool. `like` is what it is for, if that is known."""

    @abstractmethod
    def upload(self, data: Bytes) -> Buffer:
        """A copy of contiguous host bytes."""

    @abstractmethod
    def download(self, handle: Any, data: Bytes) -> None:
        """Fill `data`, once the work before it is done."""

    @abstractmethod
    def prepare(self, steps: Sequence[Step]) -> Callable[[list[Any]], None]:
        """A function that runs the steps in order, given the handles that their windows number."""

    @abstractmethod
    def synchronize(self) -> None:
        """Wait until all the work given to the device is done."""
