"""Gives the packing of weights nodes of its own, which are folded if the weights are constant.

Convolutions in a row become one node too, since on tensor cores each then writes what the next one reads.
"""

from collections.abc import Callable
from functools import partial

from tensight.array import Array
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Uses, is_same_view
from tensight.ops.conv.lower import ConvLayer, convolution, convolve_layers
from tensight.ops.matmul.api import product
from tensight.ops.matmul.constant import matmul_by_constant


def _follower(row: list[Node], uses: Uses) -> Node | None:
    """A convolution that alone reads the result of the last of a row, and only as its images."""
    (result,), user = row[-1].results, uses.only_user(row[-1].results[0])
    if (
        user is None
        or user.primitive is not convolution
        or user.options["layout"] != row[-1].options["layout"]
    ):
        return None
    is_only_images = sum(x.buffer is result.buffer for x in user.operands) == 1
    is_changed = any(uses.is_written(node.operands, (node, user)) for node in row)
    return user if is_same_view(user.args[0], result) and is_only_images and not is_changed else None


def planned_together(uses: Uses, constants: Constants) -> list[list[Node]]:
    """A graph's nodes, in the order in which they can run: convolutions in a row together, and the others alone."""
    rows: dict[Node, list[Node]] = {}
    taken = set[Node]()
    for node in uses.nodes:
        if node not in taken:
            row, can_lead = [node], node.primitive is convolution and not constants.is_folded(node)
            while can_lead and (follower := _follower(row, uses)):
                row.append(follower)
            taken.update(row)
            rows[row[-1]] = row
    return [rows[node] for node in uses.nodes if node in rows]


def prepare_weights(graph: Graph) -> None:
    uses, kept = Uses(graph), list[Node]()
    constants = Constants(graph, uses)

    def layer_of(node: Node) -> ConvLayer:
        (_, weight, epilogue), given = node.args, node.options
        return ConvLayer(
            weight, epilogue, given["window"], given["groups"], given["dtype"], weight.buffer in constants
        )

    for row in planned_together(uses, constants):
        node = row[0]
        make: Callable[[], Array] | None = None
        if node.primitive is convolution and not constants.is_folded(node):
            make = partial(convolve_layers, node.args[0], node.options["layout"], list(map(layer_of, row)))
        elif node.primitive is product and node.args[1].buffer in constants and not constants.is_folded(node):
            make = matmul_by_constant(*node.args)
        kept += graph.rewritten(row[-1].results[0], make) if make else row
    graph.nodes = kept
