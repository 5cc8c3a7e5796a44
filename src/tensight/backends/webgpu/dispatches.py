"""Pipelines, and the bind groups that a list of steps needs."""

from array import array
from typing import Any, NamedTuple, TypeGuard

from tensight.backends.device import BufferRange, HandleWord, Step
from tensight.backends.pool import MemoryBlock
from tensight.backends.slots import number_bits
from tensight.backends.webgpu.queue import ALIGNMENT, Queue
from tensight.kernel.codegen.wgsl import print_wgsl
from tensight.kernel.ir import Function, Memory, Op

_MOST_GROUPS = 65535  # workgroups along one axis of a dispatch
_BINDINGS_KEPT = 4096  # bind groups, for each device


class BlockOffset:
    """A block and a byte offset into it. WebGPU has no addresses, so this is its `Buffer.handle`."""

    __slots__ = ("block", "offset")

    def __init__(self, block: MemoryBlock, offset: int = 0) -> None:
        self.block, self.offset = block, offset

    def __add__(self, nbytes: int) -> "BlockOffset":
        return BlockOffset(self.block, self.offset + nbytes)


class Pipeline(NamedTuple):
    pipeline: Any
    layout: Any


def _is_bound(parameter: Memory | Op) -> TypeGuard[Memory]:
    return isinstance(parameter, Memory) and parameter.used


class Shader:
    """A traced kernel, and its pipelines, which are built on first use. `print_wgsl` explains `all_writable`."""

    def __init__(self, gpu: Any, function: Function) -> None:
        self._gpu, self.function = gpu, function
        self.memories = [parameter for parameter in function.parameters if _is_bound(parameter)]
        self.uniform_bytes = 16 * -(-(2 + len(function.parameters)) // 4)
        self._pipelines: dict[bool, Pipeline] = {}

    def pipeline(self, all_writable: bool) -> Pipeline:
        if all_writable not in self._pipelines:
            gpu = self._gpu
            kinds = [
                "storage" if all_writable or memory.written else "read-only-storage"
                for memory in self.memories
            ]
            layout = gpu.create_bind_group_layout(
                entries=[
                    {
                        "binding": binding,
                        "visibility": "COMPUTE",
                        "buffer": {"type": kind, "has_dynamic_offset": not binding},
                    }
                    for binding, kind in enumerate(["uniform", *kinds])
                ]
            )
            module = gpu.create_shader_module(code=print_wgsl(self.function, all_writable=all_writable))
            pipeline = gpu.create_compute_pipeline(
                layout=gpu.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": "main"},
            )
            self._pipelines[all_writable] = Pipeline(pipeline, layout)
        return self._pipelines[all_writable]


class BindGroups:
    """One device's bind groups. Making one costs as much as several dispatches.

    A binding reaches as far into its block as the adapter allows, and a dynamic offset finds a dispatch's numbers.
    So a bind group depends on no size, and serves every program that runs its shader on the same blocks.
    """

    def __init__(self, gpu: Any, uniforms: Any, most_bytes: int) -> None:
        self._gpu, self._uniforms, self._most_bytes = gpu, uniforms, most_bytes
        self.made: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        """Pipelines and bind groups, by the shader and then each binding's block serial and offset."""

    def make(self, key: tuple[Any, ...], places: list[BlockOffset]) -> tuple[Any, Any]:
        shader: Shader = key[0]
        resources = [(self._uniforms, 0, shader.uniform_bytes)]
        serials: dict[bool, set[int]] = {True: set(), False: set()}
        for place, memory in zip(places, shader.memories, strict=True):
            # Blocks are whole multiples of the alignment, and an empty binding would abort the process.
            start = min(place.offset, place.block.size - ALIGNMENT)
            resources.append((place.block.memory, start, min(place.block.size - start, self._most_bytes)))
            serials[memory.written].add(place.block.serial)
        reads_a_written_block = not serials[True].isdisjoint(serials[False])
        pipeline, layout = shader.pipeline(all_writable=reads_a_written_block)
        entries = [
            {"binding": binding, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for binding, (buffer, offset, size) in enumerate(resources)
        ]
        if len(self.made) >= _BINDINGS_KEPT:
            del self.made[next(iter(self.made))]
        bound = self.made[key] = pipeline, self._gpu.create_bind_group(layout=layout, entries=entries)
        return bound


class Dispatch:
    """One step of a program. It holds nothing of wgpu's, so a plan for a new size is quick to make."""

    __slots__ = ("_bindings", "_groups", "_late", "_shader", "_uniforms", "_work")

    def __init__(self, step: Step) -> None:
        self._shader, (width, height), args, self._work = step
        self._uniforms = uniforms = array("i", (width, height))
        self._late: list[tuple[int, int]] = []
        """For each `RuntimeWord`: its index in the uniforms, and the index of the handle that holds its bits."""
        self._bindings: list[tuple[int, int]] = []
        """For each array: the index of its handle, and the offset from that at which its binding starts."""
        for arg, parameter in zip(args, self._shader.function.parameters, strict=True):
            if type(arg) is BufferRange:
                # A binding must start on a boundary, so the kernel is told where in it the array's first element is.
                low = arg.low - arg.low % ALIGNMENT
                uniforms.append((arg.first - low) // parameter.dtype.itemsize)
                if parameter.used:
                    self._bindings.append((arg.memory, low))
                continue
            if type(arg) is HandleWord:
                self._late.append((len(uniforms), arg.number))
            uniforms.append(number_bits(arg) if isinstance(arg, int | float) else 0)
        uniforms.frombytes(bytes(-4 * len(uniforms) % ALIGNMENT))
        across, down = self._shader.function.block
        count = -(-width // across) * -(-height // down)
        rows = -(-count // _MOST_GROUPS)
        self._groups = -(-count // rows), rows

    def run(self, queue: Queue, bind_groups: BindGroups, handles: list[Any]) -> None:
        for at, number in self._late:
            self._uniforms[at] = handles[number]
        key = self._shader, *[(handles[n].block.serial, handles[n].offset + low) for n, low in self._bindings]
        bound = bind_groups.made.get(key) or bind_groups.make(
            key, [handles[n] + low for n, low in self._bindings]
        )
        queue.dispatch(*bound, self._uniforms, self._groups, self._work)
