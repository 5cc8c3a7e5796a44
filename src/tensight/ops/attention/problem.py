"""An attention call in the form that the kernels take."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensight import symbolic
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import copy_into
from tensight.algorithms.rounding import round_up
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, limits
from tensight.kernel import DType

BATCH_AXES = 3
"""The number of batch axes that a kernel indexes. The host loops over any others."""


class AttentionProblem(NamedTuple):
    """The arrays of one call.

    They share their batch axes, heads among them. A stride of 0 repeats an array along an axis.
    """

    out: Any
    queries: Any
    keys: Any
    values: Any
    mask: Any
    flags: Any
    """(..., queries, 1): nonzero for a query that the fallback must recompute. None if no fallback is launched."""


def without_repeats(*arrays: Array) -> list[Array]:
    """The arrays, with each batch axis along which all of them repeat cut to size 1."""
    steps = zip(*(array.strides[:-2] for array in arrays), strict=True)
    index = tuple(slice(None if any(strides) else 1) for strides in steps)
    return [array[index] for array in arrays]


def repacked(array: Array, dtype: DType, columns: int) -> Array:
    """The array as `dtype`, in contiguous rows of a multiple of `columns`. It is copied only if need be.

    Padding is left uninitialised. Each row is aligned to `gcd(columns, 4)` elements.
    """
    (unique,), width, alignment = without_repeats(array), array.shape[-1], symbolic.gcd(columns, 4)
    is_aligned = (
        unique.strides[-1] == 1 and symbolic.gcd(alignment, unique.offset, *unique.strides[:-1]) == alignment
    )
    if unique.dtype == dtype and is_aligned and not width % columns:
        return array
    packed = empty((*unique.shape[:-1], round_up(width, columns)), dtype, array.device)
    copy_into(packed[..., :width], unique)
    return broadcast("attention", packed, (*array.shape[:-2], *packed.shape[-2:]))


def launch_views(arrays: Sequence[Array | None]) -> Iterator[list[Any]]:
    """Views of the arrays for each launch that it takes to cover them. Each has exactly `BATCH_AXES` batch axes."""
    present = [array for array in arrays if array is not None]
    axes = merged(
        Axis(size, tuple(x.strides[n] for x in present)) for n, size in enumerate(present[0].shape[:-2])
    )
    if len(axes) > BATCH_AXES:  # the host loops over the shortest
        axes.sort(key=lambda axis: axis.size)
    axes = [Axis(1, (0,) * len(present))] * (BATCH_AXES - len(axes)) + axes
    views = iter(
        x.restrided(
            (*(axis.size for axis in axes), *x.shape[-2:]),
            (*(axis.strides[n] for axis in axes), *x.strides[-2:]),
        )
        for n, x in enumerate(present)
    )
    whole = [None if array is None else next(views) for array in arrays]
    for index in itertools.product(*(range(axis.size) for axis in axes[:-BATCH_AXES])):
        yield from _bindable([None if view is None else view[index] for view in whole])


def _bindable(views: list[Any]) -> Iterator[list[Any]]:
    """Halve the batch until the device can bind each view."""
    shape = views[0].shape[:BATCH_AXES]
    if limits.can_bind(*views) or max(shape) == 1:
        yield views
        return
    axis = next(number for number, size in enumerate(shape) if size > 1)
    for half in (slice(shape[axis] // 2), slice(shape[axis] // 2, None)):
        yield from _bindable([None if x is None else x[(*[slice(None)] * axis, half)] for x in views])
