"""The gradient of a convolution's filters on the CPU: a product with the windows, which are never stored.

The matrix of windows has a row for each tap of each channel, and a column for each position. An element's place in the
images is the sum of its row's offset and its column's, which come from two tables.
"""

import math
from collections.abc import Iterator
from functools import partial

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy, flat_offsets
from tensight.algorithms.reduce import reduce_axes
from tensight.algorithms.rounding import ceil_div, round_up
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.ops.conv.kernels.cpu_blocks import PixelUses, block_height, multiply_block, panel_width
from tensight.ops.conv.kernels.packing import to_panels
from tensight.ops.matmul.problem import LONGEST_SUM, SUM_BLOCK
from tensight.ops.reduction.reducers import Total

_MOST_ROWS = 600  # in a task, so that its sums stay in the second-level cache
_LEAST_TASKS, _SHORTEST_PART = 16, 1024  # not from the number of cores, so that they do not change the bits


def suits(g: Array, groups: int) -> bool:
    """With fewer outputs to a group, most lanes would be idle."""
    return not g.device.target.is_gpu and g.shape[1] >= 8 * groups


@k.kernel(subgroup=True, is_long=True)
def _filter_gradient(
    sums: k.Ref, x: k.Ref, taps: k.Ref, corners: k.Ref, panels: k.Ref, shape: tuple[k.Value, ...],
    group_stride: k.Value, rows_each: k.Value, part_length: k.Value, *, width: int,
) -> None:  # fmt: skip
    """A subgroup multiplies some rows by one panel of the result's gradient, over one part of the positions.

    `sums` has shape (parts, panels of all groups, rows, `width`), with the rows rounded up to whole blocks.
    """
    (groups, count, rows, positions), task = shape, k.position()[1]
    height, bands = block_height(width, sums.dtype, k.target().lanes), ceil_div(rows, rows_each)
    first_row, plane = task % bands * rows_each, task // bands
    panel, begin = plane % (groups * count), plane // (groups * count) * part_length
    x, corners = x.shifted(panel // count * group_stride), corners.shifted(begin)
    panels, length = (
        panels.shifted((panel * positions + begin) * width),
        k.minimum(positions - begin, part_length),
    )

    def pixels(images: list[k.Ref], following: k.Ref, step: k.Value) -> Iterator[tuple[k.Value, PixelUses]]:
        following.prefetch(corner := corners[step])
        return ((image[corner], [(row, 0)]) for row, image in enumerate(images))

    for start in k.loop(0, length, SUM_BLOCK):
        for top in k.loop(first_row, k.minimum(first_row + rows_each, rows), height):
            *images, following = (
                x.shifted(taps[k.minimum(top + row, rows - 1)]) for row in (*range(height), 3 * height - 1)
            )
            multiply_block(
                sums, (plane * round_up(rows, height) + top) * width, partial(pixels, images, following), height,
                panels, k.constant(0, start.dtype), width, (start, k.minimum(start + SUM_BLOCK, length)),
            )  # fmt: skip


@primitive
def window_products(g: Array, windows: Array) -> Array:
    """`einsum("bgoyx,bgcijyx->gocij")`, where `g` has its groups and outputs as one axis."""
    (batch, groups, *tap_shape, down, across), device, dtype = windows.shape, g.device, windows.dtype
    outputs, rows, positions = g.shape[1] // groups, math.prod(tap_shape), batch * down * across
    panels = to_panels(g.permuted((1, 0, 2, 3)), dtype, groups, width := panel_width(outputs, dtype, device))
    count, height = panels.shape[1], block_height(width, dtype, device.target.lanes)
    bands = ceil_div(rows, _MOST_ROWS)
    wanted = symbolic.min(ceil_div(_LEAST_TASKS, groups * count * bands), ceil_div(positions, _SHORTEST_PART))
    part_length = ceil_div(positions, symbolic.max(wanted, ceil_div(positions, LONGEST_SUM)))
    parts, rows_each = ceil_div(positions, part_length), round_up(ceil_div(rows, bands), height)
    sums = empty((parts, groups, count, round_up(rows, height), width), dtype, device)
    step, group_stride, *tap_strides, row_stride, column_stride = windows.strides
    launch(
        _filter_gradient, parts * groups * count * ceil_div(rows, rows_each), sums, windows,
        flat_offsets(tap_shape, tap_strides, k.i64, device),
        flat_offsets((batch, down, across), (step, row_stride, column_stride), k.i64, device), panels,
        (groups, count, rows, positions), group_stride, rows_each, part_length, width=width,
    )  # fmt: skip
    total = sums[0] if parts == 1 else reduce_axes(Total((dtype,)), [sums], (0,), (dtype,))[0]
    filters = copy(total[:, :, :rows].mT, g.dtype, (groups, count * width, *tap_shape))
    return filters[:, :outputs]
