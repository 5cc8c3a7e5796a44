"""Deformable convolution (Dai et al. 2017; Zhu et al. 2019), as `grid_sample` at the moved taps and one matmul."""

from functools import partial

import numpy as np

from tensight import kernel as k
from tensight.algorithms.windows import PerAxis, per_axis
from tensight.array import Array, asarray
from tensight.array.dtypes import result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.ops.matmul.api import matmul
from tensight.ops.resample import grid_sample
from tensight.ops.shape.creation import arange, zeros
from tensight.ops.shape.views import ascontiguousarray
from tensight.routines.base import arrays, routine

_NAME = "deform_conv2d"


def _sampling_grid(
    offset: Array, lengths: tuple[int, ...], size: tuple[int, ...], steps: list[tuple[int, ...]]
) -> Array:
    """Every tap's position, as `grid_sample` takes it: (images x offset groups, outputs, taps, 2).

    `steps` has the stride, the padding and the dilation, for rows and then for columns.
    """
    batch, channels, height, width = offset.shape
    images = batch * (channels // (2 * size[0] * size[1]))
    moves = offset.reshape(images, *size, 2, height, width).transpose(0, 4, 5, 1, 2, 3)[..., ::-1]
    dtype, device = (
        k.f64 if offset.dtype == k.f64 else k.f32,
        offset.device,
    )  # half precision cannot hold a position
    taps = np.moveaxis(np.indices(size), 0, -1) * [step[2] for step in steps] - [step[1] for step in steps]
    pixels = moves.astype(dtype) + asarray(taps[..., ::-1].astype(dtype), device=device)
    # Unit vectors put each axis's terms in its own place of the last axis, so that one kernel does both.
    down, right = (asarray(np.array(unit, dtype), device=device) for unit in ([0, 1], [1, 0]))
    rows, columns = (arange(n, device=device, dtype=dtype).reshape(n, 1, 1, 1) for n in (height, width))
    pixels = pixels + (rows[:, None] * steps[0][0] * down + columns * steps[1][0] * right)
    grid = (2 * pixels + 1) / (down * lengths[0] + right * lengths[1]) - 1
    points: Array = ascontiguousarray(grid).reshape(images, height * width, size[0] * size[1], 2)
    return points


def _check_shapes(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None,
    mask: Array | None,
    steps: list[tuple[int, ...]],
) -> None:
    if x.ndim != 4 or 0 in x.shape[1:]:
        raise ValueError(f"{_NAME}: input must have shape (batch, channels, height, width), not {x.shape}")
    batch, channels, *lengths = x.shape
    if (
        weight.ndim != 4
        or not weight.size
        or channels % weight.shape[1]
        or weight.shape[0] % (channels // weight.shape[1])
    ):
        raise ValueError(
            f"{_NAME}: weight must have shape (outputs, channels / groups, height, width), where the groups divide "
            f"the outputs; but input has shape {x.shape}, and weight {weight.shape}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{_NAME}: bias must have shape {weight.shape[:1]}, not {bias.shape}")
    height, width = (
        (length + 2 * padding - dilation * (size - 1) - 1) // stride + 1
        for length, size, (stride, padding, dilation) in zip(lengths, weight.shape[2:], steps, strict=True)
    )
    if height < 1 or width < 1:
        raise ValueError(f"{_NAME}: weight of shape {weight.shape} leaves no output for input of {x.shape}")
    taps = weight.shape[2] * weight.shape[3]
    sets = offset.shape[1] // (2 * taps) if offset.ndim == 4 else 0
    if not sets or channels % sets or offset.shape != (batch, 2 * taps * sets, height, width):
        raise ValueError(
            f"{_NAME}: offset must have shape ({batch}, {2 * taps} x offset groups, {height}, {width}), where the "
            f"offset groups divide the {channels} channels, not {offset.shape}"
        )
    if mask is not None and mask.shape != (batch, taps * sets, height, width):
        raise ValueError(
            f"{_NAME}: mask must have shape {(batch, taps * sets, height, width)}, not {mask.shape}"
        )


def deformed(
    x: Array,
    moves: Array,
    filters: Array,
    steps: list[tuple[int, ...]],
    shift: Array | None = None,
    factors: Array | None = None,
) -> Array:
    """`deform_conv2d` of checked arrays. With one group of filters, the result is a view of channels-last memory."""
    dtype = x.dtype
    (batch, channels, *lengths), (outputs, depth, *size) = x.shape, filters.shape
    (height, width), taps, groups = moves.shape[2:], size[0] * size[1], channels // depth
    pixels, sets = height * width, moves.shape[1] // (2 * taps)
    # With the channels last, a tap's four pixels are found once and read as vectors.
    images = x.reshape(batch * sets, channels // sets, *lengths).transpose(0, 2, 3, 1)
    grid = _sampling_grid(
        moves.astype(k.f64) if dtype == k.f64 else moves, tuple(lengths), tuple(size), steps
    )
    columns = grid_sample(ascontiguousarray(images), grid, layout="channels_last")
    if factors is not None:
        columns = columns * factors.astype(dtype).reshape(batch * sets, taps, pixels, 1).swapaxes(1, 2)
    columns = columns.reshape(batch, sets, pixels, taps, channels // sets).transpose(0, 2, 3, 1, 4)
    columns = columns.reshape(batch * pixels, taps, groups, depth).transpose(2, 0, 1, 3)
    matrices = filters.reshape(groups, outputs // groups, depth, taps).transpose(0, 3, 2, 1)
    columns = columns.reshape(groups, batch * pixels, taps * depth)
    matrices = matrices.reshape(groups, taps * depth, outputs // groups)
    sums = matmul(columns[0], matrices[0])[None] if groups == 1 else matmul(columns, matrices)
    if shift is not None:
        sums = sums + shift.astype(dtype).reshape(groups, 1, outputs // groups)
    by_image = sums.reshape(groups, batch, pixels, outputs // groups).transpose(1, 0, 3, 2)
    result: Array = by_image.reshape(batch, outputs, height, width)
    return result


@partial(routine, image_axes=2)
def deform_conv2d(
    input: ArrayT | HostData,
    offset: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    dilation: PerAxis = 1,
    mask: ArrayLike | None = None,
) -> ArrayT:
    """A convolution whose taps each move by an offset of their own at every output, as in torchvision.

    A tap is read bilinearly, with zeros outside the image. The shapes give the numbers of groups: the filters' from
    `weight`, and from `offset` that of the groups of neighbouring channels which move together.

    Args:
        input: Images of shape (batch, channels, height, width).
        offset: (batch, 2 x offset groups x taps, output height, output width), in pixels. For each offset group, and
            each of its taps row by row, it has the move down and then the move to the right.
        weight: Filters of shape (outputs, channels / groups, height, width).
        bias: A number to add for each output channel, of shape (outputs,).
        stride, padding, dilation: A number, or one each for rows and columns, as for `conv2d`.
        mask: (batch, offset groups x taps, output height, output width): a factor for each tap.

    Returns:
        Images of shape (batch, outputs, output height, output width), the size that `conv2d` gives.

    >>> half_right = np.float32([0, 0.5]).reshape(1, 2, 1, 1) * np.ones((1, 4), np.float32)
    >>> ts.deform_conv2d(np.float32([[[[2, 4, 8, 16]]]]), half_right, np.float32([[[[1]]]]))
    array([[[[ 3.,  6., 12.,  8.]]]], dtype=float32)
    """
    optional = [each for each in (bias, mask) if each is not None]
    (x, moves, filters, *rest), restore = arrays(_NAME, input, offset, weight, *optional)
    shift, factors = None if bias is None else rest[0], None if mask is None else rest[-1]
    given = (("stride", stride, 1), ("padding", padding, 0), ("dilation", dilation, 1))
    steps = list(
        zip(*(per_axis(_NAME, name, step, 2, least=least) for name, step, least in given), strict=True)
    )
    _check_shapes(x, moves, filters, shift, factors, steps)
    dtype = result_type([x.dtype, filters.dtype], x.device)
    if not k.is_float(dtype):
        raise TypeError(f"{_NAME}: input or weight must be floating-point, not {x.dtype} and {filters.dtype}")
    if not x.shape[0]:
        return restore(zeros((0, filters.shape[0], *moves.shape[2:]), dtype, device=x.device))
    return restore(
        ascontiguousarray(deformed(x.astype(dtype), moves, filters.astype(dtype), steps, shift, factors))
    )
