"""Descriptors: histograms of gradient direction in 4 x 4 cells around each keypoint."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch, limits
from tensight.vision.keypoints import Features
from tensight.vision.sift.orient import OrientedKeypoints
from tensight.vision.sift.patch import SPACING, DetectedBatch, KeypointPatch

_CELLS = 4
_DIRECTIONS = 8
DESCRIPTOR_WIDTH = _CELLS * _CELLS * _DIRECTIONS
_SAMPLES_PER_CELL = 4  # samples along a cell, which is then 3 sigmas wide
_SIDE = (_CELLS + 1) * _SAMPLES_PER_CELL  # a cell draws on samples as far as its neighbours' centres
# A Gaussian whose sigma is half the descriptor's width.
_FALLOFF = -0.5 / (_SAMPLES_PER_CELL * _CELLS / 2) ** 2
_BIN_LIMIT = 0.2  # Lowe's limit on a bin, as a fraction of the descriptor's length
_THREADS_PER_BAND = {"cpu": 1, "cuda": 4, "webgpu": 4}  # a GPU needs many threads
_MAX_PARTIALS_BYTES = 256 << 20


class _KeypointList(NamedTuple):
    """The oriented keypoints to describe: the first `count[0]`, or that many whose numbers are in `selected`."""

    extrema: Any
    angles: Any
    selected: Any
    count: Any
    capacity: Any

    def exists(self, keypoint: k.Value) -> k.Value:
        return keypoint < k.minimum(self.count[0], self.capacity)

    def read(self, batch: DetectedBatch, keypoint: k.Value) -> tuple[KeypointPatch, k.Value]:
        at = keypoint if self.selected is None else self.selected[keypoint]
        return KeypointPatch(batch, self.extrema[at]), self.angles[at]


def _polar_gradients(
    patch: KeypointPatch, centre: Sequence[k.Value], step: Sequence[k.Value], cos: k.Value, sin: k.Value
) -> Iterator[Sequence[k.Value]]:
    """For each sample of a row, the gradient's magnitude and its direction in turns from the keypoint's own."""

    def sample(offset: Sequence[k.Value]) -> list[k.Value]:
        dx, dy = patch.gradient(centre[0] + offset[0], centre[1] + offset[1])
        dx, dy = dx * cos + dy * sin, dy * cos - dx * sin
        return [k.sqrt(dx * dx + dy * dy), k.atan2(dy, dx)]

    if k.target().is_gpu:  # unrolled, so that they stay in registers
        return (sample([(column - (_SIDE - 1) / 2) * each for each in step]) for column in range(_SIDE))
    # A loop is as fast on the CPU, and compiles in two thirds of the time.
    samples = k.local(2 * _SIDE, k.f32)
    for column in k.loop(0, _SIDE):
        u = column.to(k.f32) - (_SIDE - 1) / 2
        # Offsets are rounded by themselves, so that they are symmetric about the centre on every processor.
        samples.store_wide(2 * column, sample([k.unfused("mul", u, each) for each in step]))
    return (samples.load_wide(2 * column, 2) for column in range(_SIDE))


def _votes(magnitude: k.Value, turns: k.Value) -> list[k.Value]:
    """A gradient's vote for each direction: its magnitude, split linearly between the two nearest."""
    position = turns * _DIRECTIONS
    gaps = [abs(position - direction) for direction in range(_DIRECTIONS)]
    gaps[0] = k.minimum(position, _DIRECTIONS - position)
    return [k.maximum(magnitude - magnitude * gap, 0.0) for gap in gaps]


@k.kernel(block=(32, 1), padded=True)
def _sift_descriptor_histograms(
    partials: k.Ref, keypoints: _KeypointList, batch: DetectedBatch, *, parts: int
) -> None:
    """A thread takes part of the band of samples between two rows of cell centres, and adds to both rows' histograms.

    Each of the `parts` threads of a band writes its own two partial descriptors, for the row above and the row below.
    It is fast because a sample's cells are known while compiling, so the histograms stay in registers.
    """
    number, band = k.position()
    keypoint, part = (number, 0) if parts == 1 else (number // parts, number % parts)
    with k.if_(keypoints.exists(keypoint)):
        patch, angle = keypoints.read(batch, keypoint)
        cos, sin = k.cos_sin(angle)
        along, across = cos * SPACING * patch.sigma, sin * SPACING * patch.sigma
        cell_rows = [[k.var(0.0) for _ in range(_CELLS * _DIRECTIONS)] for _ in range(2)]
        for first in k.loop(0, _SAMPLES_PER_CELL, parts):
            within = first + part
            v = band * _SAMPLES_PER_CELL + within - (_SIDE - 1) / 2
            x, y = patch.x - v * across, patch.y + v * along
            row_votes: list[k.Operand] = [0] * (_CELLS * _DIRECTIONS)
            for column, gradient in enumerate(_polar_gradients(patch, (x, y), (along, across), cos, sin)):
                u, votes = column - (_SIDE - 1) / 2, _votes(*gradient)
                for cell in range(_CELLS):
                    overlap = 1 - abs(u / _SAMPLES_PER_CELL - cell + (_CELLS - 1) / 2)
                    cell_weight = overlap * math.exp(_FALLOFF * u * u)
                    for bin_, vote in enumerate(votes if cell_weight > 0 else (), start=cell * _DIRECTIONS):
                        row_votes[bin_] = vote * cell_weight + row_votes[bin_]
            lower, weight = (within + 0.5) * (1 / _SAMPLES_PER_CELL), k.exp2(v * v * (_FALLOFF / math.log(2)))
            for sums, row_weight in zip(cell_rows, ((1.0 - lower) * weight, lower * weight), strict=True):
                for total, votes_in_bin in zip(sums, row_votes, strict=True):
                    total.set(total + row_weight * votes_in_bin)
        for half, sums in enumerate(cell_rows):
            row = band - 1 + half
            with k.if_((row >= 0) & (row < _CELLS)):
                start = (number * 2 + half) * DESCRIPTOR_WIDTH + row * len(sums)
                for at in range(0, len(sums), 4):
                    partials.store_wide(start + at, sums[at : at + 4], aligned=True)


@k.kernel(subgroup=True)
def _sift_normalise_descriptors(
    descriptors: k.Ref,
    partials: k.Ref,
    keypoints: _KeypointList,
    counts: k.Ref,
    copied: k.Ref,
    *,
    per_keypoint: int,
) -> None:
    """A subgroup adds a keypoint's partial descriptors, clips large bins, and takes RootSIFT's L1 norm and root."""
    lane, keypoint = k.position()
    with k.if_((keypoint == 0) & (lane < (2 if keypoints.selected is None else 3))):
        copied[lane] = counts[lane]
    with k.if_(keypoints.exists(keypoint)):
        bins = [first + lane for first in range(0, DESCRIPTOR_WIDTH, k.target().lanes)]
        sums = [
            k.add_up(
                partials[(keypoint * per_keypoint + n) * DESCRIPTOR_WIDTH + bin_] for n in range(per_keypoint)
            )
            for bin_ in bins
        ]
        limit = _BIN_LIMIT * k.sqrt(k.subgroup.sum(k.add_up(value * value for value in sums)))
        sums = [k.minimum(value, limit) for value in sums]
        inverse = 1.0 / k.maximum(k.subgroup.sum(k.add_up(sums)), 1e-30)
        for bin_, value in zip(bins, sums, strict=True):
            descriptors[keypoint * DESCRIPTOR_WIDTH + bin_] = k.sqrt(value * inverse)


@k.kernel(padded=True)
def _sift_write_keypoints(
    points: k.Ref, attributes: k.Ref, keypoints: _KeypointList, batch: DetectedBatch
) -> None:
    """Positions in the image's pixels. The three rows of `attributes` get the scores, the scales and the angles."""
    keypoint, _ = k.position()
    with k.if_(keypoints.exists(keypoint)):
        patch, angle = keypoints.read(batch, keypoint)
        points.store_wide(2 * keypoint, patch.tile.to_image(patch.x, patch.y))
        values = (patch.score, patch.sigma * patch.tile.pixel_size, angle * (2 * math.pi))
        for row, value in enumerate(values):
            attributes[row * keypoints.capacity + keypoint] = value


def describe(
    batch: DetectedBatch,
    oriented: OrientedKeypoints,
    selected: Array | None,
    counts: Array,
    copied: Array,
    capacity: int,
) -> Features:
    """The features of the first `counts[-1]` keypoints, or of that many from `selected`, padded to `capacity`.

    There are two `counts`, or three with `selected`. A kernel here copies them into `copied`, which saves a launch.
    """
    device, parts, count = counts.device, _THREADS_PER_BAND[counts.device.kind], counts[-1:]
    nbytes = capacity * 2 * parts * DESCRIPTOR_WIDTH * 4
    if nbytes > _MAX_PARTIALS_BYTES or not limits.fits_launch(device, nbytes=nbytes):
        parts = 1  # so many keypoints give enough threads by themselves
    keypoints = _KeypointList(oriented.extrema, oriented.angles, selected, count, capacity)
    partials = empty((capacity, 2 * parts, DESCRIPTOR_WIDTH), k.f32, device)
    descriptors = empty((capacity, DESCRIPTOR_WIDTH), k.f32, device)
    points, attributes = empty((capacity, 2), k.f32, device), empty((3, capacity), k.f32, device)
    launch(
        _sift_descriptor_histograms, (capacity * parts, _CELLS + 1), partials, keypoints, batch, parts=parts
    )
    launch(
        _sift_normalise_descriptors,
        capacity,
        descriptors,
        partials,
        keypoints,
        counts,
        copied,
        per_keypoint=2 * parts,
    )
    launch(_sift_write_keypoints, capacity, points, attributes, keypoints, batch)
    return Features(points, attributes[0], descriptors, attributes[1], attributes[2])
