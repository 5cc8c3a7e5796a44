"""Resampling. Each output's gradient goes to its taps through `segment_sum`, whose bits repeat."""

import math
from typing import Any, cast

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.windows import as_images
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.rules.reduction import widened
from tensight.ops.indexing.scatter import segment_sum
from tensight.ops.resample.regions import pooled_regions
from tensight.ops.resample.resizing import resize_taps
from tensight.ops.resample.warping import grid_sampled
from tensight.ops.resample.warping_gradients import Sampling, grid_gradient, image_gradient


@rule("resized")
def _resized(
    backward: Backward, g: Array, y: Array, x: Array, size: tuple[int, ...], mode: Any, align_corners: bool,
    antialias: bool, layout: str,
) -> None:  # fmt: skip
    images, g = as_images("resize", x.shape, 2, layout), widened(g)
    for number, (length, outputs) in enumerate(zip(images.lengths, size, strict=True)):
        axis = g.ndim - 2 - images.channels_last + number
        positions, weights = resize_taps(x.device, g.dtype, length, outputs, mode, align_corners, antialias)
        terms = ts.moveaxis(g, axis, 0)[None]
        terms = terms if weights is None else terms * weights[(..., *[None] * (g.ndim - 1))]
        g = ts.moveaxis(segment_sum(positions, terms, length, g.dtype), 0, axis)
    backward.add(x, g)


def _sampled(x: Array, grid: Array, sampling: Sampling) -> Array:
    mode, padding_mode, align_corners, orders = sampling
    return grid_sampled(x, grid, mode, padding_mode, align_corners, "channels_first", orders)


def _add_to_grid(backward: Backward, g: Array, x: Array, grid: Array, sampling: Sampling) -> None:
    if backward.wants(grid) and sampling.mode != "nearest":
        backward.add(grid, grid_gradient(g, x, grid, sampling))


@rule("grid_sampled")
def _grid_sampled(
    backward: Backward, g: Array, y: Array, x: Array, grid: Array, mode: Any, padding_mode: Any, align_corners: bool,
    layout: str, orders: Any = (0, 0),
) -> None:  # fmt: skip
    if not g.size:
        return
    images, sampling = (
        as_images("grid_sample", x.shape, 2, layout),
        Sampling(mode, padding_mode, align_corners, orders),
    )
    g, x = images._replace(lengths=grid.shape[-3:-1]).view(g), images.view(x)
    grid = grid if images.batched else grid[None]
    if backward.wants(x):
        backward.add(x, image_gradient(g, grid, images.lengths, sampling))
    _add_to_grid(backward, g, x, grid, sampling)


@rule("pooled_regions")
def _pooled_regions(
    backward: Backward, g: Array, y: Array, x: Array, boxes: Array, size: tuple[int, ...], samples: int, **options: Any
) -> None:  # fmt: skip
    """A bin's weights are a product of its rows' and its columns'.

    Each of those comes from pooling an identity matrix, as an image one pixel wide with a channel for each row. The
    boxes for that keep their edges along one axis, and span the one pixel along the other.

    The sum over boxes is dense, so gradients that are not finite stay out of it. Each makes its image's channel NaN.
    """
    if options["is_max"] or backward.wants(boxes):
        raise NotImplementedError('roi_align has no gradient for its boxes, nor with mode="max"')
    g = widened(g)
    boxes = boxes.astype(g.dtype, copy=False)
    images = ts.floor(boxes[:, :1]) == ts.arange(x.shape[0], dtype=k.i32, device=g.device)
    images &= ts.isfinite(boxes).all(1, keepdims=True)
    if not options["scale"]:
        boxes, options = ts.zeros_like(boxes), options | {"scale": 1.0}
    zero = ts.zeros_like(boxes[:, 0])
    left, right = (zero + (0.5 * options["aligned"] + side) / options["scale"] for side in (0, 1))
    weights = []
    for length, bins, edges in zip(x.shape[1:3], size, (boxes[:, 2::2], boxes[:, 1::2]), strict=True):
        column = ts.eye(length, dtype=g.dtype, device=g.device)[None, :, None]
        own = ts.stack([zero, left, edges[:, 0], right, edges[:, 1]], 1)
        weights.append(ts.nan_to_num(pooled_regions(column, own, (bins, 1), samples, **options)[:, :, 0]))
    is_finite = ts.isfinite(g)
    is_spoiled = (images[:, :, None] & ~is_finite.all((1, 2))[:, None]).any(0)
    sums = ts.einsum("nb,niy,njx,nijc->byxc", images.astype(g.dtype), *weights, ts.where(is_finite, g, 0))
    backward.add(x, ts.where(is_spoiled[:, None, None], math.nan, sums))


@rule("warping_grid")
def _warping_grid(
    backward: Backward, g: Array, y: Array, homography: Array, _: Any, source_size: tuple[int, ...],
    size: tuple[int, ...],
) -> None:  # fmt: skip
    """For `warp`. The lenses of `undistort` come from the host, so they are never differentiated."""
    has_source = (abs(y) < 1e6).all(-1, keepdims=True)
    rows, columns = ts.meshgrid(*(ts.arange(n, dtype=y.dtype, device=y.device) for n in size), indexing="ij")

    def grid(matrix: Array) -> Array:
        """But for a constant. Row n of the adjugate is the cross product of the other two columns."""
        matrix = matrix.astype(y.dtype, copy=False)
        adjugate = ts.cross(ts.roll(matrix.T, -1, 0), ts.roll(matrix.T, 1, 0))
        points = columns[..., None] * adjugate[:, 0] + rows[..., None] * adjugate[:, 1] + adjugate[:, 2]
        points = ts.where(has_source, points, 1)
        pixels = points[..., :2] / points[..., 2:]
        return cast(Array, ts.stack([2 * pixels[..., n] / source_size[1 - n] for n in (0, 1)], -1))

    backward.through(grid, g, homography)


@rule("image_gradient")
def _image_gradient(
    backward: Backward, x: Array, y: Array, g: Array, grid: Array, _: Any, sampling: Sampling
) -> None:
    """It is the transpose of sampling, so its own gradient `x` has the place of the images."""
    backward.add(g, _sampled(x, grid, sampling))
    _add_to_grid(backward, g, x, grid, sampling)


@rule("grid_gradient")
def _grid_gradient(backward: Backward, gradient: Array, y: Array, *operands: Any) -> None:
    def by_sampling(g: Array, x: Array, grid: Array, sampling: Sampling) -> Array:
        slopes = (_sampled(x.astype(g.dtype, copy=False), grid, sampling.along(axis)) for axis in (0, 1))
        return cast(Array, ts.stack([ts.sum(g * slope, 1) for slope in slopes], -1))

    backward.through(by_sampling, gradient, *operands)
