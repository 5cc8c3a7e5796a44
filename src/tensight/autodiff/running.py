"""Running a function that must be traced, as a differentiated one is, although it may need values on the host."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, Literal, cast

import numpy as np

from tensight import kernel as k
from tensight.array import Array, asarray, from_host, operands
from tensight.array.interop.kinds import default_device
from tensight.array.recording import NotRecordable, recording, recording_into
from tensight.array.trees import tree_flatten, tree_map, tree_unflatten
from tensight.autodiff.backward import dependents
from tensight.backends import Buffer
from tensight.graph.constants import HostConstant
from tensight.graph.dispatch import guard_of_hashable
from tensight.graph.lowering import live_nodes, lower
from tensight.graph.nodes import Graph, arrays_in, on_buffer
from tensight.graph.tracing import Tracer
from tensight.transforms.compile import compiled, is_any_array, trace


class Evaluator:
    """Gives a trace of real arrays the values that it reads, by running the nodes that those need."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._memory = tracer, dict[Buffer, Buffer]()
        self._done: set[Any] = set()

    def __call__(self, value: Array) -> Array:
        tracer = self._tracer
        variables = [buffer for level in tracer.variables for buffer in level]
        if k.is_float(value.dtype) and value.buffer in dependents(tracer.graph.nodes, variables):
            raise RuntimeError(
                "floats that depend on what is differentiated cannot be read on the host, since their gradient would "
                "be lost; keep them as arrays, joining several with ts.stack, or read ts.stop_gradient(x)"
            )
        part = Graph(tracer.device)
        part.nodes, part.result = tracer.graph.nodes, value
        with recording_into(None):
            for node in live_nodes(part, with_writes=False):
                if node not in self._done:
                    self._upload(node.operands)
                    self._memory.update(
                        zip((x.buffer for x in node.results), node.run(self._memory), strict=True)
                    )
                    self._done.add(node)
            self._upload([value])
        return on_buffer(value, self._memory.get(value.buffer, value.buffer))

    def _upload(self, arrays: list[Array]) -> None:
        for buffer in {x.buffer for x in arrays} - self._memory.keys():
            if type(buffer) is HostConstant:
                self._memory[buffer] = from_host(buffer.values(), buffer.device, copy=True).buffer


def _traced_on_values(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    """Trace it for this call alone. It holds its arguments, so any value in it can be computed when it is read."""
    treedef = tree_flatten((args, options), is_any_array, given := list[Any]())
    arrays, restore = operands("grad", *given)
    args, options = tree_unflatten(treedef, iter(arrays))

    def with_values() -> Any:
        tracer = cast(Tracer, recording.get())
        tracer.evaluator = Evaluator(tracer)
        return function(*args, **options)

    device = arrays[0].device if given else default_device()
    tracer, graph, _ = trace(with_values, tree_flatten(((), {}), is_any_array, []), [], device)
    result = lower(graph, [from_host(x.library_view(), device, copy=True) for x in tracer.feeds])
    return tree_map(restore, is_any_array, result) if given else result


def _with_failures(function: Callable[..., Any], is_checked: bool, /, *args: Any, **options: Any) -> Any:
    """Its result, and whether any index was out of bounds or any matrix failed, which it does not stop to ask."""
    cast(Tracer, recording.get()).checks = checks = list[Array]()
    result = function(*args, **options)
    flags = [x.any() for x in arrays_in(checks)] if is_checked else []
    checks.clear()  # or the function would seem to keep them
    return result, reduce(np.logical_or, flags) if flags else None


def runnable(
    function: Callable[..., Any],
    symbolic_sizes: Literal["never", "changed", "always"] = "never",
    is_checked: bool = True,
) -> Callable[..., Any]:
    """`compile`, for a function that may wait for the device.

    Its checks are read after it has run, or unless it `is_checked` dropped. If it reads any other value, as for a
    mask's count or an `if`, it is traced at each call.
    """
    whole = partial(_with_failures, function, is_checked)
    cached, reads_values = (
        compiled(whole, guard_of_hashable, symbolic_sizes=symbolic_sizes, carries_gradients=False),
        False,
    )

    def run(*args: Any, **options: Any) -> Any:
        nonlocal reads_values
        if recording.get() is not None:
            args, options = tree_map(lambda x: operands("grad", x).arrays[0], is_any_array, (args, options))
            return function(*args, **options)
        if not reads_values:
            try:
                result, failed = cached(*args, **options)
            except NotRecordable:
                reads_values = True
            else:
                if failed is None or not asarray(failed).item():
                    return result
        # After a failure, this raises the operation's own error.
        return _traced_on_values(function, *args, **options)

    return run
