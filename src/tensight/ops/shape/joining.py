"""`concatenate` and `stack`."""

from collections.abc import Sequence
from typing import Any, cast, overload

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import join
from tensight.algorithms.views import reshaped
from tensight.array import Array, operands
from tensight.array.dtypes import as_dtype, check_holds, result_type
from tensight.array.typing import AnyArray, ArrayLike, ArrayT, HostData
from tensight.graph import operation, primitive


@primitive
def joined(operation: str, arrays: tuple[Array, ...], axis: int | None, wanted: Any) -> Array:
    if axis is None:
        arrays, axis = tuple(reshaped(array, (array.size,)) for array in arrays), 0
    shapes = [array.shape for array in arrays]
    stacking = operation == "stack"
    axis = normalize_axis_index(axis, arrays[0].ndim + stacking, operation)
    first, *others = (
        shape if stacking else (len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes
    )
    if any(other != first for other in others):
        raise ValueError(
            f"{operation}: shapes {', '.join(map(str, dict.fromkeys(shapes)))} do not fit together"
        )
    parts = [array[(*[slice(None)] * axis, None)] for array in arrays] if stacking else arrays
    dtypes, device = [array.dtype for array in arrays], arrays[0].device
    if wanted is None:
        check_holds(operation, dtypes, [dtype := result_type(dtypes, device)] * len(dtypes), device)
    elif not k.is_float(dtype := as_dtype(wanted, device)) and not all(
        np.can_cast(x, dtype, "same_kind") for x in dtypes
    ):
        raise TypeError(
            f"{operation}: {', '.join(map(str, dict.fromkeys(dtypes)))} cannot all be cast to {dtype}"
        )
    return join(parts, axis, dtype)


def _join(operation: str, given: Sequence[ArrayLike], axis: int | None, dtype: Any) -> AnyArray:
    if not len(given):
        raise ValueError(f"{operation}: needs at least one array")
    arrays, restore = operands(operation, *given)
    return cast(AnyArray, restore(joined(operation, tuple(arrays), axis, dtype)))


# The second overloads are for a list that mixes libraries. mypy does reach them, though it says otherwise.
@overload
def concatenate(
    arrays: Sequence[ArrayT | HostData], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> ArrayT: ...
@overload
def concatenate(  # type: ignore[overload-cannot-match]
    arrays: Sequence[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> Any: ...
@operation
def concatenate(
    arrays: Sequence[ArrayLike], axis: int | None = 0, *, dtype: DTypeLike | None = None
) -> AnyArray:
    """Join arrays along an axis that they have.

    Args:
        arrays: One or more arrays whose shapes agree on the other axes.
        axis: The axis to join along, or None to join their flattened elements.
        dtype: That of the result; by default the one that theirs promote to.

    Returns:
        A row-major array.

    >>> ts.concatenate([np.array([1, 2]), np.array([3])])
    array([1, 2, 3])
    """
    return _join("concatenate", arrays, axis, dtype)


@overload
def stack(
    arrays: Sequence[ArrayT | HostData], axis: int = 0, *, dtype: DTypeLike | None = None
) -> ArrayT: ...
@overload
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, dtype: DTypeLike | None = None) -> Any: ...  # type: ignore[overload-cannot-match]
@operation
def stack(arrays: Sequence[ArrayLike], axis: int = 0, *, dtype: DTypeLike | None = None) -> AnyArray:
    """Join arrays along a new axis.

    Args:
        arrays: One or more arrays of one shape.
        axis: Where the new axis is in the result.
        dtype: That of the result; by default the one that theirs promote to.

    Returns:
        A row-major array.

    >>> ts.stack([np.array([1, 2]), np.array([3, 4])], axis=1)
    array([[1, 3],
           [2, 4]])
    """
    return _join("stack", arrays, symbolic.index(axis), dtype)
