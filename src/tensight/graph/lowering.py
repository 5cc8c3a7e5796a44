"""Lowering a graph to launches. Nodes that depend only on constants are run now, once, and launch nothing later."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from tensight.array.core import Array, from_host
from tensight.array.recording import recording_into
from tensight.backends import Buffer, Device
from tensight.graph.constants import HostConstant, Recipe, Shared, recipe_for, shared_memory
from tensight.graph.nodes import Graph, Node, Uses, on_buffer, renamed

# A result that is large, and far larger than its operands, as of `zeros`, is cheaper to make than to keep.
_ALWAYS_KEPT = 1 << 20  # bytes
_MOST_GROWTH = 64


class Constants:
    """Which of a graph's buffers are constant, and their values."""

    def __init__(self, graph: Graph, uses: Uses) -> None:
        self._device, self._producer = graph.device.physical, uses.producer
        self._recipes: dict[Buffer, Recipe] = {}
        self._made: weakref.WeakValueDictionary[tuple[Recipe, Device], Shared] = weakref.WeakValueDictionary()
        self._latest: dict[Buffer, Shared] = {}
        """Keeps a node's other results alive until they are asked for too."""
        for node in graph.nodes:
            if not all(x.buffer in self for x in node.operands) or node.primitive.writes or node.varies:
                continue
            size = sum(x.buffer.nbytes for x in node.results)
            is_cheap = size > max(_ALWAYS_KEPT, _MOST_GROWTH * sum(x.nbytes for x in node.operands))
            if not (
                is_cheap
                or uses.is_written(node.results)
                or any(x.buffer in uses.outputs for x in node.results)
            ):
                key = node.key(self.recipe)
                self._recipes |= {x.buffer: recipe_for((key, n)) for n, x in enumerate(node.results)}

    def __contains__(self, buffer: Buffer) -> bool:
        return type(buffer) is HostConstant or buffer in self._recipes

    def is_folded(self, node: Node) -> bool:
        return bool(node.results) and node.results[0].buffer in self

    def recipe(self, buffer: Buffer) -> Recipe:
        return buffer.recipe if type(buffer) is HostConstant else self._recipes[buffer]

    def memory(self, buffer: Buffer) -> Buffer:
        """Its values on the device. What they were made from is freed at once."""
        key = self.recipe(buffer), self._device
        if found := self._made.get(key) or shared_memory.get(key):
            return found
        with recording_into(None):
            if type(buffer) is HostConstant:
                array = from_host(buffer.values(), self._device)
                array = from_host(buffer.values(), self._device, copy=True) if array.offset else array
                made: dict[Buffer, Buffer] = {buffer: array.buffer}
            else:
                node = self._producer[buffer]
                found_now = node.run({x.buffer: self.memory(x.buffer) for x in node.operands})
                made = dict(zip((x.buffer for x in node.results), found_now, strict=True))
        self._latest = {old: Shared(self._device, old.nbytes, new.handle, new) for old, new in made.items()}
        self._made.update({(self.recipe(old), self._device): new for old, new in self._latest.items()})
        return self._latest[buffer]

    def reader(self, array: Array) -> Callable[[], NDArray[Any]]:
        """A function that gives a constant's values on the host."""

        def read() -> NDArray[Any]:
            if type(array.buffer) is HostConstant:
                flat = array.buffer.values().reshape(-1).view(array.dtype)[array.offset :]
                return as_strided(flat.view(f"u{flat.itemsize}"), array.shape, array.layout.strides).view(
                    array.dtype
                )
            with recording_into(None):
                return np.array(on_buffer(array, self.memory(array.buffer)))

        return read

    def share(self) -> None:
        """Offer what was made to other plans, once it is finished: they may run on any stream."""
        if made := dict(self._made):
            self._device.synchronize()
            shared_memory.update(made)


def lower(graph: Graph, inputs: list[Array], on_node: Callable[[Node], None] = lambda node: None) -> Any:
    """Bind the graph's primitives on these inputs, in a recording or eagerly, and return its result."""
    constants = Constants(graph, Uses(graph))
    buffers = {old.buffer: new.buffer for old, new in zip(graph.inputs, inputs, strict=True)}
    for node in graph.nodes:
        if not constants.is_folded(node):
            buffers |= {x.buffer: constants.memory(x.buffer) for x in node.operands if x.buffer in constants}
            buffers.update(zip((x.buffer for x in node.results), node.run(buffers), strict=True))
            on_node(node)
    constants.share()
    return renamed(graph.result, buffers)


def live_nodes(graph: Graph, with_writes: bool = True) -> list[Node]:
    """The nodes that the result depends on, and `with_writes` those that change an argument or a held array."""
    needed, kept = graph.outputs, []
    for node in reversed(graph.nodes):
        is_seen = node.written and (
            node.written in needed or (with_writes and graph.is_external(node.written))
        )
        if is_seen or any(x.buffer in needed for x in node.results):
            kept.append(node)
            needed |= {x.buffer for x in node.operands}
    return kept[::-1]
