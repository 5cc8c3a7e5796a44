"""Moving pixels between space and channels, and the grid of an affine map."""

from collections.abc import Sequence
from functools import partial

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.views import as_shape
from tensight.algorithms.windows import ImageShape, Layout, as_images, per_axis
from tensight.array import Array
from tensight.array.typing import ArrayT, HostData
from tensight.routines.base import arrays, routine


def _laid_out(parts: Array, images: ImageShape, channel_axes: int) -> Array:
    """A new array of the shape of `images`, from (batch, *so many axes of channels, *the spatial axes' parts)."""
    if images.channels_last:
        parts = parts.permuted([0, *range(1 + channel_axes, parts.ndim), *range(1, 1 + channel_axes)])
    return ts.reshape(parts, images.shape, copy=True)


@partial(routine, image_axes=2)
def pixel_shuffle(x: ArrayT | HostData, factor: int, *, layout: Layout = "channels_first") -> ArrayT:
    """Depth to space: spread each run of `factor**2` channels over a square of pixels, as PyTorch's function does.

    Args:
        x: Shape (channels, height, width), with or without a batch axis before.
        factor: Its square must divide the channels.
        layout: "channels_last" for a shape that ends in (height, width, channels). The result follows it.

    Returns:
        Images that are `factor` times as high and as wide, with fewer channels.

    >>> ts.pixel_shuffle(np.arange(4).reshape(4, 1, 1), 2).tolist()
    [[[0, 1], [2, 3]]]
    """
    (array,), restore = arrays("pixel_shuffle", x)
    images, (side,) = (
        as_images("pixel_shuffle", array.shape, 2, layout),
        per_axis("pixel_shuffle", "factor", factor, 1),
    )
    if images.channels % side**2:
        raise ValueError(
            f"pixel_shuffle: the square of {side} does not divide the {images.channels} channels"
        )
    result = images._replace(
        channels=images.channels // side**2, lengths=tuple(n * side for n in images.lengths)
    )
    parts = images.view(array).reshape(images.batch, result.channels, side, side, *images.lengths)
    return restore(_laid_out(parts.permuted((0, 1, 4, 2, 5, 3)), result, 1))


@partial(routine, image_axes=2)
def pixel_unshuffle(x: ArrayT | HostData, factor: int, *, layout: Layout = "channels_first") -> ArrayT:
    """Space to depth: the inverse of `pixel_shuffle`.

    Args:
        x: Shape (channels, height, width), with or without a batch axis before.
        factor: It must divide the height and the width.
        layout: "channels_last" for a shape that ends in (height, width, channels). The result follows it.

    Returns:
        Smaller images, with `factor**2` times the channels.

    >>> ts.pixel_unshuffle(np.array([[[0, 1], [2, 3]]]), 2).ravel()
    array([0, 1, 2, 3])
    """
    name = "pixel_unshuffle"
    (array,), restore = arrays(name, x)
    images, (side,) = as_images(name, array.shape, 2, layout), per_axis(name, "factor", factor, 1)
    if any(length % side for length in images.lengths):
        raise ValueError(f"{name}: {side} does not divide the height and width, {images.lengths}")
    height, width = lengths = tuple(length // side for length in images.lengths)
    parts = images.view(array).reshape(images.batch, images.channels, height, side, width, side)
    result = images._replace(channels=images.channels * side**2, lengths=lengths)
    return restore(_laid_out(parts.permuted((0, 1, 3, 5, 2, 4)), result, 3))


@routine
def affine_grid(theta: ArrayT | HostData, size: Sequence[int], *, align_corners: bool = False) -> ArrayT:
    """The grid at which `grid_sample` applies affine maps, as PyTorch's function of this name.

    Args:
        theta: Floats of shape (batch, 2, 3), which take an output's (x, y, 1) to its point in the input. Both run from
            -1 to 1. For volumes, (batch, 3, 4).
        size: The output's (batch, channels, height, width), or (batch, channels, depth, height, width).
        align_corners: As for `grid_sample`.

    Returns:
        Points of shape (batch, height, width, 2), or (batch, depth, height, width, 3).

    >>> ts.affine_grid([[[1.0, 0, 0], [0, 1, 0]]], (1, 1, 1, 2)).tolist()
    [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    (maps,), restore = arrays("affine_grid", theta)
    shape = as_shape(size)
    count = len(shape) - 2
    if count not in (2, 3) or maps.shape != (shape[0], count, count + 1) or min(shape) < 0:
        raise ValueError(
            "affine_grid: theta must have shape (batch, 2, 3) for a size of (batch, channels, height, width), or "
            f"(batch, 3, 4) with a depth too; but it has shape {maps.shape}, and size is {shape}"
        )
    if not k.is_float(maps.dtype):
        raise TypeError(f"affine_grid: theta must hold floats, not {maps.dtype}")
    dtype = k.register_type(maps.dtype)
    columns = maps.astype(dtype, copy=False)[(slice(None), *[None] * count)]
    grid = columns[..., count]
    for number, length in enumerate(reversed(shape[2:])):
        steps = ts.arange(length, dtype=dtype, device=maps.device)
        at = (2 * steps - (length - 1)) / symbolic.max(length - 1 if align_corners else length, 1)
        grid = grid + columns[..., number] * at[(slice(None), *[None] * (number + 1))]
    return restore(grid.astype(maps.dtype, copy=False))
