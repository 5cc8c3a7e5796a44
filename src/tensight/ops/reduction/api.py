"""`sum`, `prod`, `mean`, `max`, `min`, `argmax`, `argmin`, `any` and `all`."""

import math
from collections.abc import Sequence
from typing import Any, cast

from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms import ordering
from tensight.algorithms.copy import fill
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.reduce import Reducer, reduce_axes
from tensight.algorithms.views import broadcast, reshaped
from tensight.array import Array, empty, operands
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import as_dtype, fitted
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.elementwise import api as elementwise
from tensight.ops.reduction.reducers import AnyOrAll, Extreme, FloatProduct, OverflowSafeMean, Product, Total
from tensight.ops.shape.views import reduced_axes

Axes = int | Sequence[int] | None
_EMPTY_RESULTS = {"sum": 0, "prod": 1, "mean": math.nan, "any": False, "all": True}


def sum_type(operation: str, array: Array, count: int, dtype: Any) -> k.DType:
    """The dtype of a sum of `count` elements: NumPy's choice, but int64 for the narrower unsigned types too."""
    if dtype is not None or k.is_float(array.dtype) or array.dtype == k.u64:
        return as_dtype(array.dtype if dtype is None else dtype, array.device)
    largest = 1 if array.dtype == k.bool_ else 1 << 8 * array.dtype.itemsize
    if not array.device.supports(k.i64) and count * largest >= 2**31:
        raise TypeError(
            f"{operation}: {array.device} has no int64, and {count} values of {array.dtype} can overflow int32; "
            'pass dtype="float32", or dtype="int32" if they do not'
        )
    return fitted(k.i64, array.device)


def reduction_types(kind: str, array: Array, count: int, dtype: Any) -> tuple[k.DType, tuple[k.DType, ...]]:
    """The dtype of a reduction's result, and those of its accumulators."""
    if kind in ("sum", "prod", "mean"):
        if kind == "mean" and dtype is None and not k.is_float(array.dtype):
            dtype = fitted(k.f64, array.device)
        result = sum_type(kind, array, 0 if kind == "prod" else count, dtype)
        return result, (accumulator_type(result),)
    if kind in ("any", "all"):
        return k.bool_, (k.i32,)
    key = ordering.key_type(array.dtype)
    if kind in ("max", "min"):
        return array.dtype, (key,)
    # The index has some slack, since a kernel may step past the end before it checks.
    return fitted(k.i64, array.device), (key, k.i32 if count < 2**31 - 2**20 else k.i64)


def _can_overflow(source: k.DType, total: k.DType) -> bool:
    """Whether floats have the whole range of the type that they are added in."""
    is_wide = k.is_float(source) and source != k.f16
    return is_wide and k.is_float(total) and k.register_type(source).itemsize >= total.itemsize


def reducer_for(kind: str, source: k.DType, state: tuple[k.DType, ...]) -> Reducer:
    if kind == "prod":
        return FloatProduct((*state, k.i32)) if k.is_float(state[0]) else Product(state)
    if kind not in ("sum", "mean"):
        return (AnyOrAll if kind in ("any", "all") else Extreme)(state, kind, source)
    if kind == "mean" and _can_overflow(source, state[0]):
        return OverflowSafeMean(state * 2)
    return Total(state, kind == "mean")


def reduced_shape(name: str, array: Array, axis: Axes, keepdims: bool) -> tuple[tuple[int, ...], list[int]]:
    """The axes that are reduced, and the result's shape."""
    axes = tuple(range(array.ndim)) if axis is None else reduced_axes(name, array, axis)
    return axes, [1 if n in axes else size for n, size in enumerate(array.shape) if keepdims or n not in axes]


@primitive
def reduced(kind: str, array: Array, axis: Axes, keepdims: bool = False, dtype: Any = None) -> Array:
    """The reduction that `kind` names, such as "sum" or "argmax"."""
    axes, shape = reduced_shape(kind, array, axis, keepdims)
    count = math.prod(array.shape[n] for n in axes)
    result_type, state = reduction_types(kind, array, count, dtype)
    if not array.size:
        if not count and kind not in _EMPTY_RESULTS:
            raise ValueError(f"{kind}: axis {axis} of shape {array.shape} is empty")
        fill(
            result := empty(shape, result_type, array.device), _EMPTY_RESULTS.get(kind, 0) if not count else 0
        )
        return result
    if len(state) == 2 and len(axes) > 1:  # an index counts through the flattened array
        array, axes = reshaped(array, (count,)), (0,)
    reducer = reducer_for(kind, array.dtype, state)
    return reduce_axes(reducer, [array], axes, (result_type,))[0].restrided(shape)


def _reduce(
    kind: str, x: ArrayT | HostData, axis: Axes, keepdims: bool, dtype: Any = None, initial: Any = None,
    where: Any = True,
) -> ArrayT:  # fmt: skip
    (array, *masks), restore = operands(kind, x, *[where] * (where is not True))
    axis, is_extreme = tuple(axis) if type(axis) is list else axis, kind in ("max", "min")
    if masks:
        if is_extreme and initial is None:
            raise ValueError(f"{kind}: with `where`, it needs `initial` too")
        mask = broadcast(kind, masks[0], array.shape)
        absent = initial if is_extreme else 0 if kind == "mean" else _EMPTY_RESULTS[kind]
        array = elementwise.where(mask, array, array.dtype.type(absent))
    if is_extreme and initial is not None and not array.size:
        result = reduced("sum", array, axis, keepdims, array.dtype) + array.dtype.type(initial)
    else:
        result = reduced(kind, array, axis, keepdims, dtype)
    if masks and kind == "mean":
        share = reduced(
            "mean", mask.astype(k.bool_, copy=False), axis, keepdims, k.register_type(result.dtype)
        )
        result = (result / share).astype(result.dtype)
    if initial is not None:
        rule = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}[kind]
        result = getattr(elementwise, rule)(result, result.dtype.type(initial))
    return cast(ArrayT, restore(result))


@operation
def sum(
    x: ArrayT | HostData,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    initial: float | None = None,
    where: ArrayLike = True,
) -> ArrayT:
    """The sum along some axes. It adds by a tree, and half precision in float32, so it is more accurate than NumPy's.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        dtype: That of the result. By default floats keep theirs, and integers and bools give int64. A device without
            int64 gives int32 if the sum cannot overflow it, and otherwise raises `TypeError`.
        keepdims: Whether the reduced axes stay, with size 1.
        initial: A number that takes part too.
        where: A mask of the elements that count, which broadcasts to `x`.

    Returns:
        The sums. That of no elements is 0.

    >>> ts.sum([[1, 2], [3, 4]], axis=1)
    array([3, 7])
    """
    return _reduce("sum", x, axis, keepdims, dtype, initial=initial, where=where)


@as_in_numpy
@operation
def prod(
    x: ArrayT | HostData, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False,
    initial: float | None = None, where: ArrayLike = True,
) -> ArrayT:  # fmt: skip
    """The product along some axes, in the dtype that `sum` gives.

    >>> ts.prod([[1, 2], [3, 4]], axis=1)
    array([ 2, 12])
    """
    return _reduce("prod", x, axis, keepdims, dtype, initial, where)


@operation
def mean(
    x: ArrayT | HostData,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    where: ArrayLike = True,
) -> ArrayT:
    """The mean along some axes. It is as accurate as `sum`, and finite for finite floats even where their sum is not.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        dtype: That of the result. By default floats keep theirs, and integers and bools give float64, or float32 on a
            device without it.
        keepdims: Whether the reduced axes stay, with size 1.
        where: A mask of the elements that count, which broadcasts to `x`.

    Returns:
        The means. That of no elements is NaN.

    >>> ts.mean([[1, 2], [3, 4]], axis=0)
    array([2., 3.])
    """
    return _reduce("mean", x, axis, keepdims, dtype, where=where)


@operation
def max(
    x: ArrayT | HostData,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: float | None = None,
    where: ArrayLike = True,
) -> ArrayT:
    """The greatest value along some axes.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all. None of them may be empty.
        keepdims: Whether the reduced axes stay, with size 1.
        initial: A number that takes part too.
        where: A mask of the elements that count, which broadcasts to `x`.

    Returns:
        An array of the dtype of `x`, which is NaN wherever one of the reduced elements is.

    >>> ts.max([[1, 5], [4, 2]], axis=1)
    array([5, 4])
    """
    return _reduce("max", x, axis, keepdims, initial=initial, where=where)


@operation
def min(
    x: ArrayT | HostData,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    initial: float | None = None,
    where: ArrayLike = True,
) -> ArrayT:
    """The least value along some axes.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all. None of them may be empty.
        keepdims: Whether the reduced axes stay, with size 1.
        initial: A number that takes part too.
        where: A mask of the elements that count, which broadcasts to `x`.

    Returns:
        An array of the dtype of `x`, which is NaN wherever one of the reduced elements is.

    >>> ts.min([[1, 5], [4, 2]], axis=1)
    array([1, 2])
    """
    return _reduce("min", x, axis, keepdims, initial=initial, where=where)


@operation
def argmax(x: ArrayT | HostData, axis: int | None = None, *, keepdims: bool = False) -> ArrayT:
    """The index of the greatest value along an axis. Ties go to the lowest index, and a NaN wins over any number.

    Args:
        x: An array.
        axis: The axis to search, which must not be empty, or None for the flattened array.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        int64 indices, or int32 on a device without int64.

    >>> ts.argmax([[1, 5, 5], [4, 2, 2]], axis=1)
    array([1, 0])
    """
    return _reduce("argmax", x, None if axis is None else symbolic.index(axis), keepdims)


@operation
def argmin(x: ArrayT | HostData, axis: int | None = None, *, keepdims: bool = False) -> ArrayT:
    """The index of the least value along an axis. Ties go to the lowest index, and a NaN wins over any number.

    Args:
        x: An array.
        axis: The axis to search, which must not be empty, or None for the flattened array.
        keepdims: Whether the reduced axes stay, with size 1.

    Returns:
        int64 indices, or int32 on a device without int64.

    >>> ts.argmin([[1, 5, 5], [4, 2, 2]], axis=1)
    array([0, 1])
    """
    return _reduce("argmin", x, None if axis is None else symbolic.index(axis), keepdims)


@operation
def any(
    x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = True
) -> ArrayT:
    """Whether some element along some axes is nonzero. NaN is.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        keepdims: Whether the reduced axes stay, with size 1.
        where: A mask of the elements that count, which broadcasts to `x`.

    Returns:
        Bools; False where there are no elements.

    >>> ts.any([[0, 3], [0, 0]], axis=1)
    array([ True, False])
    """
    return _reduce("any", x, axis, keepdims, where=where)


@operation
def all(
    x: ArrayT | HostData, axis: Axes = None, *, keepdims: bool = False, where: ArrayLike = True
) -> ArrayT:
    """Whether every element along some axes is nonzero. NaN is.

    Args:
        x: An array.
        axis: The axis or axes to reduce; by default all.
        keepdims: Whether the reduced axes stay, with size 1.
        where: A mask of the elements that count, which broadcasts to `x`.

    Returns:
        Bools; True where there are no elements.

    >>> ts.all([[1, 3], [0, 2]], axis=1)
    array([ True, False])
    """
    return _reduce("all", x, axis, keepdims, where=where)


amax, amin = max, min
