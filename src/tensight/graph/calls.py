"""A call that has no plan yet, and the function that later calls like it go through."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tensight.array.core import Array
from tensight.array.interop.kinds import Kind, Restorer, kind_of
from tensight.array.recording import host_device
from tensight.array.scalars import FLOAT_TYPES, Scalar
from tensight.array.trees import tree_flatten, tree_unflatten
from tensight.backends import Device
from tensight.graph.plans import Fetched, Plan

CachedCall = Callable[[list[Any], tuple[Any, ...], dict[str, Any]], Any]
"""From a call's handles, arguments and options to its result."""


def is_guarded_array(x: object) -> object:
    """Whether it is an array of any library whose address a cached call reads."""
    return kind_of(type(x)).guard


def _fetcher(like: Array) -> Restorer:
    if not like.device.target.is_gpu:
        return kind_of(np.ndarray).restorer(like)
    ours = kind_of(Array).restorer(like)
    return lambda owner, handle: ours(owner, handle).__array__()


class Call(NamedTuple):
    treedef: Any
    """Of the arguments and the options, without the arrays, and with a `Scalar` for each run-time float."""
    arrays: list[Array]
    device: Device
    kind: Kind
    """The library that all the arrays are of."""
    floats: int
    pins: set[int]
    """The floats whose values the plan has turned out to depend on."""
    starts_with_array: bool

    def arguments(self, arrays: list[Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments: tuple[tuple[Any, ...], dict[str, Any]] = tree_unflatten(self.treedef, iter(arrays))
        return arguments

    def through(self, plan: Plan) -> CachedCall:
        """Runs the plan, and returns its result in the caller's kind of array."""
        if plan.is_fresh:
            return _to_fresh(plan, self.kind)
        like = tree_unflatten(plan.treedef, iter(plan.arrays))
        is_view = type(like) is Array and plan.sources == [0] and plan.program.is_empty and not like.read_only
        if is_view and self.starts_with_array and (view := self.kind.viewer(self.arrays[0], like)):
            return lambda _, args, __: view(args[0])
        return _to_any(plan, self.kind)


def _to_fresh(plan: Plan, kind: Kind) -> CachedCall:
    run, first, treedef = plan.program.run, -plan.program.outputs, plan.treedef
    restorers = [_fetcher(x) if type(x) is Fetched else kind.restorer(x) for x in plan.arrays]
    if tree_unflatten(treedef, iter(restorers)) is restorers[0]:
        restore = restorers[0]
        return lambda handles, _, __: restore(run(handles)[-1], handles[-1])

    def call(handles: list[Any], *_: Any) -> Any:
        parts = zip(restorers, run(handles)[first:], handles[first:], strict=True)
        return tree_unflatten(treedef, (restore(owner, handle) for restore, owner, handle in parts))

    return call


def _to_any(plan: Plan, kind: Kind) -> CachedCall:
    def call(handles: list[Any], *arguments: Any) -> Any:
        results = plan.run(handles, lambda: wrapped_arrays(arguments, kind))
        return tree_unflatten(plan.treedef, (kind.restore(x) if type(x) is Array else x for x in results))

    return call


def wrapped_arrays(arguments: Any, kind: Kind) -> list[Array]:
    tree_flatten(arguments, is_guarded_array, given := list[Any]())
    return [kind.wrap(x, "") for x in given]


def read_call(
    name: str, args: tuple[Any, ...], options: dict[str, Any], handles: list[Any], takes_floats: bool
) -> Call | None:
    """None unless the arrays are of one library and on one device, where they are used as they are.

    A call without arrays must have its device among its positional arguments.
    """
    pins, floats = set[int](), 0

    def at_run_time(x: Any) -> Any:
        nonlocal floats
        if not (takes_floats and type(x) in FLOAT_TYPES):
            return x
        floats += 1
        return Scalar(x, itemgetter(floats - 1), frozenset([floats - 1]), pins)

    arguments = tuple(map(at_run_time, args)), {key: at_run_time(x) for key, x in options.items()}
    treedef = tree_flatten(arguments, is_guarded_array, given := list[Any]())
    kinds = {kind_of(type(x)) for x in given} or {kind_of(Array)}
    kind = kinds.pop()
    if kinds:
        return None
    arrays = [kind.wrap(x, name) for x in given]
    device = arrays[0].device if arrays else next((x for x in args if isinstance(x, Device)), None)
    if device is None or any(x.device != device for x in arrays):
        return None
    if kind is not kind_of(Array):
        was_copied = [x.handle & -16 for x in arrays] != handles[: len(arrays)]
        if was_copied or (device.kind == "cpu" and host_device.get() not in (None, device)):
            return None
    if any(x.device is not device for x in arrays) and name:
        return None  # one GPU seen through two libraries, whose streams `operands` must order
    return Call(treedef, arrays, device, kind, floats, pins, bool(args and given) and args[0] is given[0])
