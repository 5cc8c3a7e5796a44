"""Non-maximum suppression of a score map, as SuperPoint and ALIKE define it."""

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch

_ROWS = 8  # for each item, which share their rows' maxima
_RECOVERIES = 2

_Rule: TypeAlias = Callable[[k.Value, k.Value, k.Value], k.Value]
"""(a pixel, the maximum around it, the same pixel of another map) -> the result there."""


@k.kernel(block=(32, 4))
def _sweep(
    out: k.Ref,
    source: k.Ref,
    other: k.Ref | None,
    width: k.Value,
    height: k.Value,
    *,
    radius: int,
    rule: _Rule,
) -> None:
    x, band = k.position()
    shifts = range(-radius, radius + 1)
    inside = [(x + shift >= 0) & (x + shift < width) for shift in shifts]
    centres, maxima = [], []
    for row in range(-radius, _ROWS + radius):
        start = k.clamp(band * _ROWS + row, 0, height - 1) * width + x
        values = [source.load(start + shift, mask) for shift, mask in zip(shifts, inside, strict=True)]
        centres.append(values[radius])
        maxima.append(reduce(k.maximum, values))
    for row in range(_ROWS):
        y = band * _ROWS + row
        with k.if_(y < height):
            beside = k.constant(0, k.f32) if other is None else other[y * width + x]
            peak = reduce(k.maximum, maxima[row : row + len(shifts)])
            out[y * width + x] = rule(centres[row + radius], peak, beside)


def _add_peaks(score: k.Value, peak: k.Value, kept: k.Value) -> k.Value:
    return k.where((score == peak) & (score > 0.0), score, kept)


def _clear_near(_: k.Value, nearest_kept: k.Value, score: k.Value) -> k.Value:
    return k.where(nearest_kept > 0.0, 0.0, score)


def suppress(scores: Array, radius: int) -> Array:
    """A contiguous (H, W) map with all but its positive peaks set to zero.

    A peak is the maximum within `radius`. Pixels that lost only to a neighbour which itself lost get two more
    chances, against what lies outside the reach of the peaks found so far.
    """
    height, width = scores.shape

    def sweep(rule: _Rule, source: Array, other: Array | None) -> Array:
        out = empty(scores.shape, k.f32, scores.device)
        grid = (width, ceil_div(height, _ROWS))
        launch(_sweep, grid, out, source, other, width, height, radius=radius, rule=rule)
        return out

    kept = sweep(_add_peaks, scores, None)
    for _ in range(_RECOVERIES):
        kept = sweep(_add_peaks, sweep(_clear_near, kept, scores), kept)
    return kept
