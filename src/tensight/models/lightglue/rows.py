"""Which tokens a step works on. They stay on the device, and the host sees only their counts.

A step's tokens are laid out as (pairs, tokens of the first photo and then of the second). A *span* is a photo's first
row in the last step's results, and its number of rows.
"""

import math
from typing import NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.graph import primitive

_LEAST_MATCHABLE = math.log(0.01 / 0.99)  # as a logit
_LEAST_SCORE = 0.1
_LOADS_AT_ONCE = 4


class Batch(NamedTuple):
    spans: Array
    """(pairs, 2, 2): each photo's."""
    sizes: tuple[int, int]
    """The rows that each first photo and each second photo get."""
    is_padded: bool
    """If so, the sizes are equal. If not, there is one pair, and they are its photos' own."""


@k.kernel()
def _lightglue_list_rows(
    out: k.Ref, spans: k.Ref, order: k.Ref | None, split: k.Value, length: k.Value
) -> None:
    place, pair = k.position()
    is_second = place >= split
    first, count = (k.where(is_second, spans[4 * pair + 2 + n], spans[4 * pair + n]) for n in (0, 1))
    number = k.where(is_second, place - split, place)
    row = first + number if order is None else order.load(first + number, number < count)
    out[pair * length + place] = k.where(number < count, row, -1)


@primitive
def list_rows(spans: Array, order: Array | None, split: int, length: int) -> Array:
    """(pairs, length): each token's row, or -1 for padding. With `order`, the spans are of that list of rows."""
    out = empty((spans.shape[0], length), k.i32, spans.device)
    launch(_lightglue_list_rows, (length, spans.shape[0]), out, spans, order, split, length)
    return out


@k.kernel(subgroup=True)
def _lightglue_prune(
    order: k.Ref,
    counts: k.Ref,
    logits: k.Ref,
    least_settled: k.Ref,
    spans: k.Ref,
    split: k.Value,
    length: k.Value,
) -> None:
    """A subgroup takes one photo's tokens in turn, and so keeps their order."""
    (lane, photo), lanes = k.position(), k.target().lanes
    first, count = (photo >> 1) * length + (photo & 1) * split, spans[2 * photo + 1]
    kept, unsettled = k.var(0, k.i32), k.var(0, k.i32)
    for start in k.loop(0, count, _LOADS_AT_ONCE * lanes):
        numbers = [start + n * lanes + lane for n in range(_LOADS_AT_ONCE)]
        loaded = [logits.load_wide(2 * (first + k.minimum(number, count - 1)), 2) for number in numbers]
        for number, (settled, matchable) in zip(numbers, loaded, strict=True):
            is_unsettled = (number < count) & (settled < least_settled[0])
            stays = is_unsettled | ((number < count) & (matchable > _LEAST_MATCHABLE))
            kept.set(kept + k.subgroup.pack(order, first + kept, (first + number).to(k.i32), stays))
            unsettled.set(unsettled + is_unsettled.to(k.i32))
    totals = [kept, k.subgroup.sum(unsettled.get())]
    with k.subgroup.once():
        counts.store_wide(2 * photo, totals)


@primitive
def prune(logits: Array, least_settled: Array, spans: Array, split: int, length: int) -> tuple[Array, Array]:
    """Drop the tokens that are settled and all but sure to have no match.

    Args:
        logits: (tokens, 2): of being settled, and of having a match.
        least_settled: (1,): the logit from which a token is settled.

    Returns:
        The rows that stay, each photo's from its own first row on; and (pairs, 2, 2), how many of each photo's stay
        and how many are unsettled.
    """
    order, counts = empty(logits.shape[:1], k.i32, logits.device), empty(spans.shape, k.i32, logits.device)
    launch(_lightglue_prune, 2 * spans.shape[0], order, counts, logits, least_settled, spans, split, length)
    return order, counts


@k.kernel()
def _lightglue_mutual(
    out: k.Ref, forward: k.Ref, scores: k.Ref, backward: k.Ref, rows: k.Ref, origins: k.Ref,
    split: k.Value, length: k.Value,
) -> None:  # fmt: skip
    place, pair = k.position()
    partner, score = forward[pair * split + place], scores[pair * split + place]
    own, other = rows[pair * length + place], rows[pair * length + split + partner]
    is_match = (own >= 0) & (score > _LEAST_SCORE) & (backward[pair * (length - split) + partner] == place)
    ends = [k.where(is_match, origins[k.maximum(row, 0)], -1) for row in (own, other)]
    out.store_wide(3 * (pair * split + place), [*ends, score.bits(k.i32)])


@primitive
def mutual_matches(forward: Array, scores: Array, backward: Array, rows: Array, origins: Array) -> Array:
    """For each first photo's tokens, (pairs, tokens, 3): its origin and its partner's or -1, and the score's bits.

    `forward` and `backward` are each side's best partners. It is one array so that the host reads it in one go.
    """
    (pairs, split), out = forward.shape, empty((*forward.shape, 3), k.i32, forward.device)
    launch(
        _lightglue_mutual, (split, pairs), out, forward, scores, backward, rows, origins, split, rows.shape[1]
    )
    return out
