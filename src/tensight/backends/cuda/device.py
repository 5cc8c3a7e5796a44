"""An NVIDIA GPU as a device. Work goes on CuPy's current stream, and memory comes from CuPy's pool."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from ctypes import c_void_p, memmove
from functools import partial
from importlib.util import find_spec
from operator import attrgetter
from typing import Any, TypeVar

from tensight.backends.cuda.compiler import TARGET, build
from tensight.backends.cuda.driver import MAX_DYNAMIC_SHARED_BYTES, Driver, fork_guard
from tensight.backends.cuda.kernels import Code
from tensight.backends.cuda.launches import Launches
from tensight.backends.device import (
    Allocator,
    Buffer,
    Bytes,
    Dense,
    Device,
    DeviceError,
    Layout,
    LibraryCall,
    Step,
    TritonKernel,
    address_of,
)
from tensight.kernel import Kernel, Variant

Result = TypeVar("Result")
_AMPERE = 80
_STAGED_BYTES = 1 << 16
_MOST_DIRECT_BYTES = 1 << 10


class _Guard:
    __slots__ = ("_release", "owner")

    def __init__(self, release: Callable[[object], None], owner: object) -> None:
        self._release, self.owner = release, owner

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not (is_finalizing() or fork_guard.inherited):
            self._release(self.owner)


class CudaDevice(Device):
    target = TARGET

    def __init__(self, index: int) -> None:
        from cupy import cuda

        super().__init__(index)
        self._driver, self._cuda, self._runtime = Driver(), cuda, cuda.runtime
        self._used = threading.Event()
        self._is_alone = self._runtime.getDeviceCount() == 1
        """If so, it is always the current GPU."""
        self._threads = threading.local()
        self._held: deque[tuple[Any, object]] = deque()
        properties = self._runtime.getDeviceProperties(index)
        self.capability = 10 * properties["major"] + properties["minor"]
        self.parallelism = 32 * properties["multiProcessorCount"]
        self.tensor_cores = self.capability if self.capability >= _AMPERE and find_spec("triton") else 0
        self.description = f"{properties['name'].decode()}, sm_{self.capability}"
        if not self.tensor_cores:
            self.description += " (tensor cores unused: they need Triton, and Ampere or later)"

    def _current(self, action: Callable[..., Result], *args: Any) -> Result:
        """Call `action` with this GPU current on the calling thread."""
        if fork_guard.inherited:
            fork_guard.check()
        previous = self._runtime.getDevice()
        if previous == self.index and self._threads.__dict__:
            return action(*args)
        self._runtime.setDevice(self.index)  # also gives a new thread its context
        self._used.set()
        self._threads.ready = True
        try:
            return action(*args)
        finally:
            self._runtime.setDevice(previous)

    def stream(self) -> int:
        stream: int = self._cuda.get_current_stream(self.index).ptr
        return stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream()

    def library_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._is_alone and self is self.physical else self._entered()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        with self._cuda.Device(self.index):
            borrowed = self.stream() != CudaDevice.stream(self)
            with self._cuda.Stream.from_external(self) if borrowed else nullcontext():
                yield

    def borrowing(
        self, stream: Callable[[], int], allocator: Callable[..., Allocator], shortage: type[Exception]
    ) -> Device:
        view = copy(self)
        vars(view).update(stream=stream, allocator=allocator, shortages=(shortage,))
        return view

    def _mark(self) -> Any:
        """An event for the work given so far."""
        with self.library_stream():
            event = self._cuda.Event(disable_timing=True)
            event.record()
        return event

    def wait_for(self, other: Device) -> None:
        if isinstance(other, CudaDevice) and other.stream() != self.stream():
            event = other._mark()
            self._current(self._runtime.streamWaitEvent, self.stream(), event.ptr)

    def held_until_idle(self, owner: object) -> object:
        return _Guard(self._hold, owner)

    def _hold(self, owner: object) -> None:
        self._held.append((self._mark(), owner))
        with suppress(IndexError):  # another thread may empty it first
            while (oldest := self._held.popleft())[0].done:
                pass
            self._held.appendleft(oldest)

    def compile(self, kernel: Kernel | TritonKernel, variant: Variant) -> Code:
        cubin = build(kernel, variant, self.capability)
        driver, module, function = self._driver, c_void_p(), c_void_p()
        driver.check(self._current(driver.load_module, module, cubin.image))
        driver.check(self._current(driver.get_function, function, module, cubin.name.encode()))
        driver.check(
            self._current(driver.set_attribute, function, MAX_DYNAMIC_SHARED_BYTES, cubin.shared_bytes)
        )
        return Code(function, cubin)

    def scratch_bytes(self, code: Code) -> int:
        return code.cubin.scratch_bytes

    def allocator(self, nbytes: int, like: Dense | None = None) -> Allocator:
        take = partial(self._cuda.alloc, nbytes or 1)
        return take if self._is_alone else partial(self._current, take), attrgetter("ptr")

    def explain(self, error: Exception, nbytes: int) -> None:
        fork_guard.check()
        super().explain(error, nbytes)

    def upload(self, data: Bytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self._current(self._copy, buffer.handle, address_of(data), data.nbytes)
        return buffer

    def readable(self, nbytes: int) -> Allocator:
        """Kernels write straight to the host, which spares a copy."""
        return (self._stage, int) if nbytes <= _MOST_DIRECT_BYTES else self.allocator(nbytes)

    def _stage(self) -> int:
        """A count or a flag arrives sooner in pinned memory, of which each thread keeps a little."""
        if not hasattr(self._threads, "stage"):
            self._threads.stage = self._current(self._cuda.alloc_pinned_memory, _STAGED_BYTES)
        address: int = self._threads.stage.ptr
        return address

    def download(self, handle: int, data: Bytes) -> None:
        if data.nbytes > _STAGED_BYTES:
            return self._current(self._copy, address_of(data), handle, data.nbytes)
        self._current(self._copy, stage := self._stage(), handle, data.nbytes)
        memmove(address_of(data), stage, data.nbytes)
        return None

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        stream = self.stream()
        if target != source:
            self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)
        # The host's side may be pinned memory, which the copy would otherwise use after we return.
        self._runtime.streamSynchronize(stream)

    def view(self, handle: int, layout: Layout, owner: object = None) -> Any:
        import cupy

        size = sum(
            abs(stride) * (size - 1) for size, stride in zip(layout.shape, layout.strides, strict=True)
        )
        memory = self._cuda.UnownedMemory(handle, max(size, 0) + layout.dtype.itemsize, owner, self.index)
        return cupy.ndarray(layout.shape, layout.dtype, self._cuda.MemoryPointer(memory, 0), layout.strides)

    def call(self, call: LibraryCall, handles: list[int]) -> None:
        if call.layouts is None:
            return self._soon(call.function, self, *handles)
        with self.library_stream():
            return self._current(super().call, call, handles)

    def prepare(self, steps: Sequence[Step]) -> Callable[[list[int]], None]:
        return partial(self._soon, Launches(self._driver, steps, self.stream).run)

    def _soon(self, action: Callable[..., Any], *args: Any) -> None:
        """`_current`, without asking the runtime where the answer is known."""
        if self._is_alone and self._threads.__dict__ and not fork_guard.inherited:
            action(*args)
        else:
            self._current(action, *args)

    def synchronize(self) -> None:
        if self._used.is_set() and not fork_guard.inherited:
            self._current(self._runtime.deviceSynchronize)
            self._held.clear()


def find() -> list[Device]:
    fork_guard.check()
    try:
        Driver()
    except OSError:
        raise DeviceError(
            "no NVIDIA driver was found. With an NVIDIA GPU, install its driver and tensight's cuda12 or "
            "cuda13 extra"
        ) from None
    try:
        from cupy import cuda
    except ImportError as error:
        raise DeviceError(
            f"CuPy could not be imported ({str(error).strip().splitlines()[0]}); install tensight's cuda12 or "
            "cuda13 extra, whichever matches the CUDA version that nvidia-smi shows"
        ) from None
    except OSError as error:
        raise DeviceError(
            f"CuPy could not be imported ({error}); if the home folder cannot be written, set CUPY_CACHE_DIR"
        ) from None
    try:
        cuda.nvrtc.getVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"CUDA's NVRTC library did not load ({str(error).strip().splitlines()[0]}); install the CUDA "
            'toolkit, or "cupy-cuda13x[ctk]" or "cupy-cuda12x[ctk]" with pip'
        ) from None
    try:
        found: list[Device] = [CudaDevice(index) for index in range(cuda.runtime.getDeviceCount())]
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA did not start ({str(error).strip().splitlines()[0]}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and that the cuda12 or cuda13 extra matches the driver"
        ) from None
    return found
