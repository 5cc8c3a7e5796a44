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
    OctaveTile,
    from_table,
    tile_of_word,
)

_EDGE_RATIO = 10.0  # of the principal curvatures, from which an extremum counts as an edge
_MAX_FITS = 3
# A fit has converged if no offset reaches this. It is a little over a half, so that a peak between two samples does
# not hop between them.
_CONVERGED_OFFSET = 0.6
# Neighbouring words of the bitmask that one row of threads computes. It divides every pitch.
_WORDS_PER_GROUP = 32
_COLUMNS_PER_THREAD = {"cpu": 1, "cuda": 4, "webgpu": 4}  # neighbouring columns share their loads


class Extremum(NamedTuple):
    """A refined extremum, in its tile's pixels. It is stored as a row of floats."""

    x: k.Value
    y: k.Value
    sigma: k.Value
    score: k.Value
    """0 if it was rejected."""
    tile: k.Value
    layer: k.Value
    """The layer nearest in scale."""


def read_extremum(extrema: k.Ref, number: k.Value) -> Extremum:
    return Extremum(*extrema.load_wide(number * len(Extremum._fields), len(Extremum._fields)))


class _SlidingWindow:
    """A 3 x 3 x 3 window that slides down one column of pixels, at every level.

    For each level it keeps the last row's centre, and the greatest and least neighbour in the last row and in the last
    two. So each row is loaded only once.
    """

    def __init__(self) -> None:
        self._state = [[k.var(0.0) for _ in range(5)] for _ in range(LEVELS)]

    def advance(self, differences: Sequence[Sequence[k.Value]], threshold: k.Value) -> k.Value:
        """Take three pixels of each difference's next row. Returns a bit for each level whose last row is extreme."""
        highs, lows = ([pick(*three) for three in differences] for pick in (k.maximum, k.minimum))
        found = k.constant(0, k.i32)
        for level, (centre, last_high, two_high, last_low, two_low) in enumerate(self._state):
            high, low = k.maximum(*highs[level : level + 3]), k.minimum(*lows[level : level + 3])
            is_extreme = (centre >= k.maximum(high, two_high)) | (centre <= k.minimum(low, two_low))
            found = k.where(is_extreme & (abs(centre) >= threshold), found | 1 << level, found)
            two_high.set(k.maximum(last_high, high))
            two_low.set(k.minimum(last_low, low))
            last_high.set(high)
            last_low.set(low)
            centre.set(differences[level + 1][1])
        return found


@k.kernel(block=(8, 16), padded=True)
def _sift_flag_extrema(
    bitmask: k.Ref, pyramid: k.Ref, table: k.Ref, tile_count: k.Value, contrast: k.Ref, *, per_thread: int
) -> None:
    """A thread computes `per_thread` words of the bitmask, by walking down that many neighbouring columns."""
    thread, group = k.position()
    tile = from_table(table, tile_of_word(table, tile_count, group * _WORDS_PER_GROUP))
    first = group * _WORDS_PER_GROUP - tile.first_word
    x, top = first % tile.pitch + thread * per_thread, tile.top + first // tile.pitch * ROWS_PER_WORD
    # The threshold is lower here, since refinement may raise the contrast that is measured at a sample.
    threshold = 0.8 * contrast[0]
    columns = [_SlidingWindow() for _ in range(per_thread)]
    words = [k.var(0, k.i32) for _ in range(per_thread)]
    for row in k.loop(-2, ROWS_PER_WORD):
        near = []
        for layer in range(LAYERS):
            at = tile.start + layer * tile.layer_size + (top + row + 1) * tile.pitch + x
            pyramid.prefetch(at + 40)
            near.append(
                [pyramid[at - 1], *pyramid.load_wide(at, per_thread, aligned=True), pyramid[at + per_thread]]
            )
        differences = [list(map(k.Value.__sub__, upper, lower)) for lower, upper in pairwise(near)]
        found = [
            column.advance([pixels[at : at + 3] for pixels in differences], threshold)
            for at, column in enumerate(columns)
        ]
        with k.if_((row >= 0) & (top + row < tile.bottom)):
            for word, bits in zip(words, found, strict=True):
                word.set(word | bits << row * LEVELS)
    in_core = [
        k.where((x + at >= tile.left) & (x + at < tile.right), words[at], 0) for at in range(per_thread)
    ]
    bitmask.store_wide(group * _WORDS_PER_GROUP + thread * per_thread, in_core, aligned=True)


def _count_flags(bitmask: k.Ref, word: k.Value) -> k.Value:
    return k.popcount(bitmask[word])


def _emit_flags(bitmask: k.Ref, out: tuple[k.Ref, k.Value], word: k.Value, slot: k.Value) -> None:
    """List the position in the bitmask of each of a word's set bits, lowest first."""
    candidates, capacity = out
    bits, at = k.var(bitmask[word]), k.var(slot)
    with k.while_(lambda: (bits != 0) & (at < capacity)):
        candidates[at] = word * 32 + k.popcount((bits & -bits) - 1)
        bits.set(bits & bits - 1)
        at.set(at + 1)


class _QuadraticFit(NamedTuple):
    """A quadratic through a sample's neighbours."""

    offset: list[k.Value]
    """To its extremum: x, y and level."""
    contrast: k.Value
    is_edge: k.Value
    is_duplicate: k.Value
    """Whether an earlier neighbour has the same value, and so flagged the same extremum."""


def _fit_quadratic(pyramid: k.Ref, tile: OctaveTile, x: k.Value, y: k.Value, level: k.Value) -> _QuadraticFit:
    corner = tile.start + (level - 1) * tile.layer_size + (y - 1) * tile.pitch + x - 1
    near = [
        [pyramid.load_wide(corner + layer * tile.layer_size + row * tile.pitch, 3) for row in range(3)]
        for layer in range(4)
    ]
    cube = {
        (u - 1, v - 1, s - 1): near[s + 1][v][u] - near[s][v][u] for s, v, u in product(range(3), repeat=3)
    }

    def at(*moves: tuple[int, int]) -> k.Value:
        """The difference of Gaussians after each (axis, step) from the centre."""
        u, v, s = (dict(moves).get(axis, 0) for axis in range(3))
        return cube[u, v, s]

    centre = at()
    slope = [(at((axis, 1)) - at((axis, -1))) * 0.5 for axis in range(3)]
    xx, yy, ss = (at((axis, 1)) + at((axis, -1)) - 2.0 * centre for axis in range(3))
    xy, xs, ys = (
        (at((a, 1), (b, 1)) - at((a, 1), (b, -1)) - at((a, -1), (b, 1)) + at((a, -1), (b, -1))) * 0.25
        for a, b in ((0, 1), (0, 2), (1, 2))
    )
    # The offset solves hessian @ offset = -slope, by Cramer's rule.
    spatial_determinant = xx * yy - xy * xy
    adjugate = [
        [yy * ss - ys * ys, xs * ys - xy * ss, xy * ys - xs * yy],
        [xs * ys - xy * ss, xx * ss - xs * xs, xy * xs - xx * ys],
        [xy * ys - xs * yy, xy * xs - xx * ys, spatial_determinant],
    ]
    determinant = k.add_up(map(k.Value.__mul__, adjugate[0], (xx, xy, xs)))
    inverse = -1.0 / k.where(abs(determinant) > 1e-30, determinant, 1e-30)
    offset = [k.add_up(map(k.Value.__mul__, row, slope)) * inverse for row in adjugate]
    earlier = list(cube.values())[: len(cube) // 2]
    return _QuadraticFit(
        offset,
        abs(centre + 0.5 * k.add_up(map(k.Value.__mul__, slope, offset))),
        (xx + yy) * (xx + yy) * _EDGE_RATIO >= (_EDGE_RATIO + 1) ** 2 * spatial_determinant,
        k.minimum(*(abs(other - centre) for other in earlier)) == 0.0,
    )


@k.kernel(block=(64, 1), padded=True)
def _sift_refine_extrema(
    extrema: k.Ref,
    candidates: k.Ref,
    count: k.Ref,
    capacity: k.Value,
    pyramid: k.Ref,
    table: k.Ref,
    tile_count: k.Value,
    mask: tuple[k.Ref, k.Value] | None,
    contrast: k.Ref,
) -> None:
    """A thread refines one candidate: it fits a quadratic, and moves to the next sample if that is nearer."""
    thread, _ = k.position()
    with k.if_(thread < k.minimum(count[0], capacity)):
        word, bit = candidates[thread] >> 5, candidates[thread] & 31
        number = tile_of_word(table, tile_count, word)
        tile = from_table(table, number)
        word = word - tile.first_word
        y = tile.top + word // tile.pitch * ROWS_PER_WORD + bit // LEVELS
        sample = [k.var(word % tile.pitch), k.var(y), k.var(bit % LEVELS + 1)]
        exact, score, fits = [k.var(0.0) for _ in sample], k.var(0.0), k.var(0)

        def keep_fitting() -> k.Value:
            return (
                (fits < _MAX_FITS)
                & tile.is_inside(sample[0], sample[1], BORDER)
                & (sample[2] >= 1)
                & (sample[2] <= LEVELS)
            )

        with k.while_(keep_fitting):
            fit = _fit_quadratic(pyramid, tile, *sample)
            converged = k.maximum(*map(abs, fit.offset)) < _CONVERGED_OFFSET
            usable = k.is_finite(fit.contrast) & ~(fit.is_duplicate & (fits == 0))
            score.set(
                k.where(converged & usable & (fit.contrast >= contrast[0]) & ~fit.is_edge, fit.contrast, 0.0)
            )
            fits.set(k.where(converged | ~usable, _MAX_FITS, fits + 1))
            for whole, position, offset in zip(sample, exact, fit.offset, strict=True):
                position.set(whole + offset)
                whole.set(
                    whole + (offset >= _CONVERGED_OFFSET).to(k.i32) - (offset <= -_CONVERGED_OFFSET).to(k.i32)
                )
        if mask is not None:
            with k.if_(score > 0.0):
                column, row = (k.rint(at).to(k.i32) for at in tile.to_image(exact[0], exact[1]))
                score.set(k.where(mask[0][row * mask[1] + column] != 0, score, 0.0))
        sigma = BASE_SIGMA * k.exp2(k.clamp(exact[2], 0.0, LAYERS) * (1 / LEVELS))
        extrema.store_wide(
            thread * len(Extremum._fields), Extremum(exact[0], exact[1], sigma, score, number, sample[2])
        )


def detect(
    pyramid: Array,
    tiles: Sequence[OctaveTile],
    table: Array,
    mask: Array | None,
    contrast: Array,
    capacity: int,
    total: Array,
) -> Array:
    """An `Extremum` for each candidate, in a fixed order. `total[0]` gets their count, which may exceed `capacity`.

    `contrast[0]` is the least refined difference of Gaussians, with white at 1.
    """
    device = pyramid.device
    bitmask = empty((tiles[-1].first_word + tiles[-1].words,), k.i32, device)
    per_thread = _COLUMNS_PER_THREAD[device.kind]
    launch(
        _sift_flag_extrema,
        (_WORDS_PER_GROUP // per_thread, bitmask.size // _WORDS_PER_GROUP),
        bitmask,
        pyramid,
        table,
        len(tiles),
        contrast,
        per_thread=per_thread,
    )
    candidates = empty((capacity,), k.i32, device)
    compact(bitmask.size, _count_flags, bitmask, _emit_flags, (candidates, capacity), total)
    extrema = empty((capacity, len(Extremum._fields)), k.f32, device)
    masking = None if mask is None else (mask, mask.shape[1])
    launch(
        _sift_refine_extrema,
        capacity,
        extrema,
        candidates,
        total,
        capacity,
        pyramid,
        table,
        len(tiles),
        masking,
        contrast,
    )
    return extrema
