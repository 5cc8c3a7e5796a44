"""An attention call in the form that the kernels take."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import copy_into
from tensight.algorithms.rounding import round_up
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, limits
from tensight.kernel import DType

LEVELS = 3
"""Batch axes that one launch walks."""


class Problem(NamedTuple):
    """The arrays share their batch axes, heads among them, and a stride of 0 repeats one along an axis."""

    out: Any
    queries: Any
    keys: Any
    values: Any
    mask: Any
    doubts: Any
    """(..., tokens, 1): nonzero for a query that must be computed again. None if no later launch does that."""


def distinct(*arrays: Array) -> list[Array]:
    """Without the repeats that they share along their batch axes."""
    steps = zip(*(array.strides[:-2] for array in arrays), strict=True)
    index = tuple(slice(None if any(strides) else 1) for strides in steps)
    return [array[index] for array in arrays]


def repacked(array: Array, dtype: DType, columns: int) -> Array:
    """Of `dtype`, in contiguous rows that are padded, with anything, to a multiple of so many columns.

    Where that is several columns, each four of them are aligned.
    """
    (own,), width, run = distinct(array), array.shape[-1], math.gcd(columns, 4)
    is_aligned = own.strides[-1] == 1 and math.gcd(run, own.offset, *own.strides[:-1]) == run
    if own.dtype == dtype and is_aligned and not width % columns:
        return array
    packed = empty((*own.shape[:-1], round_up(width, columns)), dtype, array.device)
    copy_into(packed[..., :width], own)
    return broadcast("attention", packed, (*array.shape[:-2], *packed.shape[-2:]))


def launches(arrays: Sequence[Array | None]) -> Iterator[list[Any]]:
    """Views of the arrays with exactly `LEVELS` batch axes, as many as it takes to cover them."""
    present = [array for array in arrays if array is not None]
    axes = merged(
        Axis(size, tuple(x.strides[n] for x in present)) for n, size in enumerate(present[0].shape[:-2])
    )
    if len(axes) > LEVELS:  # the host loops over the shortest
        axes.sort(key=lambda axis: axis.size)
    axes = [Axis(1, (0,) * len(present))] * (LEVELS - len(axes)) + axes
    views = iter(
        x.restrided(
            (*(axis.size for axis in axes), *x.shape[-2:]),
            (*(axis.strides[n] for axis in axes), *x.strides[-2:]),
        )
        for n, x in enumerate(present)
    )
    whole = [None if array is None else next(views) for array in arrays]
    for index in itertools.product(*(range(axis.size) for axis in axes[:-LEVELS])):
        yield from _bindable([None if view is None else view[index] for view in whole])


def _bindable(views: list[Any]) -> Iterator[list[Any]]:
    shape = views[0].shape[:LEVELS]
    if max(shape) == 1 or limits.can_bind(*views):
        yield views
        return
    axis = next(number for number, size in enumerate(shape) if size > 1)
    for half in (slice(shape[axis] // 2), slice(shape[axis] // 2, None)):
        yield from _bindable([None if x is None else x[(*[slice(None)] * axis, half)] for x in views])
