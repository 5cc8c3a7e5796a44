"""A short way through a public operation, for calls that repeat.

Wrapping the caller's arrays, checking them and finding a plan cost more than a small kernel does. So the second
time that an operation sees the same layouts and options, the whole of it is recorded, and from then on a call
goes from the arrays' addresses straight to the launches.
"""

import functools
import operator
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from tensight.array import foreign, replay
from tensight.array.core import Array
from tensight.array.launching import recording
from tensight.backends import Buffer, Program

Function = TypeVar("Function", bound=Callable[..., Any])
_Route = tuple[Program, Callable[[list[Buffer]], Any]]

_SEEN_ONCE: Any = object()
_LONGEST = 64  # items in a tuple or a list


def _describe_plain(x: Any, key: list[Any], handles: list[Any]) -> bool:
    key.append(x)
    return True


def _describe_number(x: Any, key: list[Any], handles: list[Any]) -> bool:
    """By its type and its text, since 1, 1.0 and True are equal."""
    key += (type(x), repr(x))
    return True


def _describe_items(items: Any, key: list[Any], handles: list[Any]) -> bool:
    key += (type(items), len(items))
    if len(items) > _LONGEST:
        return False
    for x in items:  # noqa: SIM110 (`all` takes twice as long)
        if not _describers.get(type(x), _describe_other)(x, key, handles):
            return False
    return True


def _describe_other(x: Any, key: list[Any], handles: list[Any]) -> bool:
    describe = foreign.kind_of(type(x)).describe
    if isinstance(x, np.dtype | np.generic):
        describe = _describe_number
    if describe is not None:
        _describers[type(x)] = describe
    return describe is not None and describe(x, key, handles)


_describers: dict[type, foreign.Describe] = dict.fromkeys((int, str, type(None), type), _describe_plain)
_describers |= dict.fromkeys((bool, float), _describe_number) | dict.fromkeys((tuple, list), _describe_items)


def _replaced(tree: Any, function: Callable[[Any], Any]) -> Any:
    """With `function` applied to each array in nested tuples and lists."""
    if type(tree) in (tuple, list):
        return type(tree)([_replaced(item, function) for item in tree])
    return function(tree) if foreign.kind_of(type(tree)).describe else tree


def _route(
    function: Callable[..., Any], values: tuple[Any, ...], names: tuple[str, ...], handles: list[Any]
) -> _Route | None:
    """None unless the arrays are of one kind on one device, and the result is a fresh array or a tuple of them."""
    given: list[Any] = []
    _replaced(values, given.append)
    kinds = {foreign.kind_of(type(x)) for x in given}
    if len(kinds) != 1:
        return None
    kind = kinds.pop()
    arrays = [kind.wrap(x, function.__name__) for x in given]
    was_copied = arrays[0].device.addressed and [x.handle & -16 for x in arrays] != handles
    if was_copied or len({id(x.device) for x in arrays}) > 1:
        return None

    def call(*stand_ins: Array) -> Any:
        remaining, count = iter(stand_ins), len(values) - len(names)
        args = _replaced(values, lambda _: next(remaining))
        return function(*args[:count], **dict(zip(names, args[count:], strict=True)))

    program, result, only = replay.record(call, tuple(arrays), {})
    if only is not None:
        restore = kind.restorer(only)
        return program, lambda buffers: restore(buffers[0])
    if not (isinstance(result, tuple) and result and all(type(part) is replay.Output for part in result)):
        return None
    if [part.source for part in result] != [len(arrays) + number for number in range(len(result))]:
        return None
    restorers, make = [kind.restorer(part.array) for part in result], getattr(type(result), "_make", tuple)
    return program, lambda buffers: make(map(operator.call, restorers, buffers))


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
            return route[1](route[0].run(handles))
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
