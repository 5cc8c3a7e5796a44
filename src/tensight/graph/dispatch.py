"""The plan cache: how every eager call, of an operation, a primitive or a compiled function, finds its launches.

Wrapping the caller's arrays, checking them and choosing kernels cost more than a small kernel does. So all of that
runs once for each layout and each set of options. A later call reads a key and its arrays' addresses, and goes
straight to the launches. Once calls have differed only in their sizes, they get symbolic plans; see `families.py`.

A call's *handles* are its arrays' addresses, followed by its floats if the function takes those at run time. A float is
*pinned* if the plan turns out to depend on its value, which then joins the key.
"""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from functools import partial, wraps
from typing import Any, Literal, TypeVar, cast, overload

import numpy as np

from tensight.array.core import Array
from tensight.array.guards import REFUSED, Guard, LongSequence, Reader, item_by_item, plain_guard
from tensight.array.interop import autocast
from tensight.array.interop.kinds import kind_of
from tensight.array.recording import NeedsGradient, NotRecordable, recording
from tensight.array.scalars import pin, planning
from tensight.array.trees import tree_map
from tensight.graph.autograd import is_grad_enabled, make_traceable, needs_torch, through_torch
from tensight.graph.calls import STALE, CachedCall, Call, read_call
from tensight.graph.families import Family
from tensight.graph.plans import is_array
from tensight.graph.symbolic_calls import SymbolicCall

Function = TypeVar("Function", bound=Callable[..., Any])
Planner = Callable[[Call, CachedCall | None], CachedCall]
"""Makes a cached call. It is also given the one that answered `STALE`, if one did."""

PLANS_KEPT = 256
"""For each function, and for each of its families. A plan holds no scratch memory."""
_LONGEST = 64  # items; a longer list of numbers is data, which a plan would keep


def guard_of_option(cls: type) -> Guard:
    """For a public operation: an argument of an unknown type may be an array in disguise, so it is not cached."""
    if cls is LongSequence:
        return item_by_item(guard_of_option, _LONGEST)
    return kind_of(cls).guard or plain_guard(cls) or REFUSED


def _guard_under_autocast(cls: type) -> Guard:
    return kind_of(cls).autocast_guard or guard_of_option(cls)


def _record_key(x: Any) -> Any:
    """A dataclass. A frozen one goes by its fields, whose types count too. Any other is a place that holds state."""
    if type(x).__hash__ is None:
        return id(x)  # the plan keeps it alive
    return x, *[type(getattr(x, field.name)) for field in dataclasses.fields(x)]


def _unhashable(x: Any) -> Hashable:
    raise TypeError(
        f"an argument of type {type(x).__name__} can change unseen, so no plan can be kept for it"
    )


def guard_of_hashable(cls: type) -> Guard:
    """For a function that takes arrays and any other values."""
    if cls is LongSequence:
        return item_by_item(guard_of_hashable)
    if found := kind_of(cls).guard or plain_guard(cls):
        return found
    if hasattr(cls, "shape") and hasattr(cls, "dtype"):
        return REFUSED
    if cls is slice:
        return Guard("{x}.start, {x}.stop, {x}.step")
    if dataclasses.is_dataclass(cls) or cls.__hash__ is None:
        return Guard("{x}_using({x})", using=_record_key if dataclasses.is_dataclass(cls) else _unhashable)
    return Guard("{x}")


def keep(table: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    """It takes no lock, which a fork could copy while it is held: each step is atomic by itself."""
    table.pop(key, None)
    for old in list(table)[: max(0, len(table) + 1 - PLANS_KEPT)]:
        table.pop(old, None)
    table[key] = value


def dispatcher(
    name: str,
    planner: Planner,
    uncached: Callable[..., Any],
    traced: Callable[..., Any],
    guard_of: Callable[[type], Guard],
    takes_floats: bool = False,
    symbolic_sizes: Literal["never", "changed", "always"] = "changed",
    gradients: Literal["none", "arguments", "held"] = "none",
) -> Callable[..., Any]:
    """A function that keeps a cached call for each key.

    Args:
        name: For errors about its arrays. Empty for a primitive, whose arrays have been checked.
        planner: Makes a cached call.
        uncached: Called instead where no plan can serve, as for arrays of two libraries.
        traced: Called instead while another function is being recorded or traced.
        guard_of: Says what the key holds of each type of argument.
        takes_floats: Whether floats among its arguments are left out of the key, and given to the plan at run time.
        symbolic_sizes: Which sizes become symbolic. With "always", the planner must heed `Call.is_exact`.
        gradients: Which of PyTorch's tensors get gradients. "held" adds those that a user's function holds.
    """
    families: dict[Hashable, Family] = {}
    calls: dict[Hashable, CachedCall] = {}
    # For some keys, the places among the handles of the floats that their plans depend on after all.
    pins: dict[Hashable, tuple[int, ...]] = {}
    guard_of = _guard_under_autocast if name in autocast.FOLLOWERS else guard_of
    reader, active, find = Reader(guard_of, takes_floats), recording.get, calls.get

    def with_pins(key: Hashable, handles: list[Any]) -> Hashable:
        places = pins.get(key)
        return key if places is None else (key, places, *[np.float64(handles[n]).tobytes() for n in places])

    def planned(call: Call, stale: CachedCall | None) -> CachedCall:
        token = planning.set(call.pins)
        try:
            return planner(call, stale)
        finally:
            planning.reset(token)

    def family_to_trace(key: Any) -> Family | None:
        if symbolic_sizes == "never" or key[0].has_long_sequence:
            return None
        if (family := families.get(name := key[0].family(key))) is None:
            keep(families, name, family := Family(symbolic_sizes == "always", PLANS_KEPT))
        return family if family.wants_trace(key) else None

    def plan(key: Any, handles: list[Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given, stale = (handles, args, options, key), find(with_pins(key, handles))
        if key in pins and stale and (result := stale(*given)) is not STALE:
            return result
        made: CachedCall = lambda _, args, options, __: uncached(*args, **options)  # noqa: E731
        if call := read_call(name, args, options, handles, takes_floats):
            if not stale and (family := family_to_trace(key)):
                with_symbols = partial(call.with_symbols, SymbolicCall(key, family.is_varying))
                result = family.served(given, lambda: planned(with_symbols(), family.stale))
                return plan(key, handles, args, options) if result is STALE else result
            if symbolic_sizes == "always" and not key[0].has_long_sequence:
                # On plain sizes the passes could fold more, which would change the bits once a size recurs.
                call = call.with_symbols(SymbolicCall(key, lambda _: True))._replace(is_exact=True)
            made = planned(call, stale)
            if call.pins:  # floats end the list of handles, so their places count from the end
                calls.pop(key, None)
                places = {*pins.get(key, ()), *(n - len(call.floats) for n in call.pins)}
                keep(pins, key, tuple(sorted(places)))
        keep(calls, with_pins(key, handles), made)
        return made(*given)

    def with_parameters(_: Any, args: tuple[Any, ...], options: dict[str, Any], __: Any) -> Any:
        return through_torch(itself(), args, options, True) if is_grad_enabled() else STALE

    def planned_call(key: Any, handles: list[Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        try:
            return plan(key, handles, args, options)
        except NeedsGradient:
            if gradients != "held":
                raise
        keep(calls, key, with_parameters)
        return with_parameters(handles, args, options, key)

    def refused(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if gradients == "none" or not needs_torch(args, options):
            try:
                return uncached(*args, **options)
            except NeedsGradient:
                if gradients != "held":
                    raise
        return through_torch(itself(), args, options, gradients == "held")

    def dispatch(*args: Any, **options: Any) -> Any:
        if active() is not None:
            return traced(*args, **options)
        if (found := reader.read(args, options)) is None:
            return refused(args, options)
        key: Any
        key, handles = found
        if cached := find(key):
            result = cached(handles, args, options, key)
        else:
            family = families.get(key[0].family(key))
            result = STALE if family is None else family.run(handles, args, options, key)
        return planned_call(key, handles, args, options) if result is STALE else result

    itself: Any = weakref.ref(dispatch)  # a reference cycle would keep the plans' constants on the device
    if gradients != "none":
        make_traceable(dispatch)
    return dispatch


def recorded(function: Callable[..., Any], call: Call, _: CachedCall | None) -> CachedCall:
    """The planner of a function that launches kernels, or calls primitives that do."""

    def on_placeholders(arrays: list[Any]) -> Any:
        args, options = call.arguments(arrays)
        return function(*args, **options)

    return call.planned(on_placeholders, call.arrays)


def in_memory_order(function: Callable[..., Any], axes: int, /, *args: Any, **options: Any) -> Any:
    """If images have their channels first in shape but last in memory, so do the results, as in PyTorch."""
    x, last = args[0] if args else None, (0, *range(2, axes + 2), 1)
    is_batch = type(x) is Array and x.ndim == axes + 2 and options.get("layout") in (None, "channels_first")
    if not (x is not None and is_batch and x.permuted(last).is_contiguous and not x.is_contiguous):
        return function(*args, **options)
    result = function(x.permuted(last), *args[1:], **options | {"layout": "channels_last"})
    return tree_map(lambda y: y.permuted((0, -1, *range(1, axes + 1))), is_array, result)


@overload
def operation(function: Function, /) -> Function: ...
@overload
def operation(*, takes_floats: bool = False, image_axes: int = 0) -> Callable[[Function], Function]: ...


def operation(function: Any = None, /, *, takes_floats: bool = False, image_axes: int = 0) -> Any:
    """Cache the plans of a function that takes any library's arrays, checks them, and calls primitives.

    Under `compile` it is an ordinary function, whose primitives join the graph. With `takes_floats`, it gets a
    `Scalar` for each float argument, and a new value needs no new plan. With `image_axes`, it maps images of so many
    spatial axes to images, and takes a `layout`.
    """
    if function is None:
        return partial(operation, takes_floats=takes_floats, image_axes=image_axes)

    def planner(call: Call, stale: CachedCall | None) -> CachedCall:
        try:
            keeps_order = image_axes and call.kind.keeps_channels_last
            return recorded(
                partial(in_memory_order, function, image_axes) if keeps_order else function, call, stale
            )
        except NotRecordable:  # it reads an array on the host, such as an option that was given as one
            return lambda _, args, options, __: function(*args, **options)

    def with_real_floats(*args: Any, **options: Any) -> Any:
        return function(*pin(args), **pin(options))

    traced = function if takes_floats else with_real_floats
    dispatch = dispatcher(
        function.__name__, planner, function, traced, guard_of_option, takes_floats, gradients="arguments"
    )
    return cast(Any, wraps(function)(dispatch))
