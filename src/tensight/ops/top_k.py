"""`top_k`: a merge sort that drops all but the first k of each run."""

import operator
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch, operands, replayed
from tensight.array.dtypes import fitted
from tensight.ops import ordering
from tensight.ops.copy import Lookup, copy, gather
from tensight.ops.elementwise.schedule import Ramp, map_into
from tensight.ops.shapes import axis_last


class TopK(NamedTuple):
    values: Any
    indices: Any


class _Keyed(NamedTuple):
    largest: bool

    def __call__(self, value: k.Value, index: k.Value) -> list[k.Value]:
        key = ordering.to_key(value)
        return [key if self.largest else ~key, index]


class _Runs(NamedTuple):
    """Rows of `length` keys and indices, in sorted runs of `run`. The last run of a row may be shorter."""

    keys: Any
    indices: Any
    length: Any
    run: Any


@k.kernel(block=(32, 4))
def _merge(out: _Runs, given: _Runs) -> None:
    """Each element finds its rank in the neighbouring run by bisection, and so its place in the merged one."""
    x, row = k.position()
    start, number = row * given.length, x // given.run
    key, other = given.keys[start + x], k.minimum((number ^ 1) * given.run, given.length)
    low, high = k.var(other), k.var(k.minimum(other + given.run, given.length))
    with k.while_(lambda: low < high):
        middle = low + (high - low >> 1)
        rival = given.keys[start + middle]
        ahead = (rival > key) | (rival == key) & (middle < x)
        low.set(k.where(ahead, middle + 1, low))
        high.set(k.where(ahead, high, middle))
    rank = x - number * given.run + low - other
    with k.if_(rank < out.run):
        to = row * out.length + (number >> 1) * out.run + rank
        out.keys[to], out.indices[to] = key, given.indices[start + x]


@replayed
def _top_k(array: Array, wanted: int, axis: int, largest: bool) -> tuple[Array, Array]:
    lines, back = axis_last("top_k", array, axis)
    (*outer, length), device = lines.shape, array.device
    if not 0 <= wanted <= length < 2**31:
        raise ValueError(f"top_k: k={wanted} is out of range for axis {axis} of shape {array.shape}")

    def runs(length: int, run: int) -> _Runs:
        arrays = (empty((*outer, length), dtype, device) for dtype in (ordering.key_type(array.dtype), k.i32))
        return _Runs(*arrays, length, run)  # type: ignore[call-arg]

    given = runs(length, 1)
    map_into(given[:2], _Keyed(largest), [lines, Ramp((*[0] * len(outer), 1))])
    while wanted and given.length > given.run:
        run, (pairs, rest) = min(2 * given.run, wanted), divmod(given.length, 2 * given.run)
        out = runs(pairs * run + min(rest, run), run)
        launch(_merge, (given.length, lines.size // length), out, given)
        given = out
    indices = copy(given.indices[..., :wanted].permuted(back), fitted(k.i64, device))
    values, axis = empty(indices.shape, array.dtype, device), axis % array.ndim
    ramp = [0 if number == axis else stride for number, stride in enumerate(array.strides)]
    gather(values, array, ramp, [(indices, axis)], Lookup())
    return values, indices


def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest or smallest values along an axis, in order, and their indices.

    Ties go to the lowest index, and NaN counts as larger than any number.

    >>> top_k([3, 9, 9, 5], 3)
    TopK(values=array([9, 9, 5]), indices=array([1, 2, 3]))
    """
    (array,), restore = operands("top_k", x)
    return TopK(*map(restore, _top_k(array, operator.index(k), operator.index(axis), bool(largest))))
