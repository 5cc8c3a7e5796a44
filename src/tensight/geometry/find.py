"""The public functions whose model is a 3x3 matrix between two images."""

from typing import Any, Generic, Literal, NamedTuple

from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.geometry.fitting import as_batch, check_options, fit_batch, fit_pair
from tensight.geometry.models import FUNDAMENTAL, HOMOGRAPHY, MODELS, GeometricModel
from tensight.geometry.models.affine import AFFINE
from tensight.geometry.results import WithAttributes
from tensight.geometry.verify import PaddedGeometry

_MATRIX_MODELS = MODELS | {AFFINE.name: AFFINE}


class _GeometryFields(NamedTuple, Generic[ArrayT]):
    model: ArrayT | None
    """float32, (3, 3); or None if the matches are too few, or no matrix fits them better than chance would."""
    inliers: ArrayT
    """bool, (n,): the matches within the threshold of `model`. All false without one."""


class Geometry(WithAttributes, _GeometryFields[ArrayT]):
    """The result of `find_homography`, `find_fundamental` or `find_affine`. It unpacks as `(model, inliers)`."""

    planar: bool = False
    """Whether a fundamental matrix rests on one plane: a homography explains its inliers, and its epipoles are free."""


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
    and gets one of them; the result's `planar` is then true, as it is if the camera only turned.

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


def find_affine(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    *,
    threshold: float = 3.0,
    seed: int = 0,
    max_samples: int = AFFINE.samples,
) -> Geometry[ArrayT]:
    """The affine map that takes `points0` to `points1`, by RANSAC, so many of the matches may be wrong.

    Exactly three matches give the map through them, which nothing can verify.

    Args:
        points0, points1, threshold, seed, max_samples: As in `find_homography`.

    Returns:
        `(model, inliers)`, as from `find_homography`. The matrix's last row is (0, 0, 1), so `warp` takes it.

    >>> points = np.random.default_rng(0).uniform(0, 500, (50, 2))
    >>> moved = points @ [[2, 1], [-1, 3]] + [30, 10]
    >>> moved[:20] = moved[:20][::-1]
    >>> ts.vision.find_affine(points, moved).model.round().astype(int).tolist()
    [[2, -1, 30], [1, 3, 10], [0, 0, 1]]
    """
    return find_model("find_affine", AFFINE, points0, points1, threshold, seed, max_samples, exact_count=3)


def find_geometry_padded(
    points0: ArrayT | HostData,
    points1: ArrayLike,
    counts: ArrayLike | None = None,
    *,
    geometry: Literal["fundamental", "homography", "affine"] = "fundamental",
    threshold: float | None = None,
    seed: int = 0,
    max_samples: int | None = None,
) -> PaddedGeometry[ArrayT]:
    """`find_fundamental`, `find_homography` or `find_affine` for many pairs at once, without waiting for the device.

    A pair's result does not depend on the other pairs, on the capacity or on what the padding holds. It is
    that of the function for one pair, except that four matches are too few for a homography, and three for an
    affine map.

    Args:
        points0, points1: (pairs, capacity, 2), as (x, y).
        counts: (pairs,) integers: how many of each pair's rows are matches. None for all.
        geometry: "fundamental", "homography" or "affine".
        threshold, max_samples: As in the function for one pair. None for its default.
        seed: The same matches and seed give the same result on the same device.

    Returns:
        `(models, inliers, inlier_counts)`, of shapes (pairs, 3, 3), (pairs, capacity) and (pairs,). All three are
        zeros for a pair with no model. Its attribute `planar`, (pairs,), is as in `find_fundamental`.

    >>> points = np.random.default_rng(0).uniform(0, 500, (3, 50, 2))
    >>> ts.vision.find_geometry_padded(points, points + 7, [50, 3, 20], geometry="homography").inlier_counts
    array([50,  0, 20], dtype=int32)
    """
    operation = "find_geometry_padded"
    if not (isinstance(geometry, str) and geometry in _MATRIX_MODELS):
        raise ValueError(
            f'{operation}: geometry must be "fundamental", "homography" or "affine", not {geometry!r}'
        )
    model = _MATRIX_MODELS[geometry]
    options = check_options(operation, model, threshold, seed, max_samples)
    matches = as_batch(operation, model, (points0, points1), counts)
    *fields, flags = map(matches.restore, fit_batch(model, matches, options))
    return PaddedGeometry(*fields)._with(planar=flags[:, 1])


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
    (matrix, inliers, is_planar, _), matches = fit_pair(
        operation, model, (points0, points1), options, exact_count
    )
    result = Geometry(None if matrix is None else matches.restore(matrix), matches.restore(inliers))
    if is_planar:
        result.planar = True
    return result
