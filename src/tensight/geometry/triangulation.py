"""`triangulate`: 3D points from their pixels in views whose poses are known."""

import math
from typing import Any, Generic, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.array import Array, empty, from_host, launch, limits, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.camera import Cameras, lens_records
from tensight.geometry.lens import Lens, or_nan, unprojected
from tensight.geometry.models.base import Residuals, normal_terms, solve_normal_equations
from tensight.geometry.operands import is_host_data, narrowed
from tensight.geometry.points import RAY
from tensight.geometry.search import contiguous_as
from tensight.geometry.vectors import (
    Vector,
    accumulate,
    add,
    apply,
    assign,
    choose,
    cross,
    dot,
    perpendiculars,
    scaled,
    subtract,
    subtract_scaled,
    transpose,
    unit,
)
from tensight.graph import primitive
from tensight.kernel.math.trigonometry import arctan2
from tensight.ops.shape.joining import stack

_STEPS = 4
_LEAST_BASELINE = 1e-6  # as a share of the translations' length. Less is their rounding


class Triangulation(NamedTuple, Generic[ArrayT]):
    """The result of `triangulate`. A point that has no two views from different places is NaN, and not `in_front`."""

    points: ArrayT
    """(n, 3), in the world's frame."""
    errors: ArrayT
    """float32, (n,): the mean distance in pixels between a point's projections and where it was seen."""
    angles: ArrayT
    """float32, (n,): the largest angle between two of its views' rays, in degrees. A small one means a poor depth."""
    in_front: ArrayT
    """bool, (n,): whether it is in front of every camera that saw it."""


class _Views(NamedTuple):
    pixels: Any
    """(scenes, views, n, 2)"""
    rays: Any
    """(scenes, views, n, 3), NaN for a point that is not seen."""
    rotations: Any
    translations: Any
    lenses: Any
    views: Any
    points: Any


class _Sighting(NamedTuple):
    """One point in one view."""

    is_seen: k.Value
    ray: Vector
    pixel: Vector
    rotation: Vector
    translation: Vector
    lens: Lens

    @property
    def centre(self) -> Vector:
        return scaled(apply(transpose(self.rotation), self.translation), -1.0)


def _sighting(given: _Views, view: k.Operand) -> _Sighting:
    point, scene = k.position()
    image = scene * given.views + view
    at = image * given.points + point
    ray = given.rays.load_wide(3 * at, 3)
    return _Sighting(
        k.is_finite(ray[0]),
        ray,
        given.pixels.load_wide(2 * at, 2),
        given.rotations.load_wide(9 * image, 9),
        given.translations.load_wide(3 * image, 3),
        Lens.load(given.lenses, image),
    )


def _fit(given: _Views) -> tuple[Vector, Vector, k.Value, k.Value]:
    """The point, as centre + direction / inverse_depth from its first view; and whether it has a baseline.

    In these terms the normal equations stay well conditioned in float32 however far the point is, and it can pass
    through infinity to behind the cameras. The first step is linear in the inverse depth. The rest are Gauss-Newton's.
    """
    centre, direction = [k.var(0.0) for _ in range(3)], [k.var(0.0) for _ in range(3)]
    has_view, has_baseline, slope, offset = k.var(False), k.var(False), k.var(0.0), k.var(0.0)

    def baseline(seen: _Sighting) -> Vector:
        return apply(seen.rotation, subtract(centre, seen.centre))

    for view in k.loop(0, given.views):
        seen = _sighting(given, view)
        with k.if_(seen.is_seen):
            assign(centre, choose(has_view, centre, seen.centre))
            assign(direction, choose(has_view, direction, unit(apply(transpose(seen.rotation), seen.ray))))
            has_view.set(True)
            shift = baseline(seen)
            has_baseline.set(has_baseline | (dot(shift, shift) > _LEAST_BASELINE**2 * dot(centre, centre)))
            across = cross(seen.ray, shift)
            parallax = cross(seen.ray, apply(seen.rotation, direction))
            accumulate([slope, offset], [dot(across, across), dot(across, parallax)])
    inverse_depth, axes = k.var(-offset / slope), perpendiculars(direction)
    for _ in k.loop(0, _STEPS):
        sums = [k.var(0.0) for _ in range(9)]
        for view in k.loop(0, given.views):
            seen = _sighting(given, view)
            with k.if_(seen.is_seen):
                shift, is_fisheye = baseline(seen), seen.lens.is_fisheye
                h = add(apply(seen.rotation, direction), scaled(shift, inverse_depth))
                residual, depth = RAY.offset(h, seen.ray, is_fisheye)
                on_image, normal = scaled(h, 1.0 / depth), RAY.normal(seen.ray, is_fisheye)
                moves = [*(apply(seen.rotation, axis) for axis in axes), shift]
                columns = [subtract_scaled(move, dot(move, normal), on_image) for move in moves]
                factor = seen.lens.focal_length / depth
                terms = Residuals(factor, factor, residual, list(zip(*columns, strict=True)))
                accumulate(sums, normal_terms(terms, factor))
        step, _ = solve_normal_equations(sums, 3)
        assign(direction, add(direction, add(scaled(axes[0], step[0]), scaled(axes[1], step[1]))))
        inverse_depth.set(inverse_depth + step[2])
    return centre, direction, inverse_depth.get(), has_baseline.get()


@k.kernel(padded=True)
def _triangulate(points: k.Ref, measures: k.Ref, fronts: k.Ref, total: k.Value, given: _Views) -> None:
    """A thread takes one point. `measures` has the errors and then the angles, as WebGPU binds only eight arrays."""
    number, scene = k.position()
    with k.if_(number < given.points):
        centre, direction, inverse_depth, has_baseline = _fit(given)
        point = add(centre, scaled(direction, 1.0 / inverse_depth))
        is_valid = has_baseline & k.is_finite(point[0] + point[1] + point[2])

        def towards(seen: _Sighting) -> Vector:
            """From a camera to the point, in the world's frame, times the inverse depth."""
            return add(direction, scaled(subtract(centre, seen.centre), inverse_depth))

        error, count, chord, in_front = k.var(0.0), k.var(0.0), k.var(0.0), k.var(is_valid)
        for view in k.loop(0, given.views):
            seen = _sighting(given, view)
            with k.if_(seen.is_seen & is_valid):
                h, own = apply(seen.rotation, towards(seen)), unit(towards(seen))
                depth = dot(h, RAY.normal(seen.ray, seen.lens.is_fisheye))
                in_front.set(in_front & (depth * inverse_depth > 0.0))
                pixel, is_visible = seen.lens.project(scaled(h, k.where(depth < 0.0, -1.0, 1.0)))
                miss = subtract(pixel, seen.pixel)
                accumulate([error, count], [k.where(is_visible, k.sqrt(dot(miss, miss)), math.inf), 1.0])
                for earlier in k.loop(0, view):
                    other = _sighting(given, earlier)
                    gap = subtract(own, unit(towards(other)))
                    chord.set(k.where(other.is_seen, k.maximum(chord, dot(gap, gap)), chord))
        angle = arctan2(k.sqrt(chord), k.sqrt(k.maximum(4.0 - chord, 0.0))) * (360 / math.pi)
        at = scene * given.points + number
        *position, measures[at], measures[total + at] = or_nan([*point, error / count, angle], is_valid)
        points.store_wide(3 * at, position)
        fronts[at] = in_front


@primitive
def _triangulated(
    pixels: Array, rotations: Array, translations: Array, lenses: Array
) -> Triangulation[Array]:
    *batch, views, count, _ = pixels.shape
    device, shape, scenes = pixels.device, (*batch, count), math.prod(batch)
    limits.check_iterations(device, views * (views // 2 + _STEPS + 4), lambda: f"triangulate: {views} views")
    pixels, rotations, translations = (contiguous_as(x, k.f32) for x in (pixels, rotations, translations))
    lenses = lenses.restrided((scenes * views, lenses.shape[-1]))
    rays = unprojected(pixels.restrided((scenes * views, count, 2)), lenses, False)
    points, measures = empty((*shape, 3), k.f32, device), empty((2, *shape), k.f32, device)
    in_front, given = (
        empty(shape, k.bool_, device),
        _Views(pixels, rays, rotations, translations, lenses, views, count),
    )
    launch(_triangulate, (count, scenes), points, measures, in_front, in_front.size, given)
    return Triangulation(points, measures[0], measures[1], in_front)


def _about_first_view(rotations: Any, translations: Any) -> tuple[Any, Any]:
    """The first view's centre, (..., 1, 3), and the translations with that as the origin. NumPy's arrays or ours."""
    origin = -(translations[..., :1, None, :] @ rotations[..., :1, :, :])
    return origin[..., 0, :, :], translations + (rotations @ origin.mT)[..., 0]


def triangulate(
    points: ArrayT | HostData, rotations: ArrayLike, translations: ArrayLike, cameras: Cameras
) -> Triangulation[ArrayT]:
    """The 3D points that best explain their pixels in two or more views, by least squares in the images.

    A batch of scenes has one more axis before those of each array, and of the result.

    Args:
        points: (views, n, 2) pixels, as (x, y); or a list of the views' (n, 2). NaN where a view does not see a point.
        rotations, translations: (views, 3, 3) and (views, 3). A world point x is R x + t in a camera's frame. In
            float64 they may be in map coordinates.
        cameras: A `Camera` or a 3x3 matrix K for all views, or one for each.

    Returns:
        `Triangulation`. Its points are float64 for NumPy's arrays or float64 translations, and otherwise float32.

    >>> camera = ts.vision.Camera("SIMPLE_PINHOLE", 640, 480, [500, 320, 240])
    >>> pixels = [[[320, 290]], [[220, 290]]]
    >>> found = ts.vision.triangulate(pixels, [np.eye(3), np.eye(3)], [[0, 0, 0], [-1, 0, 0]], camera)
    >>> (found.points.round(3) + 0).tolist(), round(float(found.angles[0]), 1), found.in_front.tolist()
    ([[0.0, 0.5, 5.0]], 11.3, [True])
    """
    given = {"points": points, "rotations": rotations, "translations": translations}
    pixels, turns, shifts = (_stacked(name, x) for name, x in given.items())
    shapes = [tuple(x.shape) for x in (pixels, turns, shifts)]
    views = shapes[0][:-2]
    if len(views) not in (1, 2) or shapes[0][-1] != 2 or shapes[1:] != [(*views, 3, 3), (*views, 3)]:
        raise ValueError(
            "triangulate: points, rotations and translations must be (views, n, 2), (views, 3, 3) and (views, 3), "
            f"or each in a batch, not {shapes[0]}, {shapes[1]} and {shapes[2]}"
        )
    if views[-1] < 2:
        raise ValueError(f"triangulate: it takes two views or more, not points of shape {shapes[0]}")
    lenses = lens_records("triangulate", "cameras", cameras, views)
    is_double = str(shifts.dtype).endswith("float64")
    if is_host_data(turns) and is_host_data(shifts):  # on the host, so that the device needs no float64
        origin, shifts = _about_first_view(turns.astype(np.float64), shifts.astype(np.float64))
        (pixels,), restore = operands("triangulate", narrowed(pixels))
        turns, shifts = (from_host(x.astype(np.float32), pixels.device) for x in (turns, shifts))
    else:
        (pixels, turns, shifts), restore = operands("triangulate", narrowed(pixels), turns, shifts)
        origin, shifts = _about_first_view(turns, shifts)
    device = pixels.device
    local, *others = _triangulated(pixels, turns, shifts, from_host(lenses, device))
    if isinstance(origin, np.ndarray):
        if isinstance(on_host := restore(local), np.ndarray):
            points_in_world: Any = on_host + origin
            return Triangulation(points_in_world, *map(restore, others))
        origin = from_host(origin.astype(k.f64 if is_double and device.supports(k.f64) else k.f32), device)
    return Triangulation(*map(restore, (local + origin, *others)))


def _stacked(name: str, x: Any) -> Any:
    """A list as one array, of its items' library."""
    if not isinstance(x, list | tuple):
        return x if hasattr(x, "shape") else np.asarray(x)
    if any(item is None for item in x):
        raise TypeError(f"triangulate: {name} holds None, as from a pose that was not found")
    if len(shapes := {tuple(np.shape(item)) for item in x}) > 1:
        raise ValueError(f"triangulate: the items of {name} must have one shape, not {sorted(shapes)}")
    if all(is_host_data(item) or np.isscalar(item) for item in x):
        return np.asarray(x)
    items, restore = operands("triangulate", *x)
    return restore(stack(items))
