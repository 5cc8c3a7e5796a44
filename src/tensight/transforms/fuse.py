"""`fuse`: `compile`, with the promise that the whole function is one kernel."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from tensight.array import Array, operands
from tensight.array.recording import NotRecordable, recording
from tensight.array.trees import tree_map
from tensight.graph.dispatch import guard_of_option
from tensight.graph.nodes import Node, arrays_in, layout_of
from tensight.graph.plans import is_array
from tensight.graph.tracing import Tracer
from tensight.ops.elementwise.expression import elementwise, specs_for
from tensight.transforms.compile import Arguments, Compiled, call_watched, compiled
from tensight.transforms.passes.fusion import Map, as_map, merged

Function = TypeVar("Function", bound=Callable[..., Any])

_NOT_ELEMENTWISE = "fuse: the function may only use elementwise operations; for others, use ts.compile"


def _parts(nodes: list[Node], given: list[Array], wanted: list[Array]) -> list[Map]:
    """The nodes that lead from `given` to `wanted`, each over the axes that its users see."""
    reached, inside = {x.buffer for x in given}, []
    for node in nodes:
        if any(x.buffer in reached for x in node.operands):
            reached |= {x.buffer for x in node.results}
            inside.append(node)
    parts, views = dict[Hashable, Map](), list(wanted)
    for node in reversed(inside):
        if (whole := as_map(node)) is None:
            raise TypeError(_NOT_ELEMENTWISE)
        for view in [x for x in views if any(x.buffer is result.buffer for result in node.results)]:
            if (part := whole.seen_through(view)) is None:
                raise TypeError(_NOT_ELEMENTWISE)
            if parts.setdefault((node, layout_of(part.results[0])), part) is part:
                views += part.arrays
    return list(parts.values())[::-1]


def _as_operands(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> tuple[Arguments, Any]:
    """The arguments with lists as arrays, and the function that gives a result the caller's kind."""
    given = [*args, *options.values()]
    arrays, restore = operands(name, *(x for x in given if x is not None), numbers=True)
    given = [None if x is None else arrays.pop(0) for x in given]
    return (tuple(given[: len(args)]), dict(zip(options, given[len(args) :], strict=True))), restore


def fuse(function: Function) -> Function:
    """Turn an elementwise function into one kernel, which reads each array once and stores no intermediate.

    Unlike `compile`, it raises `TypeError` rather than make a second kernel, and half-precision intermediates keep
    float32's accuracy.

    Args:
        function: It may use operators, `astype`, and the elementwise functions of tensight or NumPy, and returns one
            result or a tuple.

    Returns:
        A function whose results all have the shape that its arrays broadcast to.

    >>> @ts.fuse
    ... def blend(a, b, share):
    ...     return a * share + b * (1 - share)
    >>> blend(np.float32([0, 4]), np.float32([8, 8]), 0.25)
    array([6., 7.], dtype=float32)
    """
    name = getattr(function, "__name__", "fuse").lstrip("_")

    @functools.wraps(function)
    def fused(*args: Any, **options: Any) -> Any:
        tracer, (arguments, _) = cast(Tracer, recording.get()), _as_operands(name, args, options)
        first, given = len(tracer.graph.nodes), tracer.values(arrays_in(arguments))
        try:
            result = call_watched(function, arguments)
        except NotRecordable as error:
            raise TypeError(
                "fuse: the function cannot read or branch on an element's value, and may only use elementwise "
                "operations; use ts.where"
            ) from error
        if isinstance(result, dict):
            raise TypeError(
                "fuse: the function must return one array or a tuple of them; for a dict, use ts.compile"
            )
        wanted = tracer.values(
            [operands(name, x).arrays[0] for x in (result if isinstance(result, tuple) else [result])]
        )
        expression, sources = merged(_parts(tracer.graph.nodes[first:], given, wanted), wanted, False)
        arrays = [x for x in (*given, *sources) if type(x) is Array]
        results = elementwise(
            expression, tracer.visible(sources), specs_for(name, arrays, [x.dtype for x in wanted])
        )
        return results if isinstance(result, tuple) else results[0]

    def converting(general: Callable[..., Any], *args: Any, **options: Any) -> Any:
        (args, options), restore = _as_operands(name, args, options)
        return tree_map(restore, is_array, general(*args, **options))

    return cast(Function, Compiled(compiled(fused, guard_of_option, converting, "changed"), fuse, function))
