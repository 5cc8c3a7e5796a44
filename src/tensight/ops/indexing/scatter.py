"""The scatter primitive, which serves indexed assignment, `ufunc.at` and sums by label."""

import math
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import as_bits, contiguous, copy, copy_into, fill, take_rows
from tensight.algorithms.map.schedule import map_into
from tensight.algorithms.views import broadcast, reshaped, reshaped_view
from tensight.array import Array, empty
from tensight.array.scalars import integer_operand
from tensight.graph import Primitive, fetched, primitive
from tensight.ops.indexing.indices import common_shape
from tensight.ops.indexing.kernels import any_last, cpu_serial, gpu_extremes, gpu_sums

ATOMIC_RULES = ("add", "subtract", "maximum", "minimum")
"""What a GPU can apply to a row that is named more than once. The CPU can apply any binary rule."""
# With more rows than this for each update, accumulators are kept only for the rows that are named.
_SPARSE = 4
_GAP = 64  # rows between two threads' sums, which must not share a cache line
_MIN_PART = 1 << 15  # elements to add, which are worth a thread


class Updates(NamedTuple):
    rows: Array
    """Flat indices into the target's first axes. Negative ones count from the end; any out of bounds is skipped."""
    values: Array | np.generic
    """A number, or an array with the shape of `rows` and then the target's other axes."""
    axes: int = 1
    """How many of the target's axes are indexed."""
    overlapping: bool = False
    """Whether the rows or the values may share memory with the target."""
    is_distinct: bool = False
    """Whether it is known that no row is named twice."""
    missed: Array | None = None
    """For `add_and_check`."""


def _ravel(flat: k.Value, *indexing: k.Value) -> list[k.Value]:
    for index, size in zip(indexing[::2], indexing[1::2], strict=True):
        flat = flat * size + k.where(index < 0, index + size, index).to(flat.dtype)
    return [flat]


@primitive
def raveled(indices: tuple[Array, ...], sizes: tuple[int, ...]) -> Array:
    """The row-major flat index, from an index for each axis. They must be in bounds."""
    dtype = k.i32 if math.prod(sizes) < 2**31 else k.i64
    flat = empty(common_shape(indices), dtype, indices[0].device)
    pairs = zip(indices, (integer_operand(size, dtype) for size in sizes), strict=True)
    map_into([flat], _ravel, [dtype.type(0), *(part for pair in pairs for part in pair)])
    return flat


def _in_dtype(values: Array, dtype: k.DType) -> Array:
    """A converted copy, in which broadcast axes are still broadcast."""
    own = values[tuple(slice(None if stride else 1) for stride in values.strides)]
    return broadcast("scatter", copy(own, dtype), values.shape)


def _assign(target: Array, rows: Array, values: Array, is_distinct: bool) -> None:
    target, values = as_bits(target), as_bits(values)
    if not target.device.target.is_gpu:
        cpu_serial.apply_in_order(target[None], rows, values, None)
    else:  # threads that all store the same value may race
        is_safe = is_distinct or not values.strides[0]
        any_last.store_rows(
            target, rows, values, None if is_safe else any_last.last_updates(rows, target.shape[0])
        )


def _parts(target: Array, rows: Array) -> int:
    """How many threads may add to a CPU's target. The sizes alone decide, so that every machine gives the same bits."""
    height, width = target.shape
    return next((n for n in (8, 2) if rows.size >= 4 * n * height and rows.size * width >= n * _MIN_PART), 1)


def _total(*sums: k.Value) -> list[k.Value]:
    return [k.tree_reduce(k.Value.__add__, sums)]


def _add_in_parts(target: Array, rows: Array, values: Array, rule: str, parts: int) -> None:
    """Floats are added in float64, since a float32 sum would stall in a row that gets millions of updates."""
    (height, width), dtype = target.shape, k.f64 if k.is_float(target.dtype) else target.dtype
    sums = empty((parts, height + _GAP, width), dtype, target.device)[:, :height]
    copy_into(sums[0], target)
    fill(sums[1:], -0.0)  # adding that changes nothing, not even the sign of a zero
    cpu_serial.apply_in_order(sums, rows, values, rule)
    map_into([target], _total, [sums[n] for n in range(parts)])


def _accumulate(target: Array, rows: Array, values: Array, rule: str, missed: Array | None = None) -> None:
    is_sum = rule in ("add", "subtract")
    if is_sum and target.dtype.kind in "iu":  # sums wrap alike, whatever the sign
        target, values = as_bits(target), as_bits(values)
    on_gpu = target.device.target.is_gpu
    parts = _parts(target, rows) if is_sum and not on_gpu else 1
    if not on_gpu and parts == 1 and not (is_sum and k.is_float(target.dtype) and target.dtype != k.f64):
        cpu_serial.apply_in_order(target[None], rows, values, rule)
    elif target.shape[0] > _SPARSE * rows.size:
        # Each named row is gathered to the position of its last update, so the cost does not depend on the others.
        last, gathered = any_last.last_updates(rows, target.shape[0]), take_rows(target, rows)
        _accumulate(gathered, any_last.positions_of_last(rows, last), values, rule)
        any_last.store_rows(as_bits(target), rows, as_bits(gathered), last)
    elif on_gpu and is_sum:
        gpu_sums.add(target, rows, values, rule, missed)
    elif on_gpu:
        gpu_extremes.keep_extreme(target, rows, values, rule)
    else:
        _add_in_parts(target, rows, values, rule, parts)


@partial(Primitive, writes=True)
def scatter(target: Array, updates: Updates, rule: str | None) -> None:
    """`target[row] = rule(target[row], value)` for each update. Without a rule, a row gets its last value."""
    rows, values, axes, overlapping, is_distinct, missed = updates
    bins, width = math.prod(target.shape[:axes]), math.prod(target.shape[axes:])
    if not (target.size and rows.size):
        return
    if rows.size >= 2**31:
        raise ValueError(f"an index can have up to 2**31 - 1 elements to write by, not shape {rows.shape}")
    if not isinstance(values, Array):
        fill(number := empty((), target.dtype, target.device), values)
        values = number.restrided((rows.size, width), (0, 0))
    elif overlapping or (values.dtype != target.dtype and not (rule and target.dtype == k.f64)):
        values = _in_dtype(values, target.dtype)  # the kernels widen to float64 by themselves
    rows = (copy(rows) if overlapping else contiguous(rows)).restrided((rows.size,))
    values, view = reshaped(values, (rows.size, width)), reshaped_view(target, (bins, width))
    matrix = copy(target, None, (bins, width)) if view is None else view
    if rule is None:
        _assign(matrix, rows, values, is_distinct)
    else:
        _accumulate(matrix, rows, values, rule, missed)
    if view is None:
        copy_into(target, matrix.restrided(target.shape))


def can_check_afterwards(target: Array, rows: Array, rule: str) -> bool:
    """Whether a copy of the target, to go back to, costs less than a pass over the indices and a wait."""
    return target.device.target.is_gpu and rule in ("add", "subtract") and 0 < target.size <= rows.size


@partial(Primitive, writes=True)
def add_and_check(target: Array, updates: Updates, rule: str) -> tuple[Array, Any]:
    """`scatter`. Returns the target as it was, and on the host whether any index was out of bounds."""
    fill(missed := empty((1,), k.i32, target.device), 0)
    before = copy(target)
    scatter(target, updates._replace(missed=missed), rule)
    return before, fetched(missed)


@primitive
def segment_sum(labels: Array, values: Array | None, segments: int, dtype: k.DType) -> Array:
    """The sum of the values, or rows of values, that have each label; or without values, each label's count.

    Labels are as `Updates.rows`, so nothing is checked and nothing waits.
    """
    shape = (segments, *(() if values is None else values.shape[labels.ndim :]))
    fill(sums := empty(shape, k.i32 if values is None else dtype, labels.device), 0)
    scatter(sums, Updates(labels, np.int32(1) if values is None else values), "add")
    return sums if sums.dtype == dtype else copy(sums, dtype)


def _product(a: k.Value, b: k.Value) -> list[k.Value]:
    return [a * b]


def weighted_segment_sum(labels: Array, weights: Array, values: Array, segments: int) -> Array:
    """`segment_sum` of values (batch, points, width), each of which has n labels and weights: (batch, points, n).

    All three are contiguous, and no label occurs in two members of the batch.
    """
    (batch, points, width), dtype, device = values.shape, weights.dtype, values.device
    if device.target.is_gpu:
        terms = empty((*labels.shape, width), dtype, device)
        map_into([terms], _product, [weights[..., None], values[:, :, None]])
        return segment_sum(labels, terms, segments, dtype)
    # The CPU multiplies as it adds, since storing the products would take longer than adding them.
    fill(sums := empty((segments, width), k.f64, device), 0)
    targets, rows = (
        broadcast("scatter", sums, (batch, *sums.shape)),
        values.restrided((batch * points, width)),
    )
    cpu_serial.apply_in_order(targets, labels, rows, "add", weights)
    return sums if dtype == k.f64 else copy(sums, dtype)
