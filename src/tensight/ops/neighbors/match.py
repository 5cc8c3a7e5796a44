"""`match`: the pairs of nearest descriptors that pass the usual tests."""

import math
from typing import Any, Generic, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.compact import compact
from tensight.algorithms.copy import zero_counters
from tensight.algorithms.rounding import runs
from tensight.array import Array, empty, launch, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import differentiable, operation, primitive
from tensight.ops.neighbors.kernels.any_rerank import Cutoff
from tensight.ops.neighbors.lower import NeighbourSearch, SetPairs, pairs_at_once
from tensight.ops.neighbors.nearest import check_descriptors
from tensight.ops.neighbors.problem import Metric


class Matches(NamedTuple, Generic[ArrayT]):
    """The result of `match`."""

    indices: ArrayT
    """int32, (m, 2): a row of `a` and its row of `b`, in the order of `a`."""
    distances: ArrayT
    """float32, (m,), not squared."""


class PaddedMatches(NamedTuple, Generic[ArrayT]):
    """The result of `match_padded`: `Matches` padded to `len(a)` rows. Those from `size[0]` on are undefined."""

    indices: ArrayT
    distances: ArrayT
    size: ArrayT
    """int32, (1,): the number of matches, on the device."""


@differentiable
def match(
    a: ArrayT | HostData,
    b: ArrayLike,
    *,
    metric: Metric = "l2",
    max_distance: float | None = None,
    ratio: float | None = None,
    mutual: bool = False,
) -> Matches[ArrayT]:
    """Pair each row of `a` with its nearest row of `b`, and keep the pairs that pass the tests given.

    The answer is as exact as that of `nearest`. The call waits for the device, to learn the number of matches.

    Args:
        a: Queries, (n, width), of float32, float16, uint8 or int8.
        b: Targets, of the same width.
        metric: "l2"; "cosine", for one minus the cosine; or "hamming", for bits packed in bytes.
        max_distance: Keep a pair whose distance is below this.
        ratio: Lowe's test: keep a pair whose distance is below this fraction of the distance to the second nearest row.
            A row with no second neighbour fails it.
        mutual: Keep a pair only if the row of `a` is also the nearest to the row of `b`.

    Returns:
        `Matches`, in the order of `a`: int32 `indices` of shape (m, 2), into `a` and `b`, and float32 `distances`.

    >>> ts.match(np.float32([[0], [10], [11]]), np.float32([[9], [1]]), mutual=True).indices
    array([[0, 1],
           [1, 0]], dtype=int32)
    """
    arrays, restore = operands("match", a, b)
    indices, distances, size = _checked_match(arrays, metric, max_distance, ratio, mutual)
    count = int(size.__array__()[0])
    return Matches(restore(indices[:count]), restore(distances[:count]))


@operation
def match_padded(
    a: ArrayT | HostData,
    b: ArrayLike,
    *,
    metric: Metric = "l2",
    max_distance: float | None = None,
    ratio: float | None = None,
    mutual: bool = False,
) -> PaddedMatches[ArrayT]:
    """`match` without waiting for the device, so that it works under `compile`.

    Args:
        a, b, metric, max_distance, ratio, mutual: As in `match`.

    Returns:
        `PaddedMatches`: `indices` and `distances` with `len(a)` rows, of which the first `size[0]` are the matches.

    >>> found = ts.match_padded(np.float32([[0], [10], [11]]), np.float32([[9], [1]]), mutual=True)
    >>> found.indices.shape, found.indices[: found.size[0]].tolist()
    ((3, 2), [[0, 1], [1, 0]])
    """
    arrays, restore = operands("match", a, b)
    return PaddedMatches(*map(restore, _checked_match(arrays, metric, max_distance, ratio, mutual)))


def _checked_match(
    arrays: list[Array], metric: Metric, max_distance: float | None, ratio: float | None, mutual: bool
) -> PaddedMatches[Array]:
    a, b = arrays
    check_descriptors("match", a, b, metric)
    if max_distance is not None and not max_distance >= 0:
        raise ValueError(f"match: max_distance must be at least 0, not {max_distance}")
    if ratio is not None and not 0 < ratio <= 1:
        raise ValueError(f"match: ratio must be above 0 and at most 1, not {ratio}")
    limit = math.inf if max_distance is None else float(max_distance)
    return _match(a, b, metric, limit, None if ratio is None else float(ratio), bool(mutual))


class _MatchTests(NamedTuple):
    """What a kernel needs to test a query's match: its nearest neighbour, or two for a ratio, and the limits."""

    distances: Any
    indices: Any
    max_distance: Any
    ratio: Any
    capacity: Any
    """In a batch of pairs, the number of rows that each pair has in these arrays. Otherwise None."""
    reverse_indices: Any = None
    """For the mutual test: the nearest query of each target that some query matched."""


def _nearest_of(tests: _MatchTests, query: k.Value) -> tuple[k.Value, k.Value]:
    slot = query if tests.ratio is None else 2 * query
    return tests.distances[slot], tests.indices[slot]


def _pair_start(tests: _MatchTests, query: k.Value) -> k.Operand:
    return 0 if tests.capacity is None else query - query % tests.capacity


def _passes_tests(tests: _MatchTests, query: k.Value) -> k.Value:
    distance, target = _nearest_of(tests, query)
    passes: k.Value = (target >= 0) & (distance < tests.max_distance)
    if tests.ratio is not None:
        passes &= (tests.indices[2 * query + 1] >= 0) & (
            distance < tests.ratio * tests.distances[2 * query + 1]
        )
    start = _pair_start(tests, query)
    return (
        passes
        if tests.reverse_indices is None
        else passes & (tests.reverse_indices.load(start + target, passes) == query - start)
    )


@k.kernel()
def _flag_matched_targets(tests: _MatchTests, chosen: k.Ref, query_counts: k.Ref | None) -> None:
    row, pair = k.position()
    start = 0 if query_counts is None else pair * tests.capacity
    with (
        k.if_(k.constant(True, k.bool_) if query_counts is None else row < query_counts[pair]),
        k.if_(_passes_tests(tests, start + row)),
    ):
        chosen.atomic("max", start + _nearest_of(tests, start + row)[1], 1)


def _emit_pair(tests: _MatchTests, out: tuple[k.Ref, k.Ref], query: k.Value, slot: k.Value) -> None:
    distance, target = _nearest_of(tests, query)
    out[0].store_wide(2 * slot, [query - _pair_start(tests, query), target])
    out[1][slot] = distance


def _to_float32(number: float, toward: float) -> float:
    """The number as a float32, rounded in the direction of `toward` so that a strict test stays strict."""
    rounded = np.float32(number if number < 3e38 else math.inf)
    overshot = float(rounded) < number if toward > number else float(rounded) > number
    return float(np.nextafter(rounded, np.float32(toward)) if overshot else rounded)


@primitive
def _match(
    a: Array, b: Array, metric: Metric, max_distance: float, ratio: float | None, mutual: bool
) -> PaddedMatches[Array]:
    device, count = a.device, a.shape[0]
    pairs, distances = empty((count, 2), k.i32, device), empty((count,), k.f32, device)
    if not (count and b.shape[0]):
        return PaddedMatches(pairs, distances, zero_counters(1, a))
    out = PaddedMatches(pairs, distances, empty((1,), k.i32, device))
    _match_into(out, a, b, None, metric, max_distance, ratio, mutual)
    return out


@primitive
def match_sets(descriptors: Array, sets: SetPairs, ratio: float, is_sift: bool = False) -> PaddedMatches[Any]:
    """The mutual matches of many pairs of sets of rows, by L2 distance. Each result has a first axis of pairs."""
    device, pairs = descriptors.device, sets.spans.shape[1]
    out = PaddedMatches(
        empty((pairs, sets.capacity, 2), k.i32, device),
        empty((pairs, sets.capacity), k.f32, device),
        empty((pairs,), k.i32, device),
    )
    for first, size in runs(pairs, pairs_at_once(sets.capacity, descriptors.shape[1])):
        some = slice(first, first + size)
        part = PaddedMatches(*(field[some] for field in out))
        part_sets = sets._replace(spans=sets.spans[:, some])
        _match_into(
            part, descriptors, descriptors, part_sets, "l2", math.inf, ratio, mutual=True, is_sift=is_sift
        )
    return out


def _match_into(
    out: PaddedMatches[Array],
    a: Array,
    b: Array,
    sets: SetPairs | None,
    metric: Metric,
    max_distance: float,
    ratio: float | None,
    mutual: bool,
    is_sift: bool = False,
) -> None:
    max_distance, ratio = _to_float32(max_distance, math.inf), ratio and _to_float32(ratio, 0)
    capacity, query_counts = (None, None) if sets is None else (sets.capacity, sets.spans[1])
    search = NeighbourSearch(
        a, b, metric, sets, spare=out.size.size * (capacity or b.shape[0]) if mutual else 0, is_sift=is_sift
    )
    queries, targets = search.a, search.b
    cutoff = Cutoff(math.inf if ratio is None else ratio, max_distance)
    tests = _MatchTests(
        *search.run(queries, targets, 1 if ratio is None else 2, cutoff), max_distance, ratio, capacity
    )
    if mutual:
        # The reverse search needs only the targets that a passing query chose, and on photos they are a minority.
        launch(
            _flag_matched_targets, (queries.size, search.pairs), tests, search.spare_counters, query_counts
        )
        chosen = search.flagged(targets, search.spare_counters, queries.size)
        tests = tests._replace(reverse_indices=search.run(chosen, queries, 1, Cutoff())[1])
    compact(
        queries.size, _passes_tests, tests, _emit_pair, (out.indices, out.distances), out.size, query_counts
    )
