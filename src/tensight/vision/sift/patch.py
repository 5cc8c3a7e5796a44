"""Gradients around a keypoint.

They are sampled on a fixed grid that scales with the keypoint, rather than at every pixel of a window. The
layer is smooth at that spacing, every keypoint costs the same, and the spatial weights become constants.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.rounding import ceil_div
from tensight.backends import Device
from tensight.vision.sift.detect import read_spot
from tensight.vision.sift.tiles import from_table

SPACING = 0.75
"""Between samples, in units of the keypoint's sigma."""
_LONGEST_RUN = 64  # keypoints; it keeps a subgroup within any device's loop limit


class Scene(NamedTuple):
    pyramid: Any
    table: Any
    spots: Any


def subgroups_for(capacity: int, device: Device) -> int:
    """Enough to keep a device busy. A subgroup for each slot would mostly start only to find its slot empty."""
    return min(capacity, max(4 * device.parallelism, ceil_div(capacity, _LONGEST_RUN)))


def own_run(count: k.Value, subgroups: k.Value) -> Iterator[k.Value]:
    """Loop over this subgroup's part of `count` keypoints."""
    run = ceil_div(count, subgroups)
    first = k.position()[1] * run
    return k.loop(first, k.minimum(first + run, count))


class Patch:
    def __init__(self, scene: Scene, spot: k.Value) -> None:
        self.x, self.y, self.sigma, self.score, number, layer = read_spot(scene.spots, spot)
        self.tile = tile = from_table(scene.table, number.to(k.i32))
        self._pyramid, self._start = scene.pyramid, tile.start + layer.to(k.i32) * tile.layer_size
        # Where all four pixels of a sample are in the image.
        self._left, self._top = k.maximum(-tile.x, 0).to(k.f32), k.maximum(-tile.y, 0).to(k.f32)
        self._right = k.minimum(tile.octave_width - tile.x, tile.pitch).to(k.f32) - 1.0
        self._bottom = k.minimum(tile.octave_height - tile.y, tile.rows).to(k.f32) - 1.0

    def gradient(self, x: k.Value, y: k.Value) -> tuple[k.Value, k.Value]:
        """Of the layer, interpolated linearly. It is zero outside the image."""
        inside = (x >= self._left) & (x < self._right) & (y >= self._top) & (y < self._bottom)
        column, row = k.floor(x), k.floor(y)
        at = self._start + k.where(inside, row.to(k.i32) * self.tile.pitch + column.to(k.i32), 0)
        (a, b), (c, d) = self._pyramid.load_wide(at, 2), self._pyramid.load_wide(at + self.tile.pitch, 2)
        twist = (d - c) - (b - a)
        return k.where(inside, b - a + twist * (y - row), 0.0), k.where(
            inside, c - a + twist * (x - column), 0.0
        )
