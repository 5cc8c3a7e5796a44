"""`explain`: what `compile` makes of a function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tensight.array import Array, operands
from tensight.array.interop.kinds import default_device
from tensight.array.recording import Recording, recording_into
from tensight.array.trees import tree_flatten
from tensight.backends import Buffer
from tensight.graph.lowering import Constants, lower
from tensight.graph.nodes import Graph, Node, Uses, layout_of
from tensight.ops.elementwise.expression import elementwise
from tensight.transforms.compile import is_any_array, trace


class Explanation(NamedTuple):
    """Printing it shows the graph, with each node's launches under it."""

    nodes: list[str]
    """The optimised graph, a line for each node that is run at every call."""
    launches: list[str]
    """The name of each kernel or library call, in order."""
    text: str

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return self.text


def _kind(x: Array) -> str:
    return f"{x.dtype}[{', '.join(map(str, x.shape))}]"


class _Printer:
    def __init__(self, graph: Graph) -> None:
        self._constants = Constants(graph, Uses(graph))
        self._named: dict[Buffer, tuple[str, Array]] = {}

    def define(self, x: Array) -> str:
        self._named[x.buffer] = f"%{len(self._named)}", x
        return f"{self._named[x.buffer][0]}: {_kind(x)}"

    def value(self, x: Any) -> str:
        if isinstance(x, Array):
            if x.buffer not in self._named:
                return f"{'constant' if x.buffer in self._constants else 'held'} {_kind(x)}"
            name, whole = self._named[x.buffer]
            return name if layout_of(x) == layout_of(whole) else f"{name} viewed as {_kind(x)}"
        if isinstance(x, tuple) and hasattr(x, "_fields"):
            return f"{type(x).__name__}({self._items((), x._asdict())})"  # type: ignore[attr-defined]
        if isinstance(x, tuple | list | dict):
            return f"({self._items(*(((), x) if isinstance(x, dict) else (x, {})))})"
        return str(x) if isinstance(x, np.generic | np.dtype) else repr(x)

    def _items(self, args: Any, named: dict[str, Any]) -> str:
        given = (f"{name}={self.value(x)}" for name, x in named.items() if x is not None and x is not False)
        return ", ".join([*map(self.value, args), *given])

    def node(self, node: Node) -> str:
        if node.primitive is elementwise:
            inside = node.args[0].describe(list(map(self.value, node.args[1])))
        else:
            inside = self._items(node.args, node.options)
        return " = ".join(
            filter(None, [", ".join(map(self.define, node.results)), f"{node.primitive.name}({inside})"])
        )


def explain(function: Callable[..., Any], /, *args: object, **options: object) -> Explanation:
    """Show the graph that `compile` makes of a function for these arguments, and its launches, without running it.

    Args:
        function: Any function that `compile` takes, a compiled one, a layer or a network.
        args: Its arguments. Only the arrays' layouts and device matter.
        options: Its keyword arguments.

    Returns:
        An `Explanation`, to print.

    >>> print(ts.explain(lambda x: np.maximum(x * 2 + 1, 0), np.ones(5, np.float32)))
    inputs %0: float32[5]
    %1: float32[5] = elementwise(maximum(add(multiply(%0, 2.0), 1.0), 0.0))
        launch map_elements
    return %1
    """
    treedef = tree_flatten((args, options), is_any_array, given := list[Any]())
    arrays = operands("explain", *given).arrays
    graph = trace(
        function, treedef, arrays, arrays[0].device if arrays else default_device(), will_run=False
    ).graph
    printer, made, nodes = _Printer(graph), Recording(graph.device), list[str]()
    lines, shown = [f"inputs {', '.join(map(printer.define, graph.inputs))}"], 0

    def show(node: Node) -> None:
        nonlocal shown
        nodes.append(printer.node(node))
        lines.extend([nodes[-1], *(f"    launch {name}" for name in made.names[shown:])])
        shown = len(made.names)

    with recording_into(made):
        lower(graph, graph.inputs, show)
    return Explanation(nodes, made.names, "\n".join([*lines, f"return {printer.value(graph.result)}"]))
