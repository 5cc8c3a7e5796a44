"""The first kernel of a search, which fills the table of matches."""

from collections.abc import Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.lens import Lens
from tensight.geometry.match_table import (
    HEADER_LENGTH,
    SUBSET_SIZE,
    Kinds,
    MatchTables,
    Side,
    column_starts,
    halves,
    match_width,
    table_length,
)
from tensight.geometry.points import RAY
from tensight.geometry.vectors import Vector, accumulate, dot
from tensight.geometry.workgroups import workgroup_loop

_GOLDEN_RATIO = 0.6180339887
_PROBES = 64  # matches with which all are compared, to find points that many share
_MOST_HITS = 3  # probes that may share a cell by chance, or as one keypoint's orientations
# In mean distances from the centre. A point beyond it does not affect the normalisation.
_FARTHEST_POINT = 8.0


class _GivenMatches(NamedTuple):
    """A pair's matches as the search was given them."""

    kinds: Kinds
    points: tuple[k.Ref, k.Ref]
    first: k.Value
    size: k.Value
    thresholds: Sequence[k.Value]
    """On each side."""

    def load(self, index: k.Value) -> tuple[list[k.Value], k.Value]:
        """A match's coordinates, and whether they can be used. Zeros if not."""
        usable = index < self.size
        raw = [
            side.load(kind.width * (self.first + index) + axis, usable)
            for kind, side in zip(self.kinds, self.points, strict=True)
            for axis in range(kind.width)
        ]
        for kind, half in zip(self.kinds, halves(self.kinds, raw), strict=True):
            for value in half:
                usable = usable & k.is_finite(value) & (abs(value) < kind.largest)
        return [k.where(usable, value, 0.0) for value in raw], usable

    def cells(self, raw: Vector) -> list[k.Value]:
        return [
            self.kinds[n].cell(half, self.thresholds[n]) for n, half in enumerate(halves(self.kinds, raw))
        ]


def _subsample_index(position: k.Value, size: int, count: k.Value) -> k.Value:
    """The index of the match at a position in a subset of `size` out of `count`.

    Steps of the golden ratio cover the matches evenly, whatever pattern their order has.
    """
    phase = position.to(k.f32) * _GOLDEN_RATIO
    return k.where(count > size, ((phase - k.floor(phase)) * count.to(k.f32)).to(count.dtype), position)


class _RepeatedPoints:
    """Finds the points that a large share of the matches have in common, from a subset of them: the probes.

    At most one such match is right, but a matrix that collapses an image onto the point, or puts an epipole there,
    fits them all and would outscore the true one. So together they get the weight of one match.
    """

    def __init__(self, given: _GivenMatches) -> None:
        count = given.size
        self._probes = k.shared(2 * _PROBES, k.f32)
        self._matches_per_probe = k.maximum(count.to(k.f32) * (1 / _PROBES), 1.0)
        for probe in workgroup_loop(_PROBES):
            index = _subsample_index(probe, _PROBES, count)
            raw, usable = given.load(index)
            with k.if_(probe < _PROBES):
                for image, cell in enumerate(given.cells(raw)):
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


def _centres(given: _GivenMatches, data: k.Ref, columns: list[k.Value]) -> tuple[list[Vector], Vector]:
    """Each side's centre, and the mean distance from it.

    Each pass leaves out what the one before found far away, so a few wild points cost the rest no precision.
    """
    centres = [[k.var(0.0) for _ in range(kind.axes)] for kind in given.kinds]
    mean_distance, weights = [k.var(kind.largest) for kind in given.kinds], columns[match_width(given.kinds)]
    for _ in k.loop(0, 4):
        sums = [k.var(0.0) for _ in range(sum(map(len, centres)) + 3)]  # the offsets, 2 distances and a count
        for index in workgroup_loop(given.size):
            offsets = [
                [data[at + index] - middle for at, middle in zip(starts, centre, strict=False)]
                for starts, centre in zip(halves(given.kinds, columns), centres, strict=True)
            ]
            distances = [k.sqrt(dot(offset, offset)) for offset in offsets]
            near0, near1 = (distances[n] <= _FARTHEST_POINT * mean_distance[n] for n in range(2))
            weight = k.where(near0 & near1, data[weights + index], 0.0)
            accumulate(sums, [*(weight * value for value in offsets[0] + offsets[1] + distances), weight])
        *totals, included = k.workgroup.sums(sums)
        means = [total / k.maximum(included, 1.0) for total in totals]
        accumulate(centres[0] + centres[1], means[:-2])
        for variable, mean, threshold in zip(mean_distance, means[-2:], given.thresholds, strict=True):
            variable.set(k.maximum(mean, threshold))
    return list(centres), mean_distance


@k.kernel(subgroup=True)
def ransac_normalise(
    tables: MatchTables,
    points: tuple[k.Ref, k.Ref],
    lenses: k.Ref | None,
    counts: k.Ref | None,
    capacity: k.Value,
    seed: k.Ref | k.Value,
    best_keys: k.Ref,
    slots: k.Value,
    *,
    kinds: Kinds,
) -> None:
    """A workgroup fills a pair's table. It also clears the pair's `Hypotheses.best_keys`.

    `lenses` has two records for each pair, of which those of the sides with rays are read.
    """
    _, pair = k.position()
    data, column_length, threshold = tables
    count = capacity if counts is None else k.clamp(counts[pair], 0, capacity)
    start, width = pair * table_length(kinds, column_length), match_width(kinds)
    columns = column_starts(kinds, start, column_length)
    thresholds, is_fisheye = [threshold] * 2, [k.constant(0, k.f32)] * 2
    for side in range(2):
        if kinds[side] is RAY and lenses is not None:
            lens = Lens.load(lenses, 2 * pair + side)
            thresholds[side], is_fisheye[side] = threshold / lens.focal_length, lens.is_fisheye
    given = _GivenMatches(kinds, points, pair * capacity, count, thresholds)
    for slot in workgroup_loop(slots):
        with k.if_(slot < slots):
            best_keys[pair * slots + slot] = 0
    for index in workgroup_loop(count):
        raw, usable = given.load(index)
        for at, value in zip(columns, [*raw, usable.to(k.f32)], strict=False):
            data[at + index] = value
    centres, mean_distances = _centres(given, data, columns)
    repeats, scales = _RepeatedPoints(given), [1.0 / distance for distance in mean_distances]
    with k.subgroup.once():
        seed_value = seed[0] if isinstance(seed, k.Ref) else seed
        header = [count.to(k.f32), seed_value.to(k.f32), repeats.exist.to(k.f32)]
        for n in range(2):
            header += Side(centres[n][0], centres[n][1], scales[n], thresholds[n], is_fisheye[n])
        for offset, value in enumerate(header):
            data[start + offset] = value

    def normalised(raw: Vector, usable: k.Value) -> list[k.Value]:
        return [
            (value - centres[n][axis]) * scales[n] * usable if kinds[n].is_normalised else value
            for n, half in enumerate(halves(kinds, raw))
            for axis, value in enumerate(half)
        ]

    for position in workgroup_loop(SUBSET_SIZE):
        raw, usable = given.load(_subsample_index(position, SUBSET_SIZE, count))
        row = [*normalised(raw, usable.to(k.f32)), repeats.weight(given.cells(raw), usable.to(k.f32))]
        data.store_wide(start + HEADER_LENGTH + (width + 1) * position, row)
    for index in workgroup_loop(count):
        *raw, usable = [data[at + index] for at in columns[: width + 1]]
        cells = given.cells(raw)
        row = [*normalised(raw, usable), repeats.weight(cells, usable), *cells]
        for at, value in zip(columns, row, strict=True):
            data[at + index] = value
