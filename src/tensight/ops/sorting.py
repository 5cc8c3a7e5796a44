"""`top_k`: long lines are sifted, crews select from spans of what is left, and a merge sort joins those."""

import operator
from typing import Any, NamedTuple

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.axis_slices import Crew
from tensight.algorithms.bitonic_select import INDEX_BITS, Order, select
from tensight.algorithms.copy import contiguous
from tensight.algorithms.rounding import power_of_two, round_up
from tensight.algorithms.threshold_select import longest_span, sift
from tensight.algorithms.views import axis_last
from tensight.array import Array, empty, launch, operands
from tensight.array.dtypes import fitted
from tensight.graph import operation, primitive

_DEEPEST = {"cpu": 256, "cuda": 16, "webgpu": 8}  # the entries of a list that one item holds
_MOST_HOLDERS = 256  # of a list, on CUDA
_FEW = {1: 64, 2: 64, 4: 24, 8: 8}  # by an element's bytes: so many results are found sooner without sifting
_SHORT_LINE = 512  # and so are any of a line this short


class TopK(NamedTuple):
    values: Any
    indices: Any


class _Runs(NamedTuple):
    """Rows of `length` values and indices, in sorted runs of `run`. The last run of a row may be shorter."""

    values: Any
    indices: Any
    length: Any
    run: Any


@k.kernel(block=(32, 4))
def _merge(out: _Runs, given: _Runs, *, order: Order) -> None:
    """Each element finds its rank in the neighbouring run by bisection, and so its place in the merged one."""
    x, row = k.position()
    start, number = row * given.length, x // given.run
    value, other = given.values[start + x], k.minimum((number ^ 1) * given.run, given.length)
    key, low, high = order.key(value), k.var(other), k.var(k.minimum(other + given.run, given.length))
    with k.while_(lambda: low < high):
        middle = low + (high - low >> 1)
        rival = order.key(given.values[start + middle])
        ahead = (rival > key) | (rival == key) & (middle < x)
        low.set(k.where(ahead, middle + 1, low))
        high.set(k.where(ahead, high, middle))
    rank = x - number * given.run + low - other
    with k.if_(rank < out.run):
        to = row * out.length + (number >> 1) * out.run + rank
        out.values[to], out.indices[to] = value, given.indices[start + x]


class _Plan(NamedTuple):
    crew: Crew
    length: int
    """Of a sorted list."""
    depth: int
    span: int


def _plan(source: Array, axis: int, wanted: int) -> _Plan:
    device, whole = source.device, source.shape[axis]
    target, count, is_along = device.target, source.size // whole, axis_slices.fastest(source) == axis
    deepest, largest = _DEEPEST[device.kind], 1 if device.kind == "webgpu" else target.lanes
    holders = _MOST_HOLDERS if device.kind == "cuda" else largest
    # Even for one result a few entries, so that several loads are in flight.
    length = min(power_of_two(max(wanted, min(whole // 64, 4))), deepest * holders)
    if target.is_gpu:
        # Enough members to keep the device busy and to read runs of memory, if each has several blocks to take.
        busy = axis_slices.threads_to_fill(device, count)
        size = min(max(busy, 8 * is_along), power_of_two(whole // max(4 * length, 8)))
        size = max(min(max(size, length // 8), largest), length // deepest)
    else:
        shared = (
            whole > axis_slices.SHORT if is_along else axis_slices.beside(source, axis) <= 4 and whole >= 32
        )
        size = target.lanes if shared or length > deepest else 1
    depth = length if size == 1 else max(length // size, min(length, 8, power_of_two(whole // size // 2)))
    if length < wanted:  # the list only sorts, and drops nothing
        depth, span = length // size, length
    else:
        share = source.size * size // (device.parallelism * target.lanes)
        span = min(round_up(max(share, 8 * depth * size, 16 * size), depth * size), 1 << INDEX_BITS)
    spacing = 1 if is_along or not target.is_gpu else max(k.WARP // size, 1)
    return _Plan(Crew(size, 1, spacing), length, depth, span)


@primitive
def _top_k(array: Array, wanted: int, axis: int, largest: bool) -> tuple[Array, Array]:
    axis, device = normalize_axis_index(axis, array.ndim, "top_k"), array.device
    whole, order = array.shape[axis], Order(array.dtype, largest)
    if not 0 <= wanted <= whole < 2**31:
        raise ValueError(
            f"top_k: k={wanted} is out of range for axis {axis} of shape {array.shape}"
            if whole < 2**31
            else f"top_k: axis {axis} of shape {array.shape} has 2**31 elements or more"
        )
    shape, index_type = (*array.shape[:axis], wanted, *array.shape[axis + 1 :]), fitted(k.i64, device)
    if 0 in shape:
        return empty(shape, array.dtype, device), empty(shape, index_type, device)
    (moved, back), origins = axis_last("top_k", array, axis), list[Array]()
    while _is_worth_sifting(moved, wanted):
        along = moved if abs(moved.strides[-1]) <= 2 else contiguous(moved)
        moved, *origins = sift(along, origins, wanted, order)
    if not origins:
        return _sorted(array, [], wanted, axis, order)
    values, indices = _sorted(moved, origins, wanted, array.ndim - 1, order)
    return contiguous(values.permuted(back)), contiguous(indices.permuted(back))


def _is_worth_sifting(rows: Array, wanted: int) -> bool:
    is_long = rows.shape[-1] > max(power_of_two(wanted), _SHORT_LINE)
    return is_long and _FEW[rows.dtype.itemsize] < wanted <= longest_span(rows) // 4


def _sorted(array: Array, origins: list[Array], wanted: int, axis: int, order: Order) -> tuple[Array, Array]:
    whole, device, index_type = array.shape[axis], array.device, fitted(k.i64, array.device)
    crew, length, depth, span = _plan(array, axis, wanted)
    moved, back = axis_last("top_k", array, axis)

    def runs(total: int, every: int, run: int) -> _Runs:
        """For the first `run` of each `every`."""
        size = total // every * run + min(total % every, run)
        types = (array.dtype, index_type if size == run else k.i32)
        return _Runs(*(empty((*moved.shape[:-1], size), t, device) for t in types), size, run)  # type: ignore[call-arg]

    given = runs(whole, span, min(wanted, span))
    if whole <= span:
        shape = (*array.shape[:axis], wanted, *array.shape[axis + 1 :])
        found = [empty(shape, dtype, device) for dtype in (array.dtype, index_type)]
    else:
        found = [x.permuted(back) for x in given[:2]]
    axis_slices.walk(
        select, crew, [array, *found, *origins], axis, given.run, span=span,
        order=order, length=length, depth=depth, once=min(whole, span) <= depth * crew.size,
    )  # fmt: skip
    while given.length > given.run:
        out = runs(given.length, 2 * given.run, min(2 * given.run, wanted))
        launch(_merge, (given.length, array.size // whole), out, given, order=order)
        given, found = out, [x.permuted(back) for x in out[:2]]
    return contiguous(found[0]), contiguous(found[1])


@operation
def top_k(x: Any, k: int, axis: int = -1, *, largest: bool = True) -> TopK:
    """The `k` largest or smallest values along an axis, in order, and their indices.

    Ties go to the lowest index, and NaN counts as larger than any number.

    >>> top_k([3, 9, 9, 5], 3)
    TopK(values=array([9, 9, 5]), indices=array([1, 2, 3]))
    """
    (array,), restore = operands("top_k", x)
    return TopK(*map(restore, _top_k(array, operator.index(k), operator.index(axis), bool(largest))))
