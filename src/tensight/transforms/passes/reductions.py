"""Joins an elementwise node to the reductions that read it, so that its result is never stored."""

import math
from dataclasses import dataclass
from typing import Any

from tensight import kernel as k
from tensight.algorithms.axes import broadcast_strides, is_in_order
from tensight.algorithms.map.kernel import from_words
from tensight.algorithms.map.schedule import number_words
from tensight.algorithms.reduce import ReducePrologue, Reducer, reduce_axes
from tensight.array import Array
from tensight.graph import primitive
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Uses, is_same_view
from tensight.ops.elementwise.expression import Expression, Operand
from tensight.ops.reduction.api import reduced, reduced_shape, reducer_for, reduction_types
from tensight.transforms.passes.fusion import Map, as_map, merged

# A reduction's unrolled loop holds dozens of copies of the expression, which must stay quick to compile.
_MOST_STEPS, _MOST_ARRAYS = 24, 4
_MOST_READERS = 2  # each computes the expression again


@dataclass(frozen=True)
class _Element:
    """An expression as a `ReducePrologue`'s function, which gets the arrays' values before the numbers' words."""

    expression: Expression
    places: tuple[int, ...]
    """For each source of the expression, its place among the function's arguments."""

    def __call__(self, *given: Any) -> list[k.Value]:
        dtypes = (step.types[0] for step in self.expression.steps if step.rule is None)
        sources = zip((given[place] for place in self.places), dtypes, strict=True)
        return self.expression(*(from_words(x, dtype) if type(x) is tuple else x for x, dtype in sources))


@primitive
def reduced_expression(
    reducer: Reducer,
    element: _Element,
    sources: tuple[Operand, ...],
    axes: tuple[int, ...],
    result_shape: tuple[int, ...],
    dtype: k.DType,
) -> Array:
    """The arrays among the sources have one shape, and come first."""
    arrays = [x for x in sources if type(x) is Array]
    words = tuple(number_words(x) for x in sources if not isinstance(x, Array))
    prologue = ReducePrologue(function=element, words=words)
    return reduce_axes(reducer, arrays, axes, (dtype,), prologue)[0].restrided(result_shape)


def _arguments(kind: str, array: Array, axis: Any, keepdims: bool = False, dtype: Any = None) -> Any:
    return kind, array, axis, keepdims, dtype


def _joined(work: Map, reduction: Node) -> Node | None:
    kind, array, axis, keepdims, dtype = _arguments(*reduction.args, **reduction.options)
    axes, shape = reduced_shape(kind, array, axis, keepdims)
    seen = work.seen_through(array) if array.size and axes else None
    if seen is None or not any(is_same_view(array, x) for x in seen.results):
        return None
    if kind in ("argmax", "argmin") and len(axes) > 1:  # which flattens its operand
        return None
    expression, sources = merged([seen], [array], True)
    order = sorted(range(len(sources)), key=lambda n: _rank(sources[n]))
    given = [
        x.restrided(array.shape, broadcast_strides(x, array.ndim)) if type(x) is Array else x
        for x in map(sources.__getitem__, order)
    ]
    arrays = [x for x in given if type(x) is Array]
    if len(arrays) > _MOST_ARRAYS or not all(is_in_order(x, array) for x in arrays):
        return None
    result_type, state = reduction_types(kind, array, math.prod(array.shape[n] for n in axes), dtype)
    element = _Element(expression, tuple(map(order.index, range(len(sources)))))
    args = reducer_for(kind, array.dtype, state), element, tuple(given), axes, tuple(shape), result_type
    return Node(reduced_expression, args, {}, reduction.results)


def _rank(source: Operand) -> int:
    """Arrays that move along more axes come first, since the schedule follows the first one's strides."""
    if type(source) is not Array:
        return 1
    return -sum(size > 1 and stride != 0 for size, stride in zip(source.shape, source.strides, strict=True))


def fuse_into_reductions(graph: Graph) -> None:
    if not any(node.primitive is reduced for node in graph.nodes):
        return
    uses, replaced = Uses(graph), dict[Node, Node]()
    constants = Constants(graph, uses)
    for node in graph.nodes:
        readers = [user for x in node.results for user in uses.users[x.buffer]]
        if not (0 < len(readers) <= _MOST_READERS and all(user.primitive is reduced for user in readers)):
            continue
        work = None if constants.is_folded(node) else as_map(node)
        if work is None or work.expression.is_compute_bound or len(work.expression.steps) > _MOST_STEPS:
            continue
        is_written = any(uses.is_written(work.arrays, (node, user)) for user in readers)
        if is_written or any(x.buffer in uses.outputs for x in node.results):
            continue
        joined = {user: new for user in readers if (new := _joined(work, user))}
        if len(joined) == len(readers):
            replaced |= joined
    graph.nodes = [replaced.get(node, node) for node in graph.nodes]
