"""Attention in which a subgroup takes one query, and its lanes divide the channels among them.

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
from tensight.ops.attention.kernels.softmax import (
    AttentionConfig,
    AttentionSizes,
    OnlineSoftmax,
    QueryBlock,
    is_minus_infinity,
    launch_all,
)
from tensight.ops.attention.problem import AttentionProblem

_GROUP = 8  # keys whose loads are in flight together
_GROUPS_PER_SUM = 32  # groups of keys in one partial sum; one long sum would be less accurate
# The exponent of a normalised query's or key's largest element. The product of two, times the scale, is finite.
_NORMAL_EXPONENT = 40


def _any(flags: Iterable[k.Value]) -> k.Value:
    return reduce(k.Value.__or__, flags)


def _ldexp(x: k.Value, exponent: k.Value) -> k.Value:
    """x * 2**exponent, for any x and any int32 exponent."""
    _, _, bias = format_of(x)
    for _ in range(3):
        step = k.clamp(exponent, 1 - bias, bias)
        x, exponent = k.optimization_barrier(x * power_of_two(step, x)), exponent - step
    return x


def _normalised(row: Sequence[k.Value]) -> tuple[list[k.Value], k.Value]:
    """A query or a key divided by a power of two, and that power's exponent."""
    integer, mantissa, bias = format_of(row[0])
    fields = [(x.bits(integer) >> mantissa).to(k.i32) & 2 * bias + 1 for x in row]
    exponent = k.subgroup.max(reduce(k.maximum, fields)) - (bias + _NORMAL_EXPONENT)
    return [_ldexp(x, -exponent) for x in row], exponent


class _SubgroupQuery:
    """One query, of which each lane holds every `lanes`th channel, and the same channels of its result."""

    def __init__(self, queries: QueryBlock, row: k.Value) -> None:
        self._queries, self._row, self._lane = queries, row, k.position()[0]
        self._query = self._read("queries", row, queries.config.head)
        self._results = self._zeros()

    def _zeros(self) -> list[k.Var]:
        channels = range(0, self._queries.config.value_head, k.target().lanes)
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
        queries, span = self._queries, group * _GROUPS_PER_SUM
        softmax, sums = OnlineSoftmax(queries.dtype), self._zeros()
        for block in k.loop(0, queries.visible_keys, span):
            parts, added, block_correction = self._zeros(), k.var(0, queries.dtype), k.var(1, queries.dtype)
            for start in k.loop(block, k.minimum(block + span, queries.visible_keys), group):
                rows = [k.minimum(start + number, queries.sizes.keys - 1) for number in range(group)]
                keys = [self._read("keys", row, queries.config.head) for row in rows]
                values = [self._read("values", row, queries.config.value_head) for row in rows]
                softmax.update_max(scores := score(keys, start))
                correction = softmax.rescale()
                for variable in (*parts, added, block_correction):
                    variable.set(variable * correction)
                weights = [
                    k.optimization_barrier(weight * factor) for weight in softmax.exponentiate(scores, added)
                ]
                for part, column in zip(parts, zip(*values, strict=True), strict=True):
                    terms = zip(scores, weights, column, strict=True)
                    part.set(
                        part
                        + k.add_up(k.where(is_minus_infinity(s), 0.0, w * value) for s, w, value in terms)
                    )
            softmax.total.set(softmax.total + added)
            for total, part in zip(sums, parts, strict=True):
                total.set(total * block_correction + part)
        normaliser = OnlineSoftmax.normaliser(softmax.total.get())
        for result, total in zip(self._results, sums, strict=True):
            result.set(total * normaliser)
        return softmax.update_max([])

    def _plain_scores(self, keys: list[list[k.Value]], start: k.Value) -> list[k.Value]:
        product = k.subgroup.sums([k.add_up(map(k.Value.__mul__, self._query, key)) for key in keys])
        score = self._queries.masked(product, self._row, start + (self._lane & len(keys) - 1))
        return k.subgroup.from_first_lanes(score, len(keys))

    def _without_overflow(self) -> None:
        """Compute the result slowly, in a way that cannot overflow.

        Products are taken of normalised rows, and the weights are scaled down so that the sum of the values stays
        finite. While the greatest score is out of range, all scores are divided by a further power of two. That changes
        no weight: among scores so large, all but the greatest have a weight of zero.
        """
        queries, (query, query_exponent) = self._queries, _normalised(self._query)
        limits = np.finfo(queries.dtype)
        ceiling, largest = 2.0 ** (limits.maxexp - 3), float(limits.max)
        shift, saturated = k.var(0, k.i32), k.var(True)
        factor = 0.5 / queries.sizes.keys.to(queries.dtype)

        def score(keys: list[list[k.Value]], number: k.Value) -> list[k.Value]:
            key, exponent = _normalised(keys[0])
            product = k.subgroup.sum(k.add_up(map(k.Value.__mul__, query, key))) * queries.scale
            attends, bias = queries.attends(self._row, number)
            # Work on a quarter of the score, so that no mask brings a score that has overflowed back within range.
            quarter = _ldexp(
                product, query_exponent + exponent + queries.sizes.exponent.to(k.i32) - shift - 2
            )
            is_finite = k.is_finite(product)
            if bias is not None:
                quarter, is_finite = quarter + _ldexp(bias, -shift - 2), is_finite & k.is_finite(bias)
            quarter = k.where(is_finite, k.clamp(quarter, -ceiling, ceiling), quarter)
            return [k.where(attends, quarter * 4.0, -math.inf)]

        with k.while_(saturated.get):
            maximum = self._average(1, score, factor)
            saturated.set(k.is_finite(maximum) & (abs(maximum) == 4 * ceiling))
            shift.set(shift + limits.maxexp // 2)
        for result in self._results:
            result.set(k.where(k.is_finite(result), k.clamp(result / factor, -largest, largest), result))

    def has_nan(self) -> k.Value:
        """Whether this lane's channels of the query hold a NaN."""
        return _any(map(k.is_nan, self._query))

    def attend(self, group: int) -> None:
        """Compute and store the result, `group` keys at a time; and again by `_without_overflow` if it needs that."""
        queries, lanes = self._queries, k.target().lanes
        self._average(group, self._plain_scores, 1)
        needs_scaling = _any([queries.sizes.exponent != 0, *(~k.is_finite(x) for x in self._results)])
        # A NaN in any lane's part of the query rules out the second attempt, because no scaling would remove it.
        with k.if_(k.subgroup.max(k.where(self.has_nan(), 2, needs_scaling.to(k.i32))) == 1):
            self._without_overflow()
        for number, result in enumerate(self._results):
            with k.if_((channel := number * lanes + self._lane) < queries.config.value_head):
                queries.arrays.out[queries.at("out", self._row, channel)] = result


def recompute_flagged(queries: QueryBlock, first: k.Value, flag: k.Value) -> None:
    """Compute query `first + lane` again, for each lane whose flag is set."""
    # Every call compiles this fallback, so it is unrolled little, except on CUDA, where ordinary data reaches it.
    group = _GROUP if k.target().kind == "cuda" else 2
    pending = k.var(k.subgroup.ballot(flag).bits(k.u32))
    with k.while_(lambda: pending != 0):
        query = _SubgroupQuery(queries, first + k.popcount(~pending & pending - 1).to(k.i32))
        pending.set(pending & pending - 1)
        # A query that holds a NaN already has the right result, NaN, unless a mask leaves it no key.
        with k.if_(k.subgroup.ballot(query.has_nan()) == 0) if queries.arrays.mask is None else nullcontext():
            query.attend(group)


@k.kernel(subgroup=True)
def _attention_per_query(arrays: AttentionProblem, sizes: AttentionSizes, *, config: AttentionConfig) -> None:
    queries, (lane, _) = QueryBlock(arrays, sizes, config), k.position()
    if arrays.flags is None:
        _SubgroupQuery(queries, queries.first).attend(min(_GROUP, k.target().lanes))
        return
    exists = lane < k.minimum(config.block, sizes.queries - queries.first)
    is_flagged = arrays.flags.load(queries.at("flags", queries.first + lane, 0), exists) != 0
    recompute_flagged(queries, queries.first, is_flagged)


def attend(problem: AttentionProblem, scale: float, causal: bool) -> None:
    """Compute the queries that `problem.flags` marks, or all of them if it is None."""
    head, (num_keys, value_head) = problem.queries.shape[-1], problem.values.shape[-2:]
    device, count = problem.out.device, math.prod(problem.out.shape[:-1])
    # Flags are rarely set. With many queries, a subgroup for each flag would cost more than all the recomputing, so
    # each subgroup reads one flag for each lane.
    are_many = problem.flags is not None and count > device.parallelism and not device.software
    config = AttentionConfig(head, value_head, device.target.lanes if are_many else 1, causal)
    launch_all(partial(launch, _attention_per_query), problem, num_keys, scale, config, 2 * num_keys)
