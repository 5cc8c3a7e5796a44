"""The portable screen, for CPUs and for GPUs without tensor cores."""

from collections.abc import Callable, Sequence
from functools import partial

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.tiles import Item, Panel, Sums, Tiling, add_product
from tensight.ops.neighbors.kernels.any_codes import of_pair
from tensight.ops.neighbors.problem import DEPTH, GROUP, NEVER, STEP_BITS, Piece, Rows, Scheme, Streams

UNROLL = 4
"""Words taken in one turn of the inner loop. Codes are padded to a multiple of it."""
_ALL_128 = 0x80808080 - 2**32


def _add_product(total: k.Value, a: k.Value, b: k.Value, scheme: Scheme) -> k.Value:
    if scheme.code == "int8":
        return k.quad_dot(total, b, a)
    if scheme.code == "bits":
        return total + k.popcount(a ^ b)
    return total + k.pair_dot(a, b) if scheme.code == "int16" else add_product(total, a, b)


def _score(half: k.Value, total: k.Value, scheme: Scheme) -> k.Value:
    if scheme.code == "bits":
        return half.to(k.i32) + total * int((scheme.fixed_scale or 0) ** 2 / 2)
    if scheme.code == "int8":
        total = total * int((scheme.fixed_scale or 0) ** 2)
    return half.to(total.dtype) - total


class _Job:
    """A block of queries, and the stream that this item takes some of them through."""

    def __init__(
        self, rows: tuple[Rows, Rows], pieces: tuple[Piece, Piece], streams: Streams, header: k.Ref,
        scheme: Scheme, block: k.Value, split: k.Value, place: k.Operand = 0,
    ) -> None:  # fmt: skip
        self.first, self._split, self._streams, self._scheme = block * scheme.block, split, streams, scheme
        self._stream = split * scheme.classes + place
        self._pair = self.first // pieces[0].room
        queries, self._targets = (
            of_pair(*side, self._pair, header)[1] for side in zip(rows, pieces, strict=True)
        )
        self.is_live = self.first - self._pair * queries.room < queries.size

    def rank(self, keys: k.Ref, own: Sequence[k.Value], multiply: Callable[[k.Value], Sums]) -> None:
        """Keep the best groups for some of the block's queries. `multiply` gives their products with a group,
        from where its tile starts among the targets' words.
        """
        scheme, targets, (total, steps) = self._scheme, self._targets, self._streams
        best = [[k.var(int(NEVER), k.i32) for _ in range(DEPTH)] for _ in own]
        tiles = ceil_div(k.maximum(targets.size, 0), scheme.classes * GROUP)
        for step in k.loop(0, k.minimum(steps, tiles - self._split * steps)):
            column = self._pair * targets.room + scheme.member(self._stream, step, steps, 0)
            tile = column & -scheme.classes * GROUP
            products = multiply(tile // scheme.block * scheme.block * scheme.words + tile % scheme.block)
            halves = [targets.halves[column + scheme.member(0, 0, 0, member)] for member in range(GROUP)]
            for ranked, sums in zip(best, products, strict=True):
                score = k.minimum(*map(partial(_score, scheme=scheme), halves, sums))
                key = score.to(k.i32) & -(1 << STEP_BITS) | step.to(k.i32)
                for held in ranked:
                    kept, key = k.minimum(held, key), k.maximum(held, key)
                    held.set(kept)
        for query, ranked in zip(own, best, strict=True):
            for depth, held in enumerate(ranked):
                keys[((self.first + query) * DEPTH + depth) * total + self._stream] = held


@k.kernel(subgroup=True)
def by_lanes(
    keys: k.Ref, rows: tuple[Rows, Rows], pieces: tuple[Piece, Piece], streams: Streams, header: k.Ref,
    *, scheme: Scheme,
) -> None:  # fmt: skip
    """For a CPU, where a tile is one group. A subgroup takes a block of queries through one stream.

    It is fast because each lane holds several queries against a whole group in registers, so that a load
    feeds many products, and because only a group's best score is ranked.
    """
    (lane, subgroup), block, words = k.position(), scheme.block, scheme.words
    job = _Job(rows, pieces, streams, header, scheme, subgroup // streams.total, subgroup % streams.total)
    queries, targets = pieces[0].words.shifted(job.first * words), pieces[1].words
    own = [first + lane for first in range(0, block, k.target().lanes)]

    def multiply(group: k.Value) -> Sums:
        totals = [[k.var(start.get()) for _ in range(GROUP)] for start in starts]
        for turn in k.loop(0, words * block, UNROLL * block):
            for word in range(0, UNROLL * block, block):
                mine = [queries[turn + word + query] for query in own]
                for member, b in enumerate([targets[group + turn + (word + at)] for at in range(GROUP)]):
                    for sums, a in zip(totals, mine, strict=True):
                        sums[member].set(_add_product(sums[member].get(), a, b, scheme))
        return totals

    with k.if_(job.is_live):
        starts = [k.var(0, queries.dtype) for _ in own]
        if (
            scheme.code == "int8"
        ):  # the targets' bytes are 128 too large, which adds this much to each product
            for place in k.loop(0, block * words, block):
                for start, query in zip(starts, own, strict=True):
                    start.set(start - k.quad_dot(0, _ALL_128, queries[place + query]))
        job.rank(keys, own, multiply)


def by_tiles(
    keys: k.Ref, rows: tuple[Rows, Rows], pieces: tuple[Piece, Piece], streams: Streams, header: k.Ref,
    *, scheme: Scheme, tiling: Tiling,
) -> None:  # fmt: skip
    """For a GPU. A workgroup takes a block of queries through one split, and an item's columns are a group."""
    (_, number), splits = k.position(), streams.total // scheme.classes
    item, words = Item(tiling, pieces[0].words.dtype), scheme.words
    job = _Job(rows, pieces, streams, header, scheme, number // splits, number % splits, item.place)

    def panel(piece: Piece, start: k.Value, side: int) -> Panel:
        return Panel(tiling, side, piece.words.shifted(start), scheme.block, words, side)

    def multiply(tile: k.Value) -> Sums:
        panels = panel(pieces[0], job.first * words, tiling.height), panel(pieces[1], tile, tiling.width)
        item.multiply(sums := item.zeros(GROUP), panels, 0, words, partial(_add_product, scheme=scheme))
        return sums

    with k.if_(job.is_live):
        job.rank(keys, [item.row(row) for row in range(tiling.rows)], multiply)
