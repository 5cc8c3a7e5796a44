"""Arranging a batch as the kernels take it: a stack of shape (count, rows, columns), in chunks that fit a launch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import contiguous, copy
from tensight.algorithms.rounding import runs
from tensight.array import Array, limits
from tensight.array.launching import sharing_work

VECTOR_BYTES = 16
"""The widest load or store of one thread."""


class SVDOutputs(NamedTuple):
    """Where an SVD's results go. `u` and `vt` are None together, and their shapes say whether they are full."""

    u: Array | None
    values: Array
    vt: Array | None
    failed: Array

    def sliced(self, chunk: slice) -> "SVDOutputs":
        """Views for some of the matrices, with the leading axes flattened."""
        u, vt = (None if factor is None else stacked(factor)[chunk] for factor in (self.u, self.vt))
        return SVDOutputs(u, stacked(self.values, 1)[chunk], vt, stacked(self.failed, 0)[chunk])


def converted(array: Array, dtype: k.DType) -> Array:
    return array if array.dtype == dtype else copy(array, dtype)


def stacked(array: Array, inner: int = 2) -> Array:
    """The array made contiguous, with all but its last `inner` axes flattened into one."""
    split = array.ndim - inner
    return contiguous(array).restrided((math.prod(array.shape[:split]), *array.shape[split:]))


def stacked_view(array: Array) -> Array:
    """`stacked` for kernels that take any strides. It copies only if no view that a kernel can bind will do."""
    batch_axes = zip(array.shape[:-2], array.strides, strict=False)
    batch = merged(Axis(size, (stride,)) for size, stride in batch_axes)
    if len(batch) > 1 or not limits.can_bind(array):
        return stacked(array)
    count, (batch_stride,) = batch[0] if batch else Axis(1, (0,))
    return array.restrided((count, *array.shape[-2:]), (batch_stride, *array.strides[-2:]))


def transposed(array: Array) -> Array:
    """A view with each matrix transposed."""
    (*batch, height, width), (*batch_strides, row_stride, column_stride) = array.shape, array.strides
    return array.restrided((*batch, width, height), (*batch_strides, column_stride, row_stride))


def stacked_in_either_order(a: Array) -> Array:
    """`stacked`, except that column-major matrices stay column-major, which saves a copy."""
    is_column_major = not a.is_contiguous and transposed(a).is_contiguous
    return transposed(stacked(transposed(a))) if is_column_major else stacked(a)


def launch_chunks(stack: Array, matrix_bytes: int, matrix_work: int) -> Iterator[slice]:
    """Slices of a stack that one launch can bind, and can finish before the system takes the GPU for hung.

    `matrix_work` counts multiply-adds. It is shared among the launches that the caller makes for a slice.
    """
    step = limits.most_per_launch(stack.device, nbytes=matrix_bytes, work=matrix_work)
    if stack.shape[0] > step > VECTOR_BYTES:
        step -= step % VECTOR_BYTES  # keeps every chunk as aligned as the first
    for start, count in runs(stack.shape[0], step):
        with sharing_work(count * matrix_work):
            yield slice(start, start + count)


def is_aligned(*arrays: Array | None) -> bool:
    return all(array is None or array.alignment == VECTOR_BYTES for array in arrays)
