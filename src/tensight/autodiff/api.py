"""`grad`, `value_and_grad` and `vjp`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight.array import Array, operands
from tensight.array.recording import recording
from tensight.array.trees import tree_flatten, tree_map, tree_unflatten
from tensight.autodiff.backward import Tape
from tensight.autodiff.running import runnable
from tensight.autodiff.snapshots import CheckFailed, Snapshot, snapshot
from tensight.graph.autograd import differentiable, kept_with
from tensight.graph.nodes import arrays_in
from tensight.graph.plans import is_array
from tensight.transforms.compile import call_watched, is_any_array

Tree: TypeAlias = object
"""An array or a float; or tuples, lists and dicts of them."""

_PULLBACKS_KEPT = 64


def _numbers(name: str, argnums: int | Sequence[int], count: int) -> list[int]:
    numbers = [argnums] if isinstance(argnums, int) else list(argnums)
    if not all(-count <= number < count for number in numbers) or len({n % count for n in numbers}) < len(
        numbers
    ):
        raise ValueError(
            f"{name}: argnums {argnums} must name different ones of the {count} positional arguments"
        )
    return [number % count for number in numbers]


def _as_array(name: str, x: Any, dtype: k.DType | None = None) -> Array:
    """Within a trace. A float stays a run-time number, and one of Python's takes `dtype`."""
    if not isinstance(x, float | np.floating):
        return operands(name, x).arrays[0]  # type: ignore[no-any-return]
    return ts.zeros((), x.dtype if isinstance(x, np.floating) else dtype) + x  # type: ignore[no-any-return]


def _traced(
    name: str,
    function: Callable[..., Any],
    numbers: list[int],
    has_aux: bool,
    args: tuple[Any, ...],
    options: Any,
) -> tuple[Any, Any, Callable[[Any], tuple[Any, ...]]]:
    """Within a trace: the function's result, its auxiliary data, and the map from that result's gradient to theirs."""
    treedef = tree_flatten(
        tuple(args[number] for number in numbers), lambda x: x is not None, leaves := list[Any]()
    )
    if wrong := [
        x for x in leaves if not (isinstance(x, float | np.floating) or (is_array(x) and k.is_float(x.dtype)))
    ]:
        kind = getattr(wrong[0], "dtype", wrong[0].__class__.__name__)
        raise TypeError(f"{name}: only floats can be differentiated, not {kind}")
    dtype = next((x.dtype for x in arrays_in((args, options)) if k.is_float(x.dtype)), None)
    tape = Tape([_as_array(name, x, dtype) for x in leaves])
    variables = dict(zip(numbers, tree_unflatten(treedef, iter(tape.variables)), strict=True))
    result = tape.run(
        call_watched, function, (tuple(variables.get(n, x) for n, x in enumerate(args)), options)
    )
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise TypeError(f"{name}: with has_aux, the function must return a pair")
    result, aux = result if has_aux else (result, None)
    result = tree_map(lambda x: _as_array(name, x, dtype), lambda x: x is not None, result)

    def pull_back(given: Any) -> tuple[Any, ...]:
        structure = tree_flatten(result, is_array, results := list[Array]())
        if tree_flatten(given, lambda x: x is not None, seeds := list[Any]()) != structure:
            raise TypeError(f"{name}: the gradients must be nested as the function's results are")
        seeds = [_as_array(name, seed, x.dtype) for x, seed in zip(results, seeds, strict=True)]
        if wrong := [
            (x.shape, seed.shape) for x, seed in zip(results, seeds, strict=True) if x.shape != seed.shape
        ]:
            raise ValueError(f"{name}: a result of shape {wrong[0][0]} got a gradient of shape {wrong[0][1]}")
        return tree_unflatten(treedef, iter(tape.gradients(zip(results, seeds, strict=True))))  # type: ignore[no-any-return]

    return result, aux, pull_back


def _differentiated(
    name: str, function: Callable[..., Any], argnums: int | Sequence[int], has_aux: bool
) -> Callable[..., Any]:
    if not callable(function):
        raise TypeError(f"{name}: takes a function, not {type(function).__name__}")

    def traced(*args: Any, **options: Any) -> Any:
        value, aux, pull_back = _traced(
            name, function, _numbers(name, argnums, len(args)), has_aux, args, options
        )
        if not is_array(value) or value.shape or not k.is_float(value.dtype):
            found = f"{value.dtype} of shape {value.shape}" if is_array(value) else type(value).__name__
            raise TypeError(f"{name}: the function must return one float, not {found}; sum it, or use vjp")
        gradients = pull_back(ts.ones((), value.dtype, device=value.device))
        gradient = gradients[0] if isinstance(argnums, int) else gradients
        if name == "grad":
            return (gradient, aux) if has_aux else gradient
        return (value, aux) if has_aux else value, gradient

    # With "changed", a size's bits would depend on whether its plan was one of the first.
    run = differentiable(runnable(traced, symbolic_sizes="always"), is_users=True)
    return functools.update_wrapper(run, function, updated=())


def grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """The gradient of a function that returns one float, as `jax.grad`. The result is traced and fused as by `compile`.

    Args:
        function: It gets `Array`s, and must not change an array that is not differentiated.
        argnums: The positional argument to differentiate, or several. Each is an array or a float, or tuples, lists
            and dicts of those.
        has_aux: The function returns a pair, of which the second item is only passed on.

    Returns:
        A function of the same arguments that gives the gradient, or a tuple of them; with `has_aux`, `(gradient, aux)`.

    >>> ts.grad(lambda x: (x**2).sum())(np.float32([1, 3]))
    array([2., 6.], dtype=float32)
    """
    return _differentiated("grad", function, argnums, has_aux)


def value_and_grad(
    function: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`grad`, with the function's value from the same pass.

    Args:
        function, argnums, has_aux: As for `grad`.

    Returns:
        A function that gives `(value, gradient)`; with `has_aux`, `((value, aux), gradient)`.

    >>> ts.value_and_grad(lambda x: (x**2).sum())(np.float32([1, 3]))
    (array(10., dtype=float32), array([2., 6.], dtype=float32))
    """
    return _differentiated("value_and_grad", function, argnums, has_aux)


def _with_arrays(tree: Any, like: Any) -> Any:
    """Copies of its arrays, which the caller may change before a backward pass, and 0-d arrays for its floats."""
    tree_flatten(like, lambda x: is_any_array(x) and "float" in str(x.dtype), floats := list[Any]())

    def converted(x: Any) -> Any:
        if not isinstance(x, float | np.floating):
            return ts.copy(x) if is_any_array(x) else x
        return ts.full_like(floats[0], x, shape=()) if floats else np.asarray(x)

    return tree_map(converted, lambda _: True, tree)


def _backward_of(frozen: Snapshot, count: int, has_aux: bool) -> Callable[..., Any]:
    """The snapshot's backward pass, for its first `count` arrays."""

    def traced(gradient: Any, *arrays: Array) -> Any:
        return _traced("vjp", frozen.run, list(range(count)), has_aux, arrays, {})[2](gradient)

    return differentiable(runnable(traced, is_checked=False))


@functools.lru_cache(_PULLBACKS_KEPT)
def _checked(function: Callable[..., Any], has_aux: bool) -> Callable[..., Any]:
    """The function, with the checks on what it takes and returns. The cache keeps its snapshots."""

    def traced(*primals: Any) -> Any:
        result, aux, _ = _traced("vjp", function, list(range(len(primals))), has_aux, primals, {})
        return (result, aux) if has_aux else result

    return traced


def vjp(function: Callable[..., Any], *primals: Tree, has_aux: bool = False) -> tuple[Any, ...]:
    """A function's result, and the map from a gradient of that to the gradients of its arguments, as `jax.vjp`.

    The map keeps copies of the arguments and of the arrays that the function holds, and computes the rest again.

    Args:
        function: As for `grad`, but it may return any arrays, alone or in tuples, lists and dicts.
        primals: Its arguments, all of which are differentiated.
        has_aux: The function returns a pair, of which the second item is only passed on.

    Returns:
        `(result, pull_back)`, and with `has_aux` that item too. `pull_back` returns a tuple, with a gradient for
        each argument.

    >>> result, pull_back = ts.vjp(lambda x: x**2, np.float32([1, 3]))
    >>> pull_back(np.float32([1, 10]))
    (array([ 2., 60.], dtype=float32),)
    """
    if recording.get() is not None:
        result, aux, pull_back = _traced("vjp", function, list(range(len(primals))), has_aux, primals, {})
        return (result, pull_back, aux) if has_aux else (result, pull_back)
    primals = _with_arrays(primals, primals)
    frozen, given = snapshot(traced := _checked(function, has_aux), primals, {})
    arrays, treedef = [*given, *map(ts.copy, frozen.held)], tree_flatten(primals, is_any_array, [])
    try:
        result, aux = frozen.run(*arrays) if has_aux else (frozen.run(*arrays), None)
    except CheckFailed:
        runnable(traced)(*primals)  # for the operation's own error
        raise
    backward = kept_with(frozen.run, "vjp", functools.partial(_backward_of, frozen, len(given), has_aux))

    def pull_back(gradient: Tree) -> Any:  # type: ignore[no-redef]
        return tree_unflatten(treedef, iter(backward(_with_arrays(gradient, result), *arrays)))

    return (result, pull_back, aux) if has_aux else (result, pull_back)
