"""Stacks of matrices, as the kernels take them: (count, rows, columns), contiguous."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import contiguous
from tensight.array import Array, limits
from tensight.array.launching import sharing_work

_VECTOR_BYTES = 16


class Factors(NamedTuple):
    """Where an SVD's results go. `u` and `vt` are None together, and their shapes say whether they are full."""

    u: Array | None
    values: Array
    vt: Array | None
    failed: Array

    def piece(self, piece: slice) -> "Factors":
        """Views for some of the matrices, counted through all the leading axes."""
        u, vt = (None if factor is None else stacked(factor)[piece] for factor in (self.u, self.vt))
        return Factors(u, stacked(self.values, 1)[piece], vt, stacked(self.failed, 0)[piece])


def stacked(array: Array, inner: int = 2) -> Array:
    """An array with all but its last `inner` axes made one."""
    split = array.ndim - inner
    return contiguous(array).restrided((math.prod(array.shape[:split]), *array.shape[split:]))


def strided(array: Array) -> Array:
    """`stacked`, but a view in any layout where one can be."""
    batch = merged(
        Axis(size, (stride,)) for size, stride in zip(array.shape[:-2], array.strides, strict=False)
    )
    if len(batch) > 1 or not limits.can_bind(array):
        return stacked(array)
    count, (apart,) = batch[0] if batch else Axis(1, (0,))
    return array.restrided((count, *array.shape[-2:]), (apart, *array.strides[-2:]))


def swapped(array: Array) -> Array:
    """A view with each matrix transposed."""
    (*batch, height, width), (*steps, down, across) = array.shape, array.strides
    return array.restrided((*batch, width, height), (*steps, across, down))


def by_rows_or_columns(a: Array) -> Array:
    """`stacked`, except that matrices which are stored column by column stay so."""
    return swapped(stacked(swapped(a))) if not a.is_contiguous and swapped(a).is_contiguous else stacked(a)


def pieces(stack: Array, item_bytes: int, item_work: int) -> Iterator[slice]:
    """Parts of a stack that one launch can bind, and finish before the system takes the GPU for hung."""
    step = limits.most_per_launch(stack.device, nbytes=item_bytes, work=item_work)
    step -= step % _VECTOR_BYTES if step > _VECTOR_BYTES else 0
    for start in range(0, len(stack), step):
        with sharing_work(min(step, len(stack) - start) * item_work):
            yield slice(start, start + step)


def is_aligned(*arrays: Array | None) -> bool:
    return all(array is None or array.alignment == _VECTOR_BYTES for array in arrays)


def run_width(memory: k.Ref, count: int, aligned: bool) -> int:
    """The most elements that one access may take of a run."""
    return math.gcd(count, _VECTOR_BYTES // memory.dtype.itemsize) if aligned else 1


def load_run(
    memory: k.Ref, start: k.Operand, count: int, aligned: bool = True, mask: k.Value | None = None
) -> list[k.Value]:
    """`count` neighbours by the widest loads, given that `start` is as aligned as `count` is."""
    width = run_width(memory, count, aligned)
    return [
        part
        for at in range(0, count, width)
        for part in memory.load_wide(start + at, width, aligned=True, mask=mask)
    ]


def store_run(memory: k.Ref, start: k.Operand, values: Sequence[k.Value], aligned: bool = True) -> None:
    width = run_width(memory, len(values), aligned)
    for at in range(0, len(values), width):
        memory.store_wide(start + at, values[at : at + width], aligned=True)
