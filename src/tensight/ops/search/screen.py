"""The portable screen, for CPUs and for GPUs without tensor cores."""

from tensight import kernel as k
from tensight.ops.search.codes import of_pair
from tensight.ops.search.layout import DEPTH, GROUP, NEVER, STEP_BITS, Piece, Rows, Scheme, Streams

UNROLL = 4
"""Words taken in one turn of the inner loop. Codes are padded to a multiple of it."""
_ALL_128 = 0x80808080 - 2**32


def _add_product(total: k.Value, a: k.Value, b: k.Value, scheme: Scheme) -> k.Value:
    if scheme.code == "int8":
        return k.quad_dot(total, b, a)
    if scheme.code == "bits":
        return total + k.popcount(a ^ b)
    return total + (k.pair_dot(a, b) if scheme.code == "int16" else a * b)


def _score(half: k.Value, total: k.Value, scheme: Scheme) -> k.Value:
    if scheme.code == "bits":
        return half.to(k.i32) + total * int((scheme.fixed_scale or 0) ** 2 / 2)
    if scheme.code == "int8":
        total = total * int((scheme.fixed_scale or 0) ** 2)
    return half.to(total.dtype) - total


@k.kernel(team=True)
def screen(
    keys: k.Ref,
    rows: tuple[Rows, Rows],
    queries: Piece,
    targets: Piece,
    streams: Streams,
    header: k.Ref,
    *,
    scheme: Scheme,
) -> None:
    """A team takes a block of queries through one stream.

    It is fast because each lane holds several queries against a whole group in registers, so that a load
    feeds many products, and because only a group's best score is ranked.
    """
    lane, team = k.position()
    lanes, block, words = k.target().lanes, scheme.block, scheme.words
    run = 4 if k.target().is_gpu else 1  # neighbouring rows that a lane loads at once
    first, stream = team // streams.total * block, team % streams.total
    runs = [start * lanes + lane * run for start in range(0, block // lanes, run)]
    own = [start + within for start in runs for within in range(run)]

    def load(codes: k.Ref, starts: list[k.Value]) -> list[k.Value]:
        return [word for start in starts for word in codes.load_wide(start, run, aligned=run > 1)]

    pair = first // queries.room
    queries, targets = (
        of_pair(*side, pair, header)[1] for side in zip(rows, (queries, targets), strict=True)
    )
    with k.if_(first - pair * queries.room < queries.size):
        best = [[k.var(int(NEVER), k.i32) for _ in range(DEPTH)] for _ in own]
        tiles = (k.maximum(targets.size, 0) + scheme.classes * GROUP - 1) // (scheme.classes * GROUP)
        starts = [k.var(0, queries.words.dtype) for _ in own]
        # The targets' bytes are 128 too large, which adds this much to each product.
        if scheme.code == "int8":
            for place in k.loop(first * words, (first + block) * words, block):
                for start, a in zip(starts, load(queries.words, [place + at for at in runs]), strict=True):
                    start.set(start - k.quad_dot(0, _ALL_128, a))
        for step in k.loop(0, k.minimum(streams.steps, tiles - stream // scheme.classes * streams.steps)):
            column = pair * targets.room + scheme.member(stream, step, streams.steps, 0)
            group = column // block * block * words + column % block
            totals = [[k.var(start.get()) for _ in range(GROUP)] for start in starts]
            for turn in k.loop(0, words * block, UNROLL * block):
                for word in range(0, UNROLL * block, block):
                    mine = load(queries.words, [first * words + turn + word + start for start in runs])
                    theirs = load(targets.words, [group + turn + (word + at) for at in range(0, GROUP, run)])
                    for member, b in enumerate(theirs):
                        for sums, a in zip(totals, mine, strict=True):
                            sums[member].set(_add_product(sums[member].get(), a, b, scheme))
            halves = load(targets.halves, [column + at for at in range(0, GROUP, run)])
            for ranked, sums in zip(best, totals, strict=True):
                score = k.minimum(
                    *(_score(half, total, scheme) for half, total in zip(halves, sums, strict=True))
                )
                key = score.to(k.i32) & -(1 << STEP_BITS) | step.to(k.i32)
                for held in ranked:
                    kept, key = k.minimum(held, key), k.maximum(held, key)
                    held.set(kept)
        for query, ranked in zip(own, best, strict=True):
            for depth, held in enumerate(ranked):
                keys[((first + query) * DEPTH + depth) * streams.total + stream] = held
