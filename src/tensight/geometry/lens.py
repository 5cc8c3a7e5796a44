"""One formula for all camera models, its inverse, and the kernels that apply them to arrays.

A camera reaches a kernel as a record of floats, so a new camera compiles and plans nothing.
"""

import math
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.array import Array, empty, launch
from tensight.geometry.vectors import Vector, choose, dot, scaled, unit
from tensight.graph import primitive
from tensight.kernel.math.basic import polynomial
from tensight.kernel.math.trigonometry import arctan2, cos, sin

_NEWTON_STEPS = 30


class Lens(NamedTuple):
    """A camera's record. The fields are a kernel's values, or on the host numbers.

    A direction's *ideal point* is (x / z, y / z), or for a fisheye lens its angle from the axis, along (x, y). That is
    distorted, scaled by the focal lengths and moved to the principal point.
    """

    fx: Any
    fy: Any
    cx: Any
    cy: Any
    skew: Any = 0.0
    k1: Any = 0.0
    k2: Any = 0.0
    k3: Any = 0.0
    k4: Any = 0.0
    """The radial factor's numerator is 1 + k1 r^2 + ... + k4 r^8."""
    d1: Any = 0.0
    d2: Any = 0.0
    d3: Any = 0.0
    """Its denominator is 1 + d1 r^2 + ... + d3 r^6."""
    p1: Any = 0.0
    p2: Any = 0.0
    """Tangential distortion."""
    sx1: Any = 0.0
    sy1: Any = 0.0
    """The thin prism's."""
    is_fisheye: Any = 0.0
    is_distorted: Any = 0.0
    limit: Any = 1e18
    """The ideal point's squared radius past which the distortion folds back, and so describes no lens."""

    @classmethod
    def load(cls, records: k.Ref, number: k.Operand) -> "Lens":
        return cls(*records.load_wide(number * len(cls._fields), len(cls._fields)))

    @property
    def focal_length(self) -> Any:
        return 0.5 * (self.fx + self.fy)

    def _distorted(self, x: k.Value, y: k.Value) -> tuple[Vector, Vector]:
        """An ideal point's distorted point, and the Jacobian, row by row."""
        square = x * x + y * y
        above: Vector = [1.0, self.k1, self.k2, self.k3, self.k4]
        below: Vector = [1.0, self.d1, self.d2, self.d3]
        inverse = 1.0 / polynomial(square, below)
        radial = polynomial(square, above) * inverse
        rise, fall = (polynomial(square, [n * c for n, c in enumerate(each)][1:]) for each in (above, below))
        factor = radial + 2.0 * (self.p1 * y + self.p2 * x)
        shift = [self.p2 + self.sx1, self.p1 + self.sy1]
        slope = 2.0 * (rise - radial * fall) * inverse
        gradient, point = [slope * x + 2.0 * self.p2, slope * y + 2.0 * self.p1], [x, y]
        jacobian = [
            point[a] * gradient[b] + 2.0 * shift[a] * point[b] + (factor if a == b else 0)
            for a in range(2)
            for b in range(2)
        ]
        return [x * factor + shift[0] * square, y * factor + shift[1] * square], jacobian

    def project(self, point: Vector) -> tuple[Vector, k.Value]:
        """The pixel of a point in the camera's frame, and whether it has one."""
        x, y, z = point
        factor, is_valid = k.var(1.0 / z), k.var(z > 0.0)
        with k.if_(self.is_fisheye > 0.0):
            radius = k.sqrt(x * x + y * y)
            factor.set(k.where(radius > 0.0, arctan2(radius, z) / radius, 0.0))
            is_valid.set(is_valid | (radius > 0.0))
        u, v = k.var(x * factor), k.var(y * factor)
        with k.if_(self.is_distorted > 0.0):
            is_valid.set(is_valid & (u * u + v * v <= self.limit))
            (new_u, new_v), _ = self._distorted(u.get(), v.get())
            u.set(new_u)
            v.set(new_v)
        pixel = [self.fx * u + self.skew * v + self.cx, self.fy * v + self.cy]
        return pixel, is_valid & k.is_finite(pixel[0]) & k.is_finite(pixel[1]) & k.is_finite(x + y + z)

    def _undistorted(self, x: k.Var, y: k.Var, is_valid: k.Var) -> None:
        """Newton's method, in place. A step past the limit is cut short, so the root is the one that the lens has."""
        target = [x.get(), y.get()]
        tolerance = (1e-13 if x.dtype == k.f64 else 5e-7) ** 2 * (1.0 + dot(target, target))
        shrink = k.minimum(k.sqrt(0.5 * self.limit / k.maximum(dot(target, target), 1e-20)), 1.0)
        x.set(x * shrink)
        y.set(y * shrink)
        is_open, steps = k.var(is_valid.get()), k.var(0, k.i32)
        with k.while_(lambda: is_open & (steps < _NEWTON_STEPS)):
            (u, v), (a, b, c, d) = self._distorted(x.get(), y.get())
            u, v, inverse = u - target[0], v - target[1], 1.0 / (a * d - b * c)
            moved = [x - (d * u - b * v) * inverse, y - (a * v - c * u) * inverse]
            square, halfway = dot(moved, moved), 0.5 * (x * x + y * y + self.limit)
            moved_x, moved_y = scaled(moved, k.where(square > halfway, k.sqrt(halfway / square), 1.0))
            x.set(moved_x)
            y.set(moved_y)
            is_open.set((u * u + v * v > tolerance) | ~k.is_finite(square))
            steps.set(steps + 1)
        is_valid.set(is_valid & ~is_open)

    def unproject(self, pixel: Vector) -> tuple[Vector, k.Value]:
        """A pixel's direction, scaled as a `points.Ray` is, and whether it has one."""
        y = k.var((pixel[1] - self.cy) / self.fy)
        x, z = k.var((pixel[0] - self.cx - self.skew * y) / self.fx), k.var(1.0, y.dtype)
        is_valid = k.var(k.is_finite(pixel[0]) & k.is_finite(pixel[1]))
        with k.if_(self.is_distorted > 0.0):
            self._undistorted(x, y, is_valid)
        with k.if_(self.is_fisheye > 0.0):
            angle = k.sqrt(x * x + y * y)
            is_valid.set(is_valid & (angle <= math.pi))
            angle = k.where(is_valid, angle, 0.0)
            factor = k.where(angle > 1e-10, sin(angle) / angle, 1.0)
            x.set(x * factor)
            y.set(y * factor)
            z.set(cos(angle))
        return [x.get(), y.get(), z.get()], is_valid.get()


def or_nan(values: Vector, is_valid: k.Value) -> Vector:
    return choose(is_valid, values, [math.nan] * len(values))


@k.kernel()
def _project(pixels: k.Ref, points: k.Ref, lenses: k.Ref) -> None:
    at, _ = k.position()
    pixels.store_wide(2 * at, or_nan(*Lens.load(lenses, 0).project(points.load_wide(3 * at, 3))))


@k.kernel(padded=True)
def _unproject(
    rays: k.Ref, pixels: k.Ref, lenses: k.Ref, stride: k.Value, count: k.Value, is_unit: k.Value
) -> None:
    x, image = k.position()
    with k.if_(x < count):
        at = image * count + x
        ray, is_valid = Lens.load(lenses.shifted(image * stride), 0).unproject(pixels.load_wide(2 * at, 2))
        rays.store_wide(3 * at, or_nan(choose(is_unit != 0, unit(ray), ray), is_valid))


@primitive
def projected(points: Array, lens: Array) -> Array:
    """The pixels of (..., 3) points, or NaN. The record has their dtype."""
    pixels = empty((*points.shape[:-1], 2), points.dtype, points.device)
    launch(_project, points.size // 3, pixels, contiguous(points), lens)
    return pixels


@primitive
def unprojected(pixels: Array, lenses: Array, is_unit: bool) -> Array:
    """The directions of (images, n, 2) pixels, or NaN. `lenses` is (images, record), in their dtype."""
    images, count, _ = pixels.shape
    rays = empty((images, count, 3), pixels.dtype, pixels.device)
    launch(_unproject, (count, images), rays, contiguous(pixels), lenses, lenses.strides[0], count, is_unit)
    return rays
