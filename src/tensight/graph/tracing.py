"""Tracing a user's function: what it sees in place of arrays, and what becomes of any that it keeps."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array.core import Array, compact_strides, from_host
from tensight.array.dtypes import check_dtype
from tensight.array.operators import operations
from tensight.array.recording import NotRecordable, Trace, recording_into
from tensight.array.trees import tree_map
from tensight.backends import Buffer, Device
from tensight.graph.constants import HostConstant, host_constant, lazy_constant
from tensight.graph.lowering import live_nodes, lower
from tensight.graph.nodes import Graph, arrays_in, on_buffer
from tensight.graph.plans import is_array, placeholder_for
from tensight.graph.primitives import Primitive
from tensight.kernel import DType


def as_bytes(buffer: Buffer) -> Array:
    return Array(buffer, np.dtype(np.uint8), (buffer.nbytes,), (1,))


class Placeholder(Buffer):
    """The buffer of an array in a traced function.

    The graph refers to its `value` instead. So an update in place can give it a new value, and one that is still
    alive after the trace must have been kept by the function.
    """

    __slots__ = ("__weakref__", "is_from_arguments", "memory", "tracer", "value")

    def __init__(self, tracer: "Tracer", value: Buffer) -> None:
        self.device, self.nbytes, self.owner = value.device, value.nbytes, value.owner
        self.tracer, self.value, self.is_from_arguments = tracer, value, value in tracer.from_arguments
        self.memory: Buffer | None = None
        """Once the trace is over, what makes it a real array."""

    @property
    def handle(self) -> Any:
        if self.memory is None and self.tracer.is_over:
            self.memory = self.tracer.evaluate(self.value)
        return self.memory and self.memory.handle


class Tracer(Trace):
    """Builds a graph from the primitives that a function calls."""

    def __init__(self, device: Device) -> None:
        self.device, self.graph, self.is_over = device, Graph(device), False
        self.feeds: list[Array] = []
        """Tensors on the host that a function on a GPU holds. Each call uploads them, as the graph's last inputs."""
        self.watched: list[tuple[Callable[[], Any], Any]] = []
        """What the function reads of Python's state; see `transforms.state`."""
        self.variables: list[list[Buffer]] = []
        """What is being differentiated, for each nested `grad`."""
        self.checks: list[Array] | None = None
        """If it is a list, it collects the flags of the checks that are left until the graph has run."""
        self.evaluator: Callable[[Array], Array] | None = None
        """If there is one, the function may read values on the host."""
        self.has_real_sizes = False
        """Whether users' functions get real sizes and floats, and not symbols."""
        self.from_arguments: set[Buffer] = set()
        self._varying: set[Buffer] = set()  # those, and what depends on a held array
        self._placeholders: weakref.WeakValueDictionary[Buffer, Placeholder] = weakref.WeakValueDictionary()

    def visible(self, tree: Any) -> Any:
        """The graph's arrays as the function sees them."""

        def wrap(x: Array) -> Array:
            if x.buffer.handle is not None:
                return x
            found = self._placeholders.get(x.buffer)
            return on_buffer(x, found or self._placeholders.setdefault(x.buffer, Placeholder(self, x.buffer)))

        return tree_map(wrap, is_array, tree)

    def values(self, tree: Any) -> Any:
        """The function's arrays as the graph has them."""

        def unwrap(x: Array) -> Array:
            if type(x.buffer) is Placeholder and x.buffer.tracer is self:
                return on_buffer(x, x.buffer.value)
            if x.buffer.handle is None:
                raise NotRecordable(
                    "an array from another trace cannot be used in this one; pass it as an argument"
                )
            return x

        return tree_map(unwrap, is_array, tree)

    def add_input(self, like: Array) -> Array:
        self.graph.inputs.append(x := placeholder_for(like))
        self.from_arguments.add(x.buffer)
        self._varying.add(x.buffer)
        visible: Array = self.visible(x)
        return visible

    def append(self, primitive: Primitive[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if primitive.writes and self.variables:
            for target in arrays_in(args[0]):
                self._keep_old_values(target)
        count = len(self.graph.nodes)
        result = self.graph.append(primitive, *self.values((args, options)))
        for node in self.graph.nodes[count:]:
            changed = {x.buffer for x in node.results} | ({node.written} if node.written else set())
            if node.varies or any(x.buffer in self.from_arguments for x in node.operands):
                self.from_arguments |= changed
                self._varying |= changed
            elif any(x.buffer in self._varying or x.buffer.handle is not None for x in node.operands):
                self._varying |= changed
        return self.visible(result)

    def _keep_old_values(self, target: Array) -> None:
        """Move an array to a copy before it is written, since a backward pass needs what earlier nodes read."""
        value = self.values(target).buffer
        if self.graph.is_external(value):
            raise ValueError(
                "a function that is differentiated cannot change an array that it holds, or an argument that is not "
                "differentiated; change a copy"
            )
        whole = Array(target.buffer, target.dtype, (value.nbytes // target.dtype.itemsize,), (1,))
        self.replace(target, operations["copy"](whole))

    def evaluated(self, array: Array) -> Array:
        if self.evaluator is None:
            raise NotRecordable
        return self.evaluator(self.values(array))

    def defers(self, flags: Any) -> bool:
        if self.checks is not None:
            self.checks.append(flags)
        return self.checks is not None

    def constant(self, host: NDArray[Any], device: Device, dtype: DType | None = None) -> Any:
        if self.device.kind == "cpu" and host.ndim == 2 and host.flags.fnc:
            # As outside a trace, `weights.T` keeps its layout, in which a product with a vector takes one pass.
            return self.visible(host_constant(host.T, device, dtype).permuted((1, 0)))
        return self.visible(host_constant(host, device, dtype))

    def moved(self, array: Array, device: Device) -> Any:
        value = self.values(array)
        check_dtype(array.dtype, device)
        if type(value.buffer) is HostConstant:
            source = value.buffer
            whole = lazy_constant(
                source.recipe, source.values, (source.nbytes // array.dtype.itemsize,), array.dtype, device
            )
            return self.visible(on_buffer(value, whole.buffer))
        if array.device.target.is_gpu or value.buffer.handle is None or device != self.device:
            raise NotRecordable(
                f"an array cannot move from {array.device} to {device} in a compiled function"
            )
        self.feeds.append(array)
        fed = self.add_input(
            Array(Buffer(device, array.nbytes), array.dtype, array.shape, compact_strides(array.shape))
        )
        fed.read_only = True  # a change would be lost
        return fed

    def watch(self, read: Callable[[], Any], value: Any) -> None:
        self.watched.append((read, value))

    def can_replace(self, array: Array) -> bool:
        return array.fills_buffer and not self.graph.is_external(self.values(array).buffer)

    def replace(self, array: Array, value: Array) -> None:
        placeholder: Any = array.buffer
        del self._placeholders[placeholder.value]
        placeholder.value = self.values(value).buffer
        self._placeholders[placeholder.value] = placeholder

    def kept(self) -> list[Placeholder]:
        """Once the function has returned and its result is dropped: the arrays that it stored somewhere."""
        if self._placeholders:
            gc.collect()  # some may only be in reference cycles
        return list(self._placeholders.values())

    def is_constant(self, value: Buffer) -> bool:
        return value not in self._varying

    def evaluate(self, value: Buffer) -> Buffer:
        """The memory of an array that the function kept, as lazy set-up does."""
        if not self.is_constant(value):
            raise RuntimeError(
                "this array was computed from an argument while a compiled function was traced, and has no values; "
                "return it from the function instead of storing it"
            )
        with recording_into(None):
            if type(value) is HostConstant:
                return from_host(value.values(), value.device, copy=True).buffer
            part = Graph(self.device)
            part.nodes, part.result = self.graph.nodes, as_bytes(value)
            part.nodes = live_nodes(part, with_writes=False)
            memory: Buffer = lower(part, []).buffer
            return memory
