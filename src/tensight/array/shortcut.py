"""A short way through a public operation, for calls that repeat.

Wrapping the caller's arrays, checking them and finding a plan cost more than a small kernel does. So the second
time that an operation sees the same layouts and options, the whole of it is recorded, and from then on a call
goes from the arrays' addresses straight to the launches.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

from tensight.array import foreign, replay
from tensight.array.core import Array
from tensight.array.launching import recording
from tensight.backends import Buffer, Program

Function = TypeVar("Function", bound=Callable[..., Any])
_Route = tuple[Program, Callable[[Buffer], Any]]

_SEEN_ONCE: Any = object()


def _is_plain(x: Any) -> bool:
    """Whether equal values of it always mean the same, unlike 1 and 1.0."""
    return type(x) in (int, str) or x is None or (type(x) is tuple and all(map(_is_plain, x)))


def _describe_plain(x: Any, key: list[Any], handles: list[Any]) -> bool:
    key.append(x)
    return _is_plain(x)


def _describe_number(x: Any, key: list[Any], handles: list[Any]) -> bool:
    key += (type(x), repr(x))
    return True


def _describe_other(x: Any, key: list[Any], handles: list[Any]) -> bool:
    describe = foreign.kind_of(type(x)).describe
    if describe is not None:
        _describers[type(x)] = describe
    return describe is not None and describe(x, key, handles)


_describers: dict[type, foreign.Describe] = dict.fromkeys((int, str, type(None), tuple), _describe_plain)
_describers |= dict.fromkeys((bool, float), _describe_number)


def _route(
    function: Callable[..., Any], values: tuple[Any, ...], names: tuple[str, ...], handles: list[Any]
) -> _Route | None:
    """None unless the arrays are of one kind on one device, and the result is one fresh array."""
    kinds = [foreign.kind_of(type(x)) for x in values]
    used = {kind for kind in kinds if kind.describe}
    if len(used) != 1:
        return None
    wrapped = tuple(
        kind.wrap(x, function.__name__) if kind.describe else x for x, kind in zip(values, kinds, strict=True)
    )
    arrays = [x for x in wrapped if type(x) is Array]
    was_copied = arrays[0].device.addressed and [x.handle & -16 for x in arrays] != handles
    if was_copied or len({id(x.device) for x in arrays}) > 1:
        return None
    count = len(values) - len(names)
    plan = replay.record(
        lambda *args: function(*args[:count], **dict(zip(names, args[count:], strict=True))), wrapped, {}
    )
    return None if plan.only is None else (plan.program, used.pop().restorer(plan.only))


def shortcut(function: Function) -> Function:
    """For a public operation that never reads from the device."""
    routes: dict[Any, _Route | None] = {}
    evicting = threading.Lock()
    describer, is_recording, moves_host = _describers.get, recording.get, foreign.host_device.get

    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        key: list[Any] = [*options]
        handles: list[Any] = []
        values = (*args, *options.values()) if options else args
        if is_recording() or moves_host():
            return function(*args, **options)
        for x in values:
            if not describer(type(x), _describe_other)(x, key, handles):
                return function(*args, **options)
        route = routes.get(name := (len(args), *key))
        if route is not None and route is not _SEEN_ONCE:
            return route[1](route[0].run(handles)[0])
        result = function(*args, **options)
        if route is _SEEN_ONCE:
            routes[name] = _route(function, values, tuple(options), handles)
        elif name not in routes:
            with evicting:
                if len(routes) >= replay.PLANS_KEPT:
                    del routes[next(iter(routes))]
                routes[name] = _SEEN_ONCE
        return result

    return cast(Function, call)
