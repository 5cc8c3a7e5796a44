"""`find_corners`: Shi and Tomasi's corners, spread over the image by adaptive non-maximum suppression.

The image is divided into cells, and a cell's best peak is a candidate. Candidates are ranked by their distance from the
nearest stronger one, so a faint corner in an empty region comes before the hundredth of a busy one.
"""

import math
from functools import reduce
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensight import kernel as k
from tensight.algorithms.copy import contiguous, contiguous_as
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, asarray, empty, launch, limits
from tensight.array.typing import ArrayLike
from tensight.geometry.vectors import assign, choose
from tensight.graph import fetched, primitive
from tensight.vision.image import ImageLike, as_mask
from tensight.vision.pyramid import Level, Pyramid, as_image, pyramid_of, size_of
from tensight.vision.tracking import as_points, together

_ROWS_PER_THREAD = 8
_MARGIN = 3  # pixels along the image's edges, whose scores depend on what is outside
_SMALLEST_CELL = 4
_LEAST_SCORE = 1e-13  # for white = 1. Less is rounding
_LONGEST_REACH = 24  # cells


class _Grid(NamedTuple):
    side: Any
    """A cell's, in pixels."""
    columns: Any
    rows: Any
    reach: Any
    """How many cells away a stronger candidate is looked for."""


@k.kernel(block=(32, 4), padded=True)
def _corner_scores(scores: k.Ref, pixels: k.Ref, pitch: k.Value, image: Level) -> None:
    """The smaller eigenvalue of Sobel's gradients' covariance over 3x3 pixels. A thread's rows share them."""
    x, band = k.position()
    top = band * _ROWS_PER_THREAD
    lines = [
        pixels.load_wide(image.at(pitch, x - 2, top + row), 5) for row in range(-2, _ROWS_PER_THREAD + 2)
    ]
    slopes = [[line[n + 2] - line[n] for n in range(3)] for line in lines]
    means = [[line[n] + line[n + 2] + 2.0 * line[n + 1] for n in range(3)] for line in lines]
    products = []
    for row in range(_ROWS_PER_THREAD + 2):
        gx = [slopes[row][n] + slopes[row + 2][n] + 2.0 * slopes[row + 1][n] for n in range(3)]
        gy = [means[row + 2][n] - means[row][n] for n in range(3)]
        products.append([k.add_up(map(k.Value.__mul__, a, b)) for a, b in ((gx, gx), (gx, gy), (gy, gy))])
    for row in range(_ROWS_PER_THREAD):
        xx, xy, yy = (k.add_up(column) for column in zip(*products[row : row + 3], strict=True))
        least = 0.5 * (xx + yy) - k.sqrt(0.25 * (xx - yy) * (xx - yy) + xy * xy)
        # Along a straight edge the difference is only rounding.
        scores[(top + row) * pitch + x] = k.where(least > 1e-4 * (xx + yy), least * (1 / (9 * 64)), 0.0)


@k.kernel(block=(32, 4))
def _column_peaks(
    peaks: k.Ref, scores: k.Ref, mask: k.Ref | None, pitch: k.Value, image: Level, side: k.Value
) -> None:
    """A thread finds the best local maximum in one column of one cell, and writes its score and its row."""
    x, band = k.position()
    best, best_row = k.var(_LEAST_SCORE), k.var(-1.0)
    with k.if_((x >= _MARGIN) & (x < image.width - _MARGIN)):
        for y in k.loop(
            k.maximum(band * side, _MARGIN), k.minimum((band + 1) * side, image.height - _MARGIN)
        ):
            around = [value for row in (-1, 0, 1) for value in scores.load_wide((y + row) * pitch + x - 1, 3)]
            is_best = (around[4] >= reduce(k.maximum, around)) & (around[4] > best)
            is_best = is_best if mask is None else is_best & (mask[y * image.width + x] != 0)
            assign([best, best_row], choose(is_best, [around[4], y.to(k.f32)], [best, best_row]))
    peaks.store_wide(2 * (band * image.width + x), [k.where(best_row < 0.0, 0.0, best), best_row])


@k.kernel(block=(32, 4))
def _cell_peaks(cells: k.Ref, peaks: k.Ref, width: k.Value, grid: _Grid) -> None:
    """`cells` is (3, rows, columns): each candidate's score, which is 0 for none, and its x and y."""
    column, row = k.position()
    best = [k.var(0.0) for _ in range(3)]
    for step in k.loop(0, grid.side):
        x = k.minimum(column * grid.side + step, width - 1)
        score, y = peaks.load_wide(2 * (row * width + x), 2)
        assign(best, choose(score > best[0], [score, x.to(k.f32), y], best))
    for plane, value in enumerate(best):
        cells[(plane * grid.rows + row) * grid.columns + column] = value


@k.kernel(block=(32, 4))
def _suppression_radii(out: k.Ref, cells: k.Ref, grid: _Grid, avoid: k.Ref, avoided: k.Value) -> None:
    """`out` is (cells, 4): each candidate's x, y and score, and its squared distance from a stronger point."""
    column, row = k.position()
    plane, own = grid.rows * grid.columns, row * grid.columns + column
    score, x, y = (cells[own + n * plane] for n in range(3))
    farthest = (grid.reach * grid.side).to(k.f32)
    nearest = k.var(farthest * farthest)

    def approach(point: list[k.Value], counts: k.Value) -> None:
        square = (point[0] - x) * (point[0] - x) + (point[1] - y) * (point[1] - y)
        nearest.set(k.where(counts, k.minimum(nearest, square), nearest))

    for other_row in k.loop(k.maximum(row - grid.reach, 0), k.minimum(row + grid.reach + 1, grid.rows)):
        for shift in k.loop(-grid.reach, grid.reach + 1):
            other = other_row * grid.columns + column + shift
            exists = (column + shift >= 0) & (column + shift < grid.columns)
            rival, *point = (cells.load(other + n * plane, exists) for n in range(3))
            approach(point, exists & ((rival > score) | (rival == score) & (other < own)))
    for number in k.loop(0, avoided):
        point = avoid.load_wide(2 * number, 2)
        approach(point, k.is_finite(point[0]) & k.is_finite(point[1]))
    out.store_wide(4 * own, [x, y, score, nearest])


@primitive
def _candidates(
    image: Array | Pyramid, mask: Array | None, avoid: Array | None, side: int, reach: int
) -> Any:
    pixels, width, height, _ = image if isinstance(image, Pyramid) else pyramid_of(image, 1)
    device, pitch, level = pixels.device, pixels.shape[1], Level(0, width, height)
    bands, grid = (
        ceil_div(height, _ROWS_PER_THREAD),
        _Grid(side, ceil_div(width, side), ceil_div(height, side), reach),
    )
    avoided = 0 if avoid is None else avoid.shape[0]
    limits.check_iterations(
        device, avoided + (2 * reach + 2) ** 2, lambda: f"find_corners: avoiding {avoided:,} points"
    )
    scores = empty((bands * _ROWS_PER_THREAD, pitch), k.f32, device)
    launch(_corner_scores, (round_up(width, 32), bands), scores, pixels, pitch, level)
    peaks, mask = empty((grid.rows, width, 2), k.f32, device), None if mask is None else contiguous(mask)
    launch(_column_peaks, (width, grid.rows), peaks, scores, mask, pitch, level, side)
    cells, out = (
        empty((3, grid.rows, grid.columns), k.f32, device),
        empty((grid.rows * grid.columns, 4), k.f32, device),
    )
    launch(_cell_peaks, (grid.columns, grid.rows), cells, peaks, width, grid)
    points = contiguous_as(avoid, k.f32) if avoid is not None and avoided else peaks
    work = grid.rows * grid.columns * (avoided + 4 * reach * reach) * 8
    launch(_suppression_radii, (grid.columns, grid.rows), out, cells, grid, points, avoided, work=work)
    return fetched(out)


def find_corners(
    image: ImageLike | Pyramid,
    max_corners: int = 1000,
    *,
    min_distance: float = 8.0,
    quality: float = 0.01,
    mask: ImageLike | None = None,
    avoid: ArrayLike | None = None,
) -> NDArray[np.float32]:
    """Points that `track` can follow, spread over the whole image. It runs where `track` would.

    Args:
        image: An image as `extract` takes it, or the result of `build_pyramid`.
        max_corners: The most to return.
        min_distance: The least distance in pixels between two corners, or from a point to `avoid`.
        quality: The weakest corner's least score, as a share of the strongest's.
        mask: (H, W). Keep only corners where it is nonzero.
        avoid: (m, 2) points that are tracked already. New corners fill the gaps between them.

    Returns:
        NumPy's float32 (n, 2), as whole (x, y). Those farthest from any stronger corner come first, so any first few
        are spread too.

    >>> square = np.pad(np.ones((20, 30)), 10)
    >>> sorted(ts.vision.find_corners(square).tolist())
    [[10.0, 10.0], [10.0, 29.0], [39.0, 10.0], [39.0, 29.0]]
    """
    if not (isinstance(max_corners, Integral) and int(max_corners) >= 0):
        raise ValueError(f"find_corners: max_corners must be an integer, 0 or more, not {max_corners!r}")
    if not (isinstance(min_distance, Real) and 0 <= float(min_distance) <= 1e4):
        raise ValueError(f"find_corners: min_distance must be from 0 to 10,000 pixels, not {min_distance!r}")
    if not (isinstance(quality, Real) and 0 <= float(quality) <= 1):
        raise ValueError(f"find_corners: quality must be from 0 to 1, not {quality!r}")
    source = as_image(image)
    size = size_of(source)
    points = None if avoid is None else as_points("find_corners", "avoid", avoid)[0]
    keep = None if mask is None else asarray(as_mask(mask, size))
    side = max(math.ceil(min_distance), _SMALLEST_CELL)
    # Few candidates are isolated by more than twice the spacing of so many even points, and those all come first.
    spacing = math.sqrt(size[0] * size[1] / max(max_corners, 1))
    reach = min(math.ceil(2 * spacing / side), _LONGEST_REACH)
    found = _candidates(*together("find_corners", source, keep, points), side, reach)
    scores, radii = found[:, 2], found[:, 3]
    (kept,) = np.nonzero(
        (scores > 0) & (scores >= quality * scores.max()) & (radii >= min_distance**2) & (radii > 0)
    )
    corners: NDArray[np.float32] = found[kept[np.lexsort((-scores[kept], -radii[kept]))[:max_corners]], :2]
    return corners
