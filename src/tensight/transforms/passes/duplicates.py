"""Drops nodes that repeat an earlier one, and copies that nothing could tell from their source."""

from collections.abc import Hashable

from tensight.algorithms.copy import copy
from tensight.backends import Buffer
from tensight.graph.constants import HostConstant
from tensight.graph.nodes import Graph, Node, Uses, layout_of
from tensight.ops.identity import identity, marked


def _name_of(buffer: Buffer) -> Hashable:
    return buffer.recipe if type(buffer) is HostConstant else buffer


def _is_plain_copy(node: Node) -> bool:
    if node.primitive in (identity, marked):
        return layout_of(node.operands[0]) == layout_of(node.results[0])
    if node.primitive is not copy:
        return False
    source, result = node.operands[0], node.results[0]
    return source.is_contiguous and not source.offset and source.dtype == result.dtype


def remove_duplicates(graph: Graph) -> None:
    uses, earlier, replaced, kept = Uses(graph), dict[Hashable, Node](), dict[Buffer, Buffer](), []
    for node in graph.nodes:
        node = node.renamed(replaced)
        if node.primitive.writes or uses.is_written([*node.operands, *node.results]):
            same = None
        elif _is_plain_copy(node):
            same = node.operands[:1]
        else:
            first = earlier.setdefault(node.key(_name_of), node)
            same = None if first is node else first.results
        # The caller gets arrays of its own, however alike they are.
        if same is None or any(x.buffer in uses.outputs for x in node.results):
            kept.append(node)
        else:
            replaced |= {old.buffer: new.buffer for old, new in zip(node.results, same, strict=True)}
    graph.nodes = kept
