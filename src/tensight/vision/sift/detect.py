"""Finds the extrema of the differences of Gaussians, and refines them to a fraction of a pixel and a level."""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.compact import compact
from tensight.array import Array, empty, launch
from tensight.vision.sift.tiles import (
    BASE_SIGMA,
    BORDER,
    LAYERS,
    LEVELS,
    ROWS_PER_WORD,
    Tile,
    from_table,
    marked_by,
)

CONTRAST = 0.04 / LEVELS
"""The default for the least refined difference of Gaussians, with white at 1."""
_EDGE_RATIO = 10.0
_FITS = 3
_SETTLED = 0.6  # a little over a half, so that a peak between two samples does not hop between them
_GROUP = 32  # words of marks that are found together. It divides every pitch
_COLUMNS = {"cpu": 1, "cuda": 4, "webgpu": 4}  # that an item marks; neighbours share their loads


class Spot(NamedTuple):
    """A refined extremum, in its tile's pixels. It is stored as a row of floats."""

    x: k.Value
    y: k.Value
    sigma: k.Value
    score: k.Value
    """0 if it was rejected."""
    tile: k.Value
    layer: k.Value
    """The one nearest in scale."""


def read_spot(spots: k.Ref, number: k.Value) -> Spot:
    return Spot(*spots.load_wide(number * len(Spot._fields), len(Spot._fields)))


class _Column:
    """Holds, for each level, the greatest and least of the last rows' 3 x 3 neighbourhoods."""

    def __init__(self) -> None:
        self._held = [[k.var(0.0) for _ in range(5)] for _ in range(LEVELS)]

    def advance(self, differences: Sequence[Sequence[k.Value]], least: k.Value) -> k.Value:
        """Take three pixels of each layer's next row. Gives a bit for each level with an extremum in the last."""
        highs, lows = ([pick(*three) for three in differences] for pick in (k.maximum, k.minimum))
        found = k.constant(0, k.i32)
        for level, (centre, last_high, two_high, last_low, two_low) in enumerate(self._held):
            high, low = k.maximum(*highs[level : level + 3]), k.minimum(*lows[level : level + 3])
            is_extreme = (centre >= k.maximum(high, two_high)) | (centre <= k.minimum(low, two_low))
            found = k.where(is_extreme & (abs(centre) >= least), found | 1 << level, found)
            two_high.set(k.maximum(last_high, high))
            two_low.set(k.minimum(last_low, low))
            last_high.set(high)
            last_low.set(low)
            centre.set(differences[level + 1][1])
        return found


@k.kernel(block=(8, 16), padded=True)
def _mark(marks: k.Ref, pyramid: k.Ref, table: k.Ref, tiles: k.Value, contrast: k.Value, *, run: int) -> None:
    """An item walks down a strip of `run` columns."""
    within, group = k.position()
    tile = from_table(table, marked_by(table, tiles, group * _GROUP))
    first = group * _GROUP - tile.first_word
    x, top = first % tile.pitch + within * run, tile.top + first // tile.pitch * ROWS_PER_WORD
    columns, words = [_Column() for _ in range(run)], [k.var(0, k.i32) for _ in range(run)]
    for row in k.loop(-2, ROWS_PER_WORD):
        near = []
        for layer in range(LAYERS):
            at = tile.start + layer * tile.layer_size + (top + row + 1) * tile.pitch + x
            pyramid.prefetch(at + 40)
            near.append([pyramid[at - 1], *pyramid.load_wide(at, run, aligned=True), pyramid[at + run]])
        differences = [list(map(k.Value.__sub__, upper, lower)) for lower, upper in pairwise(near)]
        found = [
            column.advance([line[at : at + 3] for line in differences], 0.8 * contrast)
            for at, column in enumerate(columns)
        ]
        with k.if_((row >= 0) & (top + row < tile.bottom)):
            for word, bits in zip(words, found, strict=True):
                word.set(word | bits << row * LEVELS)
    in_core = [k.where((x + at >= tile.left) & (x + at < tile.right), words[at], 0) for at in range(run)]
    marks.store_wide(group * _GROUP + within * run, in_core, aligned=True)


def _count_marks(marks: k.Ref, word: k.Value) -> k.Value:
    return k.popcount(marks[word])


def _list_marks(marks: k.Ref, out: tuple[k.Ref, k.Value], word: k.Value, slot: k.Value) -> None:
    listed, capacity = out
    left, at = k.var(marks[word]), k.var(slot)
    with k.while_(lambda: (left != 0) & (at < capacity)):
        listed[at] = word * 32 + k.popcount((left & -left) - 1)
        left.set(left & left - 1)
        at.set(at + 1)


class _Fit(NamedTuple):
    """A quadratic through a sample's neighbours."""

    offset: list[k.Value]
    """To its extremum: x, y and level."""
    contrast: k.Value
    is_edge: k.Value
    is_repeat: k.Value
    """Whether an earlier neighbour has the same value, and so marks the same extremum."""


def _fit(pyramid: k.Ref, tile: Tile, x: k.Value, y: k.Value, level: k.Value) -> _Fit:
    corner = tile.start + (level - 1) * tile.layer_size + (y - 1) * tile.pitch + x - 1
    near = [
        [pyramid.load_wide(corner + layer * tile.layer_size + row * tile.pitch, 3) for row in range(3)]
        for layer in range(4)
    ]
    cube = {
        (u - 1, v - 1, s - 1): near[s + 1][v][u] - near[s][v][u] for s, v, u in product(range(3), repeat=3)
    }

    def at(*moves: tuple[int, int]) -> k.Value:
        u, v, s = (dict(moves).get(axis, 0) for axis in range(3))
        return cube[u, v, s]

    centre = at()
    slope = [(at((axis, 1)) - at((axis, -1))) * 0.5 for axis in range(3)]
    xx, yy, ss = (at((axis, 1)) + at((axis, -1)) - 2.0 * centre for axis in range(3))
    xy, xs, ys = (
        (at((a, 1), (b, 1)) - at((a, 1), (b, -1)) - at((a, -1), (b, 1)) + at((a, -1), (b, -1))) * 0.25
        for a, b in ((0, 1), (0, 2), (1, 2))
    )
    flat = xx * yy - xy * xy
    adjugate = [
        [yy * ss - ys * ys, xs * ys - xy * ss, xy * ys - xs * yy],
        [xs * ys - xy * ss, xx * ss - xs * xs, xy * xs - xx * ys],
        [xy * ys - xs * yy, xy * xs - xx * ys, flat],
    ]
    determinant = k.add_up(map(k.Value.__mul__, adjugate[0], (xx, xy, xs)))
    inverse = -1.0 / k.where(abs(determinant) > 1e-30, determinant, 1e-30)
    offset = [k.add_up(map(k.Value.__mul__, row, slope)) * inverse for row in adjugate]
    earlier = list(cube.values())[: len(cube) // 2]
    return _Fit(
        offset,
        abs(centre + 0.5 * k.add_up(map(k.Value.__mul__, slope, offset))),
        (xx + yy) * (xx + yy) * _EDGE_RATIO >= (_EDGE_RATIO + 1) ** 2 * flat,
        k.minimum(*(abs(other - centre) for other in earlier)) == 0.0,
    )


@k.kernel(block=(64, 1), padded=True)
def _refine(
    spots: k.Ref,
    listed: k.Ref,
    live: k.Ref,
    capacity: k.Value,
    pyramid: k.Ref,
    table: k.Ref,
    tiles: k.Value,
    mask: tuple[k.Ref, k.Value] | None,
    contrast: k.Value,
) -> None:
    item, _ = k.position()
    with k.if_(item < k.minimum(live[0], capacity)):
        word, bit = listed[item] >> 5, listed[item] & 31
        number = marked_by(table, tiles, word)
        tile = from_table(table, number)
        word = word - tile.first_word
        y = tile.top + word // tile.pitch * ROWS_PER_WORD + bit // LEVELS
        sample = [k.var(word % tile.pitch), k.var(y), k.var(bit % LEVELS + 1)]
        exact, score, fits = [k.var(0.0) for _ in sample], k.var(0.0), k.var(0)

        def goes_on() -> k.Value:
            return (
                (fits < _FITS)
                & tile.holds(sample[0], sample[1], BORDER)
                & (sample[2] >= 1)
                & (sample[2] <= LEVELS)
            )

        with k.while_(goes_on):
            fit = _fit(pyramid, tile, *sample)
            settled = k.maximum(*map(abs, fit.offset)) < _SETTLED
            usable = k.is_finite(fit.contrast) & ~(fit.is_repeat & (fits == 0))
            score.set(
                k.where(settled & usable & (fit.contrast >= contrast) & ~fit.is_edge, fit.contrast, 0.0)
            )
            fits.set(k.where(settled | ~usable, _FITS, fits + 1))
            for whole, position, offset in zip(sample, exact, fit.offset, strict=True):
                position.set(whole + offset)
                whole.set(whole + (offset >= _SETTLED).to(k.i32) - (offset <= -_SETTLED).to(k.i32))
        if mask is not None:
            with k.if_(score > 0.0):
                column, row = (k.rint(at).to(k.i32) for at in tile.to_image(exact[0], exact[1]))
                score.set(k.where(mask[0][row * mask[1] + column] != 0, score, 0.0))
        sigma = BASE_SIGMA * k.exp2(k.clamp(exact[2], 0.0, LAYERS) * (1 / LEVELS))
        spots.store_wide(item * len(Spot._fields), Spot(exact[0], exact[1], sigma, score, number, sample[2]))


def detect(
    pyramid: Array,
    tiles: Sequence[Tile],
    table: Array,
    mask: Array | None,
    contrast: float,
    capacity: int,
    total: Array,
) -> Array:
    """A `Spot` for each extremum, in a fixed order. `total[0]` gets their count, which may overflow."""
    device = pyramid.device
    marks, run = empty((tiles[-1].first_word + tiles[-1].words,), k.i32, device), _COLUMNS[device.kind]
    launch(_mark, (_GROUP // run, len(marks) // _GROUP), marks, pyramid, table, len(tiles), contrast, run=run)
    listed = empty((capacity,), k.i32, device)
    compact(len(marks), _count_marks, marks, _list_marks, (listed, capacity), total)
    spots = empty((capacity, len(Spot._fields)), k.f32, device)
    masking = None if mask is None else (mask, mask.shape[1])
    launch(_refine, capacity, spots, listed, total, capacity, pyramid, table, len(tiles), masking, contrast)
    return spots
