# mypy: allow-untyped-decorators, allow-untyped-calls
"""The screen on NVIDIA tensor cores."""

import triton
import triton.language as tl


@triton.jit
def screen(
    keys: tl.tensor,
    queries: tl.tensor,
    targets: tl.tensor,
    halves: tl.tensor,
    header: tl.tensor,
    query_sizes: tl.int32,
    query_start: tl.int32,
    query_room: tl.int32,
    target_sizes: tl.int32,
    target_start: tl.int32,
    target_room: tl.int32,
    steps: tl.int32,
    words: tl.constexpr,
    chunk: tl.constexpr,
    block: tl.constexpr,
    classes: tl.constexpr,
    group: tl.constexpr,
    step_bits: tl.constexpr,
    never: tl.constexpr,
) -> None:
    """A program takes a block of queries through one split of the targets.

    It is fast because a group is made of columns that one thread already holds, so ranking moves no data and
    costs about two instructions a pair.
    """
    first, split = tl.program_id(0) * block, tl.program_id(1)
    tile: tl.constexpr = classes * group
    pair, turns = first // query_room, steps
    if query_sizes is not None:  # noqa: SIM102 (the outer test is made while compiling)
        if query_start + first % query_room >= tl.load(header + query_sizes + pair):
            return
    if target_sizes is not None:
        tiles = tl.cdiv(tl.maximum(tl.load(header + target_sizes + pair) - target_start, 0), tile)
        turns = tl.minimum(steps, tiles - split * steps)
    rows, columns, along = first + tl.arange(0, block), tl.arange(0, tile), tl.arange(0, chunk)
    own = queries + rows[:, None] * words + along[None, :]
    if chunk == words:
        resident = tl.load(own)
    best = tl.full((block, classes), never, tl.int32)
    second = tl.full((block, classes), never, tl.int32)
    third = tl.full((block, classes), never, tl.int32)
    for step in range(turns):
        at = (pair * (target_room // tile) + split * steps + step) * tile + columns
        theirs = targets + at[None, :] * words + along[:, None]
        if chunk == words:
            products = tl.dot(resident, tl.load(theirs))
        else:
            products = tl.zeros((block, tile), tl.float32)
            for word in range(0, words, chunk):
                products = tl.dot(tl.load(own + word), tl.load(theirs + word), products)
        scores = tl.reshape(tl.load(halves + at)[None, :] - products, (block, group, classes))
        key = tl.min(scores, 1).to(tl.int32) & -(1 << step_bits) | step
        third = tl.minimum(third, tl.maximum(second, key))
        second = tl.minimum(second, tl.maximum(best, key))
        best = tl.minimum(best, key)
    streams = tl.num_programs(1) * classes
    slots = keys + rows[:, None] * 3 * streams + split * classes + tl.arange(0, classes)[None, :]
    tl.store(slots, best)
    tl.store(slots + streams, second)
    tl.store(slots + 2 * streams, third)
