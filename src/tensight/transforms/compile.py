"""`compile`: a function of arrays, traced into a graph, optimised, and from then on only launched."""

import functools
import operator
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import is_dataclass
from functools import partial
from types import MethodType
from typing import Any, Literal, NamedTuple, TypeVar, cast, overload

import numpy as np

from tensight import locks
from tensight.algorithms.copy import copy
from tensight.array import Array, from_host, operands
from tensight.array.guards import Guard
from tensight.array.interop.kinds import default_device, kind_of
from tensight.array.recording import recording, recording_into
from tensight.array.scalars import is_scalar, pin
from tensight.array.trees import tree_flatten, tree_map, tree_unflatten
from tensight.backends import Device
from tensight.graph.calls import STALE, CachedCall, Call, wrapped_arrays
from tensight.graph.dispatch import dispatcher, guard_of_hashable
from tensight.graph.lowering import lower
from tensight.graph.nodes import Graph, arrays_in
from tensight.graph.tracing import Tracer, as_bytes
from tensight.ops.indexing import store
from tensight.symbolic import concrete, example, is_symbolic
from tensight.transforms.parts import lowering
from tensight.transforms.passes import optimise
from tensight.transforms.passes.weights import prepare_weights
from tensight.transforms.state import State, is_unchanged

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def is_any_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic | type)


def call_watched(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Within a trace: call a user's function, and note the Python state that it reads."""
    tree_flatten(arguments, lambda x: not is_scalar(x), leaves := list[Any]())
    state = State(function, leaves)
    (tracer := cast(Tracer, recording.get())).watched.extend(state.watched)
    if tracer.has_real_sizes or "type" in state.names:  # `type(x)` would show a `Scalar` or a `Size`
        arguments = tree_map(_with_real_sizes, lambda _: True, pin(arguments))
    return function(*arguments[0], **arguments[1])


def _with_real_sizes(x: Any) -> Any:
    if type(x) is not Array:
        return concrete(x)
    return Array(x.buffer, x.dtype, *concrete((x.shape, x.strides, x.offset)), x.read_only)


def _returnable(x: Any) -> Any:
    """A plan computes the sizes in its result's tuples, lists and dicts. Those in any other object must be real."""
    if type(x) is slice:
        return slice(*concrete((x.start, x.stop, x.step)))
    for name, value in list(getattr(x, "__dict__", {}).items()):
        if is_symbolic(value):
            vars(x)[name] = concrete(value)
    return x


def _call(function: Callable[..., Any], arguments: Arguments) -> Any:
    """Within a trace: the function's result, with fresh copies of any arrays that it was given or that it holds."""
    tracer = cast(Tracer, recording.get())
    first = len(tracer.graph.nodes)
    result = pin(call_watched(function, arguments))
    made = {x.buffer for node in tracer.graph.nodes[first:] for x in node.results}
    given = {x.buffer for x in tracer.values(arrays_in(arguments))}

    def fresh(x: Any) -> Array:
        array: Array = operands("compile", x).arrays[0]
        buffer = tracer.values(array).buffer
        return array if buffer in made and buffer not in given else copy(array)

    tree_flatten(result, lambda x: is_dataclass(x) and not isinstance(x, type), records := list[Any]())
    for holder in records:
        if any(x.buffer.handle is None for x in arrays_in(getattr(holder, "__dict__", None))):
            raise TypeError(
                f"compile: the function returned arrays in a {type(holder).__name__}; return them alone, or in "
                "tuples, named tuples, lists and dicts"
            )
    return tree_map(lambda x: fresh(x) if is_any_array(x) else _returnable(x), lambda _: True, result)


def watching_torch(tracer: Tracer) -> AbstractContextManager[Any]:
    if not hasattr(sys.modules.get("torch"), "overrides"):
        return nullcontext()
    mode: AbstractContextManager[Any] = locks.imported("tensight.array.interop.torch_reads").WatchedReads(
        tracer
    )
    return mode


class Traced(NamedTuple):
    tracer: Tracer
    graph: Graph
    """Optimised."""
    keeps_arrays: bool


def trace(
    function: Callable[..., Any], treedef: Any, arrays: list[Array], device: Device, will_run: bool = True,
    with_weights: bool = True, has_real_sizes: bool = False,
) -> Traced:  # fmt: skip
    """`treedef` is that of the arguments and the options. `with_weights` is passed to `optimise`."""
    tracer = Tracer(device)
    tracer.has_real_sizes = has_real_sizes
    try:
        with recording_into(tracer), watching_torch(tracer):
            inputs = iter([tracer.add_input(x) for x in arrays])
            result = tracer.values(_call(function, tree_unflatten(treedef, inputs)))
            del inputs
        graph, kept = Graph(device), tracer.kept()
        graph.nodes, graph.inputs, graph.result = list(tracer.graph.nodes), tracer.graph.inputs, result
        # A running total that is set up lazily is a real array too. Its first values come from this call.
        for placeholder in kept:
            if will_run and not (placeholder.is_from_arguments or tracer.is_constant(placeholder.value)):
                placeholder.memory = device.allocate(placeholder.nbytes)
                with recording_into(graph):
                    store(as_bytes(placeholder.memory), as_bytes(placeholder.value), False)
    finally:
        tracer.is_over = True
    optimise(graph, with_weights)
    return Traced(tracer, graph, bool(kept))


def _trace_call(function: Callable[..., Any], call: Call) -> Traced:
    with_weights = call.symbols is None
    try:
        return trace(function, call.treedef, call.arrays, call.device, with_weights=with_weights)
    except Exception:
        if not (call.floats or call.symbols):
            raise
    # Some functions, such as OpenCV's and `numpy.mgrid`, take only real numbers. Any other error is raised again here.
    return trace(
        function, call.treedef, call.arrays, call.device, with_weights=with_weights, has_real_sizes=True
    )


def _check_writable(array: Array) -> None:
    if array.read_only:
        raise ValueError("compile: the function writes into an argument that is read-only")
    array.buffer.note_write()


def _plan(
    function: Callable[..., Any], lists_writes: bool, call: Call, stale: CachedCall | None
) -> CachedCall:
    """With `lists_writes`, the result comes with the numbers of the arrays that were changed in place."""
    tracer, graph, keeps_arrays = _trace_call(function, call)
    if call.symbols is not None and call.is_exact:
        prepare_weights(graph := graph.with_sizes(example))
        call.symbols.trace.is_over = True
        call = call._replace(symbols=None, arrays=graph.inputs[: len(call.arrays)])
    changed = {node.written for node in graph.nodes}
    written = tuple(number for number, x in enumerate(graph.inputs) if x.buffer in changed)
    graph.result = (graph.result, written) if lists_writes else graph.result
    lowered = lowering(graph, call.symbols.trace, len(call.floats)) if call.symbols else partial(lower, graph)
    run = call.planned(lowered, graph.inputs)
    state, feeds, device, kind, count = tracer.watched, tracer.feeds, call.device, call.kind, len(call.arrays)
    # A function that kept an array, as lazy set-up does, may read it at its next call. So this plan is provisional:
    # it runs once, and the next call is traced too. If that one also keeps something, every call does, and its plan
    # stays.
    is_provisional = keeps_arrays and not getattr(stale, "is_provisional", False)
    # The key has only the identity of an argument such as a dataclass, which must not be reused while the plan lives.
    tree_flatten(call.treedef, lambda x: is_dataclass(x) and type(x).__hash__ is None, kept := list[Any]())
    state += [(partial(id, x), id(x)) for x in kept]
    if not (state or feeds or written or is_provisional):
        return run
    has_run = False

    def checked(handles: list[Any], args: tuple[Any, ...], options: dict[str, Any], key: Any) -> Any:
        nonlocal has_run
        if has_run and (is_provisional or not is_unchanged(state)):
            return STALE
        has_run = True
        if written:
            given = wrapped_arrays((args, options), kind)
            for number in written:
                _check_writable(given[number])
        if feeds:
            uploaded = [from_host(x.library_view(), device, copy=True) for x in feeds]
            handles = [*handles[:count], *(x.handle for x in uploaded), *handles[count:]]
        return run(handles, args, options, key)

    checked.is_provisional = is_provisional  # type: ignore[attr-defined]
    return checked


def _write_back(given: list[Any], arrays: list[Array], written: tuple[int, ...]) -> None:
    """Host arrays that were computed on as copies, as under `ts.on`, get the changes made to those."""
    homes = {}
    for number, (x, array) in enumerate(zip(given, arrays, strict=True)):
        home = x if isinstance(x, np.ndarray) else kind_of(type(x)).wrap(x, "compile")
        if type(x) is not Array and (isinstance(home, np.ndarray) or home.device != array.device):
            homes[number] = home if isinstance(home, np.ndarray) else home.library_view()
    for number in homes.keys() & written:
        home, values = homes[number], np.asarray(arrays[number])
        if np.may_share_memory(home, values):
            continue
        if not home.flags.writeable:
            raise ValueError("compile: the function writes into an argument that is read-only")
        if any(other != number and np.shares_memory(home, homes[other]) for other in homes):
            raise ValueError(
                "compile: the function writes into a host array that overlaps another argument, and each is copied "
                "to the device separately; pass arrays that are on the device"
            )
        home[...] = values


def compiled(
    function: Callable[..., Any],
    guard_of: Callable[[type], Guard],
    around: Callable[..., Any] = operator.call,
    symbolic_sizes: Literal["never", "changed", "always"] = "never",
    carries_gradients: bool = True,
) -> Callable[..., Any]:
    """What `compile` and `fuse` share. A call of the result takes one of three ways:

    - Its arrays are of one library and on one device: a plan cache serves it directly.
    - They must first be gathered on one device: `on_host_too` does that, and uses a second plan cache, `on_arrays`.
    - Another function is being traced: `nested` adds this one's work to that graph.

    Args:
        function: The user's.
        guard_of: Says which types of argument may take the first way.
        around: Called with `on_host_too` and the arguments, so that it can convert them first.
        carries_gradients: Whether PyTorch's tensors get gradients.
    """

    def nested(*args: Any, **options: Any) -> Any:
        arguments = tree_map(lambda x: operands("compile", x).arrays[0], is_any_array, (args, options))
        if not isinstance(recording.get(), Tracer):
            raise RuntimeError("a compiled function cannot be called from an operation or a primitive")
        return _call(function, arguments)

    def with_device(_: Device, /, *args: Any, **options: Any) -> Any:
        return _call(function, (args, options))

    def on_host_too(*args: Any, **options: Any) -> Any:
        """For arrays of several libraries, for host arrays under `ts.on`, and for no arrays at all."""
        treedef = tree_flatten((args, options), is_any_array, given := list[Any]())
        arrays, restore = operands("compile", *given)
        args, options = tree_unflatten(treedef, iter(arrays))
        result, written = on_arrays(arrays[0].device if given else default_device(), *args, **options)
        if written:
            _write_back(given, arrays, written)
        return tree_map(restore, is_any_array, result) if given else result

    on_arrays = dispatcher(
        "compile", partial(_plan, with_device, True), _refuse, nested, guard_of_hashable, True, symbolic_sizes
    )
    return dispatcher(
        "compile",
        partial(_plan, function, False),
        partial(around, on_host_too),
        nested,
        guard_of,
        True,
        symbolic_sizes,
        "held" if carries_gradients else "none",
    )


class Compiled(functools.partial[Any]):
    """What `compile` and `fuse` return. It is a `partial` only because Python calls one quickly."""

    def __new__(
        cls, dispatch: Callable[..., Any], transform: Callable[..., Any], function: Any, *options: Any
    ) -> "Compiled":
        self = functools.update_wrapper(super().__new__(cls, dispatch), function, updated=())
        vars(self)["_made_by"] = transform, (function, *options)
        return cast(Compiled, self)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it is a decorated function. Otherwise a copy compiles a copy of the function."""
        name = vars(self).get("__qualname__", "")
        found: Any = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else vars(self)["_made_by"]

    def __repr__(self) -> str:
        transform, (function, *_) = vars(self)["_made_by"]
        return f"{getattr(transform, 'func', transform).__name__}({function!r})"


@overload
def compile(function: Function, dynamic: bool = False) -> Function: ...
@overload
def compile(*, dynamic: bool = False) -> Callable[[Function], Function]: ...
def compile(function: Function | None = None, dynamic: bool = False) -> Callable[..., Any]:
    """Trace a function once for each layout of its arrays, optimise it, and from then on only launch its kernels.

    Elementwise chains become one kernel; bias, batch norm, activations, residuals and pooling join the convolution or
    product before them; work on constants, such as packing weights, is done once; and unused work is dropped.
    `explain` shows the outcome.

    Args:
        function: Takes and returns arrays, alone or in tuples, lists and dicts. Inside it they are `Array`s. A
            new value of any other argument traces it again, except for a float that is only
            used in elementwise arithmetic. It must not read an array's values on the host, and its Python side
            effects happen only while it is traced. Without it, the result is a decorator.
        dynamic: Trace it on symbolic sizes, so that one trace serves a range of shapes and of integer arguments.

    Returns:
        A function that gives what `function` gives, in fresh arrays of the caller's kind, or raises.

    >>> @ts.compile
    ... def centred(points):
    ...     return points - points.mean(axis=0)
    >>> centred(np.float32([[0, 1], [2, 5]]))
    array([[-1., -2.],
           [ 1.,  2.]], dtype=float32)
    """
    if function is None:
        return partial(compile, dynamic=dynamic)
    dispatch = compiled(function, guard_of_hashable, symbolic_sizes="always" if dynamic else "never")
    return Compiled(dispatch, compile, function, dynamic)


def _refuse(*args: Any, **options: Any) -> Any:
    raise TypeError("compile: an argument that looks like an array is not one that tensight can use")
