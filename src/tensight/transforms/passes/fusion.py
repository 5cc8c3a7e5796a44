"""Joins elementwise nodes into one kernel, which stores none of the values that pass between them."""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from tensight.algorithms.axes import broadcast_strides
from tensight.algorithms.copy import copy
from tensight.array import Array
from tensight.backends import ArraySpec
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Numbers, Uses, is_same_view, layout_of
from tensight.ops.elementwise.expression import Expression, ExpressionStep, Operand, conversion, elementwise

# A larger kernel takes long to compile, and a GPU's block of it no longer fits the registers.
MOST_STEPS = 160
MOST_ARRAYS = {"cpu": 16, "cuda": 16, "webgpu": 8}  # WebGPU guarantees eight bindings


class Map(NamedTuple):
    """An elementwise node. Its sources broadcast to its results, which all have one shape."""

    expression: Expression
    sources: tuple[Operand, ...]
    results: tuple[Array, ...]

    @property
    def arrays(self) -> list[Array]:
        return [x for x in self.sources if type(x) is Array]

    def node(self) -> Node:
        specs = tuple(ArraySpec(x.shape, x.strides, x.dtype) for x in self.results)
        return Node(elementwise, (self.expression, self.sources, specs), {}, list(self.results))

    def seen_through(self, view: Array) -> "Map | None":
        """The same work over the axes of `view`, which shows all of one result; or None if it cannot be had."""
        result = next(x for x in self.results if x.buffer is view.buffer)
        if is_same_view(view, result):
            return self
        if view.dtype != result.dtype or view.offset or not view.size:
            return None
        own = {Numbers(axis): n for n, axis in enumerate(zip(result.shape, result.strides, strict=True))}
        axes = [
            own.get(Numbers(axis)) if axis[0] > 1 else None
            for axis in zip(view.shape, view.strides, strict=True)
        ]
        long = [n for n, size in enumerate(result.shape) if size > 1]
        is_permuted = sorted(n for n in axes if n is not None) == long and view.size == result.size

        def moved(x: Array) -> Array | None:
            steps = broadcast_strides(x, result.ndim)
            if is_permuted:
                strides = [0 if n is None else steps[n] for n in axes]
                sizes = [size if step else 1 for size, step in zip(view.shape, strides, strict=True)]
                return x.restrided(sizes, strides)
            if x.size == 1:
                return x.restrided(())
            is_alike = steps == broadcast_strides(result, result.ndim) and view.fills_buffer
            return x.restrided(view.shape, view.strides) if is_alike else None

        sources, results = (
            [moved(x) if type(x) is Array else x for x in self.sources],
            list(map(moved, self.results)),
        )
        if any(x is None for x in (*sources, *results)):
            return None
        return Map(self.expression, tuple(sources), tuple(results))  # type: ignore[arg-type]


def as_map(node: Node) -> Map | None:
    if node.primitive is elementwise:
        return Map(node.args[0], node.args[1], tuple(node.results))
    if node.primitive is copy:
        source, result = node.operands[0], node.results[0]
        return Map(conversion(source.dtype, result.dtype), (source,), (result.restrided(source.shape),))
    return None


def merged(
    parts: Sequence[Map], wanted: Sequence[Array], is_exact: bool
) -> tuple[Expression, tuple[Operand, ...]]:
    """One expression for parts in order, of which later ones read the results of earlier ones just as they are.

    If it `is_exact`, each part's results are rounded as they would be if they were stored.
    """
    steps: list[ExpressionStep] = []
    sources: list[Operand] = []
    known: dict[object, int] = {}  # for each array, the step that has its element

    def add(step: ExpressionStep) -> int:
        steps.append(step)
        return len(steps) - 1

    def load(source: Operand) -> int:
        key = (source.buffer, layout_of(source)) if type(source) is Array else object()
        if key not in known:
            sources.append(source)
            known[key] = add(ExpressionStep(None, (), (source.dtype,)))
        return known[key]

    for own, given, results in parts:
        expression = own.unfusing() if is_exact else own
        numbers, remaining = list[int](), iter(given)
        for step in expression.steps:
            moved = step._replace(args=tuple(numbers[arg] for arg in step.args))
            numbers.append(load(next(remaining)) if step.rule is None else add(moved))
        known |= {
            (x.buffer, layout_of(x)): numbers[n] for x, n in zip(results, expression.results, strict=True)
        }
    last = tuple(map(load, wanted))
    return Expression(tuple(steps), last), tuple(sources)


def _group(last: Node, uses: Uses, constants: Constants, taken: set[Node]) -> tuple[list[Node], Map]:
    """The nodes that can be computed within the kernel of `last`, latest first, and that kernel."""
    final = as_map(last)
    assert final is not None
    members, parts, stored = [last], [final], list(final.results)
    shape, most = final.results[0].shape, MOST_ARRAYS[final.results[0].device.kind]
    waiting = [-uses.position[p] for x in final.arrays if (p := uses.producer.get(x.buffer))]
    heapq.heapify(waiting)
    while waiting:  # the latest first, so that a node's users have been decided
        node = uses.nodes[-heapq.heappop(waiting)]
        part = None if node in taken or node in members or constants.is_folded(node) else as_map(node)
        if part is None or uses.is_written(part.arrays, (node, last)) or uses.is_written(part.results):
            continue
        made = {x.buffer for x in part.results}
        views = [x for each in parts for x in each.arrays if x.buffer in made]
        part = part.seen_through(views[0])
        if part is None or not all(any(is_same_view(view, x) for x in part.results) for view in views):
            continue
        others = {
            x.buffer: [user for user in uses.users[x.buffer] if user not in members] for x in part.results
        }
        needed = [x for x in part.results if others[x.buffer] or x.buffer in uses.outputs]
        # A smaller array is computed again for each element that it is broadcast to.
        if part.results[0].shape != shape and (needed or part.expression.is_compute_bound):
            continue
        if any(uses.position[user] < uses.position[last] for users in others.values() for user in users):
            continue
        expression, sources = merged([part, *parts[::-1]], [*stored, *needed], True)
        arrays = sum(type(x) is Array for x in sources) + len(stored) + len(needed)
        if arrays <= most and len(expression.steps) <= MOST_STEPS:
            members.append(node)
            parts.append(part)
            stored += needed
            final = Map(expression, sources, tuple(stored))
            for x in part.arrays:
                if producer := uses.producer.get(x.buffer):
                    heapq.heappush(waiting, -uses.position[producer])
    return members, final


def fuse_elementwise(graph: Graph) -> None:
    uses, taken, kept = Uses(graph), set[Node](), []
    constants = Constants(graph, uses)
    for node in reversed(graph.nodes):
        if node in taken:
            continue
        if as_map(node) and not constants.is_folded(node):
            members, kernel = _group(node, uses, constants, taken)
            taken.update(members)
            if len(members) > 1:
                # What the members read is now read here, which is what the earlier groups must go by.
                for x in kernel.arrays:
                    uses.users[x.buffer] = [
                        node if user in members else user for user in uses.users[x.buffer]
                    ]
                node = kernel.node()
        kept.append(node)
    graph.nodes = kept[::-1]
