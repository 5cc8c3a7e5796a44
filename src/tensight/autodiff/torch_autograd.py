"""A call as one node of PyTorch's autograd graph.

Its forward pass is the ordinary call. Its backward pass is another function of ours, which traces the call and applies
the rules. That one enters PyTorch's graph in the same way, which gives derivatives of any order.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tensight as ts
from tensight import kernel as k
from tensight.array import Array
from tensight.array.interop import torch_arrays
from tensight.array.interop.torch_arrays import (
    READ_ONLY,
    is_stand_in,
    is_transformed,
    needs_gradient,
)
from tensight.array.trees import tree_flatten, tree_unflatten
from tensight.autodiff import torch_autocast, torch_library
from tensight.autodiff.backward import Tape
from tensight.autodiff.running import runnable
from tensight.autodiff.snapshots import snapshot
from tensight.graph.autograd import differentiable, kept_with
from tensight.graph.nodes import arrays_in
from tensight.transforms.compile import is_any_array

Function = Callable[..., Any]

_saving_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


def _variables(needs: tuple[bool, ...], arguments: Any) -> tuple[Tape, Any]:
    """Within a trace: a tape of the arrays that `needs` marks, and the arguments with its variables in place."""
    treedef = tree_flatten(arguments, is_any_array, given := list[Array]())
    tape = Tape([x for x, is_needed in zip(given, needs, strict=True) if is_needed])
    variables = iter(tape.variables)
    return tape, tree_unflatten(
        treedef, (next(variables) if need else x for x, need in zip(given, needs, strict=True))
    )


def _pull_back(function: Function, context: tuple[Any, ...], /, *args: Any, **options: Any) -> list[Array]:
    """Within a trace. The context marks the arrays that need a gradient, and has the results' gradients and values."""
    needs, gradients, values = context
    tape, (args, options) = _variables(needs, (args, options))
    results = arrays_in(tape.run(partial(function, *args, **options)))
    seeds, known = (
        [pair for pair in zip(results, each, strict=True) if pair[1] is not None]
        for each in (gradients, values)
    )
    return tape.gradients(seeds, known)


def _push_forward(
    function: Function, tangents: tuple[Any, ...], /, *args: Any, **options: Any
) -> list[Array | None]:
    """Within a trace. The backward pass is linear, and its own backward pass takes tangents forward."""
    tape, (args, options) = _variables(tuple(x is not None for x in tangents), (args, options))
    results = arrays_in(tape.run(partial(function, *args, **options)))
    floats = [x for x in results if k.is_float(x.dtype)]
    linear = Tape([ts.zeros_like(x) for x in floats])
    pulled = linear.run(tape.gradients, list(zip(floats, linear.variables, strict=True)))
    found = iter(linear.gradients(zip(pulled, (x for x in tangents if x is not None), strict=True)))
    return [next(found) if k.is_float(x.dtype) else None for x in results]


def _transformed(function: Function, transform: Function) -> Function:
    """The forward pass has made the checks already."""

    def make() -> Function:
        is_exact = hasattr(function, "has_exact_sizes")
        made = differentiable(
            runnable(partial(transform, function), "never" if is_exact else "changed", is_checked=False)
        )
        vars(made).update({"has_exact_sizes": True} if is_exact else {})
        return made

    found: Function = kept_with(function, transform.__name__, make)
    return found


class _Call:
    """A call without its arrays. It learns the structure of its result as it runs."""

    def __init__(self, function: Function, treedef: Any) -> None:
        self.function, self.treedef, self.structure = function, treedef, None

    def arguments(self, arrays: Any) -> tuple[Any, Any]:
        return tree_unflatten(self.treedef, iter(arrays))  # type: ignore[no-any-return]

    def run(self, arrays: Any) -> tuple[Any, ...]:
        (args, options), results = self.arguments(arrays), list[Any]()
        self.structure = tree_flatten(self.function(*args, **options), _is_array, results)
        return tuple(map(_as_tensor, results))


def _plain(x: Any) -> Any:
    if isinstance(x, Tensor):
        setattr(x := x.detach(), READ_ONLY, True)
    return x


def _own(result: Any, storages: list[Any]) -> Any:
    """Autograd forbids changing in place a view that a function of ours made, so none is returned."""
    storage = result.untyped_storage()
    is_shared = id(storage) in map(id, storages)
    storages.append(storage)
    return result.clone() if is_shared else result.detach() if result._is_view() else result


def _forward(call: _Call, *arrays: Any) -> tuple[Any, ...]:
    storages = [x.untyped_storage() for x in arrays if isinstance(x, Tensor)]
    return tuple(_own(x, storages) for x in call.run(map(_plain, arrays)))


def _setup(context: Any, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
    context.call, *arrays = inputs
    context.others = [None if isinstance(x, Tensor) else x for x in arrays]
    context.save_for_backward(*(tensors := [x if isinstance(x, Tensor) else None for x in arrays]))
    context.save_for_forward(*tensors)
    context.mark_non_differentiable(*[x for x in results if not x.is_floating_point()])
    context.set_materialize_grads(False)
    context.results = [None] * len(results)


class _Result(NamedTuple):
    """A result that is kept for the backward pass, which computes it again if the caller has changed it since."""

    tensor: Any
    version: int


def _saved(context: Any) -> tuple[Any, Any]:
    pairs = zip(context.saved_tensors, context.others, strict=True)
    return context.call.arguments(other if x is None else x for x, other in pairs)  # type: ignore[no-any-return]


def _backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
    needs, (args, options) = context.needs_input_grad[1:], _saved(context)
    kept, context.results = context.results, [None] * len(gradients)
    # For a higher derivative, the results must be seen to depend on the arguments.
    is_last = not torch.is_grad_enabled() and torch.autograd.forward_ad._current_level < 0
    values = tuple(x.tensor if is_last and x and x.tensor._version == x.version else None for x in kept)
    pull_back = _transformed(context.call.function, _pull_back)
    found = iter(pull_back((needs, gradients, values), *args, **options))
    return None, *(_as_tensor(next(found)) if need else None for need in needs)


def _as_tensor(x: Any) -> Any:
    return x if x is None or isinstance(x, Tensor) else torch_arrays.restore(ts.asarray(x))


def _jvp(context: Any, _: None, *tangents: Any) -> tuple[Any, ...]:
    args, options = _saved(context)
    return tuple(
        map(_as_tensor, _transformed(context.call.function, _push_forward)(tangents, *args, **options))
    )


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, *inputs: Any) -> tuple[Any, ...]:
        _setup(context, inputs, results := _forward(*inputs))
        # Checkpointing and offloading save memory through hooks, which what is kept here would escape.
        if not (any(map(is_stand_in, map(type, results))) or _saving_hooks(False)):
            context.results = [_Result(x.detach(), x._version) for x in results]
        return results

    backward, jvp = staticmethod(_backward), staticmethod(_jvp)


class _TransformedNode(torch.autograd.Function):  # type: ignore[misc]
    """The form that `torch.func` needs, which takes longer to apply."""

    forward, setup_context = staticmethod(_forward), staticmethod(_setup)
    backward, jvp = staticmethod(_backward), staticmethod(_jvp)

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], call: _Call, *arrays: Any) -> tuple[Any, ...]:
        """One call for each item of the batch."""
        if not info.batch_size:
            raise ValueError("vmap: tensight cannot map over an empty batch")
        items = [
            call.run(
                x if axis is None else x.select(axis, item) for x, axis in zip(arrays, axes[1:], strict=True)
            )
            for item in range(info.batch_size)
        ]
        return tuple(map(torch.stack, zip(*items, strict=True))), (0,) * len(items[0])


def _is_array(x: Any) -> bool:
    return isinstance(x, Tensor) or is_any_array(x)


def _apply(call: _Call, arrays: list[Any]) -> Any:
    node = _TransformedNode if torch._C._are_functorch_transforms_active() else _Node
    # Autograd notices a later change only in a tensor.
    results = node.apply(call, *[x if isinstance(x, Tensor) else x.copy() for x in arrays])
    return tree_unflatten(call.structure, iter(results))


def call(function: Function, args: tuple[Any, ...], options: dict[str, Any], is_users: bool) -> Any:
    """See `graph.autograd.through_torch`."""
    if torch_arrays.is_autocast_on():
        return torch_autocast.call(function, args, options)
    arrays: list[Any]
    treedef = tree_flatten((args, options), _is_array, arrays := [])
    tensors = [x for x in arrays if isinstance(x, Tensor)]
    is_traced = any(map(is_stand_in, map(type, tensors))) or torch_arrays.is_being_traced()
    if is_traced and not any(needs_gradient(x) or is_transformed(x) for x in tensors):
        return torch_library.in_graph(function, args, options)
    if not is_users:
        return _apply(_Call(function, treedef), arrays)
    frozen, given = snapshot(function, args, options)
    if is_traced and any(map(torch.is_tensor, frozen.held)):
        raise torch_library.graph_break()
    treedef = tree_flatten(((*given, *frozen.held), {}), _is_array, arrays := [])
    return _apply(_Call(frozen.run, treedef), arrays)
