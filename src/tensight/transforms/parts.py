"""Lowering a graph on symbolic sizes part by part, so that a new size plans only the parts that need other kernels.

Each layer of a network chooses its kernels and tiles by its own sizes. One plan for the whole would serve only the
sizes at which every layer chooses alike, which are hardly any but its own. So the graph's plan only holds the memory
between the parts, and calls them in turn; and each part has a tree of plans.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

from tensight.array import Array
from tensight.array.recording import Recording, recording, recording_into
from tensight.backends import Buffer, BufferRange, Program, Step
from tensight.backends.device import Subplan, Uncompiled
from tensight.graph.dispatch import PLANS_KEPT
from tensight.graph.lowering import Constants, lower
from tensight.graph.nodes import Graph, Node, Uses, renamed
from tensight.graph.plan_tree import PlanTree, SymbolicPlan
from tensight.symbolic import Printer, SizeTrace, input_sizes
from tensight.symbolic.resuming import ResumedTrace, Resumer
from tensight.transforms.passes.weights import planned_together, prepare_weights

# A graph with fewer parts than this gets one plan for the whole, which saves some microseconds for each part. Without
# convolutions the limit is higher: a transformer's parts all choose their kernels by the count of tokens, and so have
# few combinations of them.
_FEWEST_PARTS, _FEWEST_WITHOUT_CONVOLUTION = 5, 48
_MANY_CHOICES = ("convolution", "filter_gradient")  # two such parts already have too many combinations


def lowering(graph: Graph, trace: SizeTrace, floats: int) -> Callable[[list[Array]], Any]:
    """`lower`, for a graph on symbolic sizes whose weights are not yet prepared."""
    uses = Uses(graph)
    constants = Constants(graph, uses)
    groups = [nodes for nodes in planned_together(uses, constants) if not constants.is_folded(nodes[-1])]
    convolutions = sum(nodes[0].primitive.name in _MANY_CHOICES for nodes in groups)
    if convolutions < 2 and len(groups) < (_FEWEST_PARTS if convolutions else _FEWEST_WITHOUT_CONVOLUTION):
        prepare_weights(graph)
        return partial(lower, graph)
    parts = [_part(graph, nodes, uses, constants) for nodes in groups]
    return partial(_call_parts, graph, parts, trace, floats)


def _part(graph: Graph, nodes: list[Node], uses: Uses, constants: Constants) -> Graph:
    """Some nodes as a graph of their own, with the nodes that make their constants."""
    members, waiting, inputs = set(nodes), list(nodes), dict[Buffer, Array]()
    while waiting:
        for x in waiting.pop().operands:
            producer = uses.producer.get(x.buffer)
            if producer in members or x.buffer.handle is not None:
                continue
            if x.buffer not in constants:
                inputs[x.buffer] = x
            elif producer is not None:
                members.add(producer)
                waiting.append(producer)
    part = Graph(graph.device)
    part.nodes, part.inputs = sorted(members, key=uses.position.__getitem__), list(inputs.values())
    part.result = [x for x in nodes[-1].results if x.buffer.handle is None]
    return part


def _call_parts(graph: Graph, parts: list[Graph], trace: SizeTrace, floats: int, inputs: list[Array]) -> Any:
    buffers = {old.buffer: new.buffer for old, new in zip(graph.inputs, inputs, strict=True)}
    plans, sizes = _PartPlans(parts, trace, floats), input_sizes(trace)
    for number, part in enumerate(parts):
        used = [BufferRange(buffers.get(x.buffer, x.buffer), 0, 0, 0) for x in (*part.inputs, *part.result)]
        call = Subplan(partial(plans.run, number, sizes))
        cast(Recording, recording.get()).steps.append(Step(call, (1, 1), list(used)))
    return renamed(graph.result, buffers)


class _RecordedPart(NamedTuple):
    trace: ResumedTrace
    steps: list[Step]
    buffers: list[Buffer]
    """The part's inputs, and then its results."""


class _PartPlans:
    def __init__(self, parts: list[Graph], trace: SizeTrace, floats: int) -> None:
        self._parts, self._trace, self._floats = parts, trace, floats
        self._device, self._trees = parts[0].device, [PlanTree(PLANS_KEPT) for _ in parts]
        self._resumer: Resumer | None = None

    def run(self, number: int, sizes: tuple[int, ...], handles: list[Any]) -> None:
        """Run one part. `sizes` are the inputs of the graph's trace."""
        while True:
            branch = self._trees[number].first
            while branch is not None:
                if (miss := branch.plan(sizes, handles)) is None:
                    return
                branch = branch.others.get(miss)
            self._plan(sizes)

    def _plan(self, sizes: tuple[int, ...]) -> None:
        """Give every part a plan for these sizes. All are recorded first, so that their kernels compile together."""
        only_guards = sizes, None  # without handles, a plan checks its guards and launches nothing
        recorded = {
            tree: self._record(part, sizes)
            for tree, part in zip(self._trees, self._parts, strict=True)
            if tree.extended(only_guards, lambda: None)[0] is None
        }
        steps = [step for each in recorded.values() for step in each.steps]
        self._device.codes([step.code for step in steps if type(step.code) is Uncompiled])
        for tree, each in recorded.items():
            tree.extended(only_guards, partial(self._printed, each))

    def _record(self, part: Graph, sizes: tuple[int, ...]) -> _RecordedPart:
        self._resumer = self._resumer or Resumer(self._trace)
        trace = self._resumer.at(sizes)
        part = part.with_sizes(trace.carried)
        prepare_weights(part)
        with recording_into(made := Recording(self._device)):
            results = lower(part, part.inputs)
        for new, old in zip(results, part.result, strict=True):
            if new.buffer.handle is not None or new.buffer.nbytes > old.buffer.nbytes:
                raise AssertionError(f"{part.nodes[-1].primitive.name} gave other memory than in its dry run")
        return _RecordedPart(trace, made.steps, [x.buffer for x in (*part.inputs, *results)])

    def _printed(self, recorded: _RecordedPart) -> SymbolicPlan:
        program = Program(self._device, recorded.steps, recorded.buffers, {}, self._floats, is_symbolic=True)
        printer = Printer(recorded.trace)
        printer.unpack_inputs("sizes")
        printer.guards()
        printer.line("if handles is None: return")
        printer.line("{} = handles", program.given)
        program.print_run(printer)
        return printer.function("sizes, handles")
