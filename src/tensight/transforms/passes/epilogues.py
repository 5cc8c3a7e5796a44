"""Moves what follows a convolution or a matrix product into its epilogue, so that it costs no launch.

In order, that may be: a scale and a shift for each channel, as of batch norm; an activation; and then a residual
with another activation, or a 2x2 maximum pool. A scale is folded into weights that are constant.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.axes import broadcast_strides
from tensight.algorithms.epilogue import ACTIVATIONS, Epilogue
from tensight.algorithms.windows import check_window
from tensight.array import Array
from tensight.graph.constants import host_constant, lazy_constant
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Uses, is_same_view, layout_of
from tensight.ops.conv.lower import convolution
from tensight.ops.elementwise.expression import Operand, elementwise
from tensight.ops.matmul.api import product
from tensight.ops.pool.lower import pooled
from tensight.transforms.passes.fusion import Map, as_map

_HALVING = check_window("max_pool2d", 2, 2, 2)
_CLEAR_OF_UNDERFLOW = 8  # times the least normal number


class _Link(NamedTuple):
    """One step of an expression that passes a single value along."""

    rule: str
    other: Operand | None
    is_reflected: bool
    """Whether the value is the step's second argument."""


def _links(part: Map, start: Array) -> Iterator[_Link | None]:
    """The steps from `start` to the result. It ends with None if the expression is no such chain."""
    remaining, sources, value = iter(part.sources), dict[int, Operand](), None
    for number, (rule, args, types) in enumerate(part.expression.steps):
        if rule is None:
            sources[number] = source = next(remaining)
            value = number if value is None and source is start else value
            continue
        is_wide_enough = all(
            t == start.dtype or (k.is_float(t) and t.itemsize > start.dtype.itemsize) for t in types
        )
        others = [arg for arg in args if arg != value]
        if (
            not is_wide_enough
            or len(others) != len(args) - 1
            or len(args) > 2
            or set(others) - sources.keys()
        ):
            yield None
            return
        if rule != "astype":
            yield _Link(rule, sources[others[0]] if others else None, args[0] != value)
        value = number
    if part.expression.results != (value,):
        yield None


class _Site(NamedTuple):
    """A convolution or a product, with what has been moved into it so far."""

    node: Node
    epilogue: Epilogue
    result: Array
    """Laid out as the node's own, in the buffer of the last node that was moved."""
    scale: NDArray[np.float64] | None = None
    """For each channel, what the weights are still to be multiplied by."""

    @property
    def is_convolution(self) -> bool:
        return self.node.primitive is convolution

    @property
    def weight(self) -> Array:
        weight: Array = self.node.args[1]
        return weight

    @property
    def channel_axis(self) -> int:
        return -3 if self.node.options.get("layout") == "channels_first" else -1

    def per_channel(self, other: Operand, view: Array) -> Array | np.generic | None:
        """An operand as a vector over the channels, or as one number; or None if it varies along anything else."""
        if type(other) is not Array:
            return other if isinstance(other, np.generic) else None
        size, stride = self.result.shape[self.channel_axis], self.result.strides[self.channel_axis]
        steps = broadcast_strides(other, view.ndim)
        varying = [axis for axis, step in enumerate(steps) if step]
        if not varying:
            return other.restrided((size,), (0,))
        is_along = len(varying) == 1 and (view.shape[varying[0]], view.strides[varying[0]]) == (size, stride)
        return other.restrided((size,), (steps[varying[0]],)) if is_along else None

    def with_affine(self, link: _Link, vector: Array | np.generic, constants: Constants) -> "_Site | None":
        bias, size = self.epilogue.bias, self.result.shape[self.channel_axis]
        if (
            link.rule == "add"
            and bias is None
            and type(vector) is Array
            and vector.dtype == self.result.dtype
        ):
            return self._replace(epilogue=self.epilogue._replace(bias=vector))
        is_scale = link.rule in ("multiply", "divide")
        involved = [vector, bias, self.weight if is_scale else None]
        if any(type(x) is Array and x.buffer not in constants for x in involved):
            return None
        if (link.is_reflected and link.rule in ("subtract", "divide")) or (
            is_scale and not self.has_own_filters
        ):
            return None
        number, shift = (
            np.broadcast_to(np.asarray(constants.reader(x)() if type(x) is Array else x, np.float64), size)
            for x in (vector, 0 if bias is None else bias)
        )
        scale = self.scale
        with np.errstate(all="ignore"):
            if is_scale:
                factor = number if link.rule == "multiply" else 1 / number
                scale, shift = factor if scale is None else scale * factor, shift * factor
            else:
                shift = shift + number if link.rule == "add" else shift - number
            held = shift.astype(k.register_type(self.result.dtype))
        if not np.isfinite(held).all() or (is_scale and not self.can_scale_weights(scale, constants)):
            return None
        bias = None if is_scale and bias is None else host_constant(held, self.result.device)
        return self._replace(epilogue=self.epilogue._replace(bias=bias), scale=scale)

    def can_scale_weights(self, scale: Any, constants: Constants) -> bool:
        """Whether each channel's largest weight stays finite, and far enough from underflow to keep its bits."""
        dtype, ndim = self.result.dtype, self.weight.ndim
        limits = np.finfo(dtype if dtype == k.f16 else k.register_type(dtype))
        others = tuple(range(1, ndim) if self.is_convolution else range(ndim - 1))
        with np.errstate(all="ignore"):
            largest = np.abs(constants.reader(self.weight)()).max(others, initial=0).astype(np.float64)
            scaled = largest * np.abs(scale)
        keeps_digits = (scaled >= np.minimum(largest, _CLEAR_OF_UNDERFLOW * float(limits.tiny))) | (
            scale == 0
        )
        return bool((keeps_digits & (scaled <= float(limits.max) / 2)).all())

    @property
    def has_own_filters(self) -> bool:
        """Whether each channel has its own floating-point weights, which a scale can go into."""
        return self.weight.dtype == self.result.dtype and self.weight.ndim > 1

    def with_link(self, link: _Link, view: Array, constants: Constants) -> "_Site | None":
        (rule, other, _), epilogue = link, self.epilogue
        is_rectifier = rule == "maximum" and isinstance(other, np.generic) and other == 0
        if is_rectifier or rule in ACTIVATIONS:
            name = "relu" if is_rectifier else rule
            if epilogue.residual is not None:
                takes = self.is_convolution and not epilogue.last_activation
                return self._replace(epilogue=epilogue._replace(last_activation=name)) if takes else None
            # A ReLU gives the same before a maximum as after it.
            takes = not epilogue.activation and (name == "relu" or not epilogue.pool)
            return self._replace(epilogue=epilogue._replace(activation=name)) if takes else None
        if rule == "minimum" and isinstance(other, np.generic) and other == 6:
            if epilogue.last_activation == "relu":
                return self._replace(epilogue=epilogue._replace(last_activation="relu6"))
            is_last = epilogue.activation == "relu" and epilogue.residual is None
            return self._replace(epilogue=epilogue._replace(activation="relu6")) if is_last else None
        if other is None or rule not in ("add", "subtract", "multiply", "divide") or epilogue.pool:
            return None
        if epilogue.residual is not None:
            return None
        if not epilogue.activation and (vector := self.per_channel(other, view)) is not None:
            return self.with_affine(link, vector, constants)
        if (
            rule == "add"
            and type(other) is Array
            and other.alignment == 16
            and other.buffer is not view.buffer
        ):
            is_alike = broadcast_strides(other, view.ndim) == broadcast_strides(view, view.ndim)
            if is_alike and other.dtype == view.dtype:
                residual = other.restrided(self.result.shape, self.result.strides)
                return self._replace(epilogue=epilogue._replace(residual=residual))
        return None

    def with_node(self, node: Node, constants: Constants) -> "_Site | None":
        if node.primitive is pooled:
            x, options, epilogue = node.operands[0], node.options, self.epilogue
            suits = (options["window"], options["kind"], options["layout"]) == (
                _HALVING,
                "max",
                self.node.options.get("layout"),
            )
            is_free = not epilogue.pool and epilogue.residual is None
            if suits and is_free and is_same_view(x, self.result) and node.results[0].is_contiguous:
                return self._replace(epilogue=epilogue._replace(pool=2), result=node.results[0])
            return None
        part = as_map(node) if node.primitive is elementwise else None
        if part is None or len(part.results) > 1:
            return None
        views, (target,) = [x for x in part.arrays if x.buffer is self.result.buffer], part.results
        if len(views) > 1 or not views[0].fills_buffer or layout_of(views[0]) != layout_of(target):
            return None
        if views[0].dtype != self.result.dtype:  # the node works on the result's bits
            return None
        site = self
        for link in _links(part, views[0]):  # a node moves whole, or not at all
            if link is None or (longer := site.with_link(link, views[0], constants)) is None:
                return None
            site = longer
        return site._replace(result=target.restrided(self.result.shape, self.result.strides))

    def finished(self, constants: Constants) -> Node:
        weight, scale = self.weight, self.scale
        if scale is not None:
            read = constants.reader(weight)
            factors = scale[:, None, None, None] if self.is_convolution else scale
            key = constants.recipe(weight.buffer), layout_of(weight), factors.shape, scale.tobytes()
            weight = lazy_constant(key, lambda: read() * factors, weight.shape, weight.dtype, weight.device)
        return Node(
            self.node.primitive, (self.node.args[0], weight, self.epilogue), self.node.options, [self.result]
        )


def _site(node: Node) -> _Site | None:
    if node.primitive not in (convolution, product) or len(node.results) != 1:
        return None
    (result,), is_vector = node.results, node.args[1].ndim < 2
    suits = k.is_float(result.dtype) and result.size and result.fills_buffer and not is_vector
    return _Site(node, node.args[2], result) if suits else None


def fuse_epilogues(graph: Graph) -> None:
    uses, replaced = Uses(graph), dict[Node, Any]()
    constants = Constants(graph, uses)
    for node in graph.nodes:
        if (site := _site(node)) is None or constants.is_folded(node):
            continue
        moved = [node]
        while (user := uses.only_user(site.result)) and user not in replaced:
            # The fused node takes the place of the last one, so it reads its operands later than they were read.
            is_changed = any(uses.is_written(each.operands, (each, user)) for each in moved)
            if is_changed or (longer := site.with_node(user, constants)) is None:
                break
            site, moved = longer, [*moved, user]
        if len(moved) > 1:
            replaced |= dict.fromkeys(moved) | {moved[-1]: site.finished(constants)}
    graph.nodes = [kept for node in graph.nodes if (kept := replaced.get(node, node))]
