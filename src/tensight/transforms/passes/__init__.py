"""The passes that optimise a traced graph. Each changes `graph.nodes`, and leaves its result as it was."""

from tensight.graph.lowering import live_nodes
from tensight.graph.nodes import Graph
from tensight.transforms.passes.duplicates import remove_duplicates
from tensight.transforms.passes.epilogues import fuse_epilogues
from tensight.transforms.passes.fusion import fuse_elementwise
from tensight.transforms.passes.patterns import recognise_patterns
from tensight.transforms.passes.projections import join_projections
from tensight.transforms.passes.weights import prepare_weights


def optimise(graph: Graph) -> None:
    """Constants are folded later, when the graph is lowered."""
    graph.nodes = live_nodes(graph)
    for run in (
        remove_duplicates,
        recognise_patterns,
        fuse_epilogues,
        join_projections,
        prepare_weights,
        fuse_elementwise,
    ):
        run(graph)
        graph.nodes = live_nodes(graph)
