"""Pipelines, and the bind groups that a list of steps needs."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensight.backends.device import BufferRange, HandleWord, Step
from tensight.backends.pool import MemoryBlock
from tensight.backends.slots import number_bits
from tensight.backends.webgpu.queue import Queue
from tensight.kernel.codegen.wgsl import print_wgsl
from tensight.kernel.ir import Function, Memory, Op

ALIGNMENT = 256  # of a binding's start, on any adapter
_MOST_GROUPS = 65535  # workgroups along one axis of a dispatch
_BINDINGS_KEPT = 8  # bind groups for each dispatch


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
                    {"binding": binding, "visibility": "COMPUTE", "buffer": {"type": kind}}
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


class _Dispatch(NamedTuple):
    shader: Shader
    groups: tuple[int, int]
    work: int
    uniforms: tuple[int, int]
    """The offset and size of its part of the uniform buffer."""
    ranges: list[BufferRange]
    bindings: dict[tuple[tuple[int, int], ...], tuple[Any, Any]]
    """Pipelines and bind groups, by the (block serial, offset) of each buffer that they bind."""


class DispatchSequence:
    """The dispatches of one program.

    Their scalar arguments are uploaded once, to one uniform buffer, and again only if a `RuntimeWord` changes. Bind
    groups are cached, and reused whenever a run gets the same buffers.
    """

    def __init__(self, gpu: Any, steps: Sequence[Step]) -> None:
        self._gpu = gpu
        self._dispatches: list[_Dispatch] = []
        self._uniforms = uniforms = array("i")
        self._late: list[tuple[int, int]] = []
        """For each `RuntimeWord`: its index in the uniforms, and the index of the handle that holds its bits."""
        for shader, (width, height), args, work in steps:
            start, ranges = len(uniforms), list[BufferRange]()
            uniforms.extend((width, height))
            for arg, parameter in zip(args, shader.function.parameters, strict=True):
                if type(arg) is HandleWord:
                    self._late.append((len(uniforms), arg.number))
                if not isinstance(arg, BufferRange):
                    uniforms.append(number_bits(arg) if isinstance(arg, int | float) else 0)
                    continue
                # A binding must start on a boundary, so the kernel is told where in it the array's first element is.
                low = arg.low - arg.low % ALIGNMENT
                uniforms.append((arg.first - low) // parameter.dtype.itemsize)
                if _is_bound(parameter):
                    ranges.append(arg._replace(low=low))
            uniforms.extend([0] * (-len(uniforms) % (ALIGNMENT // 4)))
            across, down = shader.function.block
            count = -(-width // across) * -(-height // down)
            rows = -(-count // _MOST_GROUPS)
            span = (4 * start, 4 * (len(uniforms) - start))
            self._dispatches.append(_Dispatch(shader, (-(-count // rows), rows), work, span, ranges, {}))
        self._uniform_buffer = (
            gpu.create_buffer_with_data(data=uniforms, usage="UNIFORM|COPY_DST") if steps else None
        )

    def run(self, queue: Queue, handles: list[Any]) -> None:
        is_changed = False
        for at, handle in self._late:
            if self._uniforms[at] != handles[handle]:
                self._uniforms[at], is_changed = handles[handle], True
        if is_changed:
            queue.write(self._uniform_buffer, np.frombuffer(self._uniforms, np.uint8))
        identities = [
            (place.block.serial, place.offset) if type(place) is BlockOffset else (0, 0) for place in handles
        ]
        for dispatch in self._dispatches:
            key = tuple([identities[byte_range.memory] for byte_range in dispatch.ranges])
            bound = dispatch.bindings.get(key)
            if bound is None:
                if len(dispatch.bindings) >= _BINDINGS_KEPT:
                    del dispatch.bindings[next(iter(dispatch.bindings))]
                bound = dispatch.bindings[key] = self._bind(dispatch, handles)
            queue.dispatch(*bound, dispatch.groups, dispatch.work)

    def _bind(self, dispatch: _Dispatch, handles: list[BlockOffset]) -> tuple[Any, Any]:
        resources = [(self._uniform_buffer, *dispatch.uniforms)]
        serials: dict[bool, set[int]] = {True: set(), False: set()}
        for byte_range, memory in zip(dispatch.ranges, dispatch.shader.memories, strict=True):
            place = handles[byte_range.memory]
            # Blocks are whole multiples of the alignment, and an empty binding would abort the process.
            size = max(16, -(-(byte_range.high - byte_range.low) // 16) * 16)
            start = min(place.offset + byte_range.low, place.block.size - ALIGNMENT)
            resources.append((place.block.memory, start, size))
            serials[memory.written].add(place.block.serial)
        reads_a_written_block = not serials[True].isdisjoint(serials[False])
        pipeline, layout = dispatch.shader.pipeline(all_writable=reads_a_written_block)
        entries = [
            {"binding": binding, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for binding, (buffer, offset, size) in enumerate(resources)
        ]
        return pipeline, self._gpu.create_bind_group(layout=layout, entries=entries)
