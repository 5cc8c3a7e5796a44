"""What a routine is written with."""

from collections.abc import Callable
from functools import partial, wraps
from typing import cast

from tensight.array import Array, operands
from tensight.array.docstrings import Function
from tensight.array.recording import NotRecordable
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph.calls import CachedCall, Call
from tensight.graph.dispatch import dispatcher, guard_of_option, in_memory_order
from tensight.graph.lowering import lower
from tensight.transforms.compile import trace


def arrays(
    name: str, first: ArrayT | HostData, *others: ArrayLike
) -> tuple[list[Array], Callable[[Array], ArrayT]]:
    """`operands`, with types: the arguments as `Array`s on one device, and the way back to the caller's library."""
    return operands(name, first, *others)


def routine(function: Function, image_axes: int = 0) -> Function:
    """`operation`, for a function whose primitives should be fused. It must return new arrays, not views or `out`."""

    def planner(call: Call, _: CachedCall | None) -> CachedCall:
        try:
            keeps_order = image_axes and call.kind.keeps_channels_last
            traced = partial(in_memory_order, function, image_axes) if keeps_order else function
            graph = trace(traced, call.treedef, call.arrays, call.device).graph
        except NotRecordable:  # it reads an array on the host, as for the size of its result
            return lambda _, args, options, __: function(*args, **options)
        return call.planned(partial(lower, graph), graph.inputs)

    dispatch = dispatcher(
        function.__name__, planner, function, function, guard_of_option, gradients="arguments"
    )
    return cast(Function, wraps(function)(dispatch))
