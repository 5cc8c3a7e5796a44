# mypy: allow-untyped-decorators, allow-untyped-calls
"""The coarse search on NVIDIA's tensor cores."""

import triton
import triton.language as tl


@triton.jit
def coarse_search_tensor_cores(
    keys: tl.tensor,
    queries: tl.tensor,
    targets: tl.tensor,
    half_squares: tl.tensor,
    header: tl.tensor,
    query_sizes: tl.int32,
    query_start: tl.int32,
    query_capacity: tl.int32,
    target_sizes: tl.int32,
    target_start: tl.int32,
    target_capacity: tl.int32,
    steps: tl.int32,
    words: tl.constexpr,
    chunk: tl.constexpr,
    block: tl.constexpr,
    tile_groups: tl.constexpr,
    group: tl.constexpr,
    step_bits: tl.constexpr,
    invalid_score: tl.constexpr,
) -> None:
    """A program takes a block of queries through one split of the targets, and keeps three keys for each bucket.

    It is fast because a group is made of columns that one thread already holds, so ranking moves no data and costs
    about two instructions a pair.
    """
    first, split = tl.program_id(0) * block, tl.program_id(1)
    tile: tl.constexpr = tile_groups * group
    pair, iterations = first // query_capacity, steps
    if query_sizes is not None:  # noqa: SIM102 (the outer test is made while compiling)
        if query_start + first % query_capacity >= tl.load(header + query_sizes + pair):
            return
    if target_sizes is not None:
        tiles = tl.cdiv(tl.maximum(tl.load(header + target_sizes + pair) - target_start, 0), tile)
        iterations = tl.minimum(steps, tiles - split * steps)
    rows, columns, along = first + tl.arange(0, block), tl.arange(0, tile), tl.arange(0, chunk)
    query_words = queries + rows[:, None] * words + along[None, :]
    if chunk == words:
        resident = tl.load(query_words)
    best = tl.full((block, tile_groups), invalid_score, tl.int32)
    second = tl.full((block, tile_groups), invalid_score, tl.int32)
    third = tl.full((block, tile_groups), invalid_score, tl.int32)
    for step in range(iterations):
        at = (pair * (target_capacity // tile) + split * steps + step) * tile + columns
        target_words = targets + at[None, :] * words + along[:, None]
        if chunk == words:
            products = tl.dot(resident, tl.load(target_words))
        else:
            products = tl.zeros((block, tile), tl.float32)
            for word in range(0, words, chunk):
                products = tl.dot(tl.load(query_words + word), tl.load(target_words + word), products)
        scores = tl.reshape(tl.load(half_squares + at)[None, :] - products, (block, group, tile_groups))
        key = tl.min(scores, 1).to(tl.int32) & -(1 << step_bits) | step
        third = tl.minimum(third, tl.maximum(second, key))
        second = tl.minimum(second, tl.maximum(best, key))
        best = tl.minimum(best, key)
    buckets = tl.num_programs(1) * tile_groups
    slots = keys + rows[:, None] * 3 * buckets + split * tile_groups + tl.arange(0, tile_groups)[None, :]
    tl.store(slots, best)
    tl.store(slots + buckets, second)
    tl.store(slots + 2 * buckets, third)
