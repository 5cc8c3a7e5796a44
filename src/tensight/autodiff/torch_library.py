"""A call as one operator in the graphs of `torch.compile` and `torch.export`.

All functions share the operator `tensight::call`. Its first argument names a function and its other arguments, so a
graph runs only in the process that made it. Its shape rule is a dry trace, so a new shape is compiled again.
"""

import uuid
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import DynamicOutputShapeException

from tensight.array import Array
from tensight.array.interop.torch_arrays import described
from tensight.array.recording import NeedsGradient, NotRecordable, recording_into
from tensight.array.trees import tree_flatten, tree_map, tree_unflatten
from tensight.graph import differentiable, operation
from tensight.graph.autograd import functions
from tensight.graph.plans import is_array
from tensight.graph.tracing import Tracer


class _Call:
    def __init__(self, function: Callable[..., Any], treedef: Any) -> None:
        self.function, self.treedef, self.structure = function, treedef, None

    def __call__(self, arrays: list[Any]) -> Any:
        args, options = tree_unflatten(self.treedef, iter(arrays))
        return self.function(*args, **options)


_calls: dict[str, _Call] = {}


def _named(name: str) -> _Call:
    if name not in _calls:
        raise RuntimeError(
            "a graph with tensight's operations runs only in the process that compiled or exported it"
        )
    return _calls[name]


def graph_break() -> Exception:
    """An error on which `torch.compile` ends its graph, and makes the call as usual."""
    error: Exception = DynamicOutputShapeException(torch.ops.tensight.call.default)
    return error


def _memory_format(tensors: list[Any], ndim: int) -> Any:
    """The operator and its shape rule must agree on strides, so both go by this."""
    is_last = (
        ndim == 4
        and not tensors[0].is_contiguous()
        and tensors[0].is_contiguous(memory_format=torch.channels_last)
    )
    return torch.channels_last if is_last else torch.contiguous_format


@torch.library.custom_op("tensight::call", mutates_args=())  # type: ignore[untyped-decorator]
def _operator(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad(), torch._C._DisableAutocast(), torch.autograd.forward_ad._set_fwd_grad_enabled(False):
        call = _named(name)
        call.structure = tree_flatten(call(tensors), torch.is_tensor, results := list[Any]())
    storages = [x.untyped_storage() for x in tensors]
    for number, x in enumerate(results):
        order = _memory_format(tensors, x.ndim)
        is_shared = any(x.untyped_storage() is each for each in storages)
        results[number] = (
            x.clone(memory_format=order)
            if is_shared or x.storage_offset()
            else x.contiguous(memory_format=order)
        )
        storages.append(results[number].untyped_storage())
    return results


@_operator.register_fake  # type: ignore[untyped-decorator]
def _shapes(name: str, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    call, place = _named(name), tensors[0].device
    tracer = Tracer(described(tensors[0]).device)
    tracer.checks = []

    def placeholder(x: Any) -> Array:
        (given := tracer.add_input(described(x))).read_only = True
        return given

    try:
        with recording_into(tracer):
            call.structure = tree_flatten(
                call(list(map(placeholder, tensors))), is_array, results := list[Array]()
            )
    except (NotRecordable, NeedsGradient) as error:
        raise graph_break() from error
    return [
        torch.empty(
            x.shape,
            dtype=getattr(torch, x.dtype.name),
            device=place,
            memory_format=_memory_format(tensors, x.ndim),
        )
        for x in results
    ]


def in_graph(function: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """A call on the tensors that PyTorch traces with."""
    numbers = tree_map(
        lambda x: float(x) if isinstance(x, torch.SymFloat) else int(x),
        lambda x: isinstance(x, torch.SymInt | torch.SymFloat),
        (args, options),
    )
    name = f"{function.__name__} {uuid.uuid4().hex}"  # unique, so that PyTorch's disk caches mistake it for no other
    call = _calls[name] = _Call(function, tree_flatten(numbers, torch.is_tensor, tensors := list[Any]()))
    results = _operator(name, tensors)
    return tree_unflatten(call.structure, iter(results))


def _by_number(number: int, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return functions[number](*args, **options)


_untraced = torch.compiler.disable(_by_number)
_in_graph = torch.compiler.allow_in_graph(lambda number, args, options: _by_number(number, args, options))


def _keep_dynamo_out() -> None:
    """Where it ends a graph, it would go on to compile our own Python, piece by piece."""
    if skip := getattr(torch._dynamo.eval_frame, "set_code_exec_strategy", None):
        kinds = torch._dynamo.types
        for function in (operation(_by_number), differentiable(_by_number)):  # all of a kind share their code
            skip(function.__code__, kinds.FrameExecStrategy(kinds.FrameAction.SKIP, kinds.FrameAction.SKIP))


_keep_dynamo_out()


def _holds_only(tree: Any, kinds: Any) -> bool:
    if isinstance(tree, tuple | list):
        return all(_holds_only(x, kinds) for x in tree)
    return isinstance(tree, kinds)


def in_dynamo(number: int, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """What `torch.compile` traces in place of a function. A call with what its graphs cannot hold runs outside them."""
    given, constants = [*args, *options.values()], (int, float, str, type(None), torch.dtype)
    fits = _holds_only(given, (torch.Tensor, *constants)) and not _holds_only(given, constants)
    return (_in_graph if fits else _untraced)(number, args, options)
