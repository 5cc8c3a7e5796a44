"""NumPy's other products, as `einsum` or as elementwise work."""

import math
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation
from tensight.ops.matmul.einsum import einsum
from tensight.ops.reduction.api import sum
from tensight.ops.shape.joining import stack
from tensight.ops.shape.views import reshape
from tensight.routines.base import arrays, routine
from tensight.routines.shapes import diagonal, moveaxis


def _contracted(name: str, a: Array, b: Array, a_axes: Any, b_axes: Any) -> Array:
    """The sum of products over pairs of axes. The other axes of `a` come first."""
    a_axes, b_axes = normalize_axis_tuple(a_axes, a.ndim, name), normalize_axis_tuple(b_axes, b.ndim, name)
    if [a.shape[n] for n in a_axes] != [b.shape[n] for n in b_axes]:
        raise ValueError(
            f"{name}: axes {a_axes} of shape {a.shape} do not match axes {b_axes} of shape {b.shape}"
        )
    first, shared = ascii_letters[: a.ndim], dict(zip(b_axes, a_axes, strict=True))
    second = "".join(ascii_letters[shared.get(n, a.ndim + n)] for n in range(b.ndim))
    kept = "".join(label for label in first + second if (first + second).count(label) == 1)
    return einsum(f"{first},{second}->{kept}", a, b)


@as_in_numpy
@operation
def tensordot(a: ArrayT | HostData, b: ArrayLike, axes: int | Sequence[Any] = 2) -> ArrayT:
    """The sum of products over the last axes of `a` and the first of `b`, or over two lists of axes.

    >>> ts.tensordot([[1, 2]], [3, 4], 1)
    array([11])
    """
    (x, y), restore = arrays("tensordot", a, b)
    pairs = axes if isinstance(axes, Sequence) else (range(-axes, 0), range(axes))
    return restore(_contracted("tensordot", x, y, *pairs))


def _dot(name: str, a: ArrayT | HostData, b: ArrayLike, axis: int) -> ArrayT:
    (x, y), restore = arrays(name, a, b)
    return restore(_contracted(name, x, y, -1, max(axis, -y.ndim)) if x.ndim and y.ndim else x * y)


@as_in_numpy
@operation
def dot(a: ArrayT | HostData, b: ArrayLike) -> ArrayT:
    """The sum of products over the last axis of `a`, and the last but one of `b` or its only one.

    >>> ts.dot([[1, 2]], [3, 4])
    array([11])
    """
    return _dot("dot", a, b, -2)


@as_in_numpy
@operation
def inner(a: ArrayT | HostData, b: ArrayLike) -> ArrayT:
    """The sum of products over the last axis of each.

    >>> ts.inner([[1, 2]], [[3, 4]])
    array([[11]])
    """
    return _dot("inner", a, b, -1)


@as_in_numpy
@operation
def vdot(a: ArrayT | HostData, b: ArrayLike) -> ArrayT:
    """`dot` of the flattened arrays.

    >>> int(ts.vdot([[1], [2]], [3, 4]))
    11
    """
    (x, y), restore = arrays("vdot", a, b)
    return restore(_contracted("vdot", reshape(x, x.size), reshape(y, y.size), 0, 0))


@as_in_numpy
@operation
def vecdot(a: ArrayT | HostData, b: ArrayLike, /, *, axis: int = -1) -> ArrayT:
    """The dot products of vectors along an axis. The other axes broadcast.

    >>> ts.vecdot([[1, 2], [3, 4]], [1, 1])
    array([3, 7])
    """
    found, restore = arrays("vecdot", a, b)
    x, y = (moveaxis(array, normalize_axis_index(axis, array.ndim, "vecdot"), -1) for array in found)
    if x.shape[-1] != y.shape[-1]:
        raise ValueError(f"vecdot: axis {axis} differs in shapes {found[0].shape} and {found[1].shape}")
    return restore(einsum("...i,...i->...", x, y))


@as_in_numpy
@operation
def outer(a: ArrayT | HostData, b: ArrayLike) -> ArrayT:
    """The matrix of the products of each element of `a` with each of `b`.

    >>> ts.outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    (x, y), restore = arrays("outer", a, b)
    return restore(reshape(x, (x.size, 1)) * reshape(y, y.size))


@as_in_numpy
@operation
def kron(a: ArrayT | HostData, b: ArrayLike) -> ArrayT:
    """The Kronecker product: blocks of `b`, each times an element of `a`.

    >>> ts.kron([1, 2], [1, 10])
    array([ 1, 10,  2, 20])
    """
    found, restore = arrays("kron", a, b)
    ndim = max(array.ndim for array in found)
    x, y = (array[(None,) * (ndim - array.ndim)] for array in found)
    blocks = x[(slice(None), None) * ndim] * y[(None, slice(None)) * ndim]
    return restore(reshape(blocks, tuple(map(math.prod, zip(x.shape, y.shape, strict=True)))))


@as_in_numpy
@routine
def cross(
    a: ArrayT | HostData,
    b: ArrayLike,
    axisa: int = -1,
    axisb: int = -1,
    axisc: int = -1,
    axis: int | None = None,
) -> ArrayT:
    """The cross products of vectors of three elements.

    >>> ts.cross([1, 0, 0], [0, 1, 0])
    array([0, 0, 1])
    """
    (x, y), restore = arrays("cross", a, b)
    axisa, axisb, axisc = (axisa, axisb, axisc) if axis is None else (axis, axis, axis)
    u, v = moveaxis(x, axisa, 0), moveaxis(y, axisb, 0)
    if u.shape[0] != 3 or v.shape[0] != 3:
        raise ValueError(f"cross: the vectors of shapes {x.shape} and {y.shape} must have three elements")
    return restore(
        stack([u[n - 2, ...] * v[n - 1, ...] - u[n - 1, ...] * v[n - 2, ...] for n in range(3)], axisc)
    )


@as_in_numpy
@operation
def trace(
    x: ArrayT | HostData, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: DTypeLike | None = None
) -> ArrayT:
    """The sum of a diagonal.

    >>> int(ts.trace([[1, 2], [3, 4]]))
    5
    """
    (array,), restore = arrays("trace", x)
    return restore(sum(diagonal(array, offset, axis1, axis2), -1, dtype))
