"""An NVIDIA GPU as a device. Work goes on CuPy's current stream, and memory comes from CuPy's pool."""

import itertools
import struct
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import copy
from ctypes import c_int, c_void_p, memmove
from functools import partial
from importlib import import_module
from operator import attrgetter
from typing import Any, TypeVar, cast

from tensight import symbolic
from tensight.backends.builds import Build, start_worker
from tensight.backends.cuda.compiler import TARGET, Cubin, architecture, start
from tensight.backends.cuda.driver import INSTALL_TOOLKIT, MAX_DYNAMIC_SHARED_BYTES, Driver, fork_guard
from tensight.backends.cuda.kernels import CompiledKernel, grid_and_arguments
from tensight.backends.cuda.launches import Launcher
from tensight.backends.cuda.toolchain import find_toolchain
from tensight.backends.device import (
    Allocator,
    ArraySpec,
    Buffer,
    Bytes,
    Device,
    DeviceError,
    LibraryCall,
    Step,
    StridedLayout,
    TritonKernel,
    address_of,
)
from tensight.backends.pool import size_class
from tensight.backends.slots import symbolic_slots
from tensight.kernel import Kernel, Variant

Result = TypeVar("Result")
_STAGING_BYTES = 1 << 16  # of each thread's pinned buffer, through which small downloads go
_MOST_DIRECT_BYTES = 1 << 10  # of a result that kernels write straight into that buffer
_MANY_BUILDS = 8
_builds = itertools.count(1)


class _OnRelease:
    """Keeps `owner` alive. When dropped, it calls `release` before `owner` can be freed."""

    __slots__ = ("_release", "owner")

    def __init__(self, release: Callable[[], None], owner: object) -> None:
        self._release, self.owner = release, owner

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not (is_finalizing() or fork_guard.inherited):
            self._release()


class CudaDevice(Device):
    target = TARGET

    def __init__(self, index: int) -> None:
        from cupy import cuda

        super().__init__(index)
        self._driver, self._cuda, self._runtime = Driver(), cuda, cuda.runtime
        self._context = c_void_p()
        """The GPU's primary context, which CuPy and PyTorch use too. It is null until the GPU is first used."""
        self._is_only_gpu = self._runtime.getDeviceCount() == 1
        """Whether the process sees no other GPU, in which case this one is always current."""
        self._thread_local = threading.local()
        properties = self._runtime.getDeviceProperties(index)
        self.capability = 10 * properties["major"] + properties["minor"]
        self.parallelism = 32 * properties["multiProcessorCount"]
        self.description = f"{properties['name'].decode()}, sm_{self.capability}"
        try:
            arch = architecture(self.capability)
        except DeviceError as error:
            raise DeviceError(f"the GPU is {self.description}, but {error}") from None
        if arch != f"sm_{self.capability}":
            self.description += f" (newer than this NVRTC, so the driver compiles kernels from {arch})"
        try:
            find_toolchain(self.capability, self._driver.cuda_major)
            self.tensor_cores = self.capability
        except DeviceError as error:
            self.description += f" (tensor cores unused, portable kernels run: {error})"

    def _in_context(self, action: Callable[..., Result], *args: Any) -> Result:
        """Call `action` with this GPU current on the calling thread."""
        # With one GPU, any thread-local state shows that this thread has made its context current before.
        if not fork_guard.inherited and (
            self._thread_local.__dict__
            if self._is_only_gpu
            else self._cuda.driver.ctxGetCurrent() == self._context.value
        ):
            return action(*args)
        with self._made_current():
            return action(*args)

    @contextmanager
    def _made_current(self) -> Iterator[None]:
        """Make this GPU's context current within the block, and then restore the thread's default GPU.

        Going back with `cudaSetDevice`, as CuPy's `Device` does, would create a context on that GPU, which takes
        about 500 MiB there. The driver can go back to having no context.
        """
        fork_guard.check()
        driver, contexts = self._driver, self._cuda.driver
        if not self._context:
            driver.check(driver.get_device(handle := c_int(), self.index))
            driver.check(driver.retain_context(self._context, handle))
        is_default = self._runtime.getDevice() == self.index
        afterwards = self._context.value if is_default else contexts.ctxGetCurrent()
        try:
            contexts.ctxSetCurrent(self._context.value)
            self._thread_local.ready = True
            yield
        finally:
            contexts.ctxSetCurrent(afterwards)

    def stream(self) -> int:
        stream: int = self._cuda.get_current_stream(self.index).ptr
        return stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.stream()

    def library_stream(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._is_only_gpu and self is self.physical else self._cupy_on_this_stream()

    @contextmanager
    def _cupy_on_this_stream(self) -> Iterator[None]:
        with self._made_current():
            borrowed = self.stream() != CudaDevice.stream(self)
            with self._cuda.Stream.from_external(self) if borrowed else nullcontext():
                yield

    def with_stream(
        self,
        stream: Callable[[], int],
        allocator: Callable[..., Allocator],
        out_of_memory_error: type[Exception],
    ) -> Device:
        view = copy(self)
        vars(view).update(stream=stream, allocator=allocator, out_of_memory_errors=(out_of_memory_error,))
        return view

    def _wait_for(self, other: Device) -> None:
        """Order later work on this view's stream after the work so far on another's."""
        if other.stream() != (stream := self.stream()):
            with other.library_stream():
                event = self._cuda.Event(disable_timing=True)
                event.record()
                self._runtime.streamWaitEvent(stream, event.ptr)
                del event  # with no GPU current, destroying it would create a context on the first

    def share_across_streams(self, buffer: Buffer) -> object:
        self._wait_for(lender := cast(CudaDevice, buffer.device))
        return _OnRelease(lambda: lender._wait_for(self), buffer)

    def held_until_idle(self, owner: object) -> object:
        return _OnRelease(self._finish_stream, owner)

    def _finish_stream(self) -> None:
        self._in_context(self._runtime.streamSynchronize, self.stream())

    def compile(self, kernel: Kernel | TritonKernel, variant: Variant) -> CompiledKernel | Build:
        code = start(kernel, variant, self.capability, self._driver.cuda_major, self._load)
        # A cache that lacks so many kernels is probably empty, and Triton takes a second to load.
        if isinstance(code, Build) and self.tensor_cores and next(_builds) == _MANY_BUILDS:
            start_worker("triton.compiler")
        return code

    def _load(self, cubin: Cubin) -> CompiledKernel:
        driver, module, function = self._driver, c_void_p(), c_void_p()
        driver.check(self._in_context(driver.load_module, module, cubin.image))
        driver.check(self._in_context(driver.get_function, function, module, cubin.name.encode()))
        driver.check(
            self._in_context(driver.set_attribute, function, MAX_DYNAMIC_SHARED_BYTES, cubin.shared_bytes)
        )
        return CompiledKernel(function, cubin)

    def scratch_bytes(self, code: CompiledKernel) -> int:
        return code.cubin.scratch_bytes

    def allocator(self, nbytes: int, like: ArraySpec | None = None) -> Allocator:
        # CuPy's pool cuts small blocks from large ones, but would keep a block of each size in a growing series.
        take = partial(self._cuda.alloc, symbolic.computed(size_class, nbytes))
        return take if self._is_only_gpu else partial(self._in_context, take), attrgetter("ptr")

    def translate_error(self, error: Exception, nbytes: int) -> None:
        fork_guard.check()
        super().translate_error(error, nbytes)

    def upload(self, data: Bytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self._in_context(self._copy, buffer.handle, address_of(data), data.nbytes)
        return buffer

    def readback_allocator(self, nbytes: int) -> Allocator:
        """A small result is placed in pinned host memory, so kernels write it there and no copy is needed."""
        return (self._staging_address, int) if nbytes <= _MOST_DIRECT_BYTES else self.allocator(nbytes)

    def _staging_address(self) -> int:
        """This thread's buffer of pinned host memory, into which a count or a flag downloads faster."""
        if not hasattr(self._thread_local, "staging"):
            self._thread_local.staging = self._in_context(self._cuda.alloc_pinned_memory, _STAGING_BYTES)
        address: int = self._thread_local.staging.ptr
        return address

    def download(self, handle: int, data: Bytes) -> None:
        if data.nbytes > _STAGING_BYTES:
            return self._in_context(self._copy, address_of(data), handle, data.nbytes)
        self._in_context(self._copy, staging := self._staging_address(), handle, data.nbytes)
        memmove(address_of(data), staging, data.nbytes)
        return None

    def _copy(self, target: int, source: int, nbytes: int) -> None:
        stream = self.stream()
        if target != source:
            self._runtime.memcpyAsync(target, source, nbytes, self._runtime.memcpyDefault, stream)
        # The host's side may be pinned memory, which the copy would otherwise use after we return.
        self._runtime.streamSynchronize(stream)

    def view(self, handle: int, layout: StridedLayout, owner: object = None, read_only: bool = False) -> Any:
        import cupy

        size = sum(
            abs(stride) * (size - 1) for size, stride in zip(layout.shape, layout.strides, strict=True)
        )
        memory = self._cuda.UnownedMemory(handle, max(size, 0) + layout.dtype.itemsize, owner, self.index)
        return cupy.ndarray(layout.shape, layout.dtype, self._cuda.MemoryPointer(memory, 0), layout.strides)

    def call(self, call: LibraryCall, handles: list[int]) -> None:
        if call.layouts is None:
            self._in_context(call.function, self, *handles)
        else:
            with self.library_stream():
                self._in_context(super().call, call, handles)

    def prepare(self, steps: Sequence[Step]) -> Callable[[list[int]], None]:
        return partial(self._in_context, Launcher(self._driver, steps, self.stream).run)

    def prepare_symbolic(self, steps: Sequence[Step], handles: list[symbolic.Code]) -> symbolic.Code:
        examples = [
            step._replace(grid=symbolic.example(step.grid), args=symbolic.example(step.args))
            for step in steps
        ]
        launches, launcher = (
            list(map(grid_and_arguments, steps)),
            Launcher(self._driver, examples, self.stream),
        )
        slots = [slot for _, args in launches for slot in symbolic_slots(args, handles)]
        grids = tuple(
            (number, *grid) for number, (grid, _) in enumerate(launches) if symbolic.is_symbolic(grid)
        )
        packed = symbolic.Code.call(struct.Struct(f"{len(slots)}q").pack, *slots)
        return symbolic.Code.call(self._in_context, launcher.run_resized, packed, grids)

    def empty_cache(self) -> None:
        if self._context and not fork_guard.inherited:
            self._in_context(import_module("cupy").get_default_memory_pool().free_all_blocks)

    def synchronize(self) -> None:
        if self._context and not fork_guard.inherited:
            self._in_context(self._runtime.deviceSynchronize)


def _device_or_reason(index: int) -> Device | str:
    try:
        return CudaDevice(index)
    except DeviceError as error:
        return str(error)


def find() -> list[Device | str]:
    fork_guard.check()
    driver = Driver()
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
        nvrtc_major = cuda.nvrtc.getVersion()[0]
    except (ImportError, RuntimeError) as error:
        raise DeviceError(
            f"CUDA's NVRTC library did not load ({str(error).strip().splitlines()[0]}); {INSTALL_TOOLKIT}"
        ) from None
    if nvrtc_major > driver.cuda_major:
        raise DeviceError(
            f"the NVIDIA driver is for CUDA {driver.cuda_major}, and cannot load what CUDA {nvrtc_major} compiles; "
            f"update the driver, or install tensight's cuda{driver.cuda_major} extra in place of cuda{nvrtc_major}"
        )
    try:
        return [_device_or_reason(index) for index in range(cuda.runtime.getDeviceCount())]
    except RuntimeError as error:
        raise DeviceError(
            f"CUDA did not start ({str(error).strip().splitlines()[0]}); check nvidia-smi and "
            "CUDA_VISIBLE_DEVICES, and that the cuda12 or cuda13 extra matches the driver"
        ) from None
