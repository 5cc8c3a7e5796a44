"""`match`: the pairs of nearest descriptors that pass the usual tests."""

import math
from typing import Any, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.compact import compact
from tensight.algorithms.copy import zero_counters
from tensight.array import Array, empty, launch, operands
from tensight.graph import operation, primitive
from tensight.ops.neighbors.kernels.any_rerank import Cutoff
from tensight.ops.neighbors.lower import Search, Sets, pairs_at_once
from tensight.ops.neighbors.nearest import check_descriptors
from tensight.ops.neighbors.problem import Metric


class Matches(NamedTuple):
    indices: Any
    """int32, (m, 2): a row of `a` and its row of `b`, in the order of `a`."""
    distances: Any
    """float32, (m,), not squared."""


class PaddedMatches(NamedTuple):
    """`Matches` with room for every row of `a`. Rows from `size[0]` on hold no meaning."""

    indices: Any
    distances: Any
    size: Any
    """int32, (1,), on the device."""


def match(
    a: Any,
    b: Any,
    *,
    metric: Metric = "l2",
    max_distance: float | None = None,
    ratio: float | None = None,
    mutual: bool = False,
) -> Matches:
    """Pair each row of `a` with its nearest row of `b`, and keep the pairs that pass the tests given.

    Descriptors and metrics are those of `nearest`, and the answer is as exact.

    Args:
        max_distance: Keep a pair whose distance is below this.
        ratio: Lowe's test: keep a pair whose distance is below this share of the distance to the second
            nearest row. A row with no second neighbour fails it.
        mutual: Keep a pair only if the row of `a` is also the nearest to the row of `b`.

    >>> match(np.float32([[0], [10], [11]]), np.float32([[9], [1]]), mutual=True).indices
    array([[0, 1],
           [1, 0]], dtype=int32)
    """
    arrays, restore = operands("match", a, b)
    indices, distances, size = _checked_match(arrays, metric, max_distance, ratio, mutual)
    found = int(size.__array__()[0])
    return Matches(restore(indices[:found]), restore(distances[:found]))


@operation
def match_padded(
    a: Any,
    b: Any,
    *,
    metric: Metric = "l2",
    max_distance: float | None = None,
    ratio: float | None = None,
    mutual: bool = False,
) -> PaddedMatches:
    """`match` without waiting for the device: the number of matches stays there."""
    arrays, restore = operands("match", a, b)
    return PaddedMatches(*map(restore, _checked_match(arrays, metric, max_distance, ratio, mutual)))


def _checked_match(
    arrays: list[Array], metric: Metric, max_distance: float | None, ratio: float | None, mutual: bool
) -> PaddedMatches:
    a, b = arrays
    check_descriptors("match", a, b, metric)
    if max_distance is not None and not max_distance >= 0:
        raise ValueError(f"match: max_distance must be at least 0, not {max_distance}")
    if ratio is not None and not 0 < ratio <= 1:
        raise ValueError(f"match: ratio must be above 0 and at most 1, not {ratio}")
    limit = math.inf if max_distance is None else float(max_distance)
    return _match(a, b, metric, limit, None if ratio is None else float(ratio), bool(mutual))


class _Found(NamedTuple):
    """Each query's neighbours, and the tests."""

    distances: Any
    indices: Any
    max_distance: Any
    ratio: Any
    room: Any
    """In a batch, the rows that each pair takes here."""
    back: Any = None
    """The nearest query of each target that was chosen."""


def _nearest_of(found: _Found, query: k.Value) -> tuple[k.Value, k.Value]:
    slot = query if found.ratio is None else 2 * query
    return found.distances[slot], found.indices[slot]


def _pair_start(found: _Found, query: k.Value) -> k.Operand:
    return 0 if found.room is None else query - query % found.room


def _passes(found: _Found, query: k.Value) -> k.Value:
    distance, target = _nearest_of(found, query)
    passes: k.Value = (target >= 0) & (distance < found.max_distance)
    if found.ratio is not None:
        passes &= (found.indices[2 * query + 1] >= 0) & (
            distance < found.ratio * found.distances[2 * query + 1]
        )
    start = _pair_start(found, query)
    return (
        passes if found.back is None else passes & (found.back.load(start + target, passes) == query - start)
    )


@k.kernel()
def _choose_targets(found: _Found, chosen: k.Ref, live: k.Ref | None) -> None:
    row, pair = k.position()
    start = 0 if live is None else pair * found.room
    with (
        k.if_(k.constant(True, k.bool_) if live is None else row < live[pair]),
        k.if_(_passes(found, start + row)),
    ):
        chosen.atomic("max", start + _nearest_of(found, start + row)[1], 1)


def _emit_pair(found: _Found, out: tuple[k.Ref, k.Ref], query: k.Value, slot: k.Value) -> None:
    distance, target = _nearest_of(found, query)
    out[0].store_wide(2 * slot, [query - _pair_start(found, query), target])
    out[1][slot] = distance


def _to_float32(number: float, toward: float) -> float:
    """Rounded in one direction, so that a strict test stays strict."""
    rounded = np.float32(number if number < 3e38 else math.inf)
    overshot = float(rounded) < number if toward > number else float(rounded) > number
    return float(np.nextafter(rounded, np.float32(toward)) if overshot else rounded)


@primitive
def _match(
    a: Array, b: Array, metric: Metric, max_distance: float, ratio: float | None, mutual: bool
) -> PaddedMatches:
    device = a.device
    pairs, distances = empty((len(a), 2), k.i32, device), empty((len(a),), k.f32, device)
    if not (len(a) and len(b)):
        return PaddedMatches(pairs, distances, zero_counters(1, a))
    out = PaddedMatches(pairs, distances, empty((1,), k.i32, device))
    _match_into(out, a, b, None, metric, max_distance, ratio, mutual)
    return out


@primitive
def match_sets(descriptors: Array, sets: Sets, ratio: float) -> PaddedMatches:
    """The mutual matches of many pairs of sets of rows, by L2 distance. Each result has a first axis of pairs."""
    device, pairs = descriptors.device, sets.spans.shape[1]
    out = PaddedMatches(
        empty((pairs, sets.room, 2), k.i32, device),
        empty((pairs, sets.room), k.f32, device),
        empty((pairs,), k.i32, device),
    )
    together = pairs_at_once(sets.room, descriptors.shape[1])
    for first in range(0, pairs, together):
        some = slice(first, first + together)
        part = PaddedMatches(*(field[some] for field in out))
        _match_into(
            part,
            descriptors,
            descriptors,
            sets._replace(spans=sets.spans[:, some]),
            "l2",
            math.inf,
            ratio,
            True,
        )
    return out


def _match_into(
    out: PaddedMatches,
    a: Array,
    b: Array,
    sets: Sets | None,
    metric: Metric,
    max_distance: float,
    ratio: float | None,
    mutual: bool,
) -> None:
    max_distance, ratio = _to_float32(max_distance, math.inf), ratio and _to_float32(ratio, 0)
    room, live = (None, None) if sets is None else (sets.room, sets.spans[1])
    search = Search(a, b, metric, sets, spare=len(out.size) * (room or len(b)) if mutual else 0)
    queries, targets = search.a, search.b
    cutoff = Cutoff(math.inf if ratio is None else ratio, max_distance)
    found = _Found(
        *search.run(queries, targets, 1 if ratio is None else 2, cutoff), max_distance, ratio, room
    )
    if mutual:
        # Only the targets that a passing query chose need to look back, and on photos they are a minority.
        launch(_choose_targets, (queries.size, search.pairs), found, search.spare_counters, live)
        chosen = search.flagged(targets, search.spare_counters, queries.size)
        found = found._replace(back=search.run(chosen, queries, 1, Cutoff())[1])
    compact(queries.size, _passes, found, _emit_pair, (out.indices, out.distances), out.size, live)
