"""The normalisations of networks that are built on `layer_norm` and on reductions."""

import math

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.windows import Layout, as_images
from tensight.array import Array
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.routines.base import arrays, routine


def _check(name: str, x: Array, eps: float, parameters: list[Array], length: int) -> None:
    if not k.is_float(x.dtype):
        raise TypeError(f"{name}: needs floats, not {x.dtype}")
    if not eps >= 0:
        raise ValueError(f"{name}: eps must be 0 or more, not {eps!r}")
    for given in parameters:
        if given.shape != (length,):
            raise ValueError(
                f"{name}: for x of shape {x.shape}, a weight or a bias must have shape ({length},), not {given.shape}"
            )


def _in_groups(
    name: str, x: ArrayT | HostData, groups: int | None, weight: ArrayLike | None, bias: ArrayLike | None, eps: float,
    layout: Layout,
) -> ArrayT:  # fmt: skip
    """Without a number of `groups`, each channel is one."""
    (array, *parameters), restore = arrays(name, x, *(each for each in (weight, bias) if each is not None))
    if array.ndim < 2:
        raise ValueError(f"{name}: x needs a batch axis and a channel axis, but has shape {array.shape}")
    images = as_images(name, array.shape, array.ndim - 2, layout)
    groups = (images.channels or 1) if groups is None else symbolic.index(groups)
    if groups < 1 or images.channels % groups:
        raise ValueError(f"{name}: {groups} groups do not divide the {images.channels} channels")
    _check(name, array, eps, parameters, images.channels)
    planes = images.view(array)
    rows = planes.reshape(images.batch, groups, images.channels // groups * math.prod(images.lengths))
    result = (
        ts.layer_norm(rows, eps=eps).reshape(planes.shape).astype(k.register_type(array.dtype), copy=False)
    )
    spread = (slice(None), *[None] * len(images.lengths))
    result = result if weight is None else result * parameters[0][spread]
    result = (result if bias is None else result + parameters[-1][spread]).astype(array.dtype, copy=False)
    return restore(ts.ascontiguousarray(ts.moveaxis(result, 1, -1)) if images.channels_last else result)


@routine
def group_norm(
    x: ArrayT | HostData,
    num_groups: int,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Give each group of an image's channels a mean of 0 and a variance of 1, as PyTorch's function does.

    Args:
        x: Floats of shape (batch, channels, *spatial), with any number of spatial axes.
        num_groups: It must divide the channels.
        weight, bias: A factor and then a shift for each channel. Either may be left out.
        eps: Added to the variance; 0 or more.
        layout: "channels_last" for a shape of (batch, *spatial, channels).

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.group_norm([[1.0, 3.0, 10.0, 30.0]], 2, eps=0)
    array([[-1.,  1., -1.,  1.]])
    """
    return _in_groups("group_norm", x, symbolic.index(num_groups), weight, bias, eps, layout)


@routine
def instance_norm(
    x: ArrayT | HostData,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    layout: Layout = "channels_first",
) -> ArrayT:
    """`group_norm` with a group for each channel.

    Args:
        x, weight, bias, eps, layout: As for `group_norm`.

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.instance_norm([[[1.0, 3.0], [30.0, 10.0]]], eps=0).tolist()
    [[[-1.0, 1.0], [1.0, -1.0]]]
    """
    return _in_groups("instance_norm", x, None, weight, bias, eps, layout)


@routine
def rms_norm(
    x: ArrayT | HostData, weight: ArrayLike | None = None, *, eps: float = 1e-5, axis: int = -1
) -> ArrayT:
    """x / sqrt(mean(x**2) + eps) * weight along an axis. No square overflows or underflows.

    Args:
        x: An array of floats.
        weight: A 1-D array as long as the axis.
        eps: Added to the mean square; 0 or more.
        axis: The axis over which the mean is taken.

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.rms_norm([3.0, -3.0], [1.0, 2.0], eps=0).round(6)
    array([ 1., -2.])
    """
    (array, *parameters), restore = arrays("rms_norm", x, *([] if weight is None else [weight]))
    rows = ts.moveaxis(array, axis, -1)
    _check("rms_norm", array, eps, parameters, rows.shape[-1])
    rows = rows.astype(k.register_type(array.dtype), copy=False)
    root = ts.linalg.vector_norm(rows, axis=-1, keepdims=True) / symbolic.max(rows.shape[-1], 1) ** 0.5
    result = rows / ts.hypot(root, math.sqrt(eps))
    result = result * parameters[0] if parameters else result
    return restore(ts.moveaxis(result.astype(array.dtype, copy=False), -1, axis))
