"""A short way through a public operation.

Wrapping the caller's arrays, checking them and finding a plan cost more than a small kernel does. So the whole
of an operation is recorded for each of its layouts and options, and a call goes from the arrays' addresses
straight to the launches.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from tensight.array import replay
from tensight.array.core import Array, NotRecordable
from tensight.array.guards import REFUSED, Guard, Long, Reader, item_by_item, plain_guard
from tensight.array.interop import kinds
from tensight.array.launching import recording
from tensight.array.trees import tree_flatten, tree_unflatten

Function = TypeVar("Function", bound=Callable[..., Any])
_Route = Callable[[list[Any], tuple[Any, ...], dict[str, Any]], Any]
"""From a call's handles, arguments and options to its result."""

_UNKNOWN: Any = object()
_LONGEST = 64  # items; a longer list of numbers is data, which a route would keep


def _guard_of(cls: type) -> Guard:
    if cls is Long:
        return item_by_item(_guard_of, _LONGEST)
    return kinds.kind_of(cls).guard or plain_guard(cls) or REFUSED


def _is_array(x: object) -> object:
    return kinds.kind_of(type(x)).guard


def _fetcher(like: Array) -> kinds.Restorer:
    if not like.device.target.is_gpu:
        return kinds.kind_of(np.ndarray).restorer(like)
    ours = kinds.kind_of(Array).restorer(like)
    return lambda owner, handle: ours(owner, handle).__array__()


def _to_fresh(plan: replay.Plan, kind: kinds.Kind) -> _Route:
    run, first, outline = plan.program.run, -plan.program.outputs, plan.outline
    restorers = [_fetcher(x) if type(x) is replay.Fetched else kind.restorer(x) for x in plan.arrays]
    if tree_unflatten(outline, iter(restorers)) is restorers[0]:
        restore = restorers[0]
        return lambda handles, _, __: restore(run(handles)[-1], handles[-1])

    def route(handles: list[Any], *_: Any) -> Any:
        parts = zip(restorers, run(handles)[first:], handles[first:], strict=True)
        return tree_unflatten(outline, (restore(owner, handle) for restore, owner, handle in parts))

    return route


def _to_any(plan: replay.Plan, kind: kinds.Kind) -> _Route:
    def route(handles: list[Any], *call: Any) -> Any:
        tree_flatten(call, _is_array, given := list[Any]())
        results = plan.run(handles, lambda: [kind.wrap(x, "") for x in given])
        return tree_unflatten(plan.outline, (kind.restore(x) if type(x) is Array else x for x in results))

    return route


def _route(
    function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any], handles: list[Any]
) -> _Route | None:
    """None unless the arrays are of one kind on one device."""
    outline = tree_flatten((args, options), _is_array, given := list[Any]())
    kinds = {kinds.kind_of(type(x)) for x in given}
    if len(kinds) != 1:
        return None
    kind = kinds.pop()
    arrays = [kind.wrap(x, function.__name__) for x in given]
    device = arrays[0].device
    was_copied = device.addressed and [x.handle & -16 for x in arrays] != handles
    if was_copied or any(x.device is not device for x in arrays):
        return None
    plan = replay.record(function, outline, arrays, device)
    if plan.arrays and plan.sources == list(range(len(arrays), len(arrays) + len(plan.arrays))):
        return _to_fresh(plan, kind)
    like = tree_unflatten(plan.outline, iter(plan.arrays))
    is_view = type(like) is Array and plan.sources == [0] and plan.program.is_idle
    if is_view and args and args[0] is given[0] and (view := kind.viewer(arrays[0], like)):
        return lambda _, args, __: view(args[0])
    return _to_any(plan, kind)


def shortcut(function: Function) -> Function:
    """For a public operation that reads nothing from the device, but for what it returns as `fetched`."""
    routes: dict[Hashable, _Route | None] = {}
    reader, is_recording, moves_host = Reader(_guard_of), recording.get, kinds.host_device.get

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        if not (is_recording() or moves_host()) and (found := reader.read(args, options)):
            key, handles = found
            route = routes.get(key, _UNKNOWN)
            if route is _UNKNOWN:
                try:
                    route = _route(function, args, options, handles)
                except NotRecordable:  # an option was given as an array
                    route = None
                replay.keep(routes, key, route)
            if route is not None:
                return route(handles, args, options)
        return function(*args, **options)

    return cast(Function, call)
