"""`triangulate`: 3D points from their pixels in views whose poses are known."""

import math
from typing import Any, Generic, NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import contiguous_as
from tensight.array import Array, empty, from_host, launch, limits, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.camera import Cameras, lens_records
from tensight.geometry.lens import Lens, or_nan, unprojected
from tensight.geometry.models.base import Residuals, normal_terms, solve_normal_equations
from tensight.geometry.operands import as_world_points, is_host_data, narrowed
from tensight.geometry.points import RAY, WORLD_POINT
from tensight.geometry.vectors import (
    Vector,
    accumulate,
    add,
    apply,
    assign,
    choose,
    cofactors,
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
# As a share of the translations' length, in float32 and in float64. Less is their rounding.
_LEAST_BASELINES = 1e-6, 1e-12
# The most by which a matrix may differ from its cofactors. Only a rotation, or zeros, equals its own.
_ROTATION_TOLERANCE = 0.01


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
    centres: Any
    """(scenes, views, 6): each a `WorldPoint`."""
    lenses: Any
    views: Any
    points: Any
    least_baseline: Any


class _Sighting(NamedTuple):
    """One point in one view."""

    is_seen: k.Value
    ray: Vector
    pixel: Vector
    rotation: Vector
    centre: Vector
    lens: Lens


def _sighting(given: _Views, view: k.Operand) -> _Sighting:
    point, scene = k.position()
    image = scene * given.views + view
    at = image * given.points + point
    ray = given.rays.load_wide(3 * at, 3)
    rotation, centre = given.rotations.load_wide(9 * image, 9), given.centres.load_wide(6 * image, 6)
    return _Sighting(
        k.is_finite(ray[0]) & k.is_finite(centre[0]) & (dot(rotation, rotation) > 0.0),
        ray,
        given.pixels.load_wide(2 * at, 2),
        rotation,
        centre,
        Lens.load(given.lenses, image),
    )


def _between(seen: _Sighting, centre: Vector) -> Vector:
    """From a view's centre to another."""
    return subtract(WORLD_POINT.relative_to(centre, seen.centre), seen.centre[3:])


def _fit(given: _Views) -> tuple[Vector, Vector, k.Value, k.Value]:
    """The point, as centre + direction / inverse_depth from the first view that sees it; and whether that is valid.

    In these terms the normal equations stay well conditioned in float32 however far the point is, and it can pass
    through infinity to behind the cameras. The first step is linear in the inverse depth. The rest are Gauss-Newton's.
    """
    centre, direction = [k.var(0.0) for _ in range(6)], [k.var(0.0) for _ in range(3)]
    are_rotations = k.var(True)
    has_view, has_baseline, slope, offset = k.var(False), k.var(False), k.var(0.0), k.var(0.0)

    def baseline(seen: _Sighting) -> Vector:
        return apply(seen.rotation, _between(seen, centre))

    for view in k.loop(0, given.views):
        seen = _sighting(given, view)
        with k.if_(seen.is_seen):
            assign(centre, choose(has_view, centre, seen.centre))
            assign(direction, choose(has_view, direction, unit(apply(transpose(seen.rotation), seen.ray))))
            has_view.set(True)
            shift = baseline(seen)
            least = scaled(centre[:3], given.least_baseline)
            has_baseline.set(has_baseline | (dot(shift, shift) > dot(least, least)))
            gap = subtract(cofactors(seen.rotation), seen.rotation)
            are_rotations.set(are_rotations & (dot(gap, gap) <= _ROTATION_TOLERANCE**2))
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
    return centre, direction, inverse_depth.get(), has_baseline & are_rotations


@k.kernel(padded=True)
def _triangulate(points: k.Ref, measures: k.Ref, fronts: k.Ref, total: k.Value, given: _Views) -> None:
    """A thread takes one point, and writes it as a `WorldPoint`.

    `measures` has the errors and then the angles, as WebGPU binds only eight arrays.
    """
    number, scene = k.position()
    with k.if_(number < given.points):
        centre, direction, inverse_depth, is_valid = _fit(given)
        point = [*centre[:3], *add(centre[3:], scaled(direction, 1.0 / inverse_depth))]
        is_valid &= k.is_finite(point[3] + point[4] + point[5])

        def towards(seen: _Sighting) -> Vector:
            """From a camera to the point, in the world's frame, times the inverse depth."""
            return add(direction, scaled(_between(seen, centre), inverse_depth))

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
        points.store_wide(6 * at, position)
        fronts[at] = in_front


@primitive
def _triangulated(
    pixels: Array, rotations: Array, centres: Array, lenses: Array, least_baseline: float
) -> Triangulation[Array]:
    *batch, views, count, _ = pixels.shape
    device, shape, scenes = pixels.device, (*batch, count), math.prod(batch)
    limits.check_iterations(device, views * (views // 2 + _STEPS + 4), lambda: f"triangulate: {views} views")
    pixels, rotations, centres = (contiguous_as(x, k.f32) for x in (pixels, rotations, centres))
    lenses = lenses.restrided((scenes * views, lenses.shape[-1]))
    rays = unprojected(pixels.restrided((scenes * views, count, 2)), lenses, False)
    points, measures = empty((*shape, 6), k.f32, device), empty((2, *shape), k.f32, device)
    in_front, given = (
        empty(shape, k.bool_, device),
        _Views(pixels, rays, rotations, centres, lenses, views, count, least_baseline),
    )
    launch(_triangulate, (count, scenes), points, measures, in_front, in_front.size, given)
    return Triangulation(points, measures[0], measures[1], in_front)


def _centres(rotations: Any, translations: Any) -> Any:
    """The views' centres, each a `WorldPoint`. NumPy's arrays or ours."""
    shifts = translations[..., None]
    with np.errstate(invalid="ignore"):
        centres = -(rotations.mT @ shifts)
        for _ in range(2):  # R' is not quite a rounded R's inverse, and at map coordinates that is metres
            centres = centres - rotations.mT @ (rotations @ centres + shifts)
    return as_world_points(centres[..., 0])


def _check_rotations(matrices: Any) -> None:
    """Zeros and NaN pass: they mark a view with no pose."""
    with np.errstate(invalid="ignore"):
        gaps = np.cross(matrices[..., [1, 2, 0], :], matrices[..., [2, 0, 1], :]) - matrices
    if len(wrong := np.argwhere(np.linalg.norm(gaps, axis=(-2, -1)) > _ROTATION_TOLERANCE)):
        raise ValueError(
            f"triangulate: rotations{wrong[0].tolist()} is not a rotation (orthonormal, with determinant 1): "
            f"{matrices[tuple(wrong[0])].round(4).tolist()}"
        )


def triangulate(
    points: ArrayT | HostData, rotations: ArrayLike, translations: ArrayLike, cameras: Cameras
) -> Triangulation[ArrayT]:
    """The 3D points that best explain their pixels in two or more views, by least squares in the images.

    A batch of scenes has one more axis before those of each array, and of the result.

    Args:
        points: (views, n, 2) pixels, as (x, y); or a list of the views' (n, 2). NaN where a view does not see a point.
        rotations, translations: (views, 3, 3) and (views, 3). A world point x is R x + t in a camera's frame. In
            float64 they may be in map coordinates. A view whose pose is zeros or NaN is left out.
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
    least_baseline = _LEAST_BASELINES["float" not in str(shifts.dtype) or is_double]
    if is_host_data(turns):  # looking at those on a device would mean waiting for it
        _check_rotations(turns.astype(np.float64))
    if is_host_data(turns) and is_host_data(shifts):  # on the host, so that the device needs no float64
        centres = _centres(turns.astype(np.float64), shifts.astype(np.float64))
        (pixels,), restore = operands("triangulate", narrowed(pixels))
        turns, centres = (from_host(x.astype(np.float32), pixels.device) for x in (turns, centres))
    else:
        (pixels, turns, shifts), restore = operands("triangulate", narrowed(pixels), turns, shifts)
        centres = _centres(turns, shifts)
    device = pixels.device
    parts, *others = _triangulated(pixels, turns, centres, from_host(lenses, device), least_baseline)
    if isinstance(on_host := restore(parts), np.ndarray):
        in_world: Any = on_host[..., :3].astype(np.float64) + on_host[..., 3:]
    else:
        parts = parts.astype(k.f64) if is_double and device.supports(k.f64) else parts
        in_world = restore(parts[..., :3] + parts[..., 3:])
    return Triangulation(in_world, *map(restore, others))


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
