"""`concatenate` and `stack`."""

import operator
from collections.abc import Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from tensight.algorithms.copy import join
from tensight.algorithms.views import reshaped
from tensight.array import Array, operands
from tensight.array.dtypes import result_type
from tensight.array.operators import registered
from tensight.graph import operation, primitive


@primitive
def _joined(operation: str, arrays: tuple[Array, ...], axis: int | None) -> Array:
    if axis is None:
        arrays, axis = tuple(reshaped(array, (array.size,)) for array in arrays), 0
    shapes = [array.shape for array in arrays]
    stacking = operation == "stack"
    axis = normalize_axis_index(axis, arrays[0].ndim + stacking, operation)
    others = {shape if stacking else (len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
    if len(others) > 1:
        raise ValueError(
            f"{operation}: shapes {', '.join(map(str, dict.fromkeys(shapes)))} do not fit together"
        )
    parts = [array[(*[slice(None)] * axis, None)] for array in arrays] if stacking else arrays
    return join(parts, axis, result_type([array.dtype for array in arrays], arrays[0].device))


def _join(operation: str, given: Sequence[Any], axis: int | None) -> Any:
    if not len(given):
        raise ValueError(f"{operation}: needs at least one array")
    arrays, restore = operands(operation, *given)
    return restore(_joined(operation, tuple(arrays), axis))


@registered
@operation
def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    """Join arrays along an axis that they have, or with None their flattened elements."""
    return _join("concatenate", arrays, axis)


@registered
@operation
def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Join arrays of one shape along a new axis."""
    return _join("stack", arrays, operator.index(axis))
