"""The coarse search for CPUs, and for GPUs without tensor cores."""

from collections.abc import Callable, Sequence
from functools import partial

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.tiles import Accumulators, MatrixLoader, ThreadTile, WorkgroupTiling, add_product
from tensight.ops.neighbors.kernels.any_codes import for_pair
from tensight.ops.neighbors.problem import (
    GROUP,
    INVALID_SCORE,
    KEYS_PER_BUCKET,
    STEP_BITS,
    UINT7_STEP,
    Buckets,
    DescriptorRows,
    EncodedRows,
    SearchConfig,
)

UNROLL = 4
"""The words in one iteration of the CPU's inner loop. Codes are padded to a multiple of it."""
_ALL_128 = 0x80808080 - 2**32  # an int32 whose four bytes are each 128


def _add_product(total: k.Value, a: k.Value, b: k.Value, config: SearchConfig) -> k.Value:
    if config.code == "int8":
        return k.quad_dot(total, b, a)
    if config.code == "uint7":
        return k.short_quad_dot(total, a, b)
    if config.code == "bits":
        return total + k.popcount(a ^ b)
    return total + k.pair_dot(a, b) if config.code == "int16" else add_product(total, a, b)


def _score(half_square: k.Value, total: k.Value, config: SearchConfig) -> k.Value:
    """|b|^2 / 2 - a.b in the codes' units, or for bits |a - b|^2 / 2. Either orders a query's targets by distance."""
    if config.code == "bits":
        return half_square.to(k.i32) + total * int((config.fixed_scale or 0) ** 2 / 2)
    if config.code == "int8":
        total = total * int((config.fixed_scale or 0) ** 2)
    elif config.code == "uint7":
        total = ((total & 0xFFFF) + (total >> 16 & 0xFFFF)) * UINT7_STEP**2
    return half_square.to(total.dtype) - total


class _BucketScan:
    """A block of queries, and the bucket that this thread scans for some of them."""

    def __init__(
        self, rows: tuple[DescriptorRows, DescriptorRows], encoded: tuple[EncodedRows, EncodedRows],
        buckets: Buckets, header: k.Ref, config: SearchConfig,
        block: k.Value, split: k.Value, column_group: k.Operand = 0,
    ) -> None:  # fmt: skip
        self.first, self._split, self._buckets, self._config = block * config.block, split, buckets, config
        self._bucket = split * config.tile_groups + column_group
        self._pair = self.first // encoded[0].capacity
        queries, self._targets = (
            for_pair(*side, self._pair, header)[1] for side in zip(rows, encoded, strict=True)
        )
        self.is_live = self.first - self._pair * queries.capacity < queries.size

    def keep_best(
        self, keys: k.Ref, thread_queries: Sequence[k.Value], multiply: Callable[[k.Value], Accumulators]
    ) -> None:
        """Store the keys of the bucket's best groups, for each of `thread_queries`, which count within the block.

        `multiply` takes the offset of a tile among the targets' words, and gives those queries' products with this
        bucket's group of that tile.
        """
        config, targets, (total, steps) = self._config, self._targets, self._buckets
        best = [[k.var(int(INVALID_SCORE), k.i32) for _ in range(KEYS_PER_BUCKET)] for _ in thread_queries]
        tiles = ceil_div(k.maximum(targets.size, 0), config.tile_groups * GROUP)
        for step in k.loop(0, k.minimum(steps, tiles - self._split * steps)):
            column = self._pair * targets.capacity + config.target_position(self._bucket, step, steps, 0)
            tile = column & -config.tile_groups * GROUP
            products = multiply(tile // config.block * config.block * config.words + tile % config.block)
            half_squares = [
                targets.half_squares[column + config.target_position(0, 0, 0, member)]
                for member in range(GROUP)
            ]
            for ranked, sums in zip(best, products, strict=True):
                score = k.minimum(*map(partial(_score, config=config), half_squares, sums))
                key = score.to(k.i32) & -(1 << STEP_BITS) | step.to(k.i32)
                for slot in ranked:
                    kept, key = k.minimum(slot, key), k.maximum(slot, key)
                    slot.set(kept)
        for query, ranked in zip(thread_queries, best, strict=True):
            for rank, slot in enumerate(ranked):
                keys[((self.first + query) * KEYS_PER_BUCKET + rank) * total + self._bucket] = slot


@k.kernel(subgroup=True)
def coarse_search_by_lanes(
    keys: k.Ref, rows: tuple[DescriptorRows, DescriptorRows], encoded: tuple[EncodedRows, EncodedRows],
    buckets: Buckets, header: k.Ref, *, config: SearchConfig,
) -> None:  # fmt: skip
    """For a CPU, where a tile is one group. A subgroup takes a block of queries through one bucket.

    It is fast because each lane holds several queries against a whole group in registers, so that a load feeds many
    products, and because only a group's best score is ranked.
    """
    (lane, subgroup), block, words = k.position(), config.block, config.words
    scan = _BucketScan(
        rows, encoded, buckets, header, config, subgroup // buckets.total, subgroup % buckets.total
    )
    queries, targets = encoded[0].words.shifted(scan.first * words), encoded[1].words
    thread_queries = [first + lane for first in range(0, block, k.target().lanes)]
    # Without AVX-512, x86 has 16 registers, which hold the sums of half a group.
    at_once = GROUP // 2 if k.target().pair_dot and k.target().lanes == 8 else GROUP

    def multiply(group: k.Value) -> Accumulators:
        totals = [[k.var(start.get()) for _ in range(GROUP)] for start in starts]
        for first in range(0, GROUP, at_once):
            for base in k.loop(0, words * block, UNROLL * block):
                for word in range(0, UNROLL * block, block):
                    query_words = [queries[base + word + query] for query in thread_queries]
                    for member in range(first, first + at_once):
                        b = targets[group + base + (word + member)]
                        for sums, a in zip(totals, query_words, strict=True):
                            sums[member].set(_add_product(sums[member].get(), a, b, config))
        return totals

    with k.if_(scan.is_live):
        starts = [k.var(0, queries.dtype) for _ in thread_queries]
        if config.code == "int8":
            # The targets' bytes were made unsigned by adding 128. Start from minus what that adds to each product.
            for offset in k.loop(0, block * words, block):
                for start, query in zip(starts, thread_queries, strict=True):
                    start.set(start - k.quad_dot(0, _ALL_128, queries[offset + query]))
        scan.keep_best(keys, thread_queries, multiply)


def coarse_search_tiled(
    keys: k.Ref, rows: tuple[DescriptorRows, DescriptorRows], encoded: tuple[EncodedRows, EncodedRows],
    buckets: Buckets, header: k.Ref, *, config: SearchConfig, tiling: WorkgroupTiling,
) -> None:  # fmt: skip
    """For a GPU. A workgroup takes a block of queries through one split, and each thread's columns are a group."""
    (_, number), splits = k.position(), buckets.total // config.tile_groups
    thread, words = ThreadTile(tiling, encoded[0].words.dtype), config.words
    scan = _BucketScan(
        rows, encoded, buckets, header, config, number // splits, number % splits, thread.thread_column
    )

    def loader(codes: EncodedRows, start: k.Value, side: int) -> MatrixLoader:
        return MatrixLoader(tiling, side, codes.words.shifted(start), config.block, words, side)

    def multiply(tile: k.Value) -> Accumulators:
        loaders = (
            loader(encoded[0], scan.first * words, tiling.height),
            loader(encoded[1], tile, tiling.width),
        )
        thread.multiply(sums := thread.zeros(GROUP), loaders, 0, words, partial(_add_product, config=config))
        return sums

    with k.if_(scan.is_live):
        scan.keep_best(keys, [thread.row(row) for row in range(tiling.rows)], multiply)
