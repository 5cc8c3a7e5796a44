"""NumPy's functions that change an array in place."""

import math
from typing import Any, Literal

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.views import broadcast, reshaped
from tensight.array import Array
from tensight.array.docstrings import as_in_numpy
from tensight.array.dtypes import result_type
from tensight.array.interop.kinds import kind_of
from tensight.array.recording import Trace, recording
from tensight.array.typing import AnyArray, ArrayLike
from tensight.array.writing import check_writable
from tensight.ops.elementwise.api import apply
from tensight.ops.indexing.assignment import (
    accumulate,
    as_value,
    assign,
    broadcast_value,
    check_kind,
    flat_updates,
    updates_for,
)
from tensight.ops.indexing.indices import as_index, check_mode, index_along, is_host_data, select
from tensight.ops.indexing.reading import take
from tensight.ops.indexing.scatter import ATOMIC_RULES, Updates, scatter
from tensight.ops.shape.creation import arange, full
from tensight.routines.sorting import argsort

_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
_UFUNCS = (*ATOMIC_RULES, "multiply", *_BITWISE)
_ON_BOOLS = {
    **dict.fromkeys(("add", "maximum", "logical_or", "bitwise_or"), "maximum"),
    **dict.fromkeys(("multiply", "minimum", "logical_and", "bitwise_and"), "minimum"),
    **dict.fromkeys(("logical_xor", "bitwise_xor"), "bitwise_xor"),
}


def _writable(operation: str, x: Any) -> Array:
    """The caller's own memory, wherever `ts.on` has host arrays computed."""
    array = kind_of(type(x)).wrap(x, operation)
    if type(array) is not Array:
        raise TypeError(f"{operation}: it writes into an array, not a {type(x).__name__}")
    if type(x) is not Array and isinstance(recording.get(), Trace) and isinstance(x, np.ndarray):
        raise ValueError(f"{operation}: a NumPy array that a compiled function holds is a constant")
    if isinstance(x, np.ndarray) and not (x.dtype.isnative and x.flags.aligned):
        raise ValueError(f"{operation}: it cannot write into an array that is unaligned or byte-swapped")
    check_writable(operation, array)
    return array


def _dtype_of(operation: str, x: Any) -> k.DType:
    if x.__class__ in (int, float):  # whose value may be known only at run time
        return np.dtype(x.__class__)
    dtype: k.DType = (np.asarray(x) if is_host_data(x) else kind_of(type(x)).wrap(x, operation)).dtype
    return dtype


def _mask(operation: str, array: Array, given: Any) -> Array:
    mask: Array = as_value(operation, array, np.asarray(given) if is_host_data(given) else given, k.bool_)
    return mask


def _blend(operation: str, array: Array, mask: Array, values: Any) -> None:
    if type(values) is Array:
        values = broadcast_value(
            operation, values if values.dtype == array.dtype else copy(values, array.dtype), array.shape
        )
    assign(array, (), apply("where", broadcast(operation, mask, array.shape), values, array))


def _combine_by_sorting(target: Array, updates: Updates, rule: str) -> None:
    """For a rule that has no atomic: sort the updates by row, and scan each run. A run's last has its total."""
    rows, values, axes, *_ = updates
    bins, count = math.prod(target.shape[:axes]), rows.size
    matrix = reshaped(target, (bins, target.size // bins))
    if not isinstance(values, Array):
        values = full((count, matrix.shape[1]), values, target.dtype, device=target.device)
    rows = apply("remainder", copy(rows, k.i32, (count,)), bins)
    order = argsort(rows)
    rows, totals = take(rows, order, mode="clip"), copy(values, target.dtype, (count, matrix.shape[1]))
    totals = take(totals, order, 0, mode="clip")
    for step in (1 << level for level in range(int(count - 1).bit_length())):
        is_same = apply("equal", rows[step:], rows[:-step])[:, None]
        totals[step:] = apply("where", is_same, apply(rule, totals[:-step], totals[step:]), totals[step:])
    totals = apply(rule, take(matrix, rows, 0, mode="clip"), totals)
    scatter(target, Updates(rows, totals, axes), None)


def ufunc_at(name: str, array: AnyArray, index: Any, values: ArrayLike | None = None) -> None:
    """`numpy.add.at` and the like: apply a ufunc in place, once for each time that the index names an element.

    The values are first converted to the array's dtype. A sum of floats is more accurate than NumPy's, and has the
    same bits at every call.
    """
    operation = f"{name}.at"
    target = _writable(operation, array)
    rule = _ON_BOOLS.get(name) if target.dtype == k.bool_ else name if name in _UFUNCS else None
    if rule is None or (rule in _BITWISE and k.is_float(target.dtype)):
        raise TypeError(f"tensight has no numpy.{operation} for {target.dtype}")
    if values is None:
        raise ValueError(f"{operation}: it needs values")
    if not name.startswith("logical"):
        check_kind(operation, _dtype_of(operation, values), target.dtype)
    selection = select(target, index if type(index) is tuple else (index,))
    if not selection.entries:  # a view names each element once
        selection = select(selection.view, (True,))
    value = as_value(operation, target, values)
    if rule in ATOMIC_RULES or not target.device.target.is_gpu:
        accumulate(operation, selection, value, rule)
        return
    view, updates = updates_for(operation, selection, value)
    if view.size and updates.rows.size:
        _combine_by_sorting(view, updates, rule)


def _cycled(operation: str, array: Array, given: Any, shape: tuple[int, ...]) -> Any:
    """Values to write, flattened and repeated to fill a shape. None if there are none."""
    values = as_value(operation, array, given)
    if type(values) is not Array or not values.size:
        return values if values.size else None
    size, flat = math.prod(shape), reshaped(values, (values.size,))
    if flat.size == 1:
        return flat[0]
    repeats = -(-size // flat.size)
    return reshaped(
        reshaped(flat.restrided((repeats, flat.size), (0, *flat.strides)), (repeats * flat.size,))[:size],
        shape,
    )


@as_in_numpy
def put(a: AnyArray, ind: ArrayLike, v: ArrayLike, mode: Literal["raise", "wrap", "clip"] = "raise") -> None:
    """Write values, which repeat if there are too few, at flat indices. `mode` is as for `take`.

    >>> x = np.zeros(4)
    >>> ts.put(x, [0, 2], [5, 7])
    >>> x
    array([5., 0., 7., 0.])
    """
    check_mode("put", mode)
    array = _writable("put", a)
    index = as_index(ind, array)
    if index.dtype.kind == "b":
        raise TypeError("put: indices must be integers; write by a mask with putmask")
    if (values := _cycled("put", array, v, index.shape)) is not None:
        scatter(array, flat_updates(array, index, values, mode), None)


@as_in_numpy
def putmask(a: AnyArray, mask: ArrayLike, values: ArrayLike) -> None:
    """Where a mask is set, write the value at the same flat position. The values repeat if there are too few.

    >>> x = np.arange(4)
    >>> ts.putmask(x, x > 1, [-1, -2])
    >>> x
    array([ 0,  1, -1, -2])
    """
    array = _writable("putmask", a)
    flags = _mask("putmask", array, mask)
    if flags.size != array.size:
        raise ValueError(
            f"putmask: a mask of shape {flags.shape} does not have the size of shape {array.shape}"
        )
    if (cycled := _cycled("putmask", array, values, array.shape)) is not None:
        _blend("putmask", array, reshaped(flags, array.shape), cycled)


@as_in_numpy
def copyto(
    dst: AnyArray,
    src: ArrayLike,
    casting: Literal["no", "equiv", "safe", "same_kind", "unsafe"] = "same_kind",
    where: ArrayLike = True,
) -> None:
    """Copy values into an array, or into the places where a mask is set. Both broadcast to it.

    >>> x = np.zeros(3)
    >>> ts.copyto(x, [1, 2, 3], where=[True, False, True])
    >>> x
    array([1., 0., 3.])
    """
    array = _writable("copyto", dst)
    is_weak = src.__class__ in (int, float)
    source = result_type([array.dtype, src.__class__], array.device) if is_weak else _dtype_of("copyto", src)
    # bfloat16 comes from a package whose rules do not count it among the floats.
    is_narrowed = casting == "same_kind" and k.is_float(array.dtype)
    if not (is_narrowed or np.can_cast(source, array.dtype, casting)):
        raise TypeError(f"copyto: {source} cannot be cast to {array.dtype} by the rule {casting!r}")
    if where is True:
        assign(array, (), src)
    else:
        _blend("copyto", array, _mask("copyto", array, where), as_value("copyto", array, src))


def _positions(size: int, array: Array) -> Any:
    """In a trace they are on the host, where their bounds can be checked."""
    return (
        np.arange(size)
        if isinstance(recording.get(), Trace)
        else arange(size, dtype=k.i32, device=array.device)
    )


@as_in_numpy
def put_along_axis(arr: AnyArray, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    """Write values at the indices that each slice along an axis has, as from `argsort`.

    >>> x = np.zeros((2, 3))
    >>> ts.put_along_axis(x, np.array([[2], [0]]), 1, axis=1)
    >>> x
    array([[0., 0., 1.],
           [1., 0., 0.]])
    """
    array = _writable("put_along_axis", arr)
    index = index_along("put_along_axis", indices, array, 1 if axis is None else array.ndim)
    if axis is None:
        flat = as_value("put_along_axis", array, values)
        flat = broadcast("put_along_axis", flat, index.shape) if type(flat) is Array else flat
        scatter(array, flat_updates(array, index, flat, "raise"), None)
        return
    axis = normalize_axis_index(axis, array.ndim, "put_along_axis")
    items = [
        index if n == axis else _positions(array.shape[n], array)[(..., *[None] * (array.ndim - n - 1))]
        for n in range(array.ndim)
    ]
    assign(array, tuple(items), values)


@as_in_numpy
def fill_diagonal(a: AnyArray, val: ArrayLike, wrap: bool = False) -> None:
    """Write values, which repeat if there are too few, along the main diagonal.

    >>> x = np.zeros((2, 2))
    >>> ts.fill_diagonal(x, 5)
    >>> x
    array([[5., 0.],
           [0., 5.]])
    """
    array = _writable("fill_diagonal", a)
    if array.ndim < 2 or (array.ndim > 2 and any(size != array.shape[0] for size in array.shape)):
        raise ValueError(
            f"fill_diagonal: it takes a matrix, or more axes of one size, not shape {array.shape}"
        )
    if wrap and array.shape[0] > array.shape[1]:
        put(array, np.arange(0, array.size, array.shape[1] + 1), val)
        return
    diagonal = array.restrided((min(array.shape),), (sum(array.strides),))
    if (values := _cycled("fill_diagonal", array, val, diagonal.shape)) is not None:
        assign(diagonal, (), values)
