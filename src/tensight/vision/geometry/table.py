"""The table that each pair's matches are searched in: normalised, a column after another, padded with zeros."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.ops.rounding import round_up
from tensight.vision.geometry import crew
from tensight.vision.geometry.models import Match, Thresholds
from tensight.vision.geometry.vectors import Vector

PREVIEW = 256
"""The most matches that a sample's matrix is scored on."""
_FRAME = 8
"""Floats before the preview: the count, each image's centre and scale, and the seed."""
HEADER = _FRAME + 5 * PREVIEW
"""Floats before the columns. The preview holds the first five columns of some matches, a match after another."""
COLUMNS = 7
"""x and y in each image; 1 for a usable match; its cell in each image."""
NEIGHBOURS = 64
"""How many of the matches that follow one are compared with it, to find repeats."""

SEEDS = 2**24 - 3
"""Seeds are kept modulo this prime, which a float32 holds."""

_FARTHEST = 1e9
_GOLDEN = 0.6180339887
_CELL = 2.0  # thresholds
_STRAY = 8.0  # mean distances from the centre


def column_length(capacity: int) -> int:
    return int(round_up(capacity, crew.WIDEST)) + NEIGHBOURS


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
        first, second = (tables.threshold * scale for scale in self._header[3::3])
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

    def usable(self, index: k.Value) -> k.Value:
        """1, or 0 for padding and for a match that is not finite."""
        return self._read(4, index)

    def previewed(self, place: k.Value) -> tuple[Match, k.Value]:
        """A match of the preview, and whether it is usable."""
        x0, y0, x1, y1, usable = self._data.load_wide(self._preview + 5 * place, 5)
        return Match([x0, y0, 1], [x1, y1, 1]), usable

    def set_previewed(self, place: k.Value, match: Match, usable: k.Operand) -> None:
        self._data.store_wide(self._preview + 5 * place, [*match.p[:2], *match.q[:2], usable])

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


@k.kernel(team=True)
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
    for slot in crew.sweep(slots):
        with k.if_(slot < slots):
            leaders[pair * slots + slot] = 0
    for index in crew.sweep(count):
        raw, usable = _point(points, pair * capacity + index, index < count)
        for at, value in zip(columns, [*raw, usable.to(k.f32)], strict=False):
            data[at + index] = value

    add_up = crew.Adder(7)
    centre, spread = [k.var(0.0) for _ in range(4)], [k.var(_FARTHEST) for _ in range(2)]
    for _ in k.loop(0, 4):
        sums = [k.var(0.0) for _ in range(7)]
        for index in crew.sweep(count):
            offsets = [data[at + index] - middle for at, middle in zip(columns, centre, strict=False)]
            distances = [k.sqrt(x * x + y * y) for x, y in (offsets[:2], offsets[2:])]
            near = (distances[0] <= _STRAY * spread[0]) & (distances[1] <= _STRAY * spread[1])
            weight = k.where(near, data[columns[4] + index], 0.0)
            for total, term in zip(
                sums, [*(weight * value for value in offsets + distances), weight], strict=True
            ):
                total.set(total + term)
        *totals, number = add_up(sums)
        means = [total / k.maximum(number, 1.0) for total in totals]
        for middle, mean in zip(centre, means, strict=False):
            middle.set(middle + mean)
        for variable, mean in zip(spread, means[4:], strict=True):
            variable.set(k.maximum(mean, threshold))

    scales = [1.0 / variable for variable in spread]
    with k.team.once():
        number = seed[0] if isinstance(seed, k.Ref) else seed
        frame = [count.to(k.f32), *centre[:2], scales[0], *centre[2:], scales[1], number.to(k.f32)]
        for at, value in enumerate(frame):
            data[start + at] = value

    def normalised(raw: list[k.Value], weight: k.Value) -> list[k.Value]:
        return [(value - centre[axis]) * scales[axis // 2] * weight for axis, value in enumerate(raw)]

    for place in crew.sweep(PREVIEW):
        # Steps of the golden ratio spread the preview over the matches, whatever pattern their order has.
        turns = place.to(k.f32) * _GOLDEN
        index = k.where(count > PREVIEW, ((turns - k.floor(turns)) * count.to(k.f32)).to(count.dtype), place)
        raw, usable = _point(points, pair * capacity + index, index < count)
        data.store_wide(start + _FRAME + 5 * place, [*normalised(raw, usable.to(k.f32)), usable.to(k.f32)])
    for index in crew.sweep(count):
        raw = [data[at + index] for at in columns[:4]]
        for at, value in zip(columns, normalised(raw, data[columns[4] + index]), strict=False):
            data[at + index] = value
        x0, y0, x1, y1 = (k.floor(value * (1 / _CELL / threshold)) for value in raw)
        data[columns[5] + index], data[columns[6] + index] = x0 + 4093.0 * y0, x1 + 4093.0 * y1
