"""Constants of a graph, and the one cache of what is made from them, such as packed weights.

A constant has a `Recipe`, which is one object for equal values. Device memory is found by its recipe for as long as
any plan uses it, so the plans of all sizes, and of all functions, share one copy of the weights.
"""

import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensight.array.core import Array, Shape, compact_strides
from tensight.backends import Buffer, Device, address_of
from tensight.kernel import DType


class Recipe:
    """Stands for some values. It hashes by identity, so a key that is built from others stays cheap."""

    __slots__ = ("__weakref__",)


class Shared(Buffer):
    """A constant's memory on a device."""

    __slots__ = ("__weakref__",)


class HostConstant(Buffer):
    """In a graph, the buffer of values that come from the host. They are uploaded only if they are needed."""

    __slots__ = ("recipe", "values")
    recipe: Recipe
    values: Callable[[], NDArray[Any]]


_recipes: weakref.WeakValueDictionary[Hashable, Recipe] = weakref.WeakValueDictionary()
_immutable: dict[int, Recipe] = {}  # by the id of an array that is still alive
shared_memory: weakref.WeakValueDictionary[tuple[Recipe, Device], Shared] = weakref.WeakValueDictionary()


def recipe_for(key: Hashable) -> Recipe:
    return _recipes.setdefault(key, Recipe())


def immutable(host: NDArray[Any]) -> NDArray[Any]:
    """A copy that nothing can change. A trace neither copies nor hashes one, which matters for large weights."""
    return np.frombuffer(host.tobytes(), host.dtype).reshape(host.shape)


def _immutable_root(host: NDArray[Any]) -> NDArray[Any] | None:
    while isinstance(host.base, np.ndarray):
        host = host.base
    base: object = host.base
    return host if type(base) is bytes else None


def lazy_constant(
    key: Hashable, values: Callable[[], NDArray[Any]], shape: Shape, dtype: DType, device: Device
) -> Array:
    """A contiguous constant. `values` is called only if no plan has what is made from it already."""
    buffer = HostConstant(device, int(np.prod(shape)) * dtype.itemsize)
    buffer.recipe, buffer.values = recipe_for((key, dtype)), lambda: np.asarray(values(), dtype, order="C")
    return Array(buffer, dtype, shape, compact_strides(shape), 0, True)


def host_constant(host: NDArray[Any], device: Device, dtype: DType | None = None) -> Array:
    """The values that `host` has now."""
    key: Hashable
    if (root := _immutable_root(host)) is None:
        host = np.array(host, order="C")
        key = hashlib.sha256(host.reshape(-1).view(np.uint8).data).digest(), host.dtype
    else:
        if id(root) not in _immutable:
            _immutable[id(root)] = Recipe()
            weakref.finalize(root, _immutable.pop, id(root), None)
        key = _immutable[id(root)], address_of(host), host.shape, host.strides, host.dtype
    return lazy_constant(key, lambda: host, host.shape, host.dtype if dtype is None else dtype, device)
