"""Arrays that are put together from copies of others."""

import math
from collections.abc import Callable, Sequence
from typing import Any, cast

from numpy.lib.array_utils import normalize_axis_index

from tensight.algorithms.views import as_shape, broadcast
from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import AnyArray, ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation
from tensight.ops.shape.joining import concatenate
from tensight.ops.shape.views import copy, reshape
from tensight.routines.base import arrays
from tensight.routines.shapes import Axes, along, atleast_1d, atleast_2d, atleast_3d, moveaxis

concat = concatenate


def _joined(
    name: str, given: Sequence[ArrayT | HostData], expand: Callable[[Array], Array], axis: int
) -> ArrayT:
    if not len(given):
        raise ValueError(f"{name}: needs at least one array")
    found, restore = arrays(name, *given)
    parts = list(map(expand, found))
    return restore(concatenate(parts, min(axis, parts[0].ndim - 1)))


@as_in_numpy
@operation
def vstack(given: Sequence[ArrayT | HostData]) -> ArrayT:
    """Join arrays along the first axis. A 1-D one is a row.

    >>> ts.vstack([[1, 2], [3, 4]]).tolist()
    [[1, 2], [3, 4]]
    """
    return _joined("vstack", given, atleast_2d, 0)


@as_in_numpy
@operation
def hstack(given: Sequence[ArrayT | HostData]) -> ArrayT:
    """Join arrays along the second axis, or along the only one.

    >>> ts.hstack([[1, 2], [3]])
    array([1, 2, 3])
    """
    return _joined("hstack", given, atleast_1d, 1)


@as_in_numpy
@operation
def dstack(given: Sequence[ArrayT | HostData]) -> ArrayT:
    """Join arrays along the third axis, as the channels of an image.

    >>> ts.dstack([np.zeros((4, 5))] * 3).shape
    (4, 5, 3)
    """
    return _joined("dstack", given, atleast_3d, 2)


@as_in_numpy
@operation
def column_stack(given: Sequence[ArrayT | HostData]) -> ArrayT:
    """Join arrays along the second axis. A 1-D one is a column.

    >>> ts.column_stack([[1, 2], [3, 4]]).tolist()
    [[1, 3], [2, 4]]
    """
    return _joined("column_stack", given, lambda x: x if x.ndim > 1 else atleast_2d(x).T, 1)


@as_in_numpy
@operation
def block(given: list[Any] | ArrayLike) -> AnyArray:
    """Join nested lists of arrays: the innermost along the last axis, the next along the one before, and so on.

    >>> ts.block([[np.eye(2), np.ones((2, 1))], [np.zeros(2), 1]]).tolist()
    [[1.0, 0.0, 1.0], [0.0, 1.0, 1.0], [0.0, 0.0, 1.0]]
    """
    depths, leaves = set[int](), list[Any]()

    def visit(item: Any, depth: int) -> None:
        if isinstance(item, tuple) or (isinstance(item, list) and not item):
            raise ValueError("block: takes nested lists, of which none is empty, and no tuples")
        if isinstance(item, list):
            for part in item:
                visit(part, depth + 1)
        else:
            depths.add(depth)
            leaves.append(item)

    visit(given, 0)
    if len(depths) > 1:
        raise ValueError(
            f"block: the arrays must be nested equally deep, not {min(depths)} and {max(depths)} deep"
        )
    found, restore = arrays("block", *leaves)
    ndim, parts = max(*depths, *(x.ndim for x in found)), iter(found)

    def joined(item: Any, depth: int) -> Array:
        if depth:
            return concatenate([joined(part, depth - 1) for part in item], -depth)
        return (leaf := next(parts))[(None,) * (ndim - leaf.ndim)]

    return cast(AnyArray, restore(joined(given, *depths) if isinstance(given, list) else copy(found[0])))


@as_in_numpy
@differentiable
def append(x: ArrayT | HostData, values: ArrayLike, axis: int | None = None) -> ArrayT:
    """`concatenate` of two arrays, which by default are flattened.

    >>> ts.append([1, 2], 3)
    array([1, 2, 3])
    """
    found, restore = arrays("append", x, values)
    return restore(concatenate(found, axis))


@as_in_numpy
@operation
def insert(x: ArrayT | HostData, index: int, values: ArrayLike, axis: int | None = None) -> ArrayT:
    """A copy with values put in before an index, which must be one integer.

    >>> ts.insert([[4, 5], [6, 7]], 2, 1, axis=1).tolist()
    [[4, 5, 1], [6, 7, 1]]
    """
    (array, added), restore = arrays("insert", x, values)
    array = reshape(array, -1) if axis is None else array
    size = array.shape[axis := normalize_axis_index(axis or 0, array.ndim, "insert")]
    if not isinstance(index, int):
        raise TypeError(f"insert: the index must be one integer, not {type(index).__name__}")
    if not -size <= index <= size:
        raise IndexError(f"insert: index {index} is out of bounds for axis {axis} of shape {array.shape}")
    added = moveaxis(added[(None,) * (array.ndim - added.ndim)], 0, axis).astype(array.dtype)
    added = broadcast("insert", added, (*array.shape[:axis], added.shape[axis], *array.shape[axis + 1 :]))
    return restore(
        concatenate([along(array, axis, slice(index)), added, along(array, axis, slice(index, None))], axis)
    )


@as_in_numpy
@operation
def roll(x: ArrayT | HostData, shift: Axes, axis: Axes | None = None) -> ArrayT:
    """A copy with the elements shifted along some axes. Those that pass the end come back at the start.

    >>> ts.roll([1, 2, 3], 1)
    array([3, 1, 2])
    """
    (array,), restore = arrays("roll", x)
    if axis is None:
        return restore(reshape(roll(reshape(array, array.size), shift, 0), array.shape))
    shifts, axes = as_shape(shift), as_shape(axis)
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise ValueError(f"roll: shift {shift} and axis {axis} differ in length")
    totals: dict[int, int] = {}
    for step, given in zip(shifts * len(axes), axes * len(shifts) if len(axes) == 1 else axes, strict=False):
        n = normalize_axis_index(given, array.ndim, "roll")
        totals[n] = totals.get(n, 0) + step
    for n, step in totals.items():
        cut = -step % (array.shape[n] or 1)
        array = concatenate([along(array, n, slice(cut, None)), along(array, n, slice(cut))], n)
    return restore(array if totals else copy(array))


@as_in_numpy
@operation
def tile(x: ArrayT | HostData, reps: Axes) -> ArrayT:
    """An array repeated so many times along each axis.

    >>> ts.tile([1, 2], 2)
    array([1, 2, 1, 2])
    """
    (array,), restore = arrays("tile", x)
    counts: tuple[Any, ...] = as_shape(reps)
    array, counts = array[(None,) * (len(counts) - array.ndim)], (1,) * (array.ndim - len(counts)) + counts
    pairs = list(zip(counts, array.shape, strict=True))
    repeated = broadcast(
        "tile", array[(None, slice(None)) * array.ndim], tuple(n for pair in pairs for n in pair)
    )
    return restore(reshape(copy(repeated), tuple(map(math.prod, pairs))))
