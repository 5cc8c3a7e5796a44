"""The passes that optimise a traced graph. Each changes `graph.nodes`, and leaves its result as it was."""

from tensight.graph.lowering import live_nodes
from tensight.graph.nodes import Graph
from tensight.transforms.passes.concatenation import concatenate_in_place
from tensight.transforms.passes.duplicates import remove_duplicates
from tensight.transforms.passes.epilogues import fuse_epilogues
from tensight.transforms.passes.fusion import fuse_elementwise
from tensight.transforms.passes.patterns import recognise_patterns
from tensight.transforms.passes.projections import join_projections
from tensight.transforms.passes.recomputation import recompute_cheap_results
from tensight.transforms.passes.reductions import fuse_into_reductions
from tensight.transforms.passes.weights import prepare_weights


def optimise(graph: Graph, with_weights: bool = True) -> None:
    """Constants are folded later, when the graph is lowered.

    The last pass chooses methods by the sizes, so a graph on symbolic sizes goes without it until it is lowered.
    """
    graph.nodes = live_nodes(graph)
    for run in (
        remove_duplicates,
        recognise_patterns,
        fuse_epilogues,
        join_projections,
        recompute_cheap_results,
        fuse_elementwise,
        fuse_into_reductions,
        concatenate_in_place,
    ):
        run(graph)
        graph.nodes = live_nodes(graph)
    if with_weights:
        prepare_weights(graph)
