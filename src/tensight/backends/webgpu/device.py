"""A WebGPU adapter as a device."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import numpy as np
import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from tensight import symbolic
from tensight.backends.device import Allocator, ArraySpec, Buffer, Bytes, Device, DeviceError, Step
from tensight.backends.interrupts import uninterrupted
from tensight.backends.pool import MemoryPool, size_class
from tensight.backends.webgpu.access import ExclusiveAccess, fork_guard, is_device_lost
from tensight.backends.webgpu.dispatches import BindGroups, BlockOffset, Dispatch, Shader
from tensight.backends.webgpu.queue import ALIGNMENT, Queue
from tensight.kernel import WARP, DType, Kernel, Target, Variant, i32

GUARANTEED_LIMITS = {
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroups-per-dimension": 65535,
}
"""What every adapter offers. Kernels stay within these, but use larger buffers where there are any."""

_FEATURES = {"float64": "shader-f64", "int64": "shader-int64", "uint64": "shader-int64"}
_BACKENDS = ("Metal", "Vulkan", "D3D12")
_BEST_FIRST = ("DiscreteGPU", "IntegratedGPU", "VirtualGPU", "Unknown", "CPU")
_NVIDIA = 0x10DE  # its PCI vendor id
_IDLE_LIMIT = 1 << 30  # bytes of freed memory that the pool keeps


class WebGpuDevice(Device):
    """A GPU through wgpu. Tests pass `limits` to get less than the adapter offers, and none of its features."""

    alignment = ALIGNMENT
    addressed = False
    launch_limit = 1 << 36

    def __init__(self, index: int, adapter: Any, limits: Mapping[str, int] | None = None) -> None:
        super().__init__(index)
        self.adapter, self._limits = adapter, dict(limits or {})
        # wgpu does not report the sizes of subgroups, and only NVIDIA's are known always to have 32 threads.
        wanted = {*_FEATURES.values(), "shader-f16", *["subgroup"] * (adapter.info["vendor_id"] == _NVIDIA)}
        self._features = features = [] if limits else sorted(wanted & {*adapter.features})
        self.target = Target(
            "webgpu", WARP, has_warps="subgroup" in features, has_float16="shader-f16" in features
        )
        granted = adapter.limits | self._limits
        self.buffer_limit = granted["max-buffer-size"] // ALIGNMENT * ALIGNMENT
        # A binding is indexed in 32 bits, and is larger than its array: its start and its size are both rounded.
        self._largest_binding = min(granted["max-storage-buffer-binding-size"], 2**31 - 2**20)
        self.binding_limit = self._largest_binding - 2 * ALIGNMENT
        self.software = adapter.info["adapter_type"] == "CPU"
        self.parallelism = 16 if self.software else 4096
        if self.software:
            self.loop_limit = 60_000  # Mesa silently ends a thread's loops after 65,535 iterations in all
        self.description = f"{adapter.info['device']} through {adapter.info['backend_type']}"
        self.description += ", a software adapter: slow, for testing" if self.software else ""
        self._access = ExclusiveAccess(str(self))
        self._pool = MemoryPool(partial(self._access.run, self._create), self._destroy, _IDLE_LIMIT)

    @cached_property
    def _gpu(self) -> Any:
        return self.adapter.request_device_sync(
            required_features=self._features, required_limits=self._limits
        )

    @cached_property
    def _queue(self) -> Queue:
        return Queue(self._gpu, self.launch_limit)

    @cached_property
    def _bind_groups(self) -> BindGroups:
        return BindGroups(self._gpu, self._queue.uniforms, self._largest_binding // 16 * 16)

    @cached_property
    def _any_word(self) -> Buffer:
        return self.allocate(4)

    def supports(self, dtype: DType) -> bool:
        return dtype.itemsize < 8 or {"shader-int64", _FEATURES[dtype.name]} <= set(self._features)

    def compile(self, kernel: Kernel, variant: Variant) -> Shader:
        if variant.index_type != i32:
            raise ValueError(f"{self} indexes in 32 bits, so one launch cannot reach past 2**31 elements")
        shader = Shader(self._access.run(lambda: self._gpu), kernel.trace(variant, self.target))
        if len(shader.memories) > (most := self._gpu.limits["max-storage-buffers-per-shader-stage"]):
            raise ValueError(
                f"a kernel on {self} can use {most} arrays (max-storage-buffers-per-shader-stage), "
                f"not {len(shader.memories)}"
            )
        # wgpu does not check this one, and a driver that is given too much can hang.
        shared = sum(
            memory.size * memory.dtype.itemsize
            for memory in shader.function.scratch
            if memory.space == "shared"
        )
        if shared > self._gpu.limits["max-compute-workgroup-storage-size"]:
            raise DeviceError(f"kernel {shader.function.name} asks for {shared:,} bytes of workgroup memory")
        return shader

    def _create(self, size: int) -> Any:
        if size > self.buffer_limit:
            raise MemoryError
        try:
            return self._gpu.create_buffer(size=size, usage="STORAGE|COPY_SRC|COPY_DST")
        except wgpu.GPUError as error:
            if is_device_lost(error):
                raise
            raise MemoryError from None

    def _destroy(self, buffer: Any) -> None:
        """The pool calls this from finalizers too, which must neither raise nor re-enter the queue."""

        def retire() -> None:
            self._queue.retired.append(buffer)
            if not self._access.is_nested:
                self._queue.submit()

        if self._access.is_usable:
            self._access.run(retire)

    def out_of_memory(self, nbytes: int) -> MemoryError:
        limit = f"; its max-buffer-size limit is {self.buffer_limit:,}" * (nbytes > self.buffer_limit)
        return MemoryError(f"{super().out_of_memory(nbytes)}{limit}")

    def allocator(self, nbytes: int, like: ArraySpec | None = None) -> Allocator:
        size = symbolic.max(nbytes, symbolic.min(symbolic.computed(size_class, nbytes), self.buffer_limit))
        return partial(self._pool.take, size), lambda lease: BlockOffset(lease.block)

    def upload(self, data: Bytes) -> Buffer:
        buffer = self.allocate(data.nbytes)
        self._access.run(lambda: self._queue.write(buffer.handle.block.memory, data))
        return buffer

    def download(self, handle: BlockOffset, data: Bytes) -> None:
        self._access.run(lambda: self._queue.read(handle.block.memory, handle.offset, data))

    def prepare(self, steps: Sequence[Step]) -> Callable[[list[BlockOffset]], None]:
        return partial(self._access.run, self._run, list(map(Dispatch, steps)))

    def _run(self, dispatches: list[Dispatch], handles: list[BlockOffset]) -> None:
        for dispatch in dispatches:
            dispatch.run(self._queue, self._bind_groups, handles)

    def empty_cache(self) -> None:
        self._pool.clear()
        self.synchronize()  # a buffer is destroyed once the work that uses it is done

    def synchronize(self) -> None:
        if "_queue" in vars(self) and self._queue.busy and not fork_guard.inherited:
            # A read, because that is also what notices a lost device.
            self.download(self._any_word.handle, np.empty(4, np.uint8))


@contextmanager
def _runtime_folder() -> Iterator[None]:
    """Mesa looks for a Wayland display, whose library prints errors if XDG_RUNTIME_DIR is not set, as on servers."""
    if sys.platform != "linux" or os.environ.get("XDG_RUNTIME_DIR"):
        yield
        return
    os.environ["XDG_RUNTIME_DIR"] = os.devnull  # no display will be found under it
    try:
        yield
    finally:
        del os.environ["XDG_RUNTIME_DIR"]


def find() -> list[Device]:
    fork_guard.check()
    with suppress(RuntimeError):  # raised if the caller has already started wgpu
        set_instance_extras(backends=["Primary"])  # probing OpenGL, which we cannot use, prints errors
    with _runtime_folder():
        adapters = uninterrupted(wgpu.gpu.enumerate_adapters_sync)
    # One GPU can show through several back ends, so take the first back end that has any.
    for backend in _BACKENDS:
        if offered := [adapter for adapter in adapters if adapter.info["backend_type"] == backend]:
            offered.sort(key=lambda adapter: _BEST_FIRST.index(adapter.info["adapter_type"]))
            return [WebGpuDevice(index, adapter) for index, adapter in enumerate(offered)]
    raise DeviceError(
        "no Vulkan, Metal or Direct3D 12 adapter was found. Install the GPU's driver; on Linux also the "
        "Vulkan loader and drivers (Debian: libvulkan1 and mesa-vulkan-drivers)"
    )
