"""Concatenation in place.

An elementwise node, a copy or a resize whose only user is a concatenation writes straight into its slice of the result.
Elementwise nodes that are stacked along a short axis, as the coordinates of points are, become one kernel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from tensight.algorithms.axes import memory_order
from tensight.algorithms.copy import copy_into
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.views import reshaped_view
from tensight.array import Array, empty, limits
from tensight.backends import ArraySpec, Device
from tensight.graph import primitive
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Uses, is_same_view
from tensight.ops.resample.resizing import can_resize_into, resize_into, resized
from tensight.ops.shape.joining import joined
from tensight.transforms.passes.fusion import MOST_ARRAYS, MOST_STEPS, as_map, merged

_SHORTEST_RUN = 32  # bytes. Shorter runs are stored faster by one kernel that interleaves all the parts

_MOST_LAYERS = 9  # the entries of a 3x3 matrix


class Writer(NamedTuple):
    """A part of the whole: `write(target, *args)` fills the view that has this layout."""

    write: Callable[..., None]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    args: tuple[Any, ...]


@primitive
def joined_in_place(device: Device, spec: ArraySpec, *writers: Writer) -> Array:
    whole = empty(spec.shape, spec.dtype, device)
    for write, shape, strides, offset, args in writers:
        write(whole.restrided(shape, strides, offset), *args)
    return whole


def _evaluate(target: Array, expression: Any, *sources: Any) -> None:
    map_into([target], expression, sources)


def _evaluate_layers(layers: Array, expression: Any, *sources: Any) -> None:
    map_into([layers], expression, sources, layered=True)


def _writer(write: Callable[..., None], target: Array, *args: Any) -> Writer:
    return Writer(write, target.shape, target.strides, target.offset, args)


def _place_of(result: Array, part: Array, target: Array) -> Array | None:
    """`result` and `part` are views of one whole buffer. If `part` goes to `target`, where does `result` go?"""
    order, part_order = (memory_order(x.shape, [x]) for x in (result, part))
    view = reshaped_view(target.permuted(part_order), result.permuted(order).shape)
    return None if view is None else view.permuted([order.index(axis) for axis in range(result.ndim)])


def _direct_writer(producer: Node, part: Array, target: Array) -> Writer | None:
    result, *others = producer.results
    if others or not (part.fills_buffer and result.dtype == part.dtype == target.dtype):
        return None
    if (work := as_map(producer)) and (place := _place_of(work.results[0], part, target)) is not None:
        return _writer(_evaluate, place, work.expression, *work.sources)
    if producer.primitive is resized and (place := _place_of(result, part, target)) is not None:
        return _writer(resize_into, place, *producer.args) if can_resize_into(place, *producer.args) else None
    return None


def _stacked(node: Node, uses: Uses, constants: Constants) -> Node | None:
    """One kernel that computes all the parts, if they have one shape."""
    (operation, parts, axis, _), (whole,) = node.args, node.results
    if len(parts) > _MOST_LAYERS or any((x.shape, x.dtype) != (parts[0].shape, whole.dtype) for x in parts):
        return None
    works = {}
    for part in parts:
        producer = uses.producer.get(part.buffer)
        if (
            producer
            and not constants.is_folded(producer)
            and not uses.is_written(producer.operands, (producer, node))
        ):
            is_own = all(
                set(uses.users[x.buffer]) <= {node} and x.buffer not in uses.outputs for x in producer.results
            )
            if is_own and (work := as_map(producer)) and (work := work.seen_through(part)):
                works[producer] = work
    made = [x for work in works.values() for x in work.results]
    if not works or any(x.buffer is y.buffer and not is_same_view(x, y) for x in parts for y in made):
        return None
    expression, sources = merged(list(works.values()), parts, True)
    if (
        sum(type(x) is Array for x in sources) >= MOST_ARRAYS[whole.device.kind]
        or len(expression.steps) > MOST_STEPS
    ):
        return None
    axis, strides = axis % whole.ndim, list(whole.strides)
    step = strides.pop(axis) if operation == "stack" else strides[axis] * parts[0].shape[axis]
    layers = Writer(
        _evaluate_layers, (len(parts), *parts[0].shape), (step, *strides), 0, (expression, *sources)
    )
    return _node(whole, [layers])


def _node(whole: Array, writers: list[Writer]) -> Node:
    spec = ArraySpec(whole.shape, whole.strides, whole.dtype)
    return Node(joined_in_place, (whole.device, spec, *writers), {}, [whole])


def _in_place(node: Node, uses: Uses, constants: Constants) -> Node | None:
    (operation, parts, axis, _), (whole,) = node.args, node.results
    if axis is None or not (whole.size and limits.can_bind(whole)):
        return None
    if operation != "concatenate":
        return _stacked(node, uses, constants)
    axis, writers, start = axis % whole.ndim, list[Writer](), 0
    for part in parts:
        target = whole.restrided(part.shape, whole.strides, start * whole.strides[axis])
        if math.prod(part.shape[axis:]) * whole.dtype.itemsize < _SHORTEST_RUN:
            return _stacked(node, uses, constants)
        producer, writer, start = uses.producer.get(part.buffer), None, start + part.shape[axis]
        if producer and uses.only_user(part) is node and not constants.is_folded(producer):
            is_once = sum(x.buffer is part.buffer for x in parts) == 1
            if is_once and not uses.is_written(producer.operands, (producer, node)):
                writer = _direct_writer(producer, part, target)
        writers.append(writer or _writer(copy_into, target, part))
    # Each part that is still copied takes a launch of its own, so this pays only if at least half are not.
    copied = sum(writer.write is copy_into for writer in writers)
    return None if 2 * copied > len(writers) else _node(whole, writers)


def concatenate_in_place(graph: Graph) -> None:
    if not any(node.primitive is joined for node in graph.nodes):
        return
    uses = Uses(graph)
    constants = Constants(graph, uses)
    graph.nodes = [
        (node.primitive is joined and not constants.is_folded(node) and _in_place(node, uses, constants))
        or node
        for node in graph.nodes
    ]
