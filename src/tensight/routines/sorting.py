"""Sorting, partitioning, and searching sorted arrays."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensight.algorithms.views import as_shape, reshaped
from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.recording import NotRecordable
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation
from tensight.ops.indexing import take
from tensight.ops.indexing.reading import gathered_along
from tensight.ops.sorting.lower import partition_along, sort_along
from tensight.ops.sorting.search import binary_search
from tensight.routines.base import arrays

_KINDS = (None, "quicksort", "mergesort", "heapsort", "stable")


def _along(name: str, array: Array, axis: int | None) -> tuple[Array, int]:
    """The array, flattened if `axis` is None, and its axis. As in NumPy, a 0-d array has indices but no sort."""
    if axis is None or (not array.ndim and name.startswith("arg")):
        array = reshaped(array, (array.size,))
    return array, normalize_axis_index(axis or 0, array.ndim, name)


def _sort(name: str, a: ArrayT | HostData, axis: int | None, kind: str | None, descending: bool) -> ArrayT:
    if kind not in _KINDS:
        raise ValueError(f"{name}: kind must be one of {', '.join(map(repr, _KINDS))}, not {kind!r}")
    (array,), restore = arrays(name, a)
    return restore(sort_along(*_along(name, array, axis), bool(descending), name == "argsort"))


@as_in_numpy
@operation
def sort(
    a: ArrayT | HostData,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> ArrayT:
    """A sorted copy. NaN counts as the greatest value, so it comes last, or first if `descending`.

    Every `kind` gives the same result. -0.0 equals 0.0.

    >>> ts.sort([3, 1, 2])
    array([1, 2, 3])
    """
    return _sort("sort", a, axis, kind, descending)


@as_in_numpy
@operation
def argsort(
    a: ArrayT | HostData,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    stable: bool | None = None,
    descending: bool = False,
) -> ArrayT:
    """The indices that sort an array, in the order of `sort`. Equal values always keep their order.

    >>> ts.argsort([3, 1, 3], descending=True)
    array([0, 2, 1])
    """
    return _sort("argsort", a, axis, kind, descending)


def lexical_order(keys: Sequence[Array], axis: int) -> Array:
    """The indices that sort by the last key, then by the one before it, and so on."""
    order = sort_along(keys[0], axis, False, True)
    for key in keys[1:]:
        order = gathered_along(order, sort_along(gathered_along(key, order, axis), axis, False, True), axis)
    return order


@as_in_numpy
@operation
def lexsort(keys: ArrayT | Sequence[ArrayT] | HostData, axis: int = -1) -> ArrayT:
    """The indices of a stable sort by several keys, of which the last counts most.

    >>> ts.lexsort(([2, 1, 0], [1, 0, 1]))
    array([1, 2, 0])
    """
    is_sequence = isinstance(keys, list | tuple)
    given: Any = keys if is_sequence else [keys]
    if not given or (not is_sequence and np.shape(given[0])[:1] in ((), (0,))):
        raise TypeError("lexsort: it needs a sequence of at least one key")
    columns, restore = arrays("lexsort", *given)
    columns = columns if is_sequence else list(columns[0])
    if any(key.shape != columns[0].shape for key in columns):
        raise ValueError(f"lexsort: the keys must have one shape, not {[key.shape for key in columns]}")
    if not columns[0].ndim:
        order = lexical_order([columns[0][None]], 0)[0]
    else:
        order = lexical_order(columns, normalize_axis_index(axis, columns[0].ndim, "lexsort"))
    result: ArrayT = restore(order)
    return result


def _partition(
    name: str, a: ArrayT | HostData, kth: int | Sequence[int], axis: int | None, kind: str
) -> ArrayT:
    if kind != "introselect":
        raise ValueError(f"{name}: kind must be 'introselect', not {kind!r}")
    (array,), restore = arrays(name, a)
    (array, axis), ranks = _along(name, array, axis), as_shape(kth)
    length = array.shape[axis]
    if array.size and not all(-length <= rank < length for rank in ranks):
        raise ValueError(f"{name}: kth={kth} is out of bounds for axis {axis} of shape {array.shape}")
    return restore(partition_along(array, axis, ranks, name == "argpartition"))


@as_in_numpy
@operation
def partition(
    a: ArrayT | HostData, kth: int | Sequence[int], axis: int | None = -1, kind: str = "introselect"
) -> ArrayT:
    """A copy in which element `kth` is where a sort would put it, with none greater before it and none less after.

    The order on each side depends on the device. A GPU sorts everything, so `top_k` is faster for a few elements.

    >>> int(ts.partition([7, 1, 5, 3], 2)[2])
    5
    """
    return _partition("partition", a, kth, axis, kind)


@as_in_numpy
@operation
def argpartition(
    a: ArrayT | HostData, kth: int | Sequence[int], axis: int | None = -1, kind: str = "introselect"
) -> ArrayT:
    """The indices that partition an array, as `partition` does.

    >>> int(ts.argpartition([7, 1, 5, 3], 0)[0])
    1
    """
    return _partition("argpartition", a, kth, axis, kind)


@as_in_numpy
@differentiable
def searchsorted(
    a: ArrayT | HostData,
    v: ArrayLike,
    side: Literal["left", "right"] = "left",
    sorter: ArrayLike | None = None,
) -> ArrayT:
    """Where each of `v` would be inserted to keep the 1-D array `a` sorted. Indices in `sorter` are clipped.

    >>> ts.searchsorted([1, 3, 3, 5], [3, 4], side="right")
    array([3, 3])
    """
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', not {side!r}")
    (table, needles, *order), restore = arrays("searchsorted", a, v, *([] if sorter is None else [sorter]))
    if table.ndim != 1:
        raise ValueError(f"searchsorted: the sorted array must be 1-D, not of shape {table.shape}")
    if order:
        if order[0].shape != table.shape or order[0].dtype.kind not in "iu":
            raise ValueError(
                f"searchsorted: sorter must be integers of shape {table.shape}, "
                f"not {order[0].dtype} of shape {order[0].shape}"
            )
        table = take(table, order[0], mode="clip")
    return restore(binary_search(table, needles, side == "right"))


@as_in_numpy
@differentiable
def digitize(x: ArrayT | HostData, bins: ArrayLike, right: bool = False) -> ArrayT:
    """The number of the bin that each value is in.

    The edges must rise or fall. Checking that waits for the device if they are on a GPU; `compile` does not check.

    >>> ts.digitize([0.5, 2.0, 9.0], [1, 2, 3])
    array([0, 2, 3])
    """
    (values, edges), restore = arrays("digitize", x, bins)
    if edges.ndim != 1:
        raise ValueError(f"digitize: bins must be 1-D, not of shape {edges.shape}")
    with suppress(NotRecordable):
        host = np.asarray(bins if isinstance(bins, list | tuple) else edges)
        if (host[1:] < host[:-1]).any() and (host[1:] > host[:-1]).any():
            raise ValueError("digitize: bins must be monotonically increasing or decreasing")
    return restore(binary_search(edges, values, not right, True))
