"""The float32 table in which a search keeps each pair's matches. `normalise` fills it.

A table has three parts:

- The header: the count; the seed; 1 if many matches share a point; a `Side` for each side; and padding that keeps the
  rest aligned.
- The scoring subset, on which hypotheses are scored: both points and the weight of some matches, one after another.
- The columns, one after another and padded with zeros: the coordinates of both points, the match's weight, and the
  cell of its point on each side.
"""

from typing import Any, NamedTuple, TypeAlias, TypeVar

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.geometry.points import Metric, PointKind, PointMatch
from tensight.geometry.vectors import Vector
from tensight.geometry.workgroups import GPU_WORKGROUP_SIZE

Length = TypeVar("Length", int, k.Value)
Kinds: TypeAlias = tuple[PointKind, PointKind]

SUBSET_SIZE = 256
"""The most matches that a hypothesis is scored on."""
DUPLICATE_WINDOW = 64
"""How many of the matches that follow one are compared with it, to find points that were reported twice."""
SEED_MODULUS = 2**24 - 3
"""Seeds are kept modulo this prime, so that a float32 holds them."""

HEADER_LENGTH = 16


def column_length_for(capacity: int) -> int:
    """With padding for the threads of a `workgroup_loop` that run past the end, and for their windows."""
    rounded: int = round_up(capacity, GPU_WORKGROUP_SIZE)
    return rounded + DUPLICATE_WINDOW


def match_width(kinds: Kinds) -> int:
    """The coordinates of a match."""
    return kinds[0].width + kinds[1].width


def column_count(kinds: Kinds) -> int:
    return match_width(kinds) + 3


def _columns_start(kinds: Kinds) -> int:
    return HEADER_LENGTH + (match_width(kinds) + 1) * SUBSET_SIZE


def table_length(kinds: Kinds, column_length: Length) -> Length:
    return _columns_start(kinds) + column_count(kinds) * column_length


def halves(kinds: Kinds, coordinates: Vector) -> tuple[Vector, Vector]:
    return coordinates[: kinds[0].width], coordinates[kinds[0].width : match_width(kinds)]


class Side(NamedTuple):
    """What the header says of one side's points."""

    x: k.Value
    y: k.Value
    """Like `x`, of their centre."""
    scale: k.Value
    """1 over their mean distance from it."""
    threshold: k.Value
    """In their coordinates, before any normalisation."""
    is_fisheye: k.Value


class MatchTables(NamedTuple):
    """The tables of a batch of pairs, as a kernel's argument."""

    data: Any
    """(pairs, table_length)"""
    column_length: Any
    threshold: Any
    """In the caller's units."""


class MatchTable:
    """One pair's table, inside a kernel."""

    def __init__(self, kinds: Kinds, tables: MatchTables, pair: k.Value) -> None:
        self._data, start = tables.data, pair * table_length(kinds, tables.column_length)
        self._kinds, self._width, self._subset = kinds, match_width(kinds), start + HEADER_LENGTH
        self._columns = column_starts(kinds, start, tables.column_length)
        header = [self._data[start + n] for n in range(HEADER_LENGTH)]
        self.count, self.seed, self.has_repeats = (
            header[0].to(start.dtype),
            header[1].to(k.u32),
            header[2] > 0.0,
        )
        self._sides = first, second = Side(*header[3:8]), Side(*header[8:13])
        relative = [side.threshold * side.scale for side in self._sides]
        own = [relative[n] if kinds[n].is_normalised else self._sides[n].threshold for n in range(2)]
        squares = [value * value for value in own + relative]
        self.metric = Metric(
            squares[0], squares[1], (squares[2], squares[3]), (first.is_fisheye, second.is_fisheye)
        )

    def _read(self, column: int, index: k.Value) -> k.Value:
        value: k.Value = self._data[self._columns[column] + index]
        return value

    def _as_match(self, coordinates: Vector) -> PointMatch:
        p, q = halves(self._kinds, coordinates)
        return PointMatch(self._kinds[0].vector(p), self._kinds[1].vector(q))

    def match(self, index: k.Value, partner: k.Value | None = None) -> PointMatch:
        """A match's two points. With a `partner`, the second point is that match's instead."""
        other = index if partner is None else partner
        return self._as_match(
            [self._read(n, index if n < self._kinds[0].width else other) for n in range(self._width)]
        )

    def weight(self, index: k.Value) -> k.Value:
        """Usually 1. It is 0 for padding and for a match that is not finite, and small where many share a point."""
        return self._read(self._width, index)

    def usable(self, index: k.Value) -> k.Value:
        return self.weight(index) > 0.0

    def subset_match(self, position: k.Value) -> tuple[PointMatch, k.Value]:
        """A match of the scoring subset, and its weight."""
        *coordinates, weight = self._data.load_wide(
            self._subset + (self._width + 1) * position, self._width + 1
        )
        return self._as_match(coordinates), weight

    def set_subset_match(self, position: k.Value, index: k.Value | None) -> None:
        """Put a match in the scoring subset, or for None one of no weight."""
        row = [0.0 if index is None else self._read(n, index) for n in range(self._width + 1)]
        self._data.store_wide(self._subset + (self._width + 1) * position, row)

    def cells(self, index: k.Value) -> tuple[k.Value, k.Value]:
        return self._read(self._width + 1, index), self._read(self._width + 2, index)

    def transform(self, side: int) -> Vector:
        """The matrix that normalises a side's pixels."""
        x, y, scale, *_ = self._sides[side]
        return [scale, 0.0, -scale * x, 0.0, scale, -scale * y, 0.0, 0.0, 1.0]


def column_starts(kinds: Kinds, start: k.Value, column_length: k.Value) -> list[k.Value]:
    return [start + _columns_start(kinds) + column_length * n for n in range(column_count(kinds))]
