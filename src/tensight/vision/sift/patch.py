"""Gradients around a keypoint.

They are sampled on a fixed grid that scales with the keypoint, rather than at every pixel of a window. The
layer is smooth at that spacing, every keypoint costs the same, and the spatial weights become constants.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.vision.sift.detect import read_extremum
from tensight.vision.sift.tiles import from_table

SPACING = 0.75
"""Between samples, in units of the keypoint's sigma."""


class DetectedBatch(NamedTuple):
    """A batch of tiles after detection, as a kernel's argument."""

    pyramid: Any
    table: Any
    """An `OctaveTile` in each row."""
    extrema: Any
    """An `Extremum` in each row."""


class KeypointPatch:
    """In a kernel: one extremum, and the layer of the pyramid around it."""

    def __init__(self, batch: DetectedBatch, extremum: k.Value) -> None:
        self.x, self.y, self.sigma, self.score, number, layer = read_extremum(batch.extrema, extremum)
        self.tile = tile = from_table(batch.table, number.to(k.i32))
        self._pyramid, self._start = batch.pyramid, tile.start + layer.to(k.i32) * tile.layer_size
        # Within these bounds, all four pixels of a sample are in the image.
        self._left, self._top = k.maximum(-tile.x, 0).to(k.f32), k.maximum(-tile.y, 0).to(k.f32)
        self._right = k.minimum(tile.octave_width - tile.x, tile.pitch).to(k.f32) - 1.0
        self._bottom = k.minimum(tile.octave_height - tile.y, tile.rows).to(k.f32) - 1.0

    def gradient(self, x: k.Value, y: k.Value) -> tuple[k.Value, k.Value]:
        """The gradient of the layer's bilinear interpolation. It is zero outside the image."""
        inside = (x >= self._left) & (x < self._right) & (y >= self._top) & (y < self._bottom)
        column, row = k.floor(x), k.floor(y)
        at = self._start + k.where(inside, row.to(k.i32) * self.tile.pitch + column.to(k.i32), 0)
        (a, b), (c, d) = self._pyramid.load_wide(at, 2), self._pyramid.load_wide(at + self.tile.pitch, 2)
        dxy = (d - c) - (b - a)
        dx = k.where(inside, b - a + dxy * (y - row), 0.0)
        dy = k.where(inside, c - a + dxy * (x - column), 0.0)
        return dx, dy
