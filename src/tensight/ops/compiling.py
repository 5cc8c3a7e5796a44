"""`compile`: a function of arrays, recorded once and replayed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from tensight.array import Array, operands, replayed
from tensight.array.foreign import default_device
from tensight.array.launching import recording

_HOLE = object()


class _Branch(NamedTuple):
    """A tuple, list or dict with its arrays taken out, in a form that can be hashed."""

    kind: Any
    keys: tuple[Any, ...]
    items: tuple[Any, ...]


def _take_apart(tree: Any, arrays: list[Any]) -> Any:
    if isinstance(tree, tuple | list | dict):
        items = tree.values() if isinstance(tree, dict) else tree
        keys = tuple(tree) if isinstance(tree, dict) else ()
        return _Branch(type(tree), keys, tuple([_take_apart(item, arrays) for item in items]))
    if isinstance(tree, np.generic | type) or not (hasattr(tree, "shape") and hasattr(tree, "dtype")):
        return tree
    arrays.append(tree)
    return _HOLE


def _put_together(outline: Any, arrays: Iterator[Any]) -> Any:
    if type(outline) is not _Branch:
        return next(arrays) if outline is _HOLE else outline
    items = [_put_together(item, arrays) for item in outline.items]
    if issubclass(outline.kind, dict):
        return outline.kind(zip(outline.keys, items, strict=True))
    return outline.kind(*items) if hasattr(outline.kind, "_fields") else outline.kind(items)


def compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Record a function's launches for each layout of its arrays, and afterwards only replay them.

    On CUDA they replay as a graph, on WebGPU without rebinding, and on the CPU in one native call. Arrays go in
    and come out alone or in tuples, lists and dicts; inside the function they are `Array`s. Other arguments must
    be hashable, and each new value records again. Every call returns fresh results. The function must not read
    an array's values on the host, and its Python side effects happen only while recording.

    >>> @compile
    ... def centred(points):
    ...     return points - points.mean(axis=0)
    >>> centred(np.float32([[0, 1], [2, 5]]))
    array([[-1., -2.],
           [ 1.,  2.]], dtype=float32)
    """

    @replayed
    def run(outline: _Branch, arrays: tuple[Array, ...], device: Any) -> tuple[Any, tuple[Array, ...]]:
        args, options = _put_together(outline, iter(arrays))
        results: list[Any] = []
        result = _take_apart(function(*args, **options), results)
        return functools.partial(_put_together, result), tuple(
            operands("compile", x).arrays[0] for x in results
        )

    @functools.wraps(function)
    def compiled(*args: Any, **options: Any) -> Any:
        if recording.get() is not None:
            return function(*args, **options)
        given: list[Any] = []
        outline = _take_apart((args, options), given)
        arrays, restore = operands("compile", *given)
        rebuild, results = run(outline, tuple(arrays), None if given else default_device())
        return rebuild(map(restore, results) if given else iter(results))

    return compiled
