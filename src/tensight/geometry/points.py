"""The kinds of point that a match can join, and how distances between them are measured, for use in kernels."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from tensight import kernel as k
from tensight.geometry.vectors import Vector, dot, scaled, subtract_scaled

TINY = 1e-20
"""Keeps denominators positive."""

_CELL_SIDE = 2.0  # in thresholds; points in one cell count as the same point


class PointMatch(NamedTuple):
    """A point p, and its partner q. A model's error is measured on q's side, or on both."""

    p: Vector
    q: Vector


class Metric(NamedTuple):
    """How a pair's errors are measured."""

    first: k.Value
    second: k.Value
    """Like `first`, the squared threshold in the coordinates that the table has for that side."""
    relative: tuple[k.Value, k.Value]
    """On each side, the squared threshold in units of the points' mean distance from their centre."""
    is_fisheye: tuple[k.Value, k.Value]
    """1.0 or 0.0, for each side."""


class PointKind(ABC):
    width: int
    """The floats that a point takes in the table."""
    axes: int
    """How many of those, from the first, are its position. The caller gives so many coordinates."""
    largest = 1e9
    """A match with a coordinate beyond this is an outlier."""
    is_normalised = False
    """Whether the table has these points centred, at a mean distance of 1."""

    def vector(self, stored: Vector) -> Vector:
        """The point as models take it."""
        return stored

    def cell(self, stored: Vector, threshold: k.Value) -> k.Value:
        """A whole number that is equal for points that count as one. Here, the hash of a grid's cell."""
        x, y = (k.floor(value * (1 / _CELL_SIDE / threshold)) for value in stored[:2])
        return x + 4093.0 * y


class ImagePoint(PointKind):
    """A point that stands for all its multiples."""

    @abstractmethod
    def offset(self, h: Vector, q: Vector, is_fisheye: k.Value) -> tuple[Vector, k.Value]:
        """The image's vector from q to the direction h, times the depth of h; and that depth. Both are linear in h."""

    def squared_distance_ratio(self, h: Vector, q: Vector, metric: Metric) -> tuple[k.Value, k.Value]:
        """From q to the direction h, in thresholds of the second side: a numerator and a positive denominator."""
        residual, depth = self.offset(h, q, metric.is_fisheye[1])
        return dot(residual, residual), metric.second * (depth * depth) + TINY


class Pixel(ImagePoint):
    """(x, y, 1), in an image whose camera is unknown."""

    width, axes, is_normalised = 2, 2, True

    def vector(self, stored: Vector) -> Vector:
        return [*stored, 1]

    def offset(self, h: Vector, q: Vector, is_fisheye: k.Value) -> tuple[Vector, k.Value]:
        return [h[0] - q[0] * h[2], h[1] - q[1] * h[2]], h[2]


class Ray(ImagePoint):
    """A direction from a known camera, scaled to end on the surface where distances are pixels over the focal length.

    That is the plane z = 1, or for a fisheye lens the unit sphere, which also has rays beside and behind the camera.
    """

    width, axes = 3, 2

    def normal(self, ray: Vector, is_fisheye: k.Value) -> Vector:
        """That of the surface, where the ray ends."""
        return [ray[0] * is_fisheye, ray[1] * is_fisheye, ray[2]]

    def offset(self, h: Vector, q: Vector, is_fisheye: k.Value) -> tuple[Vector, k.Value]:
        depth = dot(h, self.normal(q, is_fisheye))
        return subtract_scaled(h, depth, q), depth

    def on_plane(self, ray: Vector) -> Vector:
        """The ray, scaled to z = 1 unless it is almost at right angles to the axis."""
        return scaled(ray, 1.0 / k.maximum(ray[2], 0.1))


class WorldPoint(PointKind):
    """A 3D point as the sum of two float32 vectors, which hold 48 bits of a float64 between them.

    A hypothesis measures such points from one of its own sample, its anchor. So map coordinates lose nothing,
    wherever the wrong matches lie, and no device needs float64.
    """

    width, axes, largest = 6, 3, 1e15

    def cell(self, stored: Vector, threshold: k.Value) -> k.Value:
        """Only equal points count as one, since a threshold in pixels says nothing of their units."""
        bits = k.constant(0, k.u32)
        for value in stored:
            bits = (bits ^ bits >> 15 ^ value.bits(k.u32)) * 0x9E3779B1
        return (bits >> 9).to(k.i32).to(k.f32)

    def relative_to(self, point: Vector, anchor: Vector) -> Vector:
        return [k.optimization_barrier(point[n] - anchor[n]) + point[3 + n] for n in range(3)]


PIXEL, RAY, WORLD_POINT = Pixel(), Ray(), WorldPoint()
