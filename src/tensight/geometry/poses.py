"""The public functions whose model is a rotation and a translation, for one set of matches and for padded batches.

A pose takes points from a first frame to a second: x1 = R x0 + t.
"""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import numpy as np

from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.camera import CameraLike, Cameras, lens_records
from tensight.geometry.fitting import as_batch, check_options, fit_batch, fit_pair
from tensight.geometry.models import GeometricModel
from tensight.geometry.models.absolute_pose import ABSOLUTE_POSE
from tensight.geometry.models.relative_pose import RELATIVE_POSE
from tensight.geometry.models.rigid import RIGID, SIMILARITY
from tensight.geometry.operands import Matches
from tensight.geometry.verify import Estimates

_FEWEST_FOR_ABSOLUTE_POSE = 4
_FEWEST_FOR_RIGID = 3


class RelativePose(NamedTuple, Generic[ArrayT]):
    """The result of `find_relative_pose`. A point x0 in the first camera's frame is R x0 + t in the second's."""

    rotation: ArrayT | None
    """(3, 3); or None if no pose fits the matches better than chance would."""
    translation: ArrayT | None
    """(3,), of length 1, since two views do not show the scale. Zeros if `rotation_only`."""
    inliers: ArrayT
    """bool, (n,). All false without a pose."""
    planar: bool
    """Whether the inliers lie on one plane. Two poses may then fit them equally well, and this is one of the two."""
    rotation_only: bool
    """Whether a rotation alone explains the inliers: the camera only turned, or moved too little for its distance."""


class AbsolutePose(NamedTuple, Generic[ArrayT]):
    """The result of `find_absolute_pose`. A world point x is R x + t in the camera's frame."""

    rotation: ArrayT | None
    """(3, 3); or None if no pose fits the matches better than chance would."""
    translation: ArrayT | None
    """(3,). The camera's centre is -R' t."""
    inliers: ArrayT
    """bool, (n,). All false without a pose."""


class RigidMotion(NamedTuple, Generic[ArrayT]):
    """The result of `find_rigid`: x1 = scale R x0 + t."""

    rotation: ArrayT | None
    """(3, 3); or None if no motion fits the matches better than chance would."""
    translation: ArrayT | None
    scale: float | None
    inliers: ArrayT
    """bool, (n,). All false without a motion."""


class PaddedPoses(NamedTuple, Generic[ArrayT]):
    """The pose of each set of matches of a batch. Everything is zero, or false, for a set with no pose."""

    rotations: ArrayT
    """(pairs, 3, 3)"""
    translations: ArrayT
    """(pairs, 3)"""
    inliers: ArrayT
    """bool, (pairs, capacity)"""
    inlier_counts: ArrayT
    """int32, (pairs,). 0 for a set with no pose, and for no other."""
    scales: ArrayT | None = None
    """(pairs,), from `find_rigid_padded`."""
    planar: ArrayT | None = None
    rotation_only: ArrayT | None = None
    """Like `planar`: bool, (pairs,), from `find_relative_pose_padded`."""


def _poses(model: GeometricModel, results: Any, is_double: bool) -> list[Any]:
    """Rotations, translations and perhaps scales, from a search's (..., parameters), as NumPy's arrays or ours."""
    is_double = is_double or isinstance(results, np.ndarray)
    results = results.astype(np.float64) if is_double else results
    rotation, translation = results[..., :9].reshape(*results.shape[:-1], 3, 3), results[..., 9:12]
    if is_double:
        # A Newton step makes the rotation orthonormal in float64. Else at map coordinates, -R' t would be metres off.
        rotation = 1.5 * rotation - 0.5 * (rotation @ rotation.mT @ rotation)
    if model is RELATIVE_POSE:
        return [rotation, translation]
    anchor = (rotation @ results[..., 12:15, None])[..., 0]
    if model is ABSOLUTE_POSE:
        return [rotation, translation - anchor]
    return [rotation, translation + (results[..., 15:18] - results[..., 18:] * anchor), results[..., 18]]


def _one_pose(model: GeometricModel, result: Any, matches: Matches) -> list[Any]:
    if result is None:
        return [None, None, None]
    return list(map(matches.restore, _poses(model, result, matches.is_double)))


def _padded_poses(model: GeometricModel, found: Estimates, matches: Matches) -> PaddedPoses[Any]:
    """Host data's poses are finished on the host, in float64, which the device may lack."""
    before: Callable[[Any], Any] = matches.restore if matches.is_host else lambda x: x
    poses = _poses(model, before(found.models), matches.is_double)
    rotations, translations, *scales = poses if matches.is_host else map(matches.restore, poses)
    inliers, counts = matches.restore(found.inliers), matches.restore(found.inlier_counts)
    return PaddedPoses(rotations, translations, inliers, counts, *scales)


def _lenses(operation: str, cameras: dict[str, Any], shape: tuple[int, ...] = ()) -> Any:
    """(*shape, 2, record), from a camera for each side, or from the only one."""
    records = [lens_records(operation, name, each, shape) for name, each in cameras.items()]
    return np.stack([records[0], records[-1]], axis=-2)


def find_relative_pose(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    camera0: CameraLike,
    camera1: CameraLike,
    *,
    threshold: float = 1.0,
    seed: int = 0,
    max_samples: int = RELATIVE_POSE.samples,
) -> RelativePose[ArrayT]:
    """How a camera moved between two views of a rigid scene, by RANSAC, so many of the matches may be wrong.

    Args:
        points0, points1: (n, 2) pixels, as (x, y). A match that is not finite is an outlier.
        camera0, camera1: Each a `Camera`, or a 3x3 matrix K.
        threshold: An inlier's greatest Sampson distance, in pixels. Its point is also in front of both cameras.
        seed: The same matches and seed give the same result on the same device.
        max_samples: The most samples of five matches to draw from all of them. Fewer are drawn when inliers are many.

    Returns:
        `RelativePose`, with x1 = R x0 + t: float64 for NumPy's arrays, and float32 for others. Check its `planar` and
        `rotation_only` before triangulating.

    >>> camera = ts.vision.Camera("SIMPLE_PINHOLE", 640, 480, [500, 320, 240])
    >>> scene = np.random.default_rng(0).uniform((-2, -2, 4), (2, 2, 9), (50, 3))
    >>> pose = ts.vision.find_relative_pose(camera.project(scene), camera.project(scene + [3, 0, 4]), camera, camera)
    >>> (10 * pose.translation).round().astype(int).tolist(), int(pose.inliers.sum()), pose.planar
    ([6, 0, 8], 50, False)
    """
    operation, model = "find_relative_pose", RELATIVE_POSE
    options = check_options(operation, model, threshold, seed, max_samples)
    lenses = _lenses(operation, {"camera0": camera0, "camera1": camera1})
    (result, inliers, *flags), matches = fit_pair(operation, model, (points0, points1), options, 0, lenses)
    rotation, translation, *_ = _one_pose(model, result, matches)
    return RelativePose(rotation, translation, matches.restore(inliers), *flags)


def find_absolute_pose(
    points2d: ArrayT | HostData,
    points3d: ArrayLike,
    camera: CameraLike,
    *,
    threshold: float = 4.0,
    seed: int = 0,
    max_samples: int = ABSOLUTE_POSE.samples,
) -> AbsolutePose[ArrayT]:
    """A camera's pose from pixels that show known 3D points, by RANSAC, so many of the matches may be wrong.

    Args:
        points2d: (n, 2) pixels, as (x, y). It takes four at least.
        points3d: (n, 3), in any unit. In float64 they may be map coordinates. A match that is not finite is an outlier.
        camera: A `Camera`, or a 3x3 matrix K.
        threshold: An inlier's greatest reprojection error, in pixels.
        seed: The same matches and seed give the same result on the same device.
        max_samples: The most samples of three matches to draw. Fewer are drawn when inliers are many.

    Returns:
        `AbsolutePose`, from the world to the camera: float64 for NumPy's arrays or float64 `points3d`, and otherwise
        float32.

    >>> camera = ts.vision.Camera("SIMPLE_PINHOLE", 640, 480, [500, 320, 240])
    >>> scene = np.random.default_rng(0).uniform((-2, -2, 4), (2, 2, 9), (50, 3))
    >>> pose = ts.vision.find_absolute_pose(camera.project(scene), scene + [450_000, 5_400_000, 300], camera)
    >>> (-pose.rotation.T @ pose.translation).round(3).tolist()
    [450000.0, 5400000.0, 300.0]
    """
    operation, model = "find_absolute_pose", ABSOLUTE_POSE
    options = check_options(operation, model, threshold, seed, max_samples)
    lenses = _lenses(operation, {"camera": camera})
    found, matches = fit_pair(
        operation, model, (points3d, points2d), options, _FEWEST_FOR_ABSOLUTE_POSE, lenses
    )
    rotation, translation, *_ = _one_pose(model, found.model, matches)
    return AbsolutePose(rotation, translation, matches.restore(found.inliers))


def find_rigid(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    *,
    threshold: float,
    scale: bool = False,
    seed: int = 0,
    max_samples: int = RIGID.samples,
) -> RigidMotion[ArrayT]:
    """The rigid motion or similarity that takes 3D points to others, by RANSAC, so many of the matches may be wrong.

    Args:
        points0, points1: (n, 3). In float64 they may be map coordinates. A match that is not finite is an outlier.
        threshold: An inlier is taken to within this distance of its partner, in the unit of `points1`.
        scale: Fit a scale too.
        seed, max_samples: As in `find_absolute_pose`.

    Returns:
        `RigidMotion`, with x1 = scale R x0 + t: float64 for NumPy's arrays or float64 points, and otherwise float32.

    >>> points = np.random.default_rng(0).uniform(0, 10, (50, 3))
    >>> motion = ts.vision.find_rigid(points, 2 * points + [1, 2, 3], threshold=0.01, scale=True)
    >>> round(motion.scale, 3), motion.translation.round(3).tolist()
    (2.0, [1.0, 2.0, 3.0])
    """
    operation, model = "find_rigid", SIMILARITY if scale else RIGID
    options = check_options(operation, model, threshold, seed, max_samples)
    found, matches = fit_pair(operation, model, (points0, points1), options, _FEWEST_FOR_RIGID)
    rotation, translation, factor = _one_pose(model, found.model, matches)
    return RigidMotion(
        rotation, translation, None if factor is None else float(factor), matches.restore(found.inliers)
    )


def find_relative_pose_padded(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    cameras0: Cameras,
    cameras1: Cameras,
    counts: ArrayLike | None = None,
    *,
    threshold: float = 1.0,
    seed: int = 0,
    max_samples: int = RELATIVE_POSE.samples,
) -> PaddedPoses[ArrayT]:
    """`find_relative_pose` for many pairs of images at once, without waiting for the device.

    Args:
        points0, points1: (pairs, capacity, 2).
        cameras0, cameras1: One camera for all pairs, or one for each: a sequence, or (pairs, 3, 3) matrices.
        counts: (pairs,) integers: how many of each pair's rows are matches. None for all.
        threshold, seed, max_samples: As in `find_relative_pose`.

    Returns:
        `PaddedPoses`. A pair's result is the one that it has alone.

    >>> camera = ts.vision.Camera("SIMPLE_PINHOLE", 640, 480, [500, 320, 240])
    >>> scenes = np.random.default_rng(0).uniform((-2, -2, 4), (2, 2, 9), (3, 50, 3))
    >>> views = camera.project(scenes), camera.project(scenes + [1, 0, 0])
    >>> ts.vision.find_relative_pose_padded(*views, camera, camera, [50, 3, 20]).inlier_counts
    array([50,  0, 20], dtype=int32)
    """
    operation, model = "find_relative_pose_padded", RELATIVE_POSE
    options = check_options(operation, model, threshold, seed, max_samples)
    matches = as_batch(operation, model, (points0, points1), counts)
    lenses = _lenses(operation, {"cameras0": cameras0, "cameras1": cameras1}, matches.arrays[0].shape[:1])
    found = fit_batch(model, matches, options, 0, lenses)
    flags = matches.restore(found.flags)
    return _padded_poses(model, found, matches)._replace(planar=flags[:, 1], rotation_only=flags[:, 2])


def find_absolute_pose_padded(
    points2d: ArrayT | HostData,
    points3d: ArrayLike,
    cameras: Cameras,
    counts: ArrayLike | None = None,
    *,
    threshold: float = 4.0,
    seed: int = 0,
    max_samples: int = ABSOLUTE_POSE.samples,
) -> PaddedPoses[ArrayT]:
    """`find_absolute_pose` for many images at once, without waiting for the device.

    Args:
        points2d, points3d: (images, capacity, 2) and (images, capacity, 3).
        cameras: One camera for all images, or one for each: a sequence, or (images, 3, 3) matrices.
        counts: (images,) integers: how many of each image's rows are matches. None for all.
        threshold, seed, max_samples: As in `find_absolute_pose`.

    Returns:
        `PaddedPoses`. An image's result is the one that it has alone.

    >>> camera = ts.vision.Camera("SIMPLE_PINHOLE", 640, 480, [500, 320, 240])
    >>> scenes = np.random.default_rng(0).uniform((-2, -2, 4), (2, 2, 9), (3, 50, 3))
    >>> ts.vision.find_absolute_pose_padded(camera.project(scenes), scenes + 7, camera, [50, 3, 20]).inlier_counts
    array([50,  0, 20], dtype=int32)
    """
    operation, model = "find_absolute_pose_padded", ABSOLUTE_POSE
    options = check_options(operation, model, threshold, seed, max_samples)
    matches = as_batch(operation, model, (points3d, points2d), counts)
    lenses = _lenses(operation, {"cameras": cameras}, matches.arrays[0].shape[:1])
    return _padded_poses(
        model, fit_batch(model, matches, options, _FEWEST_FOR_ABSOLUTE_POSE, lenses), matches
    )


def find_rigid_padded(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    threshold: float,
    scale: bool = False,
    seed: int = 0,
    max_samples: int = RIGID.samples,
) -> PaddedPoses[ArrayT]:
    """`find_rigid` for many pairs of point sets at once, without waiting for the device.

    Args:
        points0, points1: (pairs, capacity, 3).
        counts: (pairs,) integers: how many of each pair's rows are matches. None for all.
        threshold, scale, seed, max_samples: As in `find_rigid`.

    Returns:
        `PaddedPoses`, with `scales`. A pair's result is the one that it has alone.

    >>> points = np.random.default_rng(0).uniform(0, 10, (3, 50, 3))
    >>> ts.vision.find_rigid_padded(points, 2 * points, [50, 2, 20], threshold=0.01, scale=True).scales.round(3)
    array([2., 0., 2.])
    """
    operation, model = "find_rigid_padded", SIMILARITY if scale else RIGID
    options = check_options(operation, model, threshold, seed, max_samples)
    matches = as_batch(operation, model, (points0, points1), counts)
    return _padded_poses(model, fit_batch(model, matches, options, _FEWEST_FOR_RIGID), matches)
