"""Makes one product of those that project the same tokens to the queries, keys and values of an attention."""

from itertools import accumulate, pairwise

import numpy as np

from tensight.algorithms.epilogue import Epilogue
from tensight.array import Array
from tensight.graph.constants import lazy_constant
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Uses, is_same_view, layout_of
from tensight.ops.attention.api import attend
from tensight.ops.matmul.api import product

_FIRST_ARRAY = 4  # among the arguments of `attend`
# Each part's columns must fill a multiple of so many bytes, to be read as fast as an array of their own.
_ALIGNMENT = 16


def _projection(x: Array, user: Node, uses: Uses, constants: Constants) -> Node | None:
    """The product by constants that gives `x` to this user alone."""
    node = uses.producer.get(x.buffer)
    if node is None or node.primitive is not product or uses.only_user(x) is not user:
        return None
    (a, weight, epilogue), is_once = node.args, sum(each.buffer is x.buffer for each in user.operands) == 1
    is_plain = epilogue.residual is None and epilogue.activation is None and weight.ndim == 2
    is_constant = all(each.buffer in constants and each.dtype == x.dtype for each in node.operands[1:])
    is_whole = is_same_view(x, node.results[0]) and not x.shape[-1] * x.dtype.itemsize % _ALIGNMENT
    return node if is_once and is_plain and is_constant and is_whole and not uses.is_written([a]) else None


def _side_by_side(parts: list[Array], constants: Constants) -> Array:
    readers = list(map(constants.reader, parts))
    key = "side by side", *((constants.recipe(x.buffer), layout_of(x)) for x in parts)
    shape = (*parts[0].shape[:-1], sum(x.shape[-1] for x in parts))
    return lazy_constant(
        key, lambda: np.concatenate([read() for read in readers], -1), shape, parts[0].dtype, parts[0].device
    )


def _joined(graph: Graph, user: Node, products: dict[int, Node], constants: Constants) -> list[Node]:
    """`products` are by their results' places among the arguments of `user`."""
    nodes = list(products.values())
    weights, epilogues = [node.args[1] for node in nodes], [node.args[2] for node in nodes]
    bias = None if epilogues[0].bias is None else _side_by_side([each.bias for each in epilogues], constants)

    def attending() -> Array:
        epilogue = Epilogue(bias, is_fast=epilogues[0].is_fast)
        whole, args = product(nodes[0].args[0], _side_by_side(weights, constants), epilogue), list(user.args)
        ends = accumulate((x.shape[1] for x in weights), initial=0)
        for place, (start, stop) in zip(products, pairwise(ends), strict=True):
            args[place] = whole[..., start:stop]
        return attend(*args, **user.options)

    return graph.rewritten(user.results[0], attending)


def join_projections(graph: Graph) -> None:
    """It is for GPUs, where each small product waits for its launch, and each float32 one splits the tokens again."""
    if not (graph.device.target.is_gpu and any(node.primitive is attend for node in graph.nodes)):
        return
    uses, replaced = Uses(graph), dict[Node, list[Node]]()
    constants = Constants(graph, uses)
    for user in graph.nodes:
        places = range(_FIRST_ARRAY, _FIRST_ARRAY + 3) if user.primitive is attend else ()
        found = {n: node for n in places if (node := _projection(user.args[n], user, uses, constants))}
        if (keys := found.get(_FIRST_ARRAY + 1)) is None or constants.is_folded(keys):
            continue
        alike = {
            place: node
            for place, node in found.items()
            if is_same_view(node.args[0], keys.args[0])
            and (node.args[2].bias is None, node.args[2].is_fast)
            == (keys.args[2].bias is None, keys.args[2].is_fast)
        }
        if len(alike) > 1:
            replaced[user] = _joined(graph, user, alike, constants)
    graph.nodes = [kept for node in graph.nodes for kept in replaced.get(node, [node])]
