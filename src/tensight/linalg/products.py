"""Chains and powers of matrices, and the forms that `numpy.linalg` gives to some top-level functions."""

import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

from numpy.linalg import LinAlgError
from numpy.typing import DTypeLike

from tensight.algorithms.copy import copy
from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation
from tensight.ops.linalg.api import inv
from tensight.ops.linalg.arguments import check_matrices
from tensight.ops.shape.creation import eye
from tensight.ops.shape.views import broadcast_to
from tensight.routines import base, products, shapes


@as_in_numpy
@differentiable
def matrix_power(a: ArrayT | HostData, n: int) -> ArrayT:
    """Each matrix to a whole power, by repeated squaring. A negative power inverts first, and raises as `inv` does.

    >>> ts.linalg.matrix_power([[1, 1], [1, 0]], 10).tolist()
    [[89, 55], [55, 34]]
    """
    if not hasattr(n, "__index__"):
        raise TypeError(f"matrix_power: the exponent must be an integer, not {n!r}")
    # The digits are text so that they choose the plan, where an integer would become a symbolic size.
    result: ArrayT = _power(inv(a) if n < 0 else a, f"{abs(operator.index(n)):b}")
    return result


@operation
def _power(given: Any, binary_digits: str) -> Any:
    (a,), restore = base.arrays("matrix_power", given)
    check_matrices("matrix_power", a, square=True)
    result = (
        broadcast_to(eye(a.shape[-1], dtype=a.dtype, device=a.device), a.shape) if binary_digits == "0" else a
    )
    for digit in binary_digits[1:]:
        result = result @ result @ a if digit == "1" else result @ result
    return restore(result if binary_digits[1:] else copy(result))


@as_in_numpy
@operation
def multi_dot(arrays: Sequence[ArrayT | HostData]) -> ArrayT:
    """The product of several matrices, in the order that takes least arithmetic. The first and last may be vectors.

    >>> ts.linalg.multi_dot([[1, 2], [[1, 0], [0, 2]], [3, 4]]).item()
    19
    """
    if len(arrays) < 2:
        raise ValueError(f"multi_dot: needs at least two arrays, not {len(arrays)}")
    chain, restore = base.arrays("multi_dot", *arrays)
    if len(chain) == 2:
        return restore(products.dot(*chain))
    first, *middle, last = chain
    if {first.ndim, last.ndim} - {1, 2} or any(x.ndim != 2 for x in middle):
        raise LinAlgError(f"multi_dot: needs matrices, but the shapes are {[x.shape for x in chain]}")
    sides = [first.shape[0] if first.ndim == 2 else 1, *(x.shape[0] for x in chain[1:]), (*last.shape, 1)[1]]

    @cache
    def cheapest(start: int, stop: int) -> tuple[int, int]:
        """The fewest multiplications for part of the chain, and where to split it."""
        splits = [
            (cheapest(start, at)[0] + cheapest(at, stop)[0] + sides[start] * sides[at] * sides[stop], at)
            for at in range(start + 1, stop)
        ]
        return min(splits, key=operator.itemgetter(0), default=(0, start))

    def product(start: int, stop: int) -> Array:
        at = cheapest(start, stop)[1]
        return chain[start] if at == start else product(start, at) @ product(at, stop)

    return restore(product(0, len(chain)))


@as_in_numpy
@differentiable
def diagonal(x: ArrayT | HostData, /, *, offset: int = 0) -> ArrayT:
    """A view of a diagonal of each matrix in the last two axes.

    >>> ts.linalg.diagonal([[[1, 2], [3, 4]]])
    array([[1, 4]])
    """
    return shapes.diagonal(x, offset, -2, -1)


@as_in_numpy
@differentiable
def trace(x: ArrayT | HostData, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> ArrayT:
    """The sum of a diagonal of each matrix in the last two axes.

    >>> ts.linalg.trace([[[1, 2], [3, 4]]])
    array([5])
    """
    return products.trace(x, offset, -2, -1, dtype)


@as_in_numpy
@operation
def outer(x1: ArrayT | HostData, x2: ArrayLike, /) -> ArrayT:
    """The outer product of two vectors. Unlike `ts.outer`, it flattens nothing.

    >>> ts.linalg.outer([1, 2], [3, 4]).tolist()
    [[3, 4], [6, 8]]
    """
    (a, b), restore = base.arrays("outer", x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer: needs two vectors, but the shapes are {a.shape} and {b.shape}")
    return restore(products.outer(a, b))


@as_in_numpy
@differentiable
def cross(x1: ArrayT | HostData, x2: ArrayLike, /, *, axis: int = -1) -> ArrayT:
    """The cross products of vectors of three elements along an axis.

    >>> ts.linalg.cross([1, 0, 0], [0, 1, 0])
    array([0, 0, 1])
    """
    return products.cross(x1, x2, axis=axis)
