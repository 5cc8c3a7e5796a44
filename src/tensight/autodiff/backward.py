"""The backward pass: it goes through traced nodes from the last to the first, and appends the nodes of their rules."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

import tensight as ts
from tensight import kernel as k
from tensight import locks, symbolic
from tensight.algorithms.views import broadcast
from tensight.array import Array
from tensight.array.recording import recording
from tensight.autodiff.views import Contribution, total
from tensight.backends import Buffer
from tensight.graph.nodes import Node, arrays_in, is_same_view, on_buffer
from tensight.graph.tracing import Tracer
from tensight.ops.identity import identity

Rule = TypeVar("Rule", bound=Callable[..., None])

RULES: dict[str, Callable[..., None]] = {}
"""By the primitive's name."""


def rule(*names: str, several: bool = False) -> Callable[[Rule], Rule]:
    """Register `function(backward, gradient, result, *args, **options)` as the rule of some primitives.

    With `several`, it gets lists: all the results, and a gradient or None for each. For a primitive that writes,
    `gradient` is that of its first argument, and the rule changes it in place to what it was before the write.
    """

    def register(function: Rule) -> Rule:
        def of_first(
            backward: "Backward", gradients: list[Any], results: list[Array], *args: Any, **options: Any
        ) -> None:
            function(backward, gradients[0], results[0], *args, **options)

        RULES.update(dict.fromkeys(names, function if several else of_first))
        return function

    return register


def dependents(nodes: Iterable[Node], variables: Iterable[Buffer]) -> set[Buffer]:
    """The variables, and the buffers of floats that are computed from them in a way that may have a gradient."""
    found = set(variables)
    for node in nodes:
        is_stopped = node.primitive is identity and node.args[1:] == (True,)
        if not is_stopped and any(x.buffer in found and k.is_float(x.dtype) for x in node.operands):
            written = arrays_in(node.args[0]) if node.primitive.writes else []
            found.update(x.buffer for x in (*node.results, *written) if k.is_float(x.dtype))
    return found


class Backward:
    """What a rule gives its operands' gradients to."""

    def __init__(self, tracer: Tracer, active: set[Buffer]) -> None:
        self._tracer, self._active = tracer, active
        self._pending: dict[Buffer, list[Contribution]] = defaultdict(list)
        self.known: list[tuple[Array, Array]] = []
        """Results, each with an array that has its values already, so that the rules need not compute it again."""

    def wants(self, x: Any) -> bool:
        """Whether `x` is an array whose gradient is needed."""
        return type(x) is Array and k.is_float(x.dtype) and self._tracer.values(x).buffer in self._active

    def add(self, x: Any, gradient: Array) -> None:
        """Add to the gradient of `x`, which may be any view. The two broadcast, and repeats of `x` are summed."""
        if self.wants(x) and 0 not in (shape := symbolic.broadcast_shapes(x.shape, gradient.shape)):
            view = broadcast("gradient", self._tracer.values(x), shape)
            gradient = gradient if gradient.dtype == x.dtype else gradient.astype(x.dtype)
            self._pending[view.buffer].append(Contribution(view, broadcast("gradient", gradient, shape)))

    def through(self, function: Callable[..., Any], gradient: Array | list[Any], *inputs: Any) -> None:
        """For a primitive that equals `function(*inputs)`: differentiate that. A list is as in `rule(several=True)`."""
        needed = [self.wants(x) for x in inputs]
        tape = Tape([x for x, is_needed in zip(inputs, needed, strict=True) if is_needed])
        variables = iter(tape.variables)
        result = tape.run(
            function, *(next(variables) if need else x for x, need in zip(inputs, needed, strict=True))
        )
        pairs = zip(result, gradient, strict=True) if isinstance(gradient, list) else [(result, gradient)]
        seeds = [pair for pair in pairs if pair[1] is not None]
        for x, found in zip(filter(self.wants, inputs), tape.gradients(seeds), strict=True):
            self.add(x, found)

    def take(self, value: Array) -> Array | None:
        """The whole gradient of an array of the graph, which nothing adds to any more."""
        contributions = self._pending.pop(value.buffer, None)
        return total(value, contributions) if contributions else None

    def step(self, node: Node) -> None:
        written = arrays_in(node.args[0]) if node.primitive.writes else []
        if not any(x.buffer in self._pending for x in (*node.results, *written)):
            return
        if (function := RULES.get(node.primitive.name)) is None:
            raise NotImplementedError(
                f"{node.primitive.name} has no gradient; pass its operands through ts.stop_gradient, or detach them"
            )
        args, options = self._tracer.visible((node.args, node.options))
        if written:
            target = written[0]
            whole = Array(target.buffer, target.dtype, (target.buffer.nbytes // target.dtype.itemsize,), (1,))
            changed = cast(Array, self.take(whole)).copy()
            self._pending[whole.buffer].append(Contribution(whole, changed))
            gradients, results = [on_buffer(target, changed.buffer)], args[:1]
        else:
            gradients, results = list(map(self.take, node.results)), list(map(self._value_of, node.results))  # type: ignore[arg-type]
        function(self, gradients, results, *args, **options)

    def _value_of(self, result: Array) -> Array:
        found: Array = next(
            (x for key, x in self.known if is_same_view(key, result)), self._tracer.visible(result)
        )
        return found


class Tape:
    """The part of the current trace in which some arrays are variables.

    Each variable is a node of its own, so that the same array gets no gradient where the function holds it too.
    """

    def __init__(self, arrays: Sequence[Array]) -> None:
        self._tracer = tracer = cast(Tracer, recording.get())
        self.variables = [identity(x) for x in arrays]
        self._values, self._nodes = tracer.values(self.variables), list[Node]()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        tracer, first = self._tracer, len(self._tracer.graph.nodes)
        tracer.variables.append([x.buffer for x in self._values])
        try:
            return function(*args)
        finally:
            tracer.variables.pop()
            self._nodes = tracer.graph.nodes[first:]

    def gradients(
        self, seeds: Iterable[tuple[Array, Array]], known: Iterable[tuple[Array, Array]] = ()
    ) -> list[Array]:
        """The variables' gradients, given pairs of a result and its own. For `known`, see `Backward`."""
        locks.imported("tensight.autodiff.rules")
        backward = Backward(self._tracer, dependents(self._nodes, (x.buffer for x in self._values)))
        backward.known = [(self._tracer.values(result), x) for result, x in known]
        for result, gradient in seeds:
            backward.add(result, gradient)
        for node in reversed(self._nodes):
            backward.step(node)
        found = map(backward.take, self._values)
        return [
            ts.zeros(x.shape, x.dtype, device=x.device) if gradient is None else gradient
            for x, gradient in zip(self._values, found, strict=True)
        ]
