"""Writing into an array: by views, masks and integer arrays."""

import math
from functools import partial
from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import copy, copy_into, fill
from tensight.algorithms.views import broadcast
from tensight.array import Array, from_host, operands
from tensight.array.core import Shape
from tensight.array.dtypes import fitted
from tensight.array.operators import operations
from tensight.array.recording import Trace, recording
from tensight.array.writing import check_writable, may_overlap
from tensight.backends import ArraySpec
from tensight.graph import Primitive, operation
from tensight.ops.elementwise.api import apply
from tensight.ops.elementwise.builder import ExpressionBuilder
from tensight.ops.elementwise.expression import conversion, elementwise, specs_for
from tensight.ops.elementwise.output import can_update
from tensight.ops.indexing.indices import (
    Selection,
    axes_used,
    check_bounds,
    checked,
    flat_indices,
    has_any,
    is_basic,
    is_host_data,
    select,
    view_of,
)
from tensight.ops.indexing.scatter import Updates, add_and_check, can_check_afterwards, raveled, scatter


def broadcast_value(operation: str, value: Array, shape: Shape) -> Array:
    """In assignment, NumPy also drops leading axes of size 1."""
    while value.ndim > len(shape) and value.shape[0] == 1:
        value = value[0]
    return broadcast(operation, value, shape)


@partial(Primitive, writes=True)
def store(target: Array, value: Array | np.generic, overlapping: bool) -> None:
    """Write `value` into `target`. If they may be `overlapping`, the value is copied first."""
    if not isinstance(value, Array):
        return fill(target, value)
    return copy_into(
        target, broadcast_value("assignment", copy(value) if overlapping else value, target.shape)
    )


def check_kind(operation: str, result: k.DType, stored: k.DType) -> None:
    """A result may be narrowed, but not to a lower kind: bool is 0, an integer 1 and a float 2."""
    kinds = [2 if k.is_float(dtype) else dtype != k.bool_ for dtype in (result, stored)]
    if kinds[0] > kinds[1]:
        raise TypeError(f"{operation}: the result, {result}, cannot be stored in place in {stored}")


def as_value(operation: str, array: Array, value: Any, dtype: k.DType | None = None) -> Any:
    """A NumPy scalar, or an `Array` on the device of `array`. Host data gets `dtype`, or else that of `array`."""
    if not is_host_data(value):
        return operands(operation, array, value).arrays[1]
    host = np.asarray(value, array.dtype if dtype is None else dtype)
    return host[()] if isinstance(value, int | float | np.generic) else from_host(host, array.device)


def _shares_memory(target: Array, *sources: Any) -> bool:
    return any(type(x) is Array and may_overlap(target, x) for x in sources)


def flat_updates(array: Array, index: Any, value: Any, mode: str) -> Updates:
    """The updates of `array.flat[index] = value`, for a value of the index's shape or of none."""
    rows = checked(index, array.restrided((array.size,), (0,)), 0, mode)
    if mode == "clip" and rows is index:
        rows = apply(
            "maximum", apply("minimum", rows, np.array(array.size - 1, fitted(k.i64, array.device))[()]), 0
        )
    value = broadcast("put", value, rows.shape) if type(value) is Array else value
    return Updates(rows, value, array.ndim, _shares_memory(array, rows, value))


def updates_for(
    operation: str, selection: Selection, value: Any, is_checked: bool = True
) -> tuple[Array, Updates]:
    """The arguments of `scatter`. If it `is_checked`, it raises for an index out of bounds, and so waits for a GPU."""
    view, entries, place = selection
    rows = entries.get(0)
    if (
        not is_checked
        and rows is not None
        and getattr(value, "shape", None) == (*rows.shape, *view.shape[1:])
    ):
        return view, Updates(rows, value, 1, _shares_memory(view, rows, value))  # the commonest, quickly
    indices, sizes, axes = list[Array](), list[int](), list[int]()
    for axis, entry in entries.items():
        own = range(axis, axis + axes_used(entry))
        sizes.append(math.prod(view.shape[n] for n in own))
        axes += own
        if entry.dtype.kind == "b":
            indices.append(checked(flat_indices(entry), view.restrided(sizes[-1:], (0,)), 0, "clip"))
        else:
            indices.append(checked(entry, view, axis, "raise") if is_checked else entry)
    rows = indices[0] if len(indices) == 1 else raveled(tuple(indices), tuple(sizes))
    target = view.permuted([*axes, *(n for n in range(view.ndim) if n not in axes)])
    kept, end = target.shape[len(axes) :], place + rows.ndim
    if type(value) is Array and (place or value.shape != (*rows.shape, *kept)):
        value = broadcast_value(operation, value, (*kept[:place], *rows.shape, *kept[place:]))
        value = value.permuted([*range(place, end), *range(place), *range(end, value.ndim)])
    is_distinct = all(entry.dtype.kind == "b" for entry in entries.values())
    return target, Updates(rows, value, len(axes), _shares_memory(target, rows, value), is_distinct)


def accumulate(operation: str, selection: Selection, value: Any, rule: str) -> None:
    """`ufunc.at`. An index that is out of bounds raises, and leaves the array as it was."""
    (axis, index), *others = selection.entries.items()
    is_plain = not others and type(index) is Array and index.dtype != k.bool_ and recording.get() is None
    if not (is_plain and can_check_afterwards(selection.view, index, rule)):
        return scatter(*updates_for(operation, selection, value), rule)
    target, updates = updates_for(operation, selection, value, is_checked=False)
    before, missed = add_and_check(target, updates, rule)
    if has_any(missed):
        store(target, before, False)
        check_bounds(index, selection.view, axis)
    return None


def _blended(selection: Selection, value: Any) -> Array | None:
    """For one mask whose places all get the same value, the whole view's new elements. That needs no count."""
    view, entries, place = selection
    (axis, mask), *others = entries.items()
    if others or mask.dtype.kind != "b":
        return None
    before, after = view.shape[:axis], view.shape[axis + mask.ndim :]
    if type(value) is Array:
        kept = (*before, *after)
        if value.ndim > len(kept) - place and value.shape[place - len(kept) - 1] != 1:
            return None
        value = value if value.dtype == view.dtype else copy(value, view.dtype)
        value = broadcast_value("assignment", value, (*kept[:place], 1, *kept[place:]))
        value = value[(*[slice(None)] * place, 0)][(*[slice(None)] * axis, *[None] * mask.ndim)]
    mask = mask if type(mask) is Array else from_host(mask, view.device)
    return apply("where", mask[(..., *[None] * len(after))], value, view)


def assign(array: Array, index: Any, value: Any) -> None:
    """`array[index] = value`, as in NumPy. Of duplicate indices, the last wins."""
    items = index if type(index) is tuple else (index,)
    check_writable("assignment", array)
    value = as_value("assignment", array, value)
    if all(map(is_basic, items)):
        target = view_of(array, items)
    elif (blended := _blended(selection := select(array, items), value)) is not None:
        target, value = selection.view, blended
    else:
        scatter(*updates_for("assignment", selection, value), None)
        return
    context = recording.get()
    if (
        isinstance(context, Trace)
        and type(value) is Array
        and value.shape == target.shape
        and context.can_replace(target)
    ):
        # As a new value rather than a change in place, `y += x` can be fused like `y = y + x`.
        spec = ArraySpec(target.shape, target.strides, target.dtype)
        context.replace(target, elementwise(conversion(value.dtype, target.dtype), (value,), (spec,))[0])
    else:
        store(target, value, _shares_memory(target, value))


@operation(takes_floats=True)
def _update_in_one_pass(array: Array, name: str, other: Any) -> None:
    builder = ExpressionBuilder(name, array.device)
    result = builder.apply(name, array, other)
    # These raise what the operation and then the assignment would, in that order.
    specs_for(name, [x for x in (array, other) if type(x) is Array], [result.dtype])
    check_kind(name, result.dtype, array.dtype)
    if type(other) is Array:
        broadcast("assignment", other, array.shape)
    builder.run_into(array, result)


def update(array: Array, name: str, other: Any) -> Array:
    """`array += other` and the like."""
    is_near = type(other) in (int, float) or (type(other) is Array and other.device is array.device)
    if is_near and name not in ("matmul", "power") and recording.get() is None and can_update(array, other):
        check_writable("assignment", array)
        _update_in_one_pass(array, name, other)
        return array
    result = operations[name](array, other)
    check_kind(name, result.dtype, array.dtype)
    assign(array, (), result)
    return array
