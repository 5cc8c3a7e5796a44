"""Gives each keypoint the directions that its gradients crowd around."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.ops.compaction import compact, find_items
from tensight.vision.sift.detect import read_spot
from tensight.vision.sift.patch import SPACING, Patch, Scene

_WINDOW = 1.5  # the weighting's standard deviation, in sigmas
_REACH = 5  # samples to each side
_BINS = 36
_HARMONICS = 12
_SMOOTHING = 0.2  # radians
_PEAK_SHARE = 0.8
_MOST_PEAKS = 4
# A row of int32 for each kept spot: its number, how many peaks it has, and the bits of their angles in turns.
_SPOT, _COUNT, _TURNS, _ROW = 0, 1, 2, 2 + _MOST_PEAKS


class Oriented(NamedTuple):
    """A spot is listed once for each of its directions."""

    spots: Any
    turns: Any
    scores: Any
    capacity: Any


def _harmonics(patch: Patch) -> list[tuple[k.Var, k.Var]]:
    """The Fourier series of the histogram of gradient directions. Adding to a series needs no arctangent
    and no indexed write, and favours no direction.
    """
    series = [(k.var(0.0), k.var(0.0)) for _ in range(_HARMONICS + 1)]
    falloff, step = -0.5 * (SPACING / _WINDOW) ** 2, SPACING * patch.sigma
    for row in k.loop(-_REACH, _REACH + 1):
        row_weight = k.exp2((row * row).to(k.f32) * (falloff / math.log(2)))
        for column in range(-_REACH, _REACH + 1):
            dx, dy = patch.gradient(patch.x + column * step, patch.y + row * step)
            size, weight = k.sqrt(dx * dx + dy * dy), row_weight * math.exp(falloff * column**2)
            twice_cos = 2.0 * dx / k.maximum(size, 1e-20)
            terms = [(weight * size, k.constant(0, k.f32)), (weight * dx, weight * dy)]
            while len(terms) < len(series):
                (old_cos, old_sin), (cos, sin) = terms[-2:]
                terms.append((twice_cos * cos - old_cos, twice_cos * sin - old_sin))
            for (cos_total, sin_total), (cos, sin) in zip(series, terms, strict=True):
                cos_total.set(cos_total + cos)
                sin_total.set(sin_total + sin)
    return series


@k.kernel(block=(32, 1), padded=True)
def _find_peaks(peaks: k.Ref, kept: k.Ref, live: k.Ref, scene: Scene) -> None:
    item, _ = k.position()
    with k.if_(item < live[0]):
        series = _harmonics(Patch(scene, kept[item]))
        histogram, highest = k.local(_BINS, k.f32), k.var(0.0)
        for bin_ in k.loop(0, _BINS):
            cos, sin = base_cos, base_sin = k.cos_sin(bin_ * (1 / _BINS))
            height = 0.5 * series[0][0]
            for order, (cos_total, sin_total) in enumerate(series[1:], start=1):
                damping = math.exp(-0.5 * (order * _SMOOTHING) ** 2)
                height = height + cos_total * (cos * damping) + sin_total * (sin * damping)
                cos, sin = cos * base_cos - sin * base_sin, sin * base_cos + cos * base_sin
            histogram[bin_] = height
            highest.set(k.maximum(highest, height))
        count = k.var(0, k.i32)
        for bin_ in k.loop(0, _BINS):
            before, height, after = (histogram[(bin_ + shift) % _BINS] for shift in (_BINS - 1, 0, 1))
            is_peak = (height > before) & (height >= after) & (height >= _PEAK_SHARE * highest)
            with k.if_(is_peak & k.is_finite(height) & (count < _MOST_PEAKS)):
                turn = (bin_ + 0.5 * (before - after) / ((before - height) + (after - height))) * (1 / _BINS)
                peaks[item * _ROW + _TURNS + count] = (turn - k.floor(turn)).bits(k.i32)
                count.set(count + 1)
        peaks.store_wide(item * _ROW + _SPOT, [kept[item], count])


def _was_kept(spots: k.Ref, spot: k.Value) -> k.Value:
    return read_spot(spots, spot).score > 0.0


def _count_peaks(sources: tuple[k.Ref, k.Ref], item: k.Value) -> k.Value:
    return sources[0][item * _ROW + _COUNT]


def _list_peaks(sources: tuple[k.Ref, k.Ref], out: Oriented, item: k.Value, slot: k.Value) -> None:
    peaks, spots = sources
    spot, count = peaks.load_wide(item * _ROW + _SPOT, 2)
    for peak in k.loop(0, k.minimum(count, out.capacity - slot)):
        out.spots[slot + peak] = spot
        out.turns[slot + peak] = peaks[item * _ROW + _TURNS + peak].bits(k.f32)
        out.scores[slot + peak] = read_spot(spots, spot).score


def orient(scene: Scene, live: Array, total: Array) -> Oriented:
    """The directions of the first `live[0]` spots. `total[0]` gets their count, which may overflow."""
    device, capacity = live.device, len(scene.spots)
    kept, survivors, peaks = (empty(shape, k.i32, device) for shape in ((capacity,), (1,), (capacity, _ROW)))
    find_items(_was_kept, scene.spots, kept, survivors, live)
    launch(_find_peaks, capacity, peaks, kept, survivors, scene)
    spots, turns, scores = (empty((capacity,), dtype, device) for dtype in (k.i32, k.f32, k.f32))
    oriented = Oriented(spots, turns, scores, capacity)
    compact(capacity, _count_peaks, (peaks, scene.spots), _list_peaks, oriented, total, survivors)
    return oriented
