"""Assigns each keypoint its dominant gradient directions: the peaks of a histogram around it.

The histogram is accumulated as a Fourier series. That is fast because adding a gradient to a series needs no arctangent
and no indexed write, and unlike bins it favours no direction. Angles here are in revolutions, from 0 to 1.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.compact import compact
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, empty, launch
from tensight.vision.sift.detect import read_extremum
from tensight.vision.sift.patch import SPACING, DetectedBatch, KeypointPatch

_WINDOW = 1.5  # the weighting's standard deviation, in sigmas
_FALLOFF = -0.5 * (SPACING / _WINDOW) ** 2
_RADIUS = 5  # samples to each side
_BINS = 36
_HARMONICS = 12
_SMOOTHING = 0.2  # the standard deviation of the histogram's Gaussian blur, in radians
_PEAK_RATIO = 0.8  # of the highest bin, which a peak must reach
_MAX_PEAKS = 4
# Floats kept for an extremum's series: the constant, each harmonic's cosine and sine, and padding.
_TERMS = 32
# A row of int32 for each extremum: how many peaks it has, and the bits of their float32 angles.
_COUNT, _ANGLES, _ROW = 0, 1, 1 + _MAX_PEAKS
_MAX_PER_SUBGROUP = 64  # extrema; it keeps a subgroup within any device's loop limit


class OrientedKeypoints(NamedTuple):
    """A keypoint for each direction of each extremum."""

    extrema: Any
    """The number of each keypoint's extremum."""
    angles: Any
    scores: Any
    capacity: Any


def _gradient(patch: KeypointPatch, sample: k.Value) -> tuple[k.Value, k.Value]:
    """The weighted gradient at one sample of the grid, which is numbered row by row. It is zero past the last."""
    side, step = 2 * _RADIUS + 1, SPACING * patch.sigma
    row = k.floor((sample + 0.5) * (1 / side))
    u, v = sample - row * side - _RADIUS, row - _RADIUS
    dx, dy = patch.gradient(patch.x + u * step, patch.y + k.minimum(v, _RADIUS) * step)
    weight = k.where(row < side, k.exp2((u * u + v * v) * (_FALLOFF / math.log(2))), 0.0)
    return dx * weight, dy * weight


def _harmonics(patch: KeypointPatch) -> list[k.Var]:
    """This lane's share of the Fourier series of the histogram of gradient directions."""
    series, lane, lanes = [k.var(0.0) for _ in range(1 + 2 * _HARMONICS)], k.position()[0], k.target().lanes
    iterations = ceil_div((2 * _RADIUS + 1) ** 2, lanes)
    gradients = k.local(2 * iterations, k.f32)
    for iteration in k.loop(0, iterations):
        gradients.store_wide(2 * iteration, _gradient(patch, (iteration * lanes + lane).to(k.f32)))
    for iteration in k.loop(0, iterations):
        dx, dy = gradients.load_wide(2 * iteration, 2)
        magnitude = k.sqrt(dx * dx + dy * dy)
        twice_cos = 2.0 * dx / k.maximum(magnitude, 1e-20)
        # Chebyshev's recurrence gives magnitude * cos(n a) and magnitude * sin(n a) from those for n - 1 and n - 2.
        terms = [magnitude, k.constant(0, k.f32), dx, dy]
        while len(terms) <= len(series):
            terms.append(twice_cos * terms[-2] - terms[-4])
        for total, term in zip(series, [magnitude, *terms[2:]], strict=True):
            total.set(total + term)
    return series


@k.kernel(subgroup=True)
def _sift_orientation_series(
    out: k.Ref, count: k.Ref, capacity: k.Value, subgroups: k.Value, batch: DetectedBatch
) -> None:
    """A subgroup takes a range of extrema, one at a time. Its lanes divide the samples of each."""
    lane, lanes = k.position()[0], k.target().lanes
    end = k.minimum(count[0], capacity)
    per_subgroup = ceil_div(end, subgroups)
    start = k.position()[1] * per_subgroup
    for extremum in k.loop(start, k.minimum(start + per_subgroup, end)):
        patch = KeypointPatch(batch, extremum)
        with k.if_(patch.score > 0.0):
            series = [*_harmonics(patch), *[k.constant(0, k.f32)] * _TERMS]
            for first in range(0, 1 + 2 * _HARMONICS, lanes):
                out[extremum * _TERMS + first + lane] = k.subgroup.sums(series[first : first + lanes])


@k.kernel(block=(32, 1), padded=True)
def _sift_orientation_peaks(
    peaks: k.Ref, all_series: k.Ref, count: k.Ref, capacity: k.Value, extrema: k.Ref
) -> None:
    """A thread evaluates one extremum's series at every bin, and refines each peak with a parabola."""
    extremum, _ = k.position()
    with k.if_(extremum < k.minimum(count[0], capacity)):
        is_kept = read_extremum(extrema, extremum).score > 0.0
        series = [
            term
            for first in range(0, 1 + 2 * _HARMONICS, 4)
            for term in all_series.load_wide(extremum * _TERMS + first, 4, aligned=True, mask=is_kept)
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
        found = k.var(0, k.i32)
        for bin_ in k.loop(0, _BINS):
            before, height, after = (histogram[(bin_ + shift) % _BINS] for shift in (_BINS - 1, 0, 1))
            is_peak = (height > before) & (height >= after) & (height >= _PEAK_RATIO * highest)
            with k.if_(is_peak & k.is_finite(height) & (found < _MAX_PEAKS)):
                angle = (bin_ + 0.5 * (before - after) / ((before - height) + (after - height))) * (1 / _BINS)
                peaks[extremum * _ROW + _ANGLES + found] = (angle - k.floor(angle)).bits(k.i32)
                found.set(found + 1)
        peaks[extremum * _ROW + _COUNT] = found


def _count_peaks(sources: tuple[k.Ref, k.Ref], extremum: k.Value) -> k.Value:
    return sources[0][extremum * _ROW + _COUNT]


def _emit_peaks(
    sources: tuple[k.Ref, k.Ref], out: OrientedKeypoints, extremum: k.Value, slot: k.Value
) -> None:
    peaks, extrema = sources
    for peak in k.loop(0, k.minimum(peaks[extremum * _ROW + _COUNT], out.capacity - slot)):
        out.extrema[slot + peak] = extremum
        out.angles[slot + peak] = peaks[extremum * _ROW + _ANGLES + peak].bits(k.f32)
        out.scores[slot + peak] = read_extremum(extrema, extremum).score


def orient(batch: DetectedBatch, count: Array, total: Array) -> OrientedKeypoints:
    """The directions of the first `count[0]` extrema. `total[0]` gets their number, which may exceed the capacity."""
    device, capacity = count.device, batch.extrema.shape[0]
    series, peaks = empty((capacity, _TERMS), k.f32, device), empty((capacity, _ROW), k.i32, device)
    # Only enough to keep the device busy: with one for each slot, most would start only to find their slot empty.
    subgroups = symbolic.min(
        capacity, symbolic.max(4 * device.parallelism, ceil_div(capacity, _MAX_PER_SUBGROUP))
    )
    launch(_sift_orientation_series, subgroups, series, count, capacity, subgroups, batch)
    launch(_sift_orientation_peaks, capacity, peaks, series, count, capacity, batch.extrema)
    extrema, angles, scores = (empty((capacity,), dtype, device) for dtype in (k.i32, k.f32, k.f32))
    oriented = OrientedKeypoints(extrema, angles, scores, capacity)
    compact(capacity, _count_peaks, (peaks, batch.extrema), _emit_peaks, oriented, total, count)
    return oriented
