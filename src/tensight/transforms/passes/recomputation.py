"""Gives each user of a cheap elementwise result its own copy of that node, which then fuses with it.

Reading the node's one large operand again costs no more than reading its result would, and the result is never stored.
"""

from tensight.algorithms.axes import broadcast_strides
from tensight.backends import Buffer
from tensight.graph.lowering import Constants
from tensight.graph.nodes import Graph, Node, Uses
from tensight.ops.reduction.api import reduced
from tensight.transforms.passes.fusion import as_map

_MOST_USERS = 4
_ROUNDS = 2  # each copies one more node of a chain


def _is_cheap(node: Node) -> bool:
    if not (work := as_map(node)) or work.expression.is_compute_bound or len(work.results) > 1:
        return False
    (result,) = work.results
    large = [
        x
        for x in work.arrays
        if all(
            step or size == 1
            for size, step in zip(result.shape, broadcast_strides(x, result.ndim), strict=True)
        )
    ]
    return len(large) == 1 and large[0].dtype.itemsize <= result.dtype.itemsize


def _reaches_reduction(node: Node, uses: Uses, steps: int) -> bool:
    """Whether it is one, or so many elementwise nodes lead to one. Other users mostly share a kernel anyway."""
    if node.primitive is reduced or not (steps and as_map(node)):
        return node.primitive is reduced
    return any(
        _reaches_reduction(user, uses, steps - 1) for x in node.results for user in uses.users[x.buffer]
    )


def _copy_shared(graph: Graph) -> None:
    uses = Uses(graph)
    constants, shared = Constants(graph, uses), dict[Buffer, Node]()
    for node in reversed(graph.nodes):
        users = [user for x in node.results for user in uses.users[x.buffer]]
        if not (1 < len(users) <= _MOST_USERS and any(_reaches_reduction(x, uses, 2) for x in users)):
            continue
        buffer, size = node.results[0].buffer, node.results[0].size
        can_fuse = all(x.primitive is reduced or (as_map(x) and x.results[0].size == size) for x in users)
        is_stored = buffer in uses.outputs or uses.is_written([*node.operands, *node.results])
        is_next_round = any(x.results[0].buffer in shared for x in users if x.results)
        if can_fuse and _is_cheap(node) and not (is_stored or is_next_round or constants.is_folded(node)):
            shared[buffer] = node
    nodes = []
    for node in graph.nodes:
        copies = {
            x.buffer: Buffer(x.device, x.buffer.nbytes, None, x.buffer.owner)
            for x in node.operands
            if x.buffer in shared
        }
        nodes += [shared[old].renamed({old: new}) for old, new in copies.items()]
        nodes.append(node.renamed(copies) if copies else node)
    graph.nodes = [node for node in nodes if not any(x.buffer in shared for x in node.results)]


def recompute_cheap_results(graph: Graph) -> None:
    for _ in range(_ROUNDS * any(node.primitive is reduced for node in graph.nodes)):
        _copy_shared(graph)
