"""Copying, converting and filling arrays of any layout."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.map.schedule import IndexRamp, LookupTable, map_into
from tensight.algorithms.predicates import truth
from tensight.array import Array, empty, limits
from tensight.array.scalars import integer_operand, size_as_operand
from tensight.backends import Device
from tensight.graph import primitive

# The arrays that one launch concatenates. A WebGPU kernel may bind only eight, and one is the target.
_MAX_JOINED = {"cpu": 8, "cuda": 8, "webgpu": 7}


def _unchanged(*values: k.Value) -> list[k.Value]:
    return list(values)


def _as_bool(value: k.Value) -> list[k.Value]:
    return [truth(value)]


def as_bits(array: Array) -> Array:
    """The same memory as integers, so that all types of one size share a kernel and no NaN is altered."""
    dtype = np.dtype({1: np.uint8, 2: np.uint16, 4: np.int32, 8: np.int64}[array.dtype.itemsize])
    return Array(array.buffer, dtype, array.shape, array.strides, array.offset)


def copy_into(target: Array, source: Array) -> None:
    """Copy `source`, which broadcasts to `target`, converting the dtype."""
    if target.dtype == source.dtype:
        target, source = as_bits(target), as_bits(source)
    map_into([target], _as_bool if target.dtype == k.bool_ else _unchanged, [source])


def _bits_of(value: Any, dtype: k.DType, bits: k.DType) -> int:
    return int(np.array([value], dtype).view(bits)[0])


def fill(target: Array, value: Any) -> None:
    bits = as_bits(target)
    if size_as_operand(value, target.dtype):
        number = symbolic.computed(_bits_of, value, target.dtype, bits.dtype)
    else:
        number = _bits_of(symbolic.concrete(value), target.dtype, bits.dtype)
    map_into([bits], _unchanged, [integer_operand(number, bits.dtype)])


def flat_offsets(shape: Sequence[int], strides: Sequence[int], dtype: k.DType, device: Device) -> Array:
    """A table of each element's offset, for kernels that take several strided axes as one."""
    map_into([table := empty(shape, dtype, device)], _unchanged, [IndexRamp(tuple(strides))])
    return table


@primitive
def copy(source: Array, dtype: k.DType | None = None, shape: Sequence[int] | None = None) -> Array:
    """A contiguous copy, which may have another shape of the same size."""
    target = empty(
        source.shape if shape is None else shape, source.dtype if dtype is None else dtype, source.device
    )
    copy_into(target.restrided(source.shape), source)
    return target


def contiguous(array: Array) -> Array:
    return array if array.is_contiguous else copy(array)


def contiguous_as(array: Array, dtype: k.DType) -> Array:
    """The array itself if it is contiguous and has this dtype, and otherwise a copy that is and does."""
    return contiguous(array) if array.dtype == dtype else copy(array, dtype)


def join(arrays: Sequence[Array], axis: int = 0, dtype: k.DType | None = None) -> Array:
    """Concatenate arrays whose other axes agree, converting them to `dtype`, or else to the first one's."""
    first, start = arrays[0], 0
    shape = (*first.shape[:axis], sum(array.shape[axis] for array in arrays), *first.shape[axis + 1 :])
    joined = empty(shape, first.dtype if dtype is None else dtype, first.device)
    for (part_shape, part_dtype), alike in groupby(arrays, lambda array: (array.shape, array.dtype)):
        parts, step = list(alike), part_shape[axis] * joined.strides[axis]
        # One launch can copy several parts. That saves a GPU launches and, where the parts interleave in the result,
        # saves any device from scattered stores.
        interleave = step * len(parts) < joined.size or step == 1
        together = (joined.device.target.is_gpu or interleave) and limits.can_bind(joined)
        most = _MAX_JOINED[joined.device.kind] if together and part_dtype == joined.dtype else 1
        for batch in (parts[at : at + most] for at in range(0, len(parts), most)):
            layers = joined.restrided((len(batch), *part_shape), (step, *joined.strides), start)
            if len(batch) == 1:
                copy_into(layers[0, ...], batch[0])
            else:
                map_into([as_bits(layers)], _unchanged, list(map(as_bits, batch)), layered=True)
            start += len(batch) * step
    return joined


class IndexLookup(NamedTuple):
    """The map function of `gather`: it reads `table[at + sum(index * stride)]`.

    `indexing` has an index, a size and a stride for each indexed axis.
    """

    from_end: bool = True
    """Whether a negative index counts from the end. Any that is out of bounds is clipped."""

    def __call__(self, table: k.Ref, at: k.Value, *indexing: k.Value) -> list[k.Value]:
        for index, size, stride in zip(indexing[::3], indexing[1::3], indexing[2::3], strict=True):
            index = k.where(index < 0, index + size, index) if self.from_end else index
            at = at + k.clamp(index, 0, size - 1).to(at.dtype) * stride.to(at.dtype)
        return [table[at]]


def gather(
    target: Array,
    source: Array,
    strides: Sequence[int],
    indices: Sequence[tuple[Array, int]],
    lookup: IndexLookup,
) -> None:
    """Fill `target` with elements of `source` that arrays of indices choose.

    Args:
        target: What to fill.
        source: What to read.
        strides: For each axis of `target`, the stride through `source`; 0 for an axis that comes from the indices.
        indices: Pairs of an index array, which broadcasts to `target`, and the axis of `source` that it indexes.
        lookup: Says what a negative index means.
    """
    integer = k.i64 if source.span_bytes >= 2**31 else k.i32
    indexing = [
        part
        for index, axis in indices
        for part in (index, *(integer_operand(x[axis], integer) for x in (source.shape, source.strides)))
    ]
    map_into([as_bits(target)], lookup, [LookupTable(as_bits(source)), IndexRamp(tuple(strides)), *indexing])


def take_rows(source: Array, rows: Array) -> Array:
    """`source[rows]`, for rows that are known to exist."""
    target = empty((rows.shape[0], *source.shape[1:]), source.dtype, source.device)
    gather(
        target,
        source,
        (0, *source.strides[1:]),
        [(rows[(..., *[None] * (source.ndim - 1))], 0)],
        IndexLookup(),
    )
    return target


def zero_counters(count: int, like: Array) -> Array:
    """`count` int32 zeros on the device of `like`."""
    counters = empty((count,), k.i32, like.device)
    fill(counters, 0)
    return counters
