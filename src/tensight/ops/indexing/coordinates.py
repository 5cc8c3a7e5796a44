"""From flat indices to coordinates, and from values to the bins of a histogram."""

import math

from tensight import kernel as k
from tensight.algorithms.map.schedule import LookupTable, map_into
from tensight.algorithms.predicates import is_nan
from tensight.array import Array, empty
from tensight.array.core import Shape
from tensight.array.dtypes import fitted
from tensight.array.scalars import integer_operand
from tensight.graph import primitive

_OUTSIDE = 2**31 - 1


def _unravel(flat: k.Value, *sizes: k.Value) -> list[k.Value]:
    coordinates, flat = [], flat.to(sizes[0].dtype) if sizes else flat
    for size in reversed(sizes):
        # The CPU divides in float64, which gives the exact quotient.
        whole = flat // size if k.target().is_gpu else (flat.to(k.f64) / size).to(flat.dtype)
        coordinates.append(flat - whole * size)
        flat = whole
    return [flat, *reversed(coordinates)]


@primitive
def _unraveled(flat: Array, shape: Shape) -> Array:
    coordinates = empty((len(shape), flat.size), fitted(k.i64, flat.device), flat.device)
    sizes = [integer_operand(size, k.i32 if math.prod(shape) < 2**31 else k.i64) for size in shape[1:]]
    map_into([coordinates], _unravel, [flat, *sizes], layered=True)
    return coordinates


def unraveled(flat: Array, shape: Shape) -> Array:
    """The coordinates of a vector of flat indices, with a row for each axis. It may be a view of them."""
    return flat[None] if len(shape) == 1 and flat.dtype == k.i64 else _unraveled(flat, shape)


def _find_bin(value: k.Value, edges: k.Ref, bins: k.Value, outer: k.Value) -> list[k.Value]:
    """It first tries the bin that even spacing would give, and searches only if the edges themselves refuse that."""
    first, last = edges[0], edges[bins]
    value = value.to(first.dtype)
    is_inside = ~is_nan(value) & (value >= first) & (value <= last) & (outer != _OUTSIDE)
    place = (value.to(k.f32) - first.to(k.f32)) * (bins.to(k.f32) / (last.to(k.f32) - first.to(k.f32)))
    guess = k.clamp(k.where(is_inside & k.is_finite(place), place, 0.0).to(k.i32), 0, bins - 1)
    found = k.var(guess)
    with k.if_(is_inside & ((value < edges[guess]) | (value >= edges[guess + 1]))):
        found.set(0)
        left = k.var(bins)
        with k.while_(lambda: left > 1):
            half = left >> 1
            found.set(k.where(edges[found + half] <= value, found + half, found))
            left.set(left - half)
    return [k.where(is_inside, k.where(is_inside, outer, 0) * bins + found, _OUTSIDE)]


@primitive
def binned(values: Array, edges: Array, outer: Array | None) -> Array:
    """Each value's bin, of which only the last includes its upper edge. One in no bin gets an index out of bounds.

    Values are compared in the edges' dtype. `outer` has the bins along earlier axes, and the result is then flat.
    """
    labels = empty(values.shape, k.i32, values.device)
    bins = integer_operand(edges.size - 1, k.i32)
    map_into(
        [labels], _find_bin, [values, LookupTable(edges), bins, k.i32.type(0) if outer is None else outer]
    )
    return labels
