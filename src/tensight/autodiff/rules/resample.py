"""Resampling. Each output's gradient goes to its taps through `segment_sum`, whose bits repeat."""

import math
from types import SimpleNamespace
from typing import Any

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.windows import as_images
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.autodiff.rules.reduction import widened
from tensight.ops.indexing.scatter import segment_sum
from tensight.ops.resample import filters
from tensight.ops.resample.resizing import resize_taps
from tensight.ops.resample.warping import LARGEST_COORDINATE, in_pixels, move_inside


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


def _clamp(x: Array, low: Any, high: Any) -> Array:
    """Unlike that of `clip`, its gradient is 0 at the bounds, as PyTorch's is at an image's border."""
    return ts.where(x <= low, low, ts.where(x >= high, high, x))


_ON_ARRAYS = SimpleNamespace(maximum=symbolic.max, rint=ts.rint, clamp=_clamp)


def _axis_taps(
    coordinate: Array, length: int, mode: Any, padding_mode: Any, align_corners: bool
) -> tuple[Array, Any]:
    """For each point, along a new last axis: the positions of its taps, and their weights."""
    at = in_pixels(_clamp(coordinate, -LARGEST_COORDINATE, LARGEST_COORDINATE), length, align_corners)
    if padding_mode != "zeros" and mode != "bicubic":
        at = move_inside(at, length, padding_mode, align_corners, _ON_ARRAYS)
    whole, taps = ts.stop_gradient(ts.rint(at) if mode == "nearest" else ts.floor(at)), filters.TAPS[mode]
    positions = whole[..., None] + (ts.arange(taps, dtype=at.dtype, device=at.device) - (taps - 1) // 2)
    inside = move_inside(
        positions, length, padding_mode if mode == "bicubic" else "border", align_corners, _ON_ARRAYS
    )
    weights = (
        ts.ones_like(positions) if mode == "nearest" else ts.stack(filters.weights(mode, at - whole), -1)
    )
    weights = ts.where(inside == positions, weights, 0) if padding_mode == "zeros" else weights
    return ts.minimum(inside.astype(k.i32), length - 1), weights


@rule("grid_sampled")
def _grid_sampled(
    backward: Backward, g: Array, y: Array, x: Array, grid: Array, mode: Any, padding_mode: Any, align_corners: bool,
    layout: str,
) -> None:  # fmt: skip
    images = as_images("grid_sample", x.shape, 2, layout)
    (height, width), count = images.lengths, math.prod(grid.shape[-3:-1])

    def sampled(x: Array, grid: Array) -> Array:
        """What the kernel computes, as (batch, points, channels). A point without a position gives 0, not NaN."""
        points = grid.astype(k.f64 if k.f64 in (x.dtype, grid.dtype) else k.f32).reshape(
            images.batch, count, 2
        )
        is_lost = ~ts.isfinite(points) if padding_mode == "reflection" else ts.isnan(points)
        is_lost = is_lost[..., :1] | is_lost[..., 1:]
        points = ts.where(is_lost, 0, points)
        (rows, down), (columns, across) = (
            _axis_taps(points[..., axis], length, mode, padding_mode, align_corners)
            for axis, length in ((1, height), (0, width))
        )
        pixels = ts.moveaxis(widened(images.view(x)), 1, -1).reshape(
            images.batch * height * width, images.channels
        )
        first = ts.arange(images.batch, dtype=k.i32 if x.size < 2**31 else k.i64, device=x.device) * height
        places = (first[:, None, None, None] + rows[..., None]) * width + columns[..., None, :]
        weights = ts.where(is_lost[..., None], 0, down[..., None] * across[..., None, :])
        return ts.sum(ts.take(pixels, places, 0, mode="clip") * weights[..., None], (2, 3))

    if g.size:
        by_point = ts.moveaxis(images._replace(lengths=grid.shape[-3:-1]).view(g), 1, -1)
        backward.through(sampled, by_point.reshape(images.batch, count, images.channels), x, grid)
