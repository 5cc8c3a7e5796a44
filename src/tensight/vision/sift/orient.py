"""Gives each keypoint the directions that its gradients crowd around."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.compact import compact
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.vision.sift.detect import read_spot
from tensight.vision.sift.patch import SPACING, Patch, Scene, own_run, subgroups_for

_WINDOW = 1.5  # the weighting's standard deviation, in sigmas
_FALLOFF = -0.5 * (SPACING / _WINDOW) ** 2
_REACH = 5  # samples to each side
_BINS = 36
_HARMONICS = 12
_SMOOTHING = 0.2  # radians
_PEAK_SHARE = 0.8
_MOST_PEAKS = 4
_TERMS = 32  # floats kept for a spot's series: the constant, each harmonic's cosine and sine, and padding
# A row of int32 for each spot: how many peaks it has, and the bits of their angles in turns.
_COUNT, _TURNS, _ROW = 0, 1, 1 + _MOST_PEAKS


class Oriented(NamedTuple):
    """A spot is listed once for each of its directions."""

    spots: Any
    turns: Any
    scores: Any
    capacity: Any


def _gradient(patch: Patch, sample: k.Value) -> tuple[k.Value, k.Value]:
    """Of the samples numbered along their rows, weighted. It is zero past the last."""
    side, step = 2 * _REACH + 1, SPACING * patch.sigma
    row = k.floor((sample + 0.5) * (1 / side))
    u, v = sample - row * side - _REACH, row - _REACH
    dx, dy = patch.gradient(patch.x + u * step, patch.y + k.minimum(v, _REACH) * step)
    weight = k.where(row < side, k.exp2((u * u + v * v) * (_FALLOFF / math.log(2))), 0.0)
    return dx * weight, dy * weight


def _harmonics(patch: Patch) -> list[k.Var]:
    """This lane's share of the Fourier series of the histogram of gradient directions. Adding to a series needs
    no arctangent and no indexed write, and favours no direction.
    """
    series, lane, lanes = [k.var(0.0) for _ in range(1 + 2 * _HARMONICS)], k.position()[0], k.target().lanes
    turns = ceil_div((2 * _REACH + 1) ** 2, lanes)
    gradients = k.local(2 * turns, k.f32)
    for turn in k.loop(0, turns):
        gradients.store_wide(2 * turn, _gradient(patch, (turn * lanes + lane).to(k.f32)))
    for turn in k.loop(0, turns):
        dx, dy = gradients.load_wide(2 * turn, 2)
        size = k.sqrt(dx * dx + dy * dy)
        twice_cos = 2.0 * dx / k.maximum(size, 1e-20)
        terms = [size, k.constant(0, k.f32), dx, dy]
        while len(terms) <= len(series):
            terms.append(twice_cos * terms[-2] - terms[-4])
        for total, term in zip(series, [size, *terms[2:]], strict=True):
            total.set(total + term)
    return series


@k.kernel(subgroup=True)
def _find_series(out: k.Ref, live: k.Ref, capacity: k.Value, subgroups: k.Value, scene: Scene) -> None:
    """A subgroup takes a run of spots, and shares out the samples of each."""
    lane, lanes = k.position()[0], k.target().lanes
    for spot in own_run(k.minimum(live[0], capacity), subgroups):
        patch = Patch(scene, spot)
        with k.if_(patch.score > 0.0):
            series = [*_harmonics(patch), *[k.constant(0, k.f32)] * _TERMS]
            for first in range(0, 1 + 2 * _HARMONICS, lanes):
                out[spot * _TERMS + first + lane] = k.subgroup.totals(series[first : first + lanes])


@k.kernel(block=(32, 1), padded=True)
def _find_peaks(peaks: k.Ref, all_series: k.Ref, live: k.Ref, capacity: k.Value, spots: k.Ref) -> None:
    item, _ = k.position()
    with k.if_(item < k.minimum(live[0], capacity)):
        is_kept = read_spot(spots, item).score > 0.0
        series = [
            term
            for first in range(0, 1 + 2 * _HARMONICS, 4)
            for term in all_series.load_wide(item * _TERMS + first, 4, aligned=True, mask=is_kept)
        ]
        histogram, highest = k.local(_BINS, k.f32), k.var(0.0)
        for bin_ in k.loop(0, _BINS):
            cos, sin = base_cos, base_sin = k.cos_sin(bin_ * (1 / _BINS))
            height = 0.5 * series[0]
            for order in range(1, _HARMONICS + 1):
                damping = math.exp(-0.5 * (order * _SMOOTHING) ** 2)
                height = height + series[2 * order - 1] * damping * cos + series[2 * order] * damping * sin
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
        peaks[item * _ROW + _COUNT] = count


def _count_peaks(sources: tuple[k.Ref, k.Ref], item: k.Value) -> k.Value:
    return sources[0][item * _ROW + _COUNT]


def _list_peaks(sources: tuple[k.Ref, k.Ref], out: Oriented, spot: k.Value, slot: k.Value) -> None:
    peaks, spots = sources
    for peak in k.loop(0, k.minimum(peaks[spot * _ROW + _COUNT], out.capacity - slot)):
        out.spots[slot + peak] = spot
        out.turns[slot + peak] = peaks[spot * _ROW + _TURNS + peak].bits(k.f32)
        out.scores[slot + peak] = read_spot(spots, spot).score


def orient(scene: Scene, live: Array, total: Array) -> Oriented:
    """The directions of the first `live[0]` spots. `total[0]` gets their count, which may overflow."""
    device, capacity = live.device, len(scene.spots)
    series, peaks = empty((capacity, _TERMS), k.f32, device), empty((capacity, _ROW), k.i32, device)
    subgroups = subgroups_for(capacity, device)
    launch(_find_series, subgroups, series, live, capacity, subgroups, scene)
    launch(_find_peaks, capacity, peaks, series, live, capacity, scene.spots)
    spots, turns, scores = (empty((capacity,), dtype, device) for dtype in (k.i32, k.f32, k.f32))
    oriented = Oriented(spots, turns, scores, capacity)
    compact(capacity, _count_peaks, (peaks, scene.spots), _list_peaks, oriented, total, live)
    return oriented
