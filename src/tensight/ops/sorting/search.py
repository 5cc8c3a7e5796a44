"""Binary search. Every thread takes the same number of steps, so there is no branch to mispredict."""

from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms import ordering
from tensight.algorithms.copy import contiguous, fill
from tensight.algorithms.map.schedule import LookupTable, map_into
from tensight.array import Array, empty
from tensight.array.dtypes import fitted, result_type
from tensight.array.scalars import integer_operand
from tensight.graph import primitive


class _BinarySearch(NamedTuple):
    dtype: k.DType
    """What values are compared in."""
    is_right: bool
    may_descend: bool

    def _key(self, value: k.Value) -> k.Value:
        return ordering.to_key(value.to(self.dtype))

    def __call__(self, table: k.Ref, length: k.Value, needle: k.Value) -> list[k.Value]:
        wanted = self._key(needle)
        descends = self._key(table[0]) > self._key(table[length - 1]) if self.may_descend else None

        def comes_before(at: k.Value) -> k.Value:
            is_less = self._key(table[at]) <= wanted if self.is_right else self._key(table[at]) < wanted
            return is_less if descends is None else is_less ^ descends

        low, left = k.var(0, length.dtype), k.var(length)
        with k.while_(lambda: left > 1):
            half = left >> 1
            low.set(k.where(comes_before(low + half), low + half, low))
            left.set(left - half)
        return [low + comes_before(low).to(length.dtype)]


@primitive
def binary_search(table: Array, needles: Array, is_right: bool = False, may_descend: bool = False) -> Array:
    """Where each needle belongs in a sorted 1-D table. If it `may_descend`, its two ends tell which way it runs."""
    places, length = empty(needles.shape, fitted(k.i64, table.device), table.device), table.shape[0]
    if not length:
        fill(places, 0)
        return places
    dtype = k.register_type(result_type([table.dtype, needles.dtype], table.device))
    sources = (
        LookupTable(contiguous(table)),
        integer_operand(length, k.i32 if length < 2**31 else k.i64),
        needles,
    )
    map_into([places], _BinarySearch(dtype, is_right, may_descend), sources)
    return places
