"""Attention in which a subgroup takes one query, and its lanes share the channels.

It serves a GPU when there are so few keys that a tile would be nearly all padding. It is also every device's fallback
for the queries that a faster kernel flagged: it keeps what is masked out of the sums, and nothing overflows in it.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial, reduce

import numpy as np

from tensight import kernel as k
from tensight.array import launch
from tensight.kernel.math.elementary import format_of, power_of_two
from tensight.ops.attention.kernels.softmax import Queries, Shape, Sizes, Softmax, is_nothing, launch_all
from tensight.ops.attention.problem import Problem

_GROUP = 8  # keys whose loads are in flight together
_GROUPS_IN_A_ROW = 32  # longer sums go in blocks, to keep their accuracy
_NORMAL_EXPONENT = 40  # that of a normalised query or key: the product of two, times the scale, is finite


def _either(flags: Iterable[k.Value]) -> k.Value:
    return reduce(k.Value.__or__, flags)


def _ldexp(x: k.Value, exponent: k.Value) -> k.Value:
    """x * 2**exponent, for any x and any int32 exponent."""
    _, _, bias = format_of(x)
    for _ in range(3):
        step = k.clamp(exponent, 1 - bias, bias)
        x, exponent = k.pinned(x * power_of_two(step, x)), exponent - step
    return x


def _normalised(row: Sequence[k.Value]) -> tuple[list[k.Value], k.Value]:
    """A query or a key divided by a power of two, and that power's exponent."""
    integer, mantissa, bias = format_of(row[0])
    fields = [(x.bits(integer) >> mantissa).to(k.i32) & 2 * bias + 1 for x in row]
    exponent = k.subgroup.greatest(reduce(k.maximum, fields)) - (bias + _NORMAL_EXPONENT)
    return [_ldexp(x, -exponent) for x in row], exponent


class _Query:
    """Each lane holds every `lanes`th channel of the query, and of its `results`."""

    def __init__(self, queries: Queries, row: k.Value) -> None:
        self._queries, self._row, self._lane = queries, row, k.position()[0]
        self._own = self._read("queries", row, queries.shape.head)
        self._results = self._zeros()

    def _zeros(self) -> list[k.Var]:
        channels = range(0, self._queries.shape.value_head, k.target().lanes)
        return [k.var(0, self._queries.dtype) for _ in channels]

    def _read(self, name: str, row: k.Value, size: int) -> list[k.Value]:
        channels = (first + self._lane for first in range(0, size, k.target().lanes))
        array = getattr(self._queries.arrays, name)
        return [array.load(self._queries.at(name, row, at), at < size) for at in channels]

    def _average(
        self, group: int, score: Callable[[list[list[k.Value]], k.Value], list[k.Value]], factor: k.Operand
    ) -> k.Value:
        """Leaves the weighted mean of the values, times `factor`, in the results. Returns the greatest score.

        `score` takes a group of keys and the number of the first.
        """
        queries, span = self._queries, group * _GROUPS_IN_A_ROW
        softmax, sums = Softmax(queries.dtype), self._zeros()
        for block in k.loop(0, queries.reach, span):
            parts, added, faded = self._zeros(), k.var(0, queries.dtype), k.var(1, queries.dtype)
            for start in k.loop(block, k.minimum(block + span, queries.reach), group):
                rows = [k.minimum(start + member, queries.sizes.keys - 1) for member in range(group)]
                keys = [self._read("keys", row, queries.shape.head) for row in rows]
                values = [self._read("values", row, queries.shape.value_head) for row in rows]
                softmax.note(scores := score(keys, start))
                fade = softmax.settle()
                for variable in (*parts, added, faded):
                    variable.set(variable * fade)
                weights = [k.pinned(weight * factor) for weight in softmax.weigh(scores, added)]
                for part, column in zip(parts, zip(*values, strict=True), strict=True):
                    terms = zip(scores, weights, column, strict=True)
                    part.set(part + k.add_up(k.where(is_nothing(s), 0.0, w * value) for s, w, value in terms))
            softmax.total.set(softmax.total + added)
            for total, part in zip(sums, parts, strict=True):
                total.set(total * faded + part)
        share = Softmax.share(softmax.total.get())
        for result, total in zip(self._results, sums, strict=True):
            result.set(total * share)
        return softmax.note([])

    def _plain_scores(self, keys: list[list[k.Value]], start: k.Value) -> list[k.Value]:
        product = k.subgroup.totals([k.add_up(map(k.Value.__mul__, self._own, key)) for key in keys])
        score = self._queries.masked(product, self._row, start + (self._lane & len(keys) - 1))
        return k.subgroup.from_first_lanes(score, len(keys))

    def _without_overflow(self) -> None:
        """Products are taken of normalised rows, and weights are made too small for a sum of values to overflow.

        While the greatest score is out of range, all are divided by a further power of two. That changes no weight:
        among numbers so large, any but the greatest has none.
        """
        queries, (own, own_exponent) = self._queries, _normalised(self._own)
        limits = np.finfo(queries.dtype)
        ceiling, largest = 2.0 ** (limits.maxexp - 3), float(limits.max)
        shift, saturated = k.var(0, k.i32), k.var(True)
        factor = 0.5 / queries.sizes.keys.to(queries.dtype)

        def score(keys: list[list[k.Value]], number: k.Value) -> list[k.Value]:
            key, exponent = _normalised(keys[0])
            product = k.subgroup.total(k.add_up(map(k.Value.__mul__, own, key))) * queries.scale
            attends, bias = queries.attends(self._row, number)
            # In quarters, so that no mask brings a score that has overflowed back within range.
            quarter = _ldexp(product, own_exponent + exponent + queries.sizes.exponent.to(k.i32) - shift - 2)
            is_finite = k.is_finite(product)
            if bias is not None:
                quarter, is_finite = quarter + _ldexp(bias, -shift - 2), is_finite & k.is_finite(bias)
            quarter = k.where(is_finite, k.clamp(quarter, -ceiling, ceiling), quarter)
            return [k.where(attends, quarter * 4.0, -math.inf)]

        with k.while_(saturated.get):
            top = self._average(1, score, factor)
            saturated.set(k.is_finite(top) & (abs(top) == 4 * ceiling))
            shift.set(shift + limits.maxexp // 2)
        for result in self._results:
            result.set(k.where(k.is_finite(result), k.clamp(result / factor, -largest, largest), result))

    def has_nan(self) -> k.Value:
        """In this lane's channels."""
        return _either(map(k.is_nan, self._own))

    def attend(self, group: int) -> None:
        queries, lanes = self._queries, k.target().lanes
        self._average(group, self._plain_scores, 1)
        is_spoilt = _either([queries.sizes.exponent != 0, *(~k.is_finite(x) for x in self._results)])
        # A NaN in any lane's part of the query outranks the rest, because no scaling would remove it.
        with k.if_(k.subgroup.greatest(k.where(self.has_nan(), 2, is_spoilt.to(k.i32))) == 1):
            self._without_overflow()
        for number, result in enumerate(self._results):
            with k.if_((channel := number * lanes + self._lane) < queries.shape.value_head):
                queries.arrays.out[queries.at("out", self._row, channel)] = result


def redo(queries: Queries, first: k.Value, flag: k.Value) -> None:
    """Compute query `first + lane` again, for each lane whose flag is set."""
    # Every call compiles this, so it is kept short, except on CUDA, where ordinary data reaches it.
    group = _GROUP if k.target().kind == "cuda" else 2
    pending = k.var(k.subgroup.ballot(flag).bits(k.u32))
    with k.while_(lambda: pending != 0):
        query = _Query(queries, first + k.popcount(~pending & pending - 1).to(k.i32))
        pending.set(pending & pending - 1)
        # A query with a NaN already has its result, unless a mask leaves it no key.
        with k.if_(k.subgroup.ballot(query.has_nan()) == 0) if queries.arrays.mask is None else nullcontext():
            query.attend(group)


@k.kernel(subgroup=True)
def _attend(arrays: Problem, sizes: Sizes, *, shape: Shape) -> None:
    queries, (lane, _) = Queries(arrays, sizes, shape), k.position()
    if arrays.doubts is None:
        _Query(queries, queries.first).attend(min(_GROUP, k.target().lanes))
        return
    exists = lane < k.minimum(shape.block, sizes.queries - queries.first)
    redo(
        queries, queries.first, arrays.doubts.load(queries.at("doubts", queries.first + lane, 0), exists) != 0
    )


def attend(problem: Problem, scale: float, causal: bool) -> None:
    """Computes the queries that `problem.doubts` flags, or without it all."""
    head, (length, value_head) = problem.queries.shape[-1], problem.values.shape[-2:]
    device, count = problem.out.device, math.prod(problem.out.shape[:-1])
    # Flags are rare. Where there are many queries, reading one a subgroup would cost more than all else here.
    are_many = problem.doubts is not None and count > device.parallelism and not device.software
    shape = Shape(head, value_head, device.target.lanes if are_many else 1, causal)
    launch_all(partial(launch, _attend), problem, length, scale, shape, 2 * length)
