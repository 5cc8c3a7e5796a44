"""A call that has no plan yet, and the function that later calls like it go through."""

from collections.abc import Callable
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from tensight.array.core import Array
from tensight.array.interop.kinds import Kind, Restorer, Viewer, converted, kind_of
from tensight.array.recording import host_device
from tensight.array.scalars import FLOAT_TYPES, Scalar
from tensight.array.trees import tree_flatten, tree_unflatten
from tensight.backends import Device, Program
from tensight.graph.plans import Fetched, is_array, record, results_of
from tensight.graph.symbolic_calls import SymbolicCall
from tensight.symbolic import Code

CachedCall = Callable[[list[Any], tuple[Any, ...], dict[str, Any], Any], Any]
"""From a call's handles, arguments, options and key to its result. A symbolic one may return a `Miss` instead."""

STALE: Any = object()
"""What a cached call returns, before it does anything, if it must be planned again."""


def is_guarded_array(x: object) -> object:
    """Whether it is an array of any library whose address a cached call reads."""
    return kind_of(type(x)).guard


def _fetcher(like: Array) -> Restorer:
    if not like.device.target.is_gpu:
        return kind_of(np.ndarray).restorer(like)
    return partial(converted, Array.__array__, kind_of(Array).restorer(like))


class Call(NamedTuple):
    treedef: Any
    """Of the arguments and the options, without the arrays, and with a `Scalar` for each run-time float."""
    arrays: list[Array]
    device: Device
    kind: Kind
    """The library that all the arrays are of."""
    floats: list[Any]
    pins: set[int]
    """The floats whose values the plan has turned out to depend on."""
    starts_with_array: bool
    symbols: SymbolicCall | None = None
    is_exact: bool = False
    """Whether the plan is to be for these sizes alone, although the function is traced on `symbols`."""

    def arguments(self, arrays: list[Array]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        arguments: tuple[tuple[Any, ...], dict[str, Any]] = tree_unflatten(self.treedef, iter(arrays))
        return arguments

    def with_symbols(self, symbols: SymbolicCall) -> "Call":
        arrays = symbols.arrays(self.arrays)
        treedef = tree_flatten(symbols.integers(self.arguments(arrays)), is_array, [])
        return self._replace(arrays=arrays, treedef=treedef, symbols=symbols)

    def planned(self, function: Callable[[list[Array]], Any], arrays: list[Array]) -> CachedCall:
        """Record a function of placeholders for `arrays`, to be run with results in the caller's kind of array."""
        plan = record(
            function,
            arrays,
            self.device,
            len(self.floats),
            self.kind.result_allocator,
            self.symbols is not None,
        )
        like, program = tree_unflatten(plan.treedef, iter(plan.arrays)), plan.program
        is_view = type(like) is Array and plan.sources == [0] and program.is_empty and not like.read_only
        view = self.kind.viewer(self.arrays[0], like) if is_view and self.starts_with_array else None
        restore, finish = None, partial(_any_results, self.kind, plan.treedef, plan.views, plan.inputs)
        if plan.is_fresh:
            restorers = [_fetcher(x) if type(x) is Fetched else self.kind.restorer(x) for x in plan.arrays]
            restore = restorers[0] if isinstance(like, Array) else None
            finish = partial(_fresh_results, plan.treedef, tuple(restorers))
        if self.symbols is not None:
            return self._printed(self.symbols, program, view, restore, finish)
        run, first = program.run, -program.outputs
        if view:
            return lambda _, args, __, ___: view(args[0])
        if restore:
            return lambda handles, _, __, ___: restore(run(handles)[-1], handles[-1])

        def call(handles: list[Any], args: tuple[Any, ...], options: dict[str, Any], _: Any) -> Any:
            owners = run(handles)
            return finish(
                [*zip(handles[first:], owners[first:], strict=True)] if first else [], args, options
            )

        return call

    def _printed(
        self,
        symbols: SymbolicCall,
        program: Program,
        view: Viewer | None,
        restore: Restorer | None,
        finish: Any,
    ) -> CachedCall:
        first_float = len(program.given) - len(self.floats)
        printer = symbols.printer(program.given, {first_float + n: self.floats[n] for n in sorted(self.pins)})
        owners, handles = program.print_run(printer)
        if view:
            result = Code.call(view, Code("args[0]"))
        elif restore:
            result = Code.call(restore, owners[-1], handles[-1])
        else:
            outputs = [(handles[n], owners[n]) for n in range(-program.outputs, 0)]
            result = Code.call(finish, outputs, Code("args"), Code("options"))
        printer.line("return {}", result)
        return printer.function("handles, args, options, key")


def _fresh_results(treedef: Any, restorers: tuple[Restorer, ...], outputs: list[Any], *_: Any) -> Any:
    parts = zip(restorers, outputs, strict=True)
    return tree_unflatten(treedef, (restore(owner, handle) for restore, (handle, owner) in parts))


def _any_results(
    kind: Kind, treedef: Any, views: Any, inputs: int, outputs: list[Any], *arguments: Any
) -> Any:
    results = results_of(views, inputs, outputs, lambda: wrapped_arrays(arguments, kind))
    return tree_unflatten(treedef, (kind.restore(x) if type(x) is Array else x for x in results))


def wrapped_arrays(arguments: Any, kind: Kind) -> list[Array]:
    tree_flatten(arguments, is_guarded_array, given := list[Any]())
    return [kind.wrap(x, "") for x in given]


def read_call(
    name: str, args: tuple[Any, ...], options: dict[str, Any], handles: list[Any], takes_floats: bool
) -> Call | None:
    """None unless the arrays are of one library and on one device, where they are used as they are.

    A call without arrays must have its device among its positional arguments.
    """
    pins, floats = set[int](), list[Any]()

    def at_run_time(x: Any) -> Any:
        if not (takes_floats and type(x) in FLOAT_TYPES):
            return x
        floats.append(x)
        return Scalar(x, itemgetter(len(floats) - 1), frozenset([len(floats) - 1]), pins)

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
