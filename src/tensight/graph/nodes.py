"""The graph: calls of primitives in order, on arrays that have a layout but no memory.

A value is a `Buffer` without a handle, and a node's operands are `Array`s that view such buffers. So a slice or a
transpose is no node, and each result has the strides that it would have eagerly. A buffer with a handle is an array
that the traced function holds.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array.core import Array, from_host
from tensight.array.recording import Trace, recording, recording_into
from tensight.array.scalars import RuntimeNumber, pin
from tensight.array.trees import tree_flatten, tree_map
from tensight.backends import Buffer, Device
from tensight.graph.constants import host_constant
from tensight.graph.plans import is_array
from tensight.graph.primitives import Primitive
from tensight.kernel import DType
from tensight.symbolic import Real, is_symbolic

Renaming = Mapping[Buffer, Buffer]


def arrays_in(tree: Any) -> list[Array]:
    tree_flatten(tree, is_array, found := list[Array]())
    return found


def on_buffer(x: Array, buffer: Buffer) -> Array:
    """The same view of other memory."""
    return Array(buffer, x.dtype, x.shape, x.strides, x.offset, x.read_only)


def renamed(tree: Any, buffers: Renaming) -> Any:
    return tree_map(lambda x: on_buffer(x, buffers.get(x.buffer, x.buffer)), is_array, tree)


class Numbers(tuple[Any, ...]):
    """A part of a key whose sizes may be symbolic. Hashing one would pin it, so only comparing reads them."""

    __slots__ = ()

    def __hash__(self) -> int:
        return len(self)


def layout_of(x: Array) -> Hashable:
    """Equal for two arrays that view their buffers alike."""
    strides = (step * (size > 1) for size, step in zip(x.shape, x.strides, strict=True))
    return x.dtype, Numbers((*x.shape, x.offset, *strides))


def is_same_view(a: Array, b: Array) -> bool:
    return a.buffer is b.buffer and layout_of(a) == layout_of(b)


@dataclass(eq=False)
class Node:
    primitive: Primitive[..., Any]
    args: tuple[Any, ...]
    options: dict[str, Any]
    results: list[Array]
    """Those that are in new memory, one for each buffer."""
    operands: list[Array] = field(init=False)

    def __post_init__(self) -> None:
        self.operands = arrays_in((self.args, self.options))

    @property
    def written(self) -> Buffer | None:
        return self.operands[0].buffer if self.primitive.writes else None

    @property
    def varies(self) -> bool:
        """Whether it depends on a float that arrives at run time, or on a symbolic size."""
        tree_flatten(
            (self.args, self.options),
            lambda x: type(x) is RuntimeNumber or is_symbolic(x),
            found := list[Any](),
        )
        return bool(found) or is_symbolic([(x.shape, x.strides, x.offset) for x in self.operands])

    def renamed(self, buffers: Renaming) -> "Node":
        return Node(self.primitive, *renamed((self.args, self.options, self.results), buffers))

    def key(self, name_of: Callable[[Buffer], Hashable]) -> Hashable:
        """Equal for nodes that compute the same. Unlike Python's `==`, it tells 1 from 1.0, and 0.0 from -0.0."""

        def frozen(x: Any) -> Any:
            if isinstance(x, Array):
                return name_of(x.buffer), layout_of(x)
            if isinstance(x, tuple | list | dict):
                return type(x), *map(frozen, x.items() if isinstance(x, dict) else x)
            if isinstance(x, int):
                return x.__class__, Numbers((x,))
            if type(x) is Real:
                return float, Numbers((x,))
            return type(x), np.asarray(x).tobytes() if isinstance(x, float | np.generic) else x

        return self.primitive, frozen(self.args), frozen(self.options)

    def run(self, buffers: Renaming) -> list[Buffer]:
        """Bind it again, on other memory. Returns the buffers of its results."""
        args, options = renamed((self.args, self.options), buffers)
        result = self.primitive(*args, **options)
        if recording.get() is None:  # then what it fetched is on the host
            result = tree_map(
                lambda x: from_host(x, self.results[0].device, copy=True),
                lambda x: type(x) is np.ndarray,
                result,
            )
        return [x.buffer for x in _new_results(result, arrays_in((args, options)))]


def _new_results(result: Any, operands: list[Array]) -> list[Array]:
    given, found = {x.buffer for x in operands}, dict[Buffer, Array]()
    for x in arrays_in(result):
        if x.buffer not in given:
            found.setdefault(x.buffer, x)
    return list(found.values())


class Graph(Trace):
    def __init__(self, device: Device) -> None:
        self.device = device
        self.nodes: list[Node] = []
        self.inputs: list[Array] = []
        self.result: Any = None
        """A tree of arrays and other values."""

    def constant(self, host: NDArray[Any], device: Device, dtype: DType | None = None) -> Array:
        return host_constant(host, device, dtype)

    def append(self, primitive: Primitive[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Add a node, and return its result. One that only returns views of its operands is not added."""
        node = Node(primitive, pin(args), pin(options), [])
        for device in [x.device for x in node.operands] or [x for x in args if isinstance(x, Device)]:
            if device != self.device:
                raise ValueError(
                    f"a recording on {self.device} cannot hold work on {device}; keep to one device"
                )
        result = renamed(primitive.abstract(self.device, node.args, node.options), {})
        node.results = _new_results(result, node.operands)
        if node.results or primitive.writes:
            self.nodes.append(node)
        return result

    def rewritten(self, old: Array, make: Callable[[], Array]) -> list[Node]:
        """The nodes that `make` binds, changed to put its result in the buffer of `old`. Both must fill theirs."""
        with recording_into(part := Graph(self.device)):
            new = make()
        if not (new.fills_buffer and old.fills_buffer and new.nbytes == old.nbytes):
            raise AssertionError(f"a pass replaced {old.layout} by {new.layout}")
        return [node.renamed({new.buffer: old.buffer}) for node in part.nodes]

    def with_sizes(self, replaced: Callable[[Any], Any]) -> "Graph":
        """A copy with `replaced(x)` for each symbolic size. That function must leave all else as it is."""
        buffers: dict[Buffer, Buffer] = {}

        def changed(x: Any) -> Any:
            if type(x) is RuntimeNumber:
                return x.with_sizes(replaced)
            if not isinstance(x, Array):
                return replaced(x)
            if type(old := x.buffer) is Buffer and old.handle is None and old not in buffers:
                spec = tree_map(replaced, lambda _: True, old.owner)
                buffers[old] = Buffer(old.device, replaced(old.nbytes), None, spec)
            shape, strides = tuple(map(replaced, x.shape)), tuple(map(replaced, x.strides))
            return Array(buffers.get(old, old), x.dtype, shape, strides, replaced(x.offset), x.read_only)

        graph, parts = Graph(self.device), [(node.args, node.options, node.results) for node in self.nodes]
        parts, graph.inputs, graph.result = tree_map(
            changed, lambda _: True, (parts, self.inputs, self.result)
        )
        graph.nodes = [Node(node.primitive, *part) for node, part in zip(self.nodes, parts, strict=True)]
        return graph

    @property
    def outputs(self) -> set[Buffer]:
        return {x.buffer for x in arrays_in(self.result)}

    def is_external(self, buffer: Buffer) -> bool:
        """Whether it is an argument's or a held array's. Any two of those may turn out to overlap."""
        return buffer.handle is not None or any(buffer is x.buffer for x in self.inputs)


class Uses:
    """Who reads and writes each buffer of a graph, as it is now."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.nodes, self.outputs = graph, graph.nodes, graph.outputs
        self.position = {node: number for number, node in enumerate(graph.nodes)}
        self.producer = {x.buffer: node for node in graph.nodes for x in node.results}
        self.users: dict[Buffer, list[Node]] = defaultdict(list)
        self._writes: dict[Buffer | None, list[int]] = defaultdict(list)
        for number, node in enumerate(graph.nodes):
            for buffer in {x.buffer for x in node.operands}:
                self.users[buffer].append(node)
            if node.written:
                self._writes[self._alias_class(node.written)].append(number)

    def _alias_class(self, buffer: Buffer) -> Buffer | None:
        return None if self._graph.is_external(buffer) else buffer

    def is_written(self, arrays: Iterable[Array], between: tuple[Node, Node] | None = None) -> bool:
        """Whether any of them may be changed in place: between two nodes, or else anywhere."""
        first, last = (self.position[node] for node in between) if between else (-1, len(self.position))
        return bool(self._writes) and any(
            first < at < last for x in arrays for at in self._writes.get(self._alias_class(x.buffer), ())
        )

    def only_user(self, result: Array) -> Node | None:
        users = self.users[result.buffer]
        return users[0] if len(users) == 1 and result.buffer not in self.outputs else None
