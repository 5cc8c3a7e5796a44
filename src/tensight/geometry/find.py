"""The public functions, and their checks."""

from numbers import Integral, Real
from typing import Any, Generic, Literal, NamedTuple

import numpy as np

from tensight.array import operands
from tensight.array.interop.kinds import default_device
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends import Device
from tensight.geometry.match_table import SEED_MODULUS
from tensight.geometry.models import FUNDAMENTAL, HOMOGRAPHY, MODELS, GeometricModel
from tensight.geometry.search import MOST_SAMPLES, RansacOptions, most_matches, search
from tensight.geometry.single_pair import search_device_points, search_host_points
from tensight.geometry.verify import PaddedGeometry


class Geometry(NamedTuple, Generic[ArrayT]):
    """The result of `find_homography` or `find_fundamental`."""

    model: ArrayT | None
    """float32, (3, 3); or None if the matches are too few, or no matrix fits them better than chance would."""
    inliers: ArrayT
    """bool, (n,): the matches within the threshold of `model`. All false without one."""


def find_homography(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    *,
    threshold: float = 3.0,
    seed: int = 0,
    max_samples: int = HOMOGRAPHY.samples,
) -> Geometry[ArrayT]:
    """The homography H that takes `points0` to `points1`, by RANSAC, so many of the matches may be wrong.

    It relates two views of a plane, or two views from one place. H[2, 2] is 1, unless it has to be 0. Exactly
    four matches give the homography through them, which nothing can verify.

    Args:
        points0, points1: (n, 2), as (x, y). A match that is not finite is an outlier.
        threshold: An inlier is mapped to within this distance of its partner.
        seed: The same matches and seed give the same result on the same device.
        max_samples: The most random samples to try. Fewer are tried when inliers are many.

    Returns:
        `(model, inliers)`: H as a float32 (3, 3) array, and a boolean for each match. If no homography has clearly
        more inliers than chance would give it, `model` is None and no match is an inlier.

    >>> points = np.random.default_rng(0).uniform(0, 500, (50, 2))
    >>> moved = 2 * points + [30, 10]
    >>> moved[:20] = moved[:20][::-1]
    >>> model, inliers = ts.vision.find_homography(points, moved)
    >>> model[:2].round().astype(int).tolist(), int(inliers.sum())
    ([[2, 0, 30], [0, 2, 10]], 30)
    """
    return find_model(
        "find_homography", HOMOGRAPHY, points0, points1, threshold, seed, max_samples, exact_count=4
    )


def find_fundamental(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    *,
    threshold: float = 1.0,
    seed: int = 0,
    max_samples: int = FUNDAMENTAL.samples,
) -> Geometry[ArrayT]:
    """The fundamental matrix F, with (x1, y1, 1) F (x0, y0, 1)' = 0, by RANSAC, so many of the matches may be wrong.

    It relates any two views of a rigid scene, and has rank 2 and norm 1. A flat scene fits many such matrices,
    and gets one of them.

    Args:
        points0, points1: (n, 2), as (x, y). A match that is not finite is an outlier.
        threshold: An inlier's greatest Sampson distance, which is how far its two points must move, together, to fit.
        seed: The same matches and seed give the same result on the same device.
        max_samples: The most samples to draw from all the matches. Fewer are drawn when inliers are many. Up to 2,048
            more are then drawn from matches that the best matrix so far selects.

    Returns:
        `(model, inliers)`: F as a float32 (3, 3) array, and a boolean for each match. If no matrix has clearly more
        inliers than chance would give it, `model` is None and no match is an inlier.

    >>> left = np.random.default_rng(0).uniform(0, 500, (50, 3))
    >>> right = left[:, :2] - left[:, 2:] * [0.1, 0]
    >>> right[:10, 1] = right[:10, 1][::-1]
    >>> int(ts.vision.find_fundamental(left[:, :2], right).inliers.sum())
    40
    """
    return find_model("find_fundamental", FUNDAMENTAL, points0, points1, threshold, seed, max_samples)


def find_geometry_padded(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    geometry: Literal["fundamental", "homography"] = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
    max_samples: int | None = None,
) -> PaddedGeometry[ArrayT]:
    """`find_fundamental` or `find_homography` for many pairs of images at once, without waiting for the device.

    A pair's result does not depend on the other pairs, on the capacity or on what the padding holds. It is
    that of the function for one pair, except that four matches are too few for a homography.

    Args:
        points0, points1: (pairs, capacity, 2), as (x, y).
        counts: (pairs,) integers: how many of each pair's rows are matches. None for all.
        geometry: "fundamental" or "homography".
        threshold, max_samples: As in the function for one pair. None for its default.
        seed: The same matches and seed give the same result on the same device.

    Returns:
        `(models, inliers, inlier_counts)`, of shapes (pairs, 3, 3), (pairs, capacity) and (pairs,). All three are
        zeros for a pair with no model.

    >>> points = np.random.default_rng(0).uniform(0, 500, (3, 50, 2))
    >>> ts.vision.find_geometry_padded(points, points + 7, [50, 3, 20], geometry="homography").inlier_counts
    array([50,  0, 20], dtype=int32)
    """
    operation = "find_geometry_padded"
    if not (isinstance(geometry, str) and geometry in MODELS):
        raise ValueError(f'{operation}: geometry must be "fundamental" or "homography", not {geometry!r}')
    model = MODELS[geometry]
    options = check_options(operation, model, threshold, seed, max_samples)
    given = [] if counts is None else [counts]
    (first, second, *sizes), restore = operands(operation, *map(_narrowed, (points0, points1, *given)))
    _check_points(operation, 3, first, second, first.device)
    if sizes and sizes[0].dtype.kind not in "iu":
        raise TypeError(f"{operation}: counts must be integers, not {sizes[0].dtype}")
    if sizes and sizes[0].shape != (first.shape[0],):
        raise ValueError(
            f"{operation}: counts must have shape ({first.shape[0]},) for points of shape {first.shape}, "
            f"not {sizes[0].shape}"
        )
    result = search(first, second, sizes[0] if sizes else None, model, *options, 0)
    return PaddedGeometry(*map(restore, result))


def check_options(
    operation: str, model: GeometricModel, threshold: object, seed: object, max_samples: object = None
) -> RansacOptions:
    """Check the options, and return them as the search takes them. None stands for the model's default."""
    threshold = model.threshold if threshold is None else threshold
    max_samples = model.samples if max_samples is None else max_samples
    if not (isinstance(threshold, Real) and 1e-12 <= float(threshold) <= 1e12):
        raise ValueError(f"{operation}: threshold must be a positive, finite number, not {threshold!r}")
    if not (isinstance(seed, Integral) and int(seed) >= 0):
        raise ValueError(f"{operation}: seed must be an integer, 0 or more, not {seed!r}")
    if not (isinstance(max_samples, Integral) and 1 <= int(max_samples) <= MOST_SAMPLES):
        raise ValueError(
            f"{operation}: max_samples must be an integer from 1 to {MOST_SAMPLES:,}, not {max_samples!r}"
        )
    return RansacOptions(float(threshold), int(seed) % SEED_MODULUS, int(max_samples))


def _narrowed(x: Any) -> Any:
    """Host data converted to 32 bits, which every device has. A masked array is left for `operands` to refuse."""
    if not isinstance(x, np.ndarray | list | tuple) or hasattr(x, "mask"):
        return x
    x = np.asarray(x)
    if x.dtype == np.float64:
        with np.errstate(over="ignore"):
            return x.astype(np.float32)
    return x.clip(-(2**31), 2**31 - 1).astype(np.int32) if x.dtype == np.int64 else x


def _check_points(operation: str, ndim: int, first: Any, second: Any, device: Device) -> None:
    if first.ndim != ndim or first.shape[-1] != 2 or first.shape != second.shape:
        raise ValueError(
            f"{operation}: points0 and points1 must both be {'(n, 2)' if ndim == 2 else '(pairs, capacity, 2)'}, "
            f"not {first.shape} and {second.shape}"
        )
    if first.shape[-2] > (most := most_matches(device)):
        raise ValueError(f"{operation}: {device} takes {most:,} matches a pair, not shape {first.shape}")


def find_model(
    operation: str,
    model: GeometricModel,
    points0: Any,
    points1: Any,
    threshold: float | None,
    seed: int,
    max_samples: int | None = None,
    exact_count: int = 0,
) -> Geometry[Any]:
    """One pair's geometry. If it has exactly `exact_count` matches, a model that fits them all needs no test."""
    options = check_options(operation, model, threshold, seed, max_samples)
    first, second = _narrowed(points0), _narrowed(points1)
    if all(type(each) is np.ndarray and each.dtype == np.float32 for each in (first, second)):
        _check_points(operation, 2, first, second, device := default_device())
        return Geometry(*search_host_points(first, second, device, model, options, exact_count))
    (first, second), restore = operands(operation, first, second)
    _check_points(operation, 2, first, second, first.device)
    matrix, inliers = search_device_points(first, second, model, options, exact_count)
    return Geometry(None if matrix is None else restore(matrix), restore(inliers))
