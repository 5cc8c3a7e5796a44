"""What the best fundamental matrix so far says about where to draw more samples.

In a mostly flat scene nearly every sample lies on the plane. Its matrix fits the whole plane, so it scores
well, but its epipole is arbitrary. The cure is to find the plane, and then the epipole from pairs of matches
off it. In other scenes, samples of the matrix's inliers are seldom spoilt by an outlier.
"""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.geometry import thread_groups
from tensight.geometry.candidates import Candidates, best_so_far, closeness
from tensight.geometry.models import FUNDAMENTAL, HOMOGRAPHY, TRIANGLE, Match, symmetric
from tensight.geometry.table import PREVIEW, Table, Tables
from tensight.geometry.vectors import Vector, apply, cofactors, cross, dot, rows, transpose, unit
from tensight.ops.linalg.kernels.small_matrices import solve

PLANE_STEPS = 5
_NEAR = 2.0  # thresholds from the fundamental matrix
_ON_PLANE = 3.0  # thresholds from the plane's homography
_FLAT = 0.6  # the share of the inliers that a dominant plane holds


class Guides(NamedTuple):
    pools: Any
    """(pairs, column): how many matches to draw from, and then their numbers."""
    planes: Any
    """(pairs, 10): a homography, and 1 if it is a dominant plane's. The pool is then the matches off it."""


def _crossed(vector: Vector, matrix: Vector) -> Vector:
    """The cross product of a vector with each column."""
    return transpose([entry for column in rows(transpose(matrix)) for entry in cross(vector, column)])


def through_parallax(plane: Vector, first: Match, second: Match) -> Vector:
    """The fundamental matrix of a plane and two matches off it, whose parallaxes point at the epipole."""
    lines = [cross(apply(plane, p), q) for p, q in (first, second)]
    return _crossed(cross(*lines), plane)


def _second_epipole(matrix: Vector) -> Vector:
    """Each column of the cofactors is a multiple of it. The longest is the most accurate."""
    longest, *others = rows(transpose(cofactors(matrix)))
    for column in others:
        longer = dot(column, column) > dot(longest, longest)
        longest = [k.where(longer, a, b) for a, b in zip(column, longest, strict=True)]
    return unit(longest)


def _is_near(table: Table, matrix: Vector, index: k.Value) -> k.Value:
    error = FUNDAMENTAL.error(matrix, table.match(index), table.thresholds)
    return (error < _NEAR**2) & table.usable(index)


def _dominant_plane(table: Table, matrix: Vector) -> tuple[Vector, k.Value]:
    """The homography that fits most inliers of a fundamental matrix, and whether it fits enough of them.

    Those that the matrix allows are [e]x F + e v' for its epipole e, so this is a robust linear fit of v.
    """
    epipole = _second_epipole(matrix)
    base = _crossed(epipole, matrix)
    plane, inverse_reach, flat = [k.var(entry) for entry in base], k.var(0.0), k.var(False)
    for _ in k.loop(0, PLANE_STEPS):
        sums = [k.var(0.0) for _ in range(13)]
        for index in thread_groups.sweep(table.count):
            p, q = match = table.match(index)
            inlier = k.where(_is_near(table, matrix, index), table.weight(index), 0.0)
            error = k.minimum(HOMOGRAPHY.error(plane, match, table.thresholds), 1e12)
            near = closeness(error, inverse_reach)
            weight = near * near * inlier
            miss, slope = ([v[0] - q[0] * v[2], v[1] - q[1] * v[2]] for v in (apply(base, p), epipole))
            stiffness, pull = weight * dot(slope, slope), -weight * dot(slope, miss)
            terms = [inlier, k.where(error < _ON_PLANE**2, inlier, 0.0), weight, weight * k.sqrt(error)]
            terms += [pull * entry for entry in p] + [stiffness * p[a] * p[b] for a, b in TRIANGLE]
            for total, term in zip(sums, terms, strict=True):
                total.set(total + term)
        inliers, on_plane, weights, distances, *totals = k.workgroup.totals(sums)
        tilt = [row[0] for row in solve(symmetric(totals[3:]), [[entry] for entry in totals[:3]]).x]
        for n, variable in enumerate(plane):
            variable.set(base[n] + epipole[n // 3] * tilt[n % 3])
        reach = k.maximum(2.5 * distances / weights, _ON_PLANE)
        # The first errors are those of no plane in particular, so they do not set the reach.
        inverse_reach.set(k.where(inverse_reach > 0.0, 1.0 / (reach * reach), 1e-20))
        flat.set((on_plane > _FLAT * inliers) & k.is_finite(dot(tilt, tilt)))
    return [entry.get() for entry in plane], flat.get()


@k.kernel(subgroup=True)
def make_guides(tables: Tables, candidates: Candidates, guides: Guides) -> None:
    """A crew lists its pair's pool: one sweep counts each member's share, and a second writes it.

    Off a dominant plane the pool becomes the preview too, since only its matches tell epipoles apart.
    """
    _, pair = k.position()
    table, start = Table(tables, pair), pair * tables.column
    best, top = best_so_far(candidates, pair)
    matrix = [candidates.records[best + n] for n in range(9)]
    plane, flat = _dominant_plane(table, matrix)
    with k.subgroup.once():
        for n, entry in enumerate([*plane, flat.to(k.f32)]):
            guides.planes[pair * 10 + n] = entry
    place = k.var(0, k.i32)
    for stage in k.loop(0, 2):
        for index in thread_groups.sweep(table.count):
            off_plane = HOMOGRAPHY.error(plane, table.match(index), table.thresholds) > _ON_PLANE**2
            with k.if_(
                k.where(flat, off_plane, _is_near(table, matrix, index)) & table.usable(index) & (top > 0.0)
            ):
                with k.if_(stage == 1):
                    guides.pools[start + 1 + place] = index
                    with k.if_(flat & (place < PREVIEW)):
                        table.set_previewed(place, table.match(index), table.weight(index))
                place.set(place + 1)
        with k.if_(stage == 0):
            before, size = k.workgroup.scan(place.get())
            place.set(before)
            with k.subgroup.once():
                guides.pools[start] = size
            for spare in thread_groups.sweep(PREVIEW):
                with k.if_(flat & (spare >= size)):
                    table.set_previewed(spare, Match([0.0, 0.0], [0.0, 0.0]), 0.0)
