"""`compile`: a function of arrays, recorded once and replayed."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from tensight.array import operands, replayed, shortcut
from tensight.array.interop.kinds import default_device
from tensight.array.launching import recording
from tensight.array.trees import tree_flatten, tree_map, tree_unflatten
from tensight.backends import Device


def _is_array(x: Any) -> bool:
    return hasattr(x, "shape") and hasattr(x, "dtype") and not isinstance(x, np.generic | type)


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

    def recorded(device: Device | None, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        return tree_map(lambda x: operands("compile", x).arrays[0], _is_array, function(*args, **options))

    run = replayed(recorded)

    @functools.wraps(function)
    def compiled(*args: Any, **options: Any) -> Any:
        if recording.get() is not None:
            return recorded(None, args, options)
        outline = tree_flatten((args, options), _is_array, given := list[Any]())
        arrays, restore = operands("compile", *given)
        result = run(None if given else default_device(), *tree_unflatten(outline, iter(arrays)))
        return tree_map(restore, _is_array, result) if given else result

    return shortcut(compiled)
