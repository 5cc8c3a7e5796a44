"""Descriptors: histograms of gradient direction in 4 x 4 cells around each keypoint."""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch, limits
from tensight.vision.keypoints import Features
from tensight.vision.sift.orient import Oriented
from tensight.vision.sift.patch import SPACING, Patch, Scene

_CELLS = 4
_DIRECTIONS = 8
WIDTH = _CELLS * _CELLS * _DIRECTIONS
_PER_CELL = 4  # samples along a cell, which is then 3 sigmas wide
_SIDE = (_CELLS + 1) * _PER_CELL  # a cell draws on samples as far as its neighbours' centres
_FALLOFF = -0.5 / (_PER_CELL * _CELLS / 2) ** 2
_LARGEST_SHARE = 0.2
_PARTS = {"cpu": 1, "cuda": 4, "webgpu": 4}  # items that share a band of samples; a GPU needs many
_MOST_SHARED_BYTES = 256 << 20  # of their sums


class _Chosen(NamedTuple):
    """The oriented spots to describe: the first `live[0]`, or those that `picks` lists."""

    spots: Any
    turns: Any
    picks: Any
    live: Any
    capacity: Any

    def exists(self, item: k.Value) -> k.Value:
        return item < k.minimum(self.live[0], self.capacity)

    def read(self, scene: Scene, item: k.Value) -> tuple[Patch, k.Value]:
        at = item if self.picks is None else self.picks[item]
        return Patch(scene, self.spots[at]), self.turns[at]


def _votes(dx: k.Value, dy: k.Value) -> list[k.Value]:
    """A gradient's size, shared between the two nearest directions."""
    size, place = k.sqrt(dx * dx + dy * dy), k.atan2(dy, dx) * _DIRECTIONS
    gaps = [abs(place - direction) for direction in range(_DIRECTIONS)]
    gaps[0] = k.minimum(place, _DIRECTIONS - place)
    return [k.maximum(size - size * gap, 0.0) for gap in gaps]


@k.kernel(block=(32, 1), padded=True)
def _gather_votes(shares: k.Ref, chosen: _Chosen, scene: Scene, *, parts: int) -> None:
    """An item takes part of the band of samples between two rows of cell centres, and gives each row a share.

    It is fast because a sample's cells are known while compiling, so the histograms stay in registers.
    """
    number, band = k.position()
    item, part = (number, 0) if parts == 1 else (number // parts, number % parts)
    with k.if_(chosen.exists(item)):
        patch, turn = chosen.read(scene, item)
        cos, sin = k.cos_sin(turn)
        along, across = cos * SPACING * patch.sigma, sin * SPACING * patch.sigma
        cell_rows = [[k.var(0.0) for _ in range(_CELLS * _DIRECTIONS)] for _ in range(2)]
        for first in k.loop(0, _PER_CELL, parts):
            within = first + part
            v = band * _PER_CELL + within - (_SIDE - 1) / 2
            x, y = patch.x - v * across, patch.y + v * along
            line: list[k.Operand] = [0] * (_CELLS * _DIRECTIONS)
            for column in range(_SIDE):
                u = column - (_SIDE - 1) / 2
                dx, dy = patch.gradient(x + u * along, y + u * across)
                votes = _votes(dx * cos + dy * sin, dy * cos - dx * sin)
                for cell in range(_CELLS):
                    share = (1 - abs(u / _PER_CELL - cell + (_CELLS - 1) / 2)) * math.exp(_FALLOFF * u * u)
                    for bin_, vote in enumerate(votes if share > 0 else (), start=cell * _DIRECTIONS):
                        line[bin_] = vote * share + line[bin_]
            lower, weight = (within + 0.5) * (1 / _PER_CELL), k.exp2(v * v * (_FALLOFF / math.log(2)))
            for sums, row_share in zip(cell_rows, ((1.0 - lower) * weight, lower * weight), strict=True):
                for total, votes_in_bin in zip(sums, line, strict=True):
                    total.set(total + row_share * votes_in_bin)
        for half, sums in enumerate(cell_rows):
            row = band - 1 + half
            with k.if_((row >= 0) & (row < _CELLS)):
                start = (number * 2 + half) * WIDTH + row * len(sums)
                for at in range(0, len(sums), 4):
                    shares.store_wide(start + at, sums[at : at + 4], aligned=True)


@k.kernel(subgroup=True)
def _normalise(descriptors: k.Ref, shares: k.Ref, chosen: _Chosen, *, count: int) -> None:
    """Lowe's limit on strong gradients, then the square root that makes distances Hellinger's (RootSIFT)."""
    lane, item = k.position()
    with k.if_(chosen.exists(item)):
        bins = [first + lane for first in range(0, WIDTH, k.target().lanes)]
        sums = [k.add_up(shares[(item * count + n) * WIDTH + bin_] for n in range(count)) for bin_ in bins]
        limit = _LARGEST_SHARE * k.sqrt(k.subgroup.total(k.add_up(value * value for value in sums)))
        sums = [k.minimum(value, limit) for value in sums]
        inverse = 1.0 / k.maximum(k.subgroup.total(k.add_up(sums)), 1e-30)
        for bin_, value in zip(bins, sums, strict=True):
            descriptors[item * WIDTH + bin_] = k.sqrt(value * inverse)


@k.kernel(padded=True)
def _place(keypoints: k.Ref, shapes: k.Ref, chosen: _Chosen, scene: Scene) -> None:
    item, _ = k.position()
    with k.if_(chosen.exists(item)):
        patch, turn = chosen.read(scene, item)
        keypoints.store_wide(2 * item, patch.tile.to_image(patch.x, patch.y))
        for row, value in enumerate((patch.score, patch.sigma * patch.tile.pixel_size, turn * (2 * math.pi))):
            shapes[row * chosen.capacity + item] = value


def describe(scene: Scene, oriented: Oriented, picks: Array | None, live: Array, capacity: int) -> Features:
    """The features of the first `live[0]` oriented spots, or picks of them, padded to `capacity`."""
    device, parts = live.device, _PARTS[live.device.kind]
    nbytes = capacity * 2 * parts * WIDTH * 4
    if nbytes > _MOST_SHARED_BYTES or not limits.fits_launch(device, nbytes=nbytes):
        parts = 1  # so many keypoints are items enough
    chosen = _Chosen(oriented.spots, oriented.turns, picks, live, capacity)
    shares, descriptors, keypoints, shapes = (
        empty(shape, k.f32, device)
        for shape in ((capacity, 2 * parts, WIDTH), (capacity, WIDTH), (capacity, 2), (3, capacity))
    )
    launch(_gather_votes, (capacity * parts, _CELLS + 1), shares, chosen, scene, parts=parts)
    launch(_normalise, capacity, descriptors, shares, chosen, count=2 * parts)
    launch(_place, capacity, keypoints, shapes, chosen, scene)
    return Features(keypoints, shapes[0], descriptors, shapes[1], shapes[2])
