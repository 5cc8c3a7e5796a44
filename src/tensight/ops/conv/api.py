"""`conv2d`: its promises and its checks."""

from typing import Literal

from tensight import kernel as k
from tensight.algorithms.epilogue import Epilogue, check_activation
from tensight.algorithms.windows import Layout, Padding, PerAxis, as_images, check_window, per_axis
from tensight.array import Array, operands
from tensight.array.dtypes import result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends.precision import may_round
from tensight.graph import operation
from tensight.ops.conv.lower import convolution


@operation(image_axes=2)
def conv2d(
    x: ArrayT | HostData,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    activation: Literal["relu", "gelu", "sigmoid", "silu", "tanh"] | None = None,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Slide filters over images. As in PyTorch this is cross-correlation: the filters are not flipped.

    Args:
        x: Images of shape (batch, channels, height, width), or (batch, height, width, channels) with
            `layout="channels_last"`. The batch axis may be left out. Or a plain (height, width) image.
        weight: Filters of shape (outputs, channels / groups, height, width), whatever the layout. For a plain
            image, one (height, width) filter.
        bias: A number to add for each output channel, of shape (outputs,).
        stride: The step between windows: an integer, or one for each axis.
        padding: Zeros around the image: an integer, an integer or a (before, after) pair for each axis,
            "valid" for none, or "same" for ceil(size / stride) outputs.
        dilation: The step between a filter's taps.
        groups: Split the channels and the outputs into so many groups, each convolved alone. With as many groups
            as channels, the convolution is depthwise.
        activation: "relu", "gelu", "sigmoid", "silu" or "tanh", applied after the bias.
        layout: Where the channel axis is, in `x` and in the result.

    Returns:
        The filtered images, in the floating-point dtype that the arguments promote to. Half precision is summed
        in float32.

    >>> image = np.float32([[1, 2, 4, 8], [1, 3, 9, 27]])
    >>> ts.conv2d(image, np.float32([[-1, 1]]))
    array([[ 1.,  2.,  4.],
           [ 2.,  6., 18.]], dtype=float32)
    >>> ts.conv2d(np.ones((2, 3, 8, 8)), np.ones((16, 3, 3, 3)), stride=2, padding="same").shape
    (2, 16, 4, 4)
    """
    arrays, restore = operands("conv2d", x, weight, *([] if bias is None else [bias]))
    (groups,) = per_axis("conv2d", "groups", groups, 1)
    check_activation("conv2d", activation)
    epilogue = Epilogue(bias=None if bias is None else arrays[2], activation=activation)
    out = _conv2d(arrays[0], arrays[1], epilogue, stride, padding, dilation, groups, layout)
    result: ArrayT = restore(out)
    return result


def _conv2d(
    x: Array, weight: Array, epilogue: Epilogue, stride: PerAxis, padding: Padding, dilation: PerAxis,
    groups: int, layout: Layout,
) -> Array:  # fmt: skip
    """Check the arrays against each other and against the options, and call the primitive."""
    bias, given = epilogue.bias, (x.shape, weight.shape)

    def shapes() -> str:
        return f"x has shape {given[0]} and weight {given[1]}"

    if (x.ndim == 2) != (weight.ndim == 2) or weight.ndim not in (2, 4):
        raise ValueError(
            "conv2d: weight must have shape (outputs, channels / groups, height, width), or be 2D when x is; "
            f"but {shapes()}"
        )
    is_plain_image = x.ndim == 2
    if is_plain_image:
        as_images("conv2d", (1, 1, 1), 2, layout)  # only to check `layout`
        x, layout = x.restrided((1, *x.shape), (0, *x.strides)), "channels_first"
        weight = weight.restrided((1, 1, *weight.shape), (0, 0, *weight.strides))
    images = as_images("conv2d", x.shape, 2, layout)
    window = check_window("conv2d", 2, weight.shape[2:], stride, padding, dilation)
    window.over("conv2d", images.lengths)  # raises if no window fits
    outputs = weight.shape[0]
    if outputs % groups:
        raise ValueError(f"conv2d: groups must divide the {outputs} outputs, not {groups}")
    if images.channels != weight.shape[1] * groups:
        raise ValueError(
            f"conv2d: with groups={groups}, weight takes {weight.shape[1] * groups} channels, but x has "
            f"{images.channels} in layout {layout!r}; {shapes()}"
        )
    if bias is not None and bias.shape != (outputs,) and not (is_plain_image and bias.shape == ()):
        raise ValueError(f"conv2d: bias must have shape ({outputs},), not {bias.shape}")
    dtypes = [array.dtype for array in (x, weight, bias) if array is not None]
    dtype = result_type(dtypes, x.device)
    if not k.is_float(dtype):
        raise TypeError(f"conv2d: x or weight must be floating-point, not {x.dtype} and {weight.dtype}")
    if bias is not None:
        epilogue = epilogue._replace(bias=bias.restrided((outputs,), bias.strides or (0,)))
    epilogue = epilogue._replace(is_fast=may_round(x.device, dtype))
    out = convolution(x, weight, epilogue, window=window, groups=groups, layout=layout, dtype=dtype)
    return out[0] if is_plain_image else out
