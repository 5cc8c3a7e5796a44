"""Transposed convolution, as an ordinary one for each phase of the stride, so that no inserted zero is multiplied."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.rounding import ceil_div
from tensight.algorithms.windows import Layout, PerAxis, WindowAxis, as_images, per_axis
from tensight.array import Array
from tensight.array.dtypes import result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.ops.conv import conv2d
from tensight.ops.shape.creation import zeros
from tensight.ops.shape.joining import stack
from tensight.routines.base import arrays, routine


class _Phase(NamedTuple):
    """Along one axis, the convolution that gives every `stride`th output."""

    taps: slice
    dilation: int
    inputs: slice
    padding: tuple[int, int]


def _phase(axis: WindowAxis, first: int) -> _Phase | None:
    """None if no input reaches these outputs. `axis` is of the convolution that is transposed."""
    taps = [tap for tap in range(axis.size) if (first + axis.before - tap * axis.dilation) % axis.stride == 0]
    if not taps:
        return None
    common = math.gcd(axis.stride, axis.dilation)
    dilation, start = axis.dilation // common, (first + axis.before - taps[-1] * axis.dilation) // axis.stride
    stop = start + ceil_div(axis.length, axis.stride) + (len(taps) - 1) * dilation
    if start >= axis.outputs or stop <= 0:
        return None
    padding = symbolic.max(-start, 0), symbolic.max(stop - axis.outputs, 0)
    return _Phase(
        slice(taps[-1], None, -axis.stride // common), dilation, slice(symbolic.max(start, 0), stop), padding
    )


def transposed_convolution(
    x: Array,
    weight: Array,
    axes: Sequence[WindowAxis],
    groups: int,
    layout: Layout,
    bias: Array | None = None,
) -> Array:
    """The gradient of the input of `conv2d` with these windows and this `weight`, if `x` is that of its result.

    Any `bias` must have one number for each channel of what it returns.
    """
    images, (inputs, outputs, *size) = as_images("conv_transpose2d", x.shape, 2, layout), weight.shape
    is_tiling = all(
        axis.size == axis.stride > 1 == axis.dilation
        and axis.length == axis.outputs * axis.stride
        and not axis.before
        for axis in axes
    )
    if is_tiling and groups == 1 and images.channels_last:
        # Each input pixel makes its own block of outputs, so one convolution gives all the phases.
        filters = weight.permuted((2, 3, 1, 0)).reshape(math.prod(size) * outputs, inputs, 1, 1)
        shifts = (
            None
            if bias is None
            else bias.restrided((math.prod(size), outputs), (0, *bias.strides)).reshape(-1)
        )
        blocks = (
            conv2d(x, filters, shifts, layout=layout).reshape(*x.shape[:-1], *size, outputs).swapaxes(-4, -3)
        )
        return blocks.reshape(*x.shape[:-3], axes[0].length, axes[1].length, outputs)  # type: ignore[no-any-return]
    filters = weight.reshape(groups, inputs // groups, outputs, *size).swapaxes(1, 2)
    filters, channel = (
        filters.reshape(groups * outputs, inputs // groups, *size),
        [slice(None)] * images.channels_last,
    )
    lengths = tuple(ceil_div(axis.length, axis.stride) for axis in axes)
    part = images._replace(channels=groups * outputs, lengths=lengths)

    def convolved(rows: _Phase | None, columns: _Phase | None) -> Array:
        if rows is None or columns is None:
            sums: Array = zeros(part.shape, result_type([x.dtype, weight.dtype], x.device), device=x.device)
            return sums if bias is None else sums + (bias if images.channels_last else bias[:, None, None])
        return conv2d(
            x[(..., rows.inputs, columns.inputs, *channel)], filters[..., rows.taps, columns.taps], bias,
            groups=groups, padding=(rows.padding, columns.padding), dilation=(rows.dilation, columns.dilation),
            layout=layout,
        )  # fmt: skip

    def interleaved(parts: list[Array], axis: int) -> Array:
        return stack(parts, axis - images.channels_last) if parts[1:] else parts[0]

    down, across = ([_phase(axis, first) for first in range(axis.stride)] for axis in axes)
    lines = [interleaved([convolved(rows, columns) for columns in across], -1) for rows in down]
    whole = part._replace(lengths=tuple(n * axis.stride for n, axis in zip(lengths, axes, strict=True)))
    result = interleaved(lines, -3 if across[1:] else -2).reshape(whole.shape)
    kept: Array = result[(..., slice(axes[0].length), slice(axes[1].length), *channel)]
    return kept


@partial(routine, image_axes=2)
def conv_transpose2d(
    x: ArrayT | HostData,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: PerAxis = 0,
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: Layout = "channels_first",
) -> ArrayT:
    """The transpose of `conv2d`, which enlarges images by the stride, as PyTorch's function of this name.

    Args:
        x: Images, as for `conv2d`. The batch axis may be left out.
        weight: Filters of shape (channels, outputs / groups, height, width), whatever the layout.
        bias: A number to add for each output channel, of shape (outputs,).
        stride, padding, dilation, groups: Those of the convolution that this is the transpose of.
        output_padding: More rows and columns at the end, fewer than the stride or the dilation.
        layout: Where the channel axis is, in `x` and in the result.

    Returns:
        Images of side `(side - 1) * stride - 2 * padding + dilation * (filter side - 1) + output_padding + 1`.

    >>> ts.conv_transpose2d(np.float32([[[1, 2]]]), np.float32([[[[1, 10]]]]), stride=2)
    array([[[ 1., 10.,  2., 20.]]], dtype=float32)
    """
    name = "conv_transpose2d"
    (array, filters, *shifts), restore = arrays(name, x, weight, *([] if bias is None else [bias]))
    images, (groups,) = as_images(name, array.shape, 2, layout), per_axis(name, "groups", groups, 1)
    if (
        filters.ndim != 4
        or filters.shape[0] != images.channels
        or images.channels % groups
        or not filters.size
    ):
        raise ValueError(
            f"{name}: weight must have shape (channels, outputs / groups, height, width), where groups={groups} "
            f"divides the channels; but x has shape {array.shape} in layout {layout!r}, and weight {filters.shape}"
        )
    if shifts and shifts[0].shape != (filters.shape[1] * groups,):
        raise ValueError(
            f"{name}: bias must have shape ({filters.shape[1] * groups},), not {shifts[0].shape}"
        )
    if not k.is_float(result_type([array.dtype, filters.dtype], array.device)):
        raise TypeError(f"{name}: x or weight must be floating-point, not {array.dtype} and {filters.dtype}")
    axes = []
    for count, size, step, spacing, before, extra in zip(
        images.lengths, filters.shape[2:], per_axis(name, "stride", stride, 2), per_axis(name, "dilation", dilation, 2),
        per_axis(name, "padding", padding, 2, least=0), per_axis(name, "output_padding", output_padding, 2, least=0),
        strict=True,
    ):  # fmt: skip
        if extra >= max(step, spacing):
            raise ValueError(
                f"{name}: output_padding {output_padding} must be less than the stride or the dilation"
            )
        length = (count - 1) * step - 2 * before + spacing * (size - 1) + extra + 1
        if length < 1 or not count:
            raise ValueError(f"{name}: padding {padding} leaves no output for x of shape {array.shape}")
        axes.append(WindowAxis(length, size, step, spacing, before, before, count))
    result = transposed_convolution(array, filters, axes, groups, layout, *shifts)
    return restore(result if result.is_contiguous else result.copy())
