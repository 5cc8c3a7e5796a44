"""The table that each pair's matches are searched in: normalised, a column after another, padded with zeros."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import round_up
from tensight.geometry import thread_groups
from tensight.geometry.models import Match, Thresholds
from tensight.geometry.vectors import Vector

PREVIEW = 256
"""The most matches that a sample's matrix is scored on."""
_FRAME = 16
"""Floats before the preview: the count, each image's centre and scale, the seed, 1 if many matches
share a point, and padding that keeps the columns aligned."""
HEADER = _FRAME + 5 * PREVIEW
"""Floats before the columns. The preview holds the first five columns of some matches, a match after another."""
COLUMNS = 7
"""x and y in each image; the match's weight; its cell in each image."""
NEIGHBOURS = 64
"""How many of the matches that follow one are compared with it, to find repeats."""

SEEDS = 2**24 - 3
"""Seeds are kept modulo this prime, which a float32 holds."""

_FARTHEST = 1e9
_GOLDEN = 0.6180339887
_CELL = 2.0  # thresholds
_PROBES = 64  # matches with which all are compared, to find points that many share
_MOST_HITS = 3  # probes that may share a cell by chance, or as one keypoint's orientations
_STRAY = 8.0  # mean distances from the centre


def column_length(capacity: int) -> int:
    return int(round_up(capacity, thread_groups.WIDEST)) + NEIGHBOURS


class Tables(NamedTuple):
    """One table for each pair."""

    data: Any
    column: Any
    """The length of a column."""
    threshold: Any


class Table:
    """One pair's table, inside a kernel."""

    def __init__(self, tables: Tables, pair: k.Value) -> None:
        self._data, start = tables.data, pair * (HEADER + COLUMNS * tables.column)
        self._preview = start + _FRAME
        self._columns = [start + HEADER + tables.column * n for n in range(COLUMNS)]
        self._header = [self._data[start + n] for n in range(_FRAME)]
        self.count = self._header[0].to(start.dtype)
        self.seed = self._header[7].to(k.u32)
        self.has_repeats = self._header[8] > 0.0
        first, second = (tables.threshold * self._header[at] for at in (3, 6))
        self.thresholds = Thresholds(first * first, second * second)

    def _read(self, column: int, index: k.Value) -> k.Value:
        value: k.Value = self._data[self._columns[column] + index]
        return value

    def match(self, index: k.Value, partner: k.Value | None = None) -> Match:
        """With a `partner`, the point in the second image is that match's."""
        other = index if partner is None else partner
        return Match(
            [self._read(0, index), self._read(1, index), 1], [self._read(2, other), self._read(3, other), 1]
        )

    def weight(self, index: k.Value) -> k.Value:
        """Usually 1. It is 0 for padding and for a match that is not finite, and small where many share a point."""
        return self._read(4, index)

    def usable(self, index: k.Value) -> k.Value:
        return self.weight(index) > 0.0

    def previewed(self, place: k.Value) -> tuple[Match, k.Value]:
        """A match of the preview, and its weight."""
        x0, y0, x1, y1, weight = self._data.load_wide(self._preview + 5 * place, 5)
        return Match([x0, y0, 1], [x1, y1, 1]), weight

    def set_previewed(self, place: k.Value, match: Match, weight: k.Operand) -> None:
        self._data.store_wide(self._preview + 5 * place, [*match.p[:2], *match.q[:2], weight])

    def cells(self, index: k.Value) -> tuple[k.Value, k.Value]:
        return self._read(5, index), self._read(6, index)

    def transform(self, image: int) -> Vector:
        """The matrix that normalises an image's points."""
        x, y, scale = self._header[1 + 3 * image : 4 + 3 * image]
        return [scale, 0.0, -scale * x, 0.0, scale, -scale * y, 0.0, 0.0, 1.0]


def _point(points: tuple[k.Ref, k.Ref], row: k.Value, wanted: k.Value) -> tuple[list[k.Value], k.Value]:
    """A match's four coordinates, and whether they can be used. Zeros if not."""
    raw = [image.load(2 * row + axis, wanted) for image in points for axis in range(2)]
    for value in raw:
        wanted = wanted & k.is_finite(value) & (abs(value) < _FARTHEST)
    return [k.where(wanted, value, 0.0) for value in raw], wanted


def _spread(place: k.Value, places: int, count: k.Value) -> k.Value:
    """The match at a place in a subset. Steps of the golden ratio cover them, whatever pattern their order has."""
    turns = place.to(k.f32) * _GOLDEN
    return k.where(count > places, ((turns - k.floor(turns)) * count.to(k.f32)).to(count.dtype), place)


def _cells(raw: list[k.Value], threshold: k.Value) -> list[k.Value]:
    x0, y0, x1, y1 = (k.floor(value * (1 / _CELL / threshold)) for value in raw)
    return [x0 + 4093.0 * y0, x1 + 4093.0 * y1]


class _Repeats:
    """Finds the points that a large share of the matches have in common, from a subset of them: the probes.

    At most one such match is right, but a matrix that collapses an image onto the point, or puts an epipole there,
    fits them all and would outscore the true one. So together they get the weight of one match.
    """

    def __init__(
        self,
        points: tuple[k.Ref, k.Ref],
        first: k.Value,
        count: k.Value,
        threshold: k.Value,
    ) -> None:
        self._probes = k.shared(2 * _PROBES, k.f32)
        self._matches_per_probe = k.maximum(count.to(k.f32) * (1 / _PROBES), 1.0)
        for place in thread_groups.sweep(_PROBES):
            index = _spread(place, _PROBES, count)
            raw, usable = _point(points, first + index, index < count)
            with k.if_(place < _PROBES):
                for image, cell in enumerate(_cells(raw, threshold)):
                    # Cells are whole numbers, so an unusable probe's is no other's.
                    self._probes[image * _PROBES + place] = k.where(usable, cell, place.to(k.f32) + 0.5)
        k.barrier()
        crowded = k.var(0.0)
        for place in thread_groups.sweep(_PROBES):
            with k.if_(place < _PROBES):
                hits = self._hits([self._probes[place], self._probes[_PROBES + place]])
                crowded.set(crowded + (hits > _MOST_HITS).to(k.f32))
        self.exist = k.workgroup.totals([crowded.get()])[0] > 0.0

    def _hits(self, cells: list[k.Value]) -> k.Value:
        """How many probes share a match's cell, in the image where more do."""
        counts, at_once = [k.var(0, k.i32) for _ in cells], 16
        for first in k.loop(0, _PROBES, at_once):
            for image, (cell, total) in enumerate(zip(cells, counts, strict=True)):
                probes = self._probes.load_wide(image * _PROBES + first, at_once)
                total.set(total + k.add_up((probe == cell).to(k.i32) for probe in probes))
        return k.maximum(*counts)

    def weight(self, cells: list[k.Value], usable: k.Value) -> k.Value:
        """`usable` is 1 or 0."""
        weight = k.var(usable)
        with k.if_(self.exist):
            hits = self._hits(cells)
            weight.set(k.where(hits > _MOST_HITS, usable / (hits * self._matches_per_probe), usable))
        return weight.get()


@k.kernel(subgroup=True)
def fill_tables(
    tables: Tables,
    points: tuple[k.Ref, k.Ref],
    counts: k.Ref | None,
    capacity: k.Value,
    seed: k.Ref | k.Value,
    leaders: k.Ref,
    slots: k.Value,
) -> None:
    """Centre each image's points and scale them to a mean distance of 1, and clear the pair's `leaders`.

    Each pass leaves out what the one before found far away, so a few wild points cost the rest no precision.
    """
    _, pair = k.position()
    data, column, threshold = tables
    count = capacity if counts is None else k.clamp(counts[pair], 0, capacity)
    start = pair * (HEADER + COLUMNS * column)
    columns = [start + HEADER + column * n for n in range(COLUMNS)]
    for slot in thread_groups.sweep(slots):
        with k.if_(slot < slots):
            leaders[pair * slots + slot] = 0
    for index in thread_groups.sweep(count):
        raw, usable = _point(points, pair * capacity + index, index < count)
        for at, value in zip(columns, [*raw, usable.to(k.f32)], strict=False):
            data[at + index] = value

    centre, spread = [k.var(0.0) for _ in range(4)], [k.var(_FARTHEST) for _ in range(2)]
    for _ in k.loop(0, 4):
        sums = [k.var(0.0) for _ in range(7)]
        for index in thread_groups.sweep(count):
            offsets = [data[at + index] - middle for at, middle in zip(columns, centre, strict=False)]
            distances = [k.sqrt(x * x + y * y) for x, y in (offsets[:2], offsets[2:])]
            near = (distances[0] <= _STRAY * spread[0]) & (distances[1] <= _STRAY * spread[1])
            weight = k.where(near, data[columns[4] + index], 0.0)
            for total, term in zip(
                sums, [*(weight * value for value in offsets + distances), weight], strict=True
            ):
                total.set(total + term)
        *totals, number = k.workgroup.totals(sums)
        means = [total / k.maximum(number, 1.0) for total in totals]
        for middle, mean in zip(centre, means, strict=False):
            middle.set(middle + mean)
        for variable, mean in zip(spread, means[4:], strict=True):
            variable.set(k.maximum(mean, threshold))

    repeats = _Repeats(points, pair * capacity, count, threshold)
    scales = [1.0 / variable for variable in spread]
    with k.subgroup.once():
        number = seed[0] if isinstance(seed, k.Ref) else seed
        frame = [count.to(k.f32), *centre[:2], scales[0], *centre[2:], scales[1], number.to(k.f32)]
        for at, value in enumerate([*frame, repeats.exist.to(k.f32)]):
            data[start + at] = value

    def normalised(raw: list[k.Value], weight: k.Value) -> list[k.Value]:
        return [(value - centre[axis]) * scales[axis // 2] * weight for axis, value in enumerate(raw)]

    for place in thread_groups.sweep(PREVIEW):
        index = _spread(place, PREVIEW, count)
        raw, usable = _point(points, pair * capacity + index, index < count)
        weight = repeats.weight(_cells(raw, threshold), usable.to(k.f32))
        data.store_wide(start + _FRAME + 5 * place, [*normalised(raw, usable.to(k.f32)), weight])
    for index in thread_groups.sweep(count):
        *raw, usable = [data[at + index] for at in columns[:5]]
        cells = _cells(raw, threshold)
        for at, value in zip(
            columns, [*normalised(raw, usable), repeats.weight(cells, usable), *cells], strict=True
        ):
            data[at + index] = value
