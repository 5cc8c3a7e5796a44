"""Attention in which each lane has its own queries, and all read the same key. It suits CPUs, and float64 on GPUs."""

from functools import cache, partial

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import launch
from tensight.ops.attention.kernels.gpu_few_keys import recompute_flagged
from tensight.ops.attention.kernels.softmax import (
    AttentionConfig,
    AttentionSizes,
    OnlineSoftmax,
    QueryBlock,
    launch_all,
)
from tensight.ops.attention.problem import AttentionProblem, repacked

_KEY_BLOCK = 64  # keys between two updates of the softmax
_MOST_IN_GROUP = 8


class _LaneQueries(QueryBlock):
    """A block of queries that is divided among a subgroup's lanes. `rows` has this lane's."""

    def __init__(self, arrays: AttentionProblem, sizes: AttentionSizes, config: AttentionConfig) -> None:
        super().__init__(arrays, sizes, config)
        self.numbers = [
            self.first + first + k.position()[0] for first in range(0, config.block, k.target().lanes)
        ]
        self.rows = list(map(self.row, self.numbers))
        has_few_registers = k.target().lanes == 8 and len(self.rows) > 1  # x86 has 16 without AVX-512
        self.group = _MOST_IN_GROUP // 2 if has_few_registers else _MOST_IN_GROUP
        """The keys, or the channels, whose sums a lane holds in registers for each of its queries."""

    def all_rows(self, number: int) -> list[k.Value]:
        """Every lane's `rows[number]`."""
        lanes = k.target().lanes
        return [self.row(self.first + number * lanes + lane) for lane in range(lanes)]


def _prefetch(queries: _LaneQueries, name: str, first: k.Value, size: int) -> None:
    """Prefetch a group's rows of keys or values. In a short sequence, they are not yet in the cache."""
    for row in k.loop(first, first + queries.group):
        for channel in range(0, size, 64 // queries.dtype.itemsize):
            getattr(queries.arrays, name).prefetch(queries.at(name, row, channel))


def _score(
    queries: _LaneQueries,
    heads: list[k.Ref],
    start: k.Value,
    weights: list[k.Ref],
    softmaxes: list[OnlineSoftmax],
) -> k.Value:
    """Store a block of keys' scores in `weights`. Returns their number, rounded up to whole groups."""
    count: k.Value = round_up(k.minimum(queries.visible_keys - start, _KEY_BLOCK), queries.group)
    for group in k.loop(0, count, queries.group):
        keys = [start + group + number for number in range(queries.group)]
        key_offsets = [queries.at("keys", k.minimum(key, queries.sizes.keys - 1), 0) for key in keys]
        if not k.target().is_gpu:
            with k.if_(queries.first == 0):
                _prefetch(queries, "keys", start + group + queries.group, queries.config.head)
                _prefetch(queries, "values", start + group, queries.config.value_head)
        products = [[k.var(0, queries.dtype) for _ in keys] for _ in heads]
        for channel in k.loop(0, queries.config.head):
            query_values = [head[channel] for head in heads]
            for number, key_offset in enumerate(key_offsets):
                key_value = queries.arrays.keys[key_offset + channel]
                for row_products, query_value in zip(products, query_values, strict=True):
                    row_products[number].set(row_products[number] + query_value * key_value)
        for row, row_products, scores, softmax in zip(
            queries.rows, products, weights, softmaxes, strict=True
        ):
            found = [
                queries.masked(product, row, key) for key, product in zip(keys, row_products, strict=True)
            ]
            scores.store_wide(group, found)
            softmax.update_max(found)
    return count


def _exponentiate(softmax: OnlineSoftmax, scores: k.Ref, count: k.Value, group: int) -> k.Value:
    """Turn a block's scores into weights. Returns the factor for earlier sums."""
    correction, added = softmax.rescale(), k.var(0, scores.dtype)
    for first in k.loop(0, count, group):
        scores.store_wide(first, softmax.exponentiate(scores.load_wide(first, group), added))
    softmax.total.set(softmax.total + added)
    return correction


def _add_values(
    queries: _LaneQueries, start: k.Value, weights: list[k.Ref], sums: list[k.Ref], corrections: list[k.Value]
) -> None:
    """Rescale the sums by `corrections`, and add a block's weighted values to them."""
    for channel in k.loop(0, queries.config.value_head, queries.group):
        parts = [[k.var(0, queries.dtype) for _ in range(queries.group)] for _ in sums]
        for key in k.loop(0, k.minimum(queries.visible_keys - start, _KEY_BLOCK)):
            at, key_weights = queries.at("values", start + key, channel), [row[key] for row in weights]
            for number, value in enumerate(queries.arrays.values.load_wide(at, queries.group)):
                for row_parts, weight in zip(parts, key_weights, strict=True):
                    row_parts[number].set(row_parts[number] + weight * value)
        for row_sums, row_parts, correction in zip(sums, parts, corrections, strict=True):
            for number, part in enumerate(row_parts):
                row_sums[channel + number] = row_sums[channel + number] * correction + part


def _load_query(queries: _LaneQueries, number: int, head: k.Ref) -> None:
    """Fill each lane's `head` with the channels of its query `number`. A CPU loads whole rows and transposes them."""
    (lane, _), lanes, source = k.position(), k.target().lanes, queries.arrays.queries
    if k.target().is_gpu:
        for channel in k.loop(0, queries.config.head):
            head[channel] = source[queries.at("queries", queries.rows[number], channel)]
        return
    for first in k.loop(0, queries.config.head, lanes):
        offsets = (queries.at("queries", row, first + lane) for row in queries.all_rows(number))
        transposed = k.subgroup.transposed(
            [source.load(at, lane < queries.config.head - first) for at in offsets]
        )
        head.store_wide(first, transposed)


def _store_result(queries: _LaneQueries, number: int, sums: k.Ref, normaliser: k.Value) -> None:
    (lane, _), lanes, out = k.position(), k.target().lanes, queries.arrays.out
    if k.target().is_gpu:
        for channel in k.loop(0, queries.config.value_head):
            out[queries.at("out", queries.rows[number], channel)] = sums[channel] * normaliser
        return
    for first in k.loop(0, queries.config.value_head, lanes):
        transposed = k.subgroup.transposed([total * normaliser for total in sums.load_wide(first, lanes)])
        with k.if_(lane < queries.config.value_head - first):
            for row, result in zip(queries.all_rows(number), transposed, strict=True):
                out[queries.at("out", row, first + lane)] = result


@k.kernel(subgroup=True)
def _attention_by_lanes(arrays: AttentionProblem, sizes: AttentionSizes, *, config: AttentionConfig) -> None:
    """A subgroup takes one block of queries through all their keys.

    It is fast because both products keep a tile of sums in registers, and the softmax needs nothing from another lane.
    """
    queries = _LaneQueries(arrays, sizes, config)
    wanted = [number < sizes.queries for number in queries.numbers]
    with k.if_(queries.first < sizes.queries):
        unit = max(queries.group, 1 if k.target().is_gpu else k.target().lanes)
        head_capacity, value_capacity = (round_up(size, unit) for size in (config.head, config.value_head))
        heads, sums, weights = (
            [k.local(size, queries.dtype) for _ in wanted]
            for size in (head_capacity, value_capacity, _KEY_BLOCK)
        )
        softmaxes = [OnlineSoftmax(queries.dtype) for _ in wanted]
        for number, (head, row_sums) in enumerate(zip(heads, sums, strict=True)):
            _load_query(queries, number, head)
            for channel in k.loop(0, value_capacity):
                row_sums[channel] = 0
        for start in k.loop(0, queries.visible_keys, _KEY_BLOCK):
            count = _score(queries, heads, start, weights, softmaxes)
            corrections = [
                _exponentiate(softmax, scores, count, queries.group)
                for softmax, scores in zip(softmaxes, weights, strict=True)
            ]
            _add_values(queries, start, weights, sums, corrections)
        flags = k.var(0, k.i32)  # a bit for each of the lane's queries
        for number, (row_sums, softmax) in enumerate(zip(sums, softmaxes, strict=True)):
            _store_result(
                queries, number, row_sums, normaliser := OnlineSoftmax.normaliser(softmax.total.get())
            )
            # The normaliser is at most 1, so the results are finite if this sum is.
            check = k.tree_reduce(k.Value.__add__, [normaliser, *row_sums.load_wide(0, config.value_head)])
            flags.set(flags | (wanted[number] & ~k.is_finite(check)) << number)
        # On a GPU the fallback is a later launch, because there another thread would overwrite this one's results.
        if k.target().is_gpu:
            with k.if_(wanted[0]):
                arrays.flags[queries.at("flags", queries.rows[0], 0)] = flags
        else:
            for slot in k.loop(0, len(wanted)):
                recompute_flagged(queries, queries.first + slot * k.target().lanes, flags >> slot & 1 != 0)


@cache
def _cheapest_per_lane(most: int, vectors: int) -> int:
    return min(range(most, 0, -1), key=lambda per_lane: ceil_div(vectors, per_lane) * (per_lane + 0.25))


def _queries_per_lane(target: k.Target, dtype: k.DType, count: int) -> int:
    """More queries in a lane need fewer loads for each product, but leave more lanes idle in the last block."""
    most = 1 if target.is_gpu or dtype == k.f64 else 3
    if most == 1 or count > 16 * target.lanes:  # the last block then hardly counts
        return most
    return int(symbolic.computed(_cheapest_per_lane, most, ceil_div(count, target.lanes)))


def attend(problem: AttentionProblem, scale: float, causal: bool) -> None:
    target, dtype = problem.out.device.target, k.register_type(problem.out.dtype)
    (num_queries, head), (num_keys, value_head) = problem.queries.shape[-2:], problem.values.shape[-2:]
    problem = problem._replace(
        keys=repacked(problem.keys, dtype, 1), values=repacked(problem.values, dtype, _MOST_IN_GROUP)
    )
    per_lane = _queries_per_lane(target, dtype, num_queries)
    iterations = (num_keys + _KEY_BLOCK) * (head // _MOST_IN_GROUP + ceil_div(value_head, _MOST_IN_GROUP) + 2)
    config = AttentionConfig(head, value_head, per_lane * target.lanes, causal)
    launch_all(partial(launch, _attention_by_lanes), problem, num_keys, scale, config, iterations)
