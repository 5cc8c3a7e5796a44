"""Pipelines, and the bind groups that a list of steps needs."""

from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import numpy as np

from tensight.backends.device import BufferRange, HandleWord, Step
from tensight.backends.pool import Block
from tensight.backends.slots import number_bits
from tensight.backends.webgpu.queue import Queue
from tensight.kernel.codegen.wgsl import print_wgsl
from tensight.kernel.ir import Function, Memory, Op

ALIGNMENT = 256  # of a binding's start, on any adapter
_MOST_GROUPS = 65535
_BINDINGS_KEPT = 8


class Place:
    """A byte of a block: WebGPU's handle."""

    __slots__ = ("block", "offset")

    def __init__(self, block: Block, offset: int = 0) -> None:
        self.block, self.offset = block, offset

    def __add__(self, nbytes: int) -> "Place":
        return Place(self.block, self.offset + nbytes)


class Pipeline(NamedTuple):
    pipeline: Any
    layout: Any


def _is_bound(parameter: Memory | Op) -> TypeGuard[Memory]:
    return isinstance(parameter, Memory) and parameter.used


class Shader:
    def __init__(self, gpu: Any, function: Function) -> None:
        self._gpu, self.function = gpu, function
        self.memories = [parameter for parameter in function.parameters if _is_bound(parameter)]
        self._pipelines: dict[bool, Pipeline] = {}

    def pipeline(self, all_writable: bool) -> Pipeline:
        if all_writable not in self._pipelines:
            gpu = self._gpu
            kinds = [
                "storage" if all_writable or item.written else "read-only-storage" for item in self.memories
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
    numbers: tuple[int, int]
    """The offset and size of its part of the uniform buffer."""
    windows: list[BufferRange]
    bindings: dict[tuple[tuple[int, int], ...], tuple[Any, Any]]
    """Pipelines and bind groups, by the places that they were made for."""


class Dispatches:
    """The steps' numbers are uploaded once, and a bind group lasts as long as its buffers recur."""

    def __init__(self, gpu: Any, steps: Sequence[Step]) -> None:
        self._gpu = gpu
        self._dispatches: list[_Dispatch] = []
        self._values = numbers = array("i")
        self._late: list[tuple[int, int]] = []
        """For each number that a run is given: its place among the others, and its handle."""
        for shader, (width, height), args, work in steps:
            start, windows = len(numbers), list[BufferRange]()
            numbers.extend((width, height))
            for arg, parameter in zip(args, shader.function.parameters, strict=True):
                if type(arg) is HandleWord:
                    self._late.append((len(numbers), arg.number))
                if not isinstance(arg, BufferRange):
                    numbers.append(number_bits(arg) if isinstance(arg, int | float) else 0)
                    continue
                numbers.append(
                    (arg.first - (low := arg.low - arg.low % ALIGNMENT)) // parameter.dtype.itemsize
                )
                if _is_bound(parameter):
                    windows.append(arg._replace(low=low))
            numbers.extend([0] * (-len(numbers) % (ALIGNMENT // 4)))
            across, down = shader.function.block
            count = -(-width // across) * -(-height // down)
            rows = -(-count // _MOST_GROUPS)
            span = (4 * start, 4 * (len(numbers) - start))
            self._dispatches.append(_Dispatch(shader, (-(-count // rows), rows), work, span, windows, {}))
        self._numbers = gpu.create_buffer_with_data(data=numbers, usage="UNIFORM|COPY_DST") if steps else None

    def run(self, queue: Queue, handles: list[Any]) -> None:
        is_changed = False
        for at, handle in self._late:
            if self._values[at] != handles[handle]:
                self._values[at], is_changed = handles[handle], True
        if is_changed:
            queue.write(self._numbers, np.frombuffer(self._values, np.uint8))
        names = [(place.block.serial, place.offset) if type(place) is Place else (0, 0) for place in handles]
        for dispatch in self._dispatches:
            key = tuple([names[window.memory] for window in dispatch.windows])
            bound = dispatch.bindings.get(key)
            if bound is None:
                if len(dispatch.bindings) >= _BINDINGS_KEPT:
                    del dispatch.bindings[next(iter(dispatch.bindings))]
                bound = dispatch.bindings[key] = self._bind(dispatch, handles)
            queue.dispatch(*bound, dispatch.groups, dispatch.work)

    def _bind(self, dispatch: _Dispatch, handles: list[Place]) -> tuple[Any, Any]:
        resources = [(self._numbers, *dispatch.numbers)]
        serials: dict[bool, set[int]] = {True: set(), False: set()}
        for window, memory in zip(dispatch.windows, dispatch.shader.memories, strict=True):
            place = handles[window.memory]
            # Blocks are whole multiples of the alignment, and an empty binding would abort the process.
            size = max(16, -(-(window.high - window.low) // 16) * 16)
            start = min(place.offset + window.low, place.block.size - ALIGNMENT)
            resources.append((place.block.memory, start, size))
            serials[memory.written].add(place.block.serial)
        pipeline, layout = dispatch.shader.pipeline(not serials[True].isdisjoint(serials[False]))
        entries = [
            {"binding": binding, "resource": {"buffer": buffer, "offset": offset, "size": size}}
            for binding, (buffer, offset, size) in enumerate(resources)
        ]
        return pipeline, self._gpu.create_bind_group(layout=layout, entries=entries)
