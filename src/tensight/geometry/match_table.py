"""The float32 table in which a search keeps each pair's normalised matches, and the kernel that fills it.

A table has three parts:

- The header: the count; each image's centre and scale; the seed; 1 if many matches share a point; and padding that
  keeps the rest aligned.
- The scoring subset, on which hypotheses are scored: the first five columns of some matches, one match after another.
- The columns, one after another and padded with zeros: x and y in each image, the match's weight, and the grid cell
  of its point in each image.
"""

from typing import Any, NamedTuple, TypeVar

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.geometry.models import PointMatch, SquaredThresholds
from tensight.geometry.vectors import Vector
from tensight.geometry.workgroups import GPU_WORKGROUP_SIZE, workgroup_loop

Length = TypeVar("Length", int, k.Value)

SUBSET_SIZE = 256
"""The most matches that a hypothesis is scored on."""
COLUMNS = 7
DUPLICATE_WINDOW = 64
"""How many of the matches that follow one are compared with it, to find points that were reported twice."""
SEED_MODULUS = 2**24 - 3
"""Seeds are kept modulo this prime, so that a float32 holds them."""

_HEADER_LENGTH = 16
_COLUMNS_START = _HEADER_LENGTH + 5 * SUBSET_SIZE
_LARGEST_COORDINATE = 1e9
_GOLDEN_RATIO = 0.6180339887
_CELL_SIDE = 2.0  # in thresholds; points in one cell count as the same point
_PROBES = 64  # matches with which all are compared, to find points that many share
_MOST_HITS = 3  # probes that may share a cell by chance, or as one keypoint's orientations
# In mean distances from the centre. A point beyond it does not affect the normalisation.
_FARTHEST_POINT = 8.0


def column_length_for(capacity: int) -> int:
    """With padding for the threads of a `workgroup_loop` that run past the end, and for their windows."""
    rounded: int = round_up(capacity, GPU_WORKGROUP_SIZE)
    return rounded + DUPLICATE_WINDOW


def table_length(column_length: Length) -> Length:
    return _COLUMNS_START + COLUMNS * column_length


class MatchTables(NamedTuple):
    """The tables of a batch of pairs, as a kernel's argument."""

    data: Any
    """(pairs, table_length)"""
    column_length: Any
    threshold: Any
    """In the caller's units."""


class MatchTable:
    """One pair's table, inside a kernel."""

    def __init__(self, tables: MatchTables, pair: k.Value) -> None:
        self._data, start = tables.data, pair * table_length(tables.column_length)
        self._subset = start + _HEADER_LENGTH
        self._columns = [start + _COLUMNS_START + tables.column_length * n for n in range(COLUMNS)]
        self._header = [self._data[start + n] for n in range(_HEADER_LENGTH)]
        self.count = self._header[0].to(start.dtype)
        self.seed = self._header[7].to(k.u32)
        self.has_repeats = self._header[8] > 0.0
        first, second = (tables.threshold * self._header[at] for at in (3, 6))  # the images' scales
        self.thresholds = SquaredThresholds(first * first, second * second)

    def _read(self, column: int, index: k.Value) -> k.Value:
        value: k.Value = self._data[self._columns[column] + index]
        return value

    def match(self, index: k.Value, partner: k.Value | None = None) -> PointMatch:
        """A match's two points. With a `partner`, the point in the second image is that match's instead."""
        other = index if partner is None else partner
        return PointMatch(
            [self._read(0, index), self._read(1, index), 1], [self._read(2, other), self._read(3, other), 1]
        )

    def weight(self, index: k.Value) -> k.Value:
        """Usually 1. It is 0 for padding and for a match that is not finite, and small where many share a point."""
        return self._read(4, index)

    def usable(self, index: k.Value) -> k.Value:
        return self.weight(index) > 0.0

    def subset_match(self, position: k.Value) -> tuple[PointMatch, k.Value]:
        """A match of the scoring subset, and its weight."""
        x0, y0, x1, y1, weight = self._data.load_wide(self._subset + 5 * position, 5)
        return PointMatch([x0, y0, 1], [x1, y1, 1]), weight

    def set_subset_match(self, position: k.Value, match: PointMatch, weight: k.Operand) -> None:
        self._data.store_wide(self._subset + 5 * position, [*match.p[:2], *match.q[:2], weight])

    def cells(self, index: k.Value) -> tuple[k.Value, k.Value]:
        return self._read(5, index), self._read(6, index)

    def transform(self, image: int) -> Vector:
        """The matrix that normalises an image's points."""
        x, y, scale = self._header[1 + 3 * image : 4 + 3 * image]
        return [scale, 0.0, -scale * x, 0.0, scale, -scale * y, 0.0, 0.0, 1.0]


def _load_match(points: tuple[k.Ref, k.Ref], row: k.Value, mask: k.Value) -> tuple[list[k.Value], k.Value]:
    """A match's four coordinates as the caller gave them, and whether they can be used. Zeros if not."""
    raw, usable = [image.load(2 * row + axis, mask) for image in points for axis in range(2)], mask
    for value in raw:
        usable = usable & k.is_finite(value) & (abs(value) < _LARGEST_COORDINATE)
    return [k.where(usable, value, 0.0) for value in raw], usable


def _subsample_index(position: k.Value, size: int, count: k.Value) -> k.Value:
    """The index of the match at a position in a subset of `size` out of `count`.

    Steps of the golden ratio cover the matches evenly, whatever pattern their order has.
    """
    phase = position.to(k.f32) * _GOLDEN_RATIO
    return k.where(count > size, ((phase - k.floor(phase)) * count.to(k.f32)).to(count.dtype), position)


def _cells(raw: list[k.Value], threshold: k.Value) -> list[k.Value]:
    """The grid cell of a match's point in each image, hashed to one whole number."""
    x0, y0, x1, y1 = (k.floor(value * (1 / _CELL_SIDE / threshold)) for value in raw)
    return [x0 + 4093.0 * y0, x1 + 4093.0 * y1]


class _RepeatedPoints:
    """Finds the points that a large share of the matches have in common, from a subset of them: the probes.

    At most one such match is right, but a matrix that collapses an image onto the point, or puts an epipole there,
    fits them all and would outscore the true one. So together they get the weight of one match.
    """

    def __init__(
        self, points: tuple[k.Ref, k.Ref], first: k.Value, count: k.Value, threshold: k.Value
    ) -> None:
        self._probes = k.shared(2 * _PROBES, k.f32)
        self._matches_per_probe = k.maximum(count.to(k.f32) * (1 / _PROBES), 1.0)
        for probe in workgroup_loop(_PROBES):
            index = _subsample_index(probe, _PROBES, count)
            raw, usable = _load_match(points, first + index, index < count)
            with k.if_(probe < _PROBES):
                for image, cell in enumerate(_cells(raw, threshold)):
                    # Cells are whole numbers, so an unusable probe gets a cell that equals no other.
                    self._probes[image * _PROBES + probe] = k.where(usable, cell, probe.to(k.f32) + 0.5)
        k.barrier()
        repeated = k.var(0.0)
        for probe in workgroup_loop(_PROBES):
            with k.if_(probe < _PROBES):
                hits = self._hits([self._probes[probe], self._probes[_PROBES + probe]])
                repeated.set(repeated + (hits > _MOST_HITS).to(k.f32))
        self.exist = k.workgroup.sums([repeated.get()])[0] > 0.0

    def _hits(self, cells: list[k.Value]) -> k.Value:
        """How many probes share a match's cell, in the image where more do."""
        counts, unroll = [k.var(0, k.i32) for _ in cells], 16
        for first in k.loop(0, _PROBES, unroll):
            for image, (cell, total) in enumerate(zip(cells, counts, strict=True)):
                probes = self._probes.load_wide(image * _PROBES + first, unroll)
                total.set(total + k.add_up((probe == cell).to(k.i32) for probe in probes))
        return k.maximum(*counts)

    def weight(self, cells: list[k.Value], usable: k.Value) -> k.Value:
        """A match's weight: `usable`, which is 1 or 0, over the estimated number of matches that share its point."""
        weight = k.var(usable)
        with k.if_(self.exist):
            hits = self._hits(cells)
            weight.set(k.where(hits > _MOST_HITS, usable / (hits * self._matches_per_probe), usable))
        return weight.get()


@k.kernel(subgroup=True)
def ransac_normalise(
    tables: MatchTables,
    points: tuple[k.Ref, k.Ref],
    counts: k.Ref | None,
    capacity: k.Value,
    seed: k.Ref | k.Value,
    best_keys: k.Ref,
    slots: k.Value,
) -> None:
    """A workgroup fills a pair's table, with each image's points centred and scaled to a mean distance of 1.

    It also clears the pair's `Hypotheses.best_keys`.
    """
    _, pair = k.position()
    data, column_length, threshold = tables
    count = capacity if counts is None else k.clamp(counts[pair], 0, capacity)
    start = pair * table_length(column_length)
    columns = [start + _COLUMNS_START + column_length * n for n in range(COLUMNS)]
    for slot in workgroup_loop(slots):
        with k.if_(slot < slots):
            best_keys[pair * slots + slot] = 0
    for index in workgroup_loop(count):
        raw, usable = _load_match(points, pair * capacity + index, index < count)
        for at, value in zip(columns, [*raw, usable.to(k.f32)], strict=False):
            data[at + index] = value

    # Each pass leaves out what the one before found far away, so a few wild points cost the rest no precision.
    centre, mean_distance = [k.var(0.0) for _ in range(4)], [k.var(_LARGEST_COORDINATE) for _ in range(2)]
    for _ in k.loop(0, 4):
        sums = [k.var(0.0) for _ in range(7)]  # 4 offsets, 2 distances, and the number of matches
        for index in workgroup_loop(count):
            offsets = [data[at + index] - middle for at, middle in zip(columns, centre, strict=False)]
            distances = [k.sqrt(x * x + y * y) for x, y in (offsets[:2], offsets[2:])]
            near0, near1 = (distances[n] <= _FARTHEST_POINT * mean_distance[n] for n in range(2))
            weight = k.where(near0 & near1, data[columns[4] + index], 0.0)
            terms = [*(weight * value for value in offsets + distances), weight]
            for total, term in zip(sums, terms, strict=True):
                total.set(total + term)
        *totals, included = k.workgroup.sums(sums)
        means = [total / k.maximum(included, 1.0) for total in totals]
        for middle, mean in zip(centre, means, strict=False):
            middle.set(middle + mean)
        for variable, mean in zip(mean_distance, means[4:], strict=True):
            variable.set(k.maximum(mean, threshold))

    repeats = _RepeatedPoints(points, pair * capacity, count, threshold)
    scales = [1.0 / variable for variable in mean_distance]
    with k.subgroup.once():
        seed_value = seed[0] if isinstance(seed, k.Ref) else seed
        header = [count.to(k.f32), *centre[:2], scales[0], *centre[2:], scales[1], seed_value.to(k.f32)]
        for at, value in enumerate([*header, repeats.exist.to(k.f32)]):
            data[start + at] = value

    def normalised(raw: list[k.Value], usable: k.Value) -> list[k.Value]:
        return [(value - centre[axis]) * scales[axis // 2] * usable for axis, value in enumerate(raw)]

    for position in workgroup_loop(SUBSET_SIZE):
        index = _subsample_index(position, SUBSET_SIZE, count)
        raw, usable = _load_match(points, pair * capacity + index, index < count)
        weight = repeats.weight(_cells(raw, threshold), usable.to(k.f32))
        data.store_wide(start + _HEADER_LENGTH + 5 * position, [*normalised(raw, usable.to(k.f32)), weight])
    for index in workgroup_loop(count):
        *raw, usable = [data[at + index] for at in columns[:5]]
        cells = _cells(raw, threshold)
        row = [*normalised(raw, usable), repeats.weight(cells, usable), *cells]
        for at, value in zip(columns, row, strict=True):
            data[at + index] = value
