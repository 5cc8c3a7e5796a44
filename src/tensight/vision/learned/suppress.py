"""Non-maximum suppression of a score map, as SuperPoint and ALIKE define it."""

from collections.abc import Callable
from functools import reduce
from typing import TypeAlias

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch

_ROWS_PER_THREAD = 8
_EXTRA_ROUNDS = 2

_Epilogue: TypeAlias = Callable[[k.Value, k.Value, k.Value], k.Value]
"""(a pixel, the maximum of the window around it, the same pixel of another map) -> the result there."""


@k.kernel(block=(32, 4))
def _max_filter(
    out: k.Ref,
    source: k.Ref,
    other: k.Ref | None,
    width: k.Value,
    height: k.Value,
    *,
    radius: int,
    epilogue: _Epilogue,
) -> None:
    """A thread computes several rows of one column. It is fast because their windows share each row's maximum."""
    x, band = k.position()
    shifts = range(-radius, radius + 1)
    inside = [(x + shift >= 0) & (x + shift < width) for shift in shifts]
    centres, maxima = [], []
    for row in range(-radius, _ROWS_PER_THREAD + radius):
        start = k.clamp(band * _ROWS_PER_THREAD + row, 0, height - 1) * width + x
        values = [source.load(start + shift, mask) for shift, mask in zip(shifts, inside, strict=True)]
        centres.append(values[radius])
        maxima.append(reduce(k.maximum, values))
    for row in range(_ROWS_PER_THREAD):
        y = band * _ROWS_PER_THREAD + row
        with k.if_(y < height):
            other_pixel = k.constant(0, k.f32) if other is None else other[y * width + x]
            window_max = reduce(k.maximum, maxima[row : row + len(shifts)])
            out[y * width + x] = epilogue(centres[row + radius], window_max, other_pixel)


def _add_peaks(score: k.Value, window_max: k.Value, kept: k.Value) -> k.Value:
    return k.where((score == window_max) & (score > 0.0), score, kept)


def _clear_near_peaks(_: k.Value, max_kept: k.Value, score: k.Value) -> k.Value:
    return k.where(max_kept > 0.0, 0.0, score)


def suppress(scores: Array, radius: int) -> Array:
    """A contiguous (H, W) map with all but its positive peaks set to zero.

    A peak is the maximum within `radius`. Two more rounds recover pixels whose stronger neighbour was itself
    suppressed: each clears the scores within `radius` of the peaks so far, and adds the peaks of what is left.
    """
    height, width = scores.shape

    def filtered(epilogue: _Epilogue, source: Array, other: Array | None) -> Array:
        out = empty(scores.shape, k.f32, scores.device)
        grid = (width, ceil_div(height, _ROWS_PER_THREAD))
        launch(_max_filter, grid, out, source, other, width, height, radius=radius, epilogue=epilogue)
        return out

    kept = filtered(_add_peaks, scores, None)
    for _ in range(_EXTRA_ROUNDS):
        kept = filtered(_add_peaks, filtered(_clear_near_peaks, kept, scores), kept)
    return kept
