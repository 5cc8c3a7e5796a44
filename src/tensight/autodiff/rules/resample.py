"""Resampling. Each output's gradient goes to its taps through `segment_sum`, whose bits repeat."""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, cast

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
from tensight.ops.resample.sampling import FEW_CHANNELS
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
    return cast(Array, ts.where(x <= low, low, ts.where(x >= high, high, x)))


_ON_ARRAYS = SimpleNamespace(maximum=symbolic.max, rint=ts.rint, clamp=_clamp)


def _axis_taps(
    coordinate: Array, length: int, mode: Any, padding_mode: Any, align_corners: bool
) -> Iterator[tuple[Array, Array]]:
    """Each tap's position and weight, for every point."""
    at = in_pixels(_clamp(coordinate, -LARGEST_COORDINATE, LARGEST_COORDINATE), length, align_corners)
    if padding_mode != "zeros" and mode != "bicubic":
        at = move_inside(at, length, padding_mode, align_corners, _ON_ARRAYS)
    whole = ts.rint(at) if mode == "nearest" else ts.floor(at)
    weights = [at.dtype.type(1)] if mode == "nearest" else filters.weights(mode, at - whole)
    for step, weight in enumerate(weights, -((len(weights) - 1) // 2)):
        position = whole + step
        inside = move_inside(
            position, length, padding_mode if mode == "bicubic" else "border", align_corners, _ON_ARRAYS
        )
        yield (
            ts.minimum(inside.astype(k.i32), length - 1),
            ts.where(inside == position, weight, 0) if padding_mode == "zeros" else weight,
        )


@rule("grid_sampled")
def _grid_sampled(
    backward: Backward, g: Array, y: Array, x: Array, grid: Array, mode: Any, padding_mode: Any, align_corners: bool,
    layout: str,
) -> None:  # fmt: skip
    if not g.size:
        return
    images = as_images("grid_sample", x.shape, 2, layout)
    (height, width), batch, channels = images.lengths, images.batch, images.channels
    first_row = ts.arange(batch, dtype=k.i32 if x.size < 2**31 else k.i64, device=x.device)[:, None] * height

    def taps(grid: Array) -> tuple[Array, Array]:
        """Their pixels' numbers and weights, as (taps, batch, points). A point without a position has no weight."""
        points = grid.astype(k.f64 if k.f64 in (x.dtype, grid.dtype) else k.f32, copy=False).reshape(
            batch, -1, 2
        )
        across, down = ts.unstack(points, axis=-1)
        is_lost = (
            ~(ts.isfinite(across) & ts.isfinite(down))
            if padding_mode == "reflection"
            else ts.isnan(across) | ts.isnan(down)
        )
        rows, columns = (
            list(_axis_taps(ts.where(is_lost, 0, coordinate), length, mode, padding_mode, align_corners))
            for coordinate, length in ((down, height), (across, width))
        )
        pairs = [
            ((first_row + i) * width + j, ts.where(is_lost, 0, a * b)) for i, a in rows for j, b in columns
        ]
        return ts.stack([place for place, _ in pairs]), ts.stack([weight for _, weight in pairs])

    # Many channels go last, so that a pixel is a row. Few stay in planes, along which a kernel's vectors then lie.
    is_planar, (places, weights) = channels <= FEW_CHANNELS, taps(grid)
    g = widened(images._replace(lengths=grid.shape[-3:-1]).view(g)).reshape(batch, channels, -1).mT
    g = g if is_planar else ts.ascontiguousarray(g)
    pixels = ts.moveaxis(images.view(x), 1, -1)
    if backward.wants(x):
        terms = (
            ts.moveaxis(weights[None] * ts.moveaxis(g, -1, 0)[:, None], 0, -1)
            if is_planar
            else weights[..., None] * g
        )
        backward.add(
            pixels, segment_sum(places, terms, batch * height * width, terms.dtype).reshape(pixels.shape)
        )
    if backward.wants(grid) and mode != "nearest":
        values = ts.take(pixels.reshape(-1, channels), places, 0, mode="clip")
        if is_planar:
            to_weights = functools.reduce(ts.add, (values[..., n] * g[..., n] for n in range(channels)))
        else:
            to_weights = ts.vecdot(values.astype(g.dtype, copy=False), g)
        backward.through(lambda grid: taps(grid)[1], to_weights, grid)
