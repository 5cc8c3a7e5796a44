"""The geometry of a batch of matched pairs, on the device: a fundamental matrix, a homography, and perhaps a pose."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty, launch
from tensight.geometry.models import FUNDAMENTAL, HOMOGRAPHY
from tensight.geometry.models.relative_pose import RELATIVE_POSE
from tensight.geometry.search import estimate
from tensight.geometry.vectors import apply, choose, dot, transpose
from tensight.graph import primitive

# A matrix that merely has its inliers within the threshold is too loose to give focal lengths. So it is fitted to them
# again at a fraction of the threshold, and that fit is kept unless it loses many, as it does with a distorting lens.
_TIGHTER, _LEAST_KEPT = 0.25, 0.75
_PLANE_SAMPLES = 64  # enough, since a plane counts only if it has most of the inliers


class MatchLists(NamedTuple):
    indices: Any
    """(pairs, capacity, 2): each match's keypoint in the first photo and in the second."""
    counts: Any


class PairGeometries(NamedTuple):
    """For each pair. A model that was not found is zeros."""

    fundamental: Any
    inliers: MatchLists
    homography: Any
    on_plane: Any
    """How many of the inliers the homography has."""


class PairPoses(NamedTuple):
    poses: Any
    """(pairs, 12): a rotation, and a translation of length 1."""
    inliers: MatchLists
    only_turned: Any


@k.kernel(block=(128, 1))
def _gather_matched_points(
    out: tuple[k.Ref, k.Ref], matches: MatchLists, capacity: k.Value, firsts: k.Ref, points: k.Ref
) -> None:
    """A thread looks up the (x, y) of both ends of one match."""
    row, pair = k.position()
    with k.if_(row < matches.counts[pair]):
        at = 2 * (pair * capacity + row)
        for side, matched in enumerate(out):
            matched.store_wide(
                at, points.load_wide(2 * (firsts[2 * pair + side] + matches.indices[at + side]), 2)
            )


@k.kernel(subgroup=True)
def _keep_flagged_matches(out: MatchLists, matches: MatchLists, capacity: k.Value, flags: k.Ref) -> None:
    """A subgroup goes through one pair's matches."""
    (lane, pair), kept = k.position(), k.var(0, k.i32)
    for first in k.loop(0, count := matches.counts[pair], k.target().lanes):
        at = pair * capacity + first + lane
        is_kept = flags.load(at, first + lane < count).to(k.i32)
        place = pair * capacity + kept + k.subgroup.inclusive_scan(is_kept) - 1
        with k.if_(is_kept != 0):
            out.indices.store_wide(2 * place, matches.indices.load_wide(2 * at, 2))
        kept.set(kept + k.subgroup.sum(is_kept))
    with k.subgroup.once():
        out.counts[pair] = kept


@k.kernel(subgroup=True)
def _prefer_tighter(
    models: k.Ref, inliers: k.Ref, loose_counts: k.Ref, tighter: k.Ref, points: tuple[k.Ref, k.Ref], counts: k.Ref,
    capacity: k.Value, threshold: k.Value,
) -> None:  # fmt: skip
    """A subgroup replaces one pair's model and inliers by those of the tighter fit, if that keeps enough."""
    (lane, pair), kept = k.position(), k.var(0, k.i32)
    matrix, count = tighter.load_wide(9 * pair, 9), counts[pair]

    def is_inlier(row: k.Value) -> k.Value:
        p, q = ([*side.load_wide(2 * (pair * capacity + row), 2, mask=row < count), 1.0] for side in points)
        line, other = apply(matrix, p), apply(transpose(matrix), q)
        residual, variance = dot(line, q), dot(line[:2], line[:2]) + dot(other[:2], other[:2])
        return (residual * residual < threshold * threshold * variance) & (row < count)

    for first in k.loop(0, count, k.target().lanes):
        kept.set(kept + is_inlier(first + lane).to(k.i32))
    is_better = k.subgroup.sum(kept.get()).to(k.f32) > _LEAST_KEPT * loose_counts[pair].to(k.f32)
    for first in k.loop(0, count, k.target().lanes):
        with k.if_(is_better & (first + lane < count)):
            inliers[pair * capacity + first + lane] = is_inlier(first + lane)
    with k.subgroup.once():
        models.store_wide(9 * pair, choose(is_better, matrix, models.load_wide(9 * pair, 9)))


def with_points(matches: MatchLists, firsts: Array, points: Array) -> tuple[Array, Array, Array]:
    """The first three arguments of `estimate`."""
    (pairs, capacity, _), device = matches.indices.shape, points.device
    first, second = (empty((pairs, capacity, 2), k.f32, device) for _ in range(2))
    launch(_gather_matched_points, (capacity, pairs), (first, second), matches, capacity, firsts, points)
    return first, second, matches.counts


def _flagged(matches: MatchLists, flags: Array) -> MatchLists:
    kept = MatchLists(*(empty(x.shape, k.i32, flags.device) for x in matches))
    launch(_keep_flagged_matches, flags.shape[0], kept, matches, flags.shape[1], flags)
    return kept


@primitive
def pair_geometries(
    matches: MatchLists, firsts: Array, points: Array, threshold: float, seed: int
) -> PairGeometries:
    """`firsts` is (pairs, 2): the row of `points` at which each photo's keypoints begin."""
    *both, counts = given = with_points(matches, firsts, points)
    models, flags, loose_counts, _ = estimate(*given, FUNDAMENTAL, threshold, seed, FUNDAMENTAL.samples, 0)
    # A weak pair may beat chance only at the tighter threshold, so one without a model tries that with all its matches.
    loose = with_points(_flagged(matches, flags | (loose_counts == 0)[:, None]), firsts, points)
    tighter = estimate(*loose, FUNDAMENTAL, _TIGHTER * threshold, seed, FUNDAMENTAL.samples, 0).models
    pairs, capacity = flags.shape
    launch(
        _prefer_tighter, pairs, models, flags, loose_counts, tighter, tuple(both), counts, capacity, threshold
    )
    inliers = _flagged(matches, flags)
    plane = estimate(*with_points(inliers, firsts, points), HOMOGRAPHY, threshold, seed, _PLANE_SAMPLES, 0)
    return PairGeometries(models, inliers, plane.models, plane.inlier_counts)


@primitive
def pair_poses(
    matches: MatchLists, firsts: Array, points: Array, lenses: Array, threshold: float, seed: int
) -> PairPoses:
    """It starts from all the matches, since no fundamental matrix fits those of a fisheye lens."""
    given = with_points(matches, firsts, points)
    found = estimate(*given, RELATIVE_POSE, threshold, seed, RELATIVE_POSE.samples, 0, lenses)
    return PairPoses(found.models, _flagged(matches, found.inliers), found.flags[:, 2])
