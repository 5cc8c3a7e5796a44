"""`interpolate`: resizing along any axes, with every convention that frameworks have. `resize` has the fast ones."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.windows import Layout, PerAxis, as_images, per_axis
from tensight.array import Array
from tensight.array.typing import ArrayT, HostData
from tensight.ops.resample import filters
from tensight.routines.base import arrays, routine

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MOST_REPEATS = 16
"""Up to this whole factor, multiplying by its rounded reciprocal takes the same pixels as dividing."""
_TIE = 1e-6
"""ONNX Runtime takes a position this near to a half for a tie."""
_ROUNDINGS = {
    "floor": lambda at: ts.floor(at),
    "ceil": lambda at: ts.ceil(at),
    "round_prefer_floor": lambda at: ts.floor(at) + (at - ts.floor(at) - 0.5 > _TIE),
    "round_prefer_ceil": lambda at: ts.floor(at) + (at - ts.floor(at) - 0.5 >= -_TIE),
}


class Convention(NamedTuple):
    """How to resize, in the words of ONNX's Resize."""

    mode: str
    coordinates: str
    rounding: str = "floor"
    """For the mode "nearest". "ceil_if_shrinking" is "floor" on the other axes, as before opset 11."""
    slope: float = filters.SHARP_CUBIC
    antialias: bool = False
    exclude_outside: bool = False
    """Whether taps outside the axis are dropped, rather than moved to its end."""
    outside: float = 0.0
    """For "tf_crop_and_resize", the value of an output that is outside the axis."""
    step_dtype: k.DType | None = None
    """PyTorch's nearest modes multiply by a step of this dtype, where ONNX Runtime divides by a float32 scale. The
    rounding errors of each decide which pixel it takes at a tie."""


class ResizedAxis(NamedTuple):
    axis: int
    outputs: int
    scale: float | None = None
    """If it is given, it places the outputs, rather than the ratio of the lengths."""
    crop: tuple[float, float] = (0.0, 1.0)
    """For "tf_crop_and_resize", where the first and the last outputs are, from 0 to 1."""


def _reciprocal_part(scale: float, part: int) -> float:
    """The reciprocal of a float32 scale, rounded to 8 bits (part 0), or what that leaves (part 1)."""
    whole = 1 / float(np.float32(scale))
    mantissa, exponent = math.frexp(whole)
    leading = math.ldexp(round(mantissa * 256), exponent - 8)
    return (leading, whole - leading)[part]


def _positions(steps: Array, length: int, target: ResizedAxis, convention: Convention) -> Any:
    """Where the outputs of these numbers are in the input, whose first centre is at 0."""
    _, outputs, scale, (start, end) = target

    coordinates = convention.coordinates
    if convention.mode == "nearest" and convention.step_dtype is None and scale is None:
        scale = outputs / length

    def shrunk(x: Any) -> Any:
        if convention.step_dtype is not None:
            return (x * (length / outputs if scale is None else 1 / scale)).astype(k.f32, copy=False)
        if convention.mode == "nearest" and steps.device.target.kind == "webgpu":
            # Its division may be off in the last place. The first product is exact, so the sum is rounded once.
            leading, rest = (symbolic.computed(_reciprocal_part, scale, part) for part in range(2))
            return x * leading + x * rest
        return x * length / outputs if scale is None else x / scale

    if coordinates == "asymmetric":
        return shrunk(steps)
    if coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and outputs > 1):
        return shrunk(steps + 0.5) - 0.5
    if coordinates == "tf_half_pixel_for_nn":
        return shrunk(steps + 0.5)
    if coordinates == "half_pixel_symmetric":
        return shrunk(steps + 0.5) + ((length - shrunk(outputs)) / 2 - 0.5)
    if coordinates in ("align_corners", "pytorch_half_pixel"):
        return steps * (length - 1) / symbolic.max(outputs - 1, 1)
    if coordinates == "tf_crop_and_resize":
        if outputs == 1:
            return steps + (start + end) * (length - 1) / 2
        return steps * ((end - start) * (length - 1)) / (outputs - 1) + start * (length - 1)
    raise ValueError(f"interpolate: {coordinates!r} is no known way to place the outputs")


def _weights(distance: Array, convention: Convention) -> Any:
    if convention.mode == "linear":
        return ts.maximum(1 - distance, 0)
    far = ts.where(distance < 2, filters.cubic_far(distance, convention.slope), 0)
    return ts.where(distance <= 1, filters.cubic_near(distance, convention.slope), far)


def _along(x: Array, target: ResizedAxis, convention: Convention) -> Any:
    """Resize one axis. Unless the mode is "nearest", `x` has the dtype to sum in."""
    axis, length, dtype = target.axis, x.shape[target.axis], k.f64 if x.dtype == k.f64 else k.f32
    if convention.mode == "nearest":
        dtype = k.f32 if convention.step_dtype is None else convention.step_dtype
    spread = (..., *[None] * (x.ndim - 1 - axis))
    at = _positions(ts.arange(target.outputs, dtype=dtype, device=x.device), length, target, convention)
    if convention.mode == "nearest":
        rounding = convention.rounding
        if rounding == "ceil_if_shrinking":
            rounding = "ceil" if target.outputs < length else "floor"
        result = ts.take(x, _ROUNDINGS[rounding](at).astype(k.i32), axis, mode="clip")
    else:
        scale = target.outputs / length if target.scale is None else target.scale
        narrowing = scale if convention.antialias and scale < 1 else 1
        reach = int(math.ceil(_TAPS[convention.mode] / 2 / narrowing))  # noqa: RUF046 (it pins a symbolic size)
        taps = ts.floor(at) + ts.arange(1 - reach, 1 + reach, dtype=dtype, device=x.device)[:, None]
        weights = _weights(abs(taps - at) * narrowing, convention)
        if convention.exclude_outside:
            weights = ts.where((taps >= 0) & (taps < length), weights, 0)
        if convention.exclude_outside or convention.antialias:
            total = ts.sum(weights, 0)
            weights = weights / ts.where(total == 0, 1, total)
        values = ts.take(x, taps.astype(k.i32), axis, mode="clip")
        # A NaN or an infinity under a weight of zero must not reach the sum.
        result = ts.sum(ts.where(weights[spread] == 0, 0, values * weights[spread]), axis)
    if convention.coordinates != "tf_crop_and_resize":
        return result
    return ts.where(((at < 0) | (at > length - 1))[spread], x.dtype.type(convention.outside), result)


def _resize_options(
    x: Array, targets: Sequence[ResizedAxis], convention: Convention
) -> dict[str, Any] | None:
    """The options with which `resize` does the same to two neighbouring axes, if there are any."""
    mode, coordinates, rounding, slope, antialias, exclude_outside, _, step_dtype = convention
    if len(targets) != 2 or targets[0].axis + 1 != targets[1].axis:
        return None
    pairs = [(x.shape[target.axis], target.outputs) for target in targets]
    for (length, outputs), target in zip(pairs, targets, strict=True):
        scale = target.scale
        if scale is None or coordinates == "align_corners":
            continue
        if (length * int(scale) if scale % 1 == 0 else length * scale) != outputs:
            return None
    is_centred = coordinates in ("half_pixel", "half_pixel_symmetric") or (
        coordinates == "pytorch_half_pixel" and all(outputs > 1 for _, outputs in pairs)
    )
    if mode == "nearest":
        # Enlarging by a whole factor repeats each pixel under several conventions.
        # At other factors `resize` is exact at ties, and so differs.
        floors = coordinates == "asymmetric" and rounding in ("floor", "ceil_if_shrinking")
        repeats = (
            floors
            or (coordinates == "tf_half_pixel_for_nn" and rounding == "floor")
            or (is_centred and "round" in rounding)
        )
        suits = repeats and all(
            outputs % length == 0 and (step_dtype is None or outputs <= _MOST_REPEATS * length)
            for length, outputs in pairs
        )
        return {"mode": "nearest"} if suits else None
    has_slope = mode == "linear" or slope == (filters.SMOOTH_CUBIC if antialias else filters.SHARP_CUBIC)
    has_border = antialias == exclude_outside or (mode == "linear" and not antialias)
    if has_slope and has_border and (is_centred or (coordinates == "align_corners" and not antialias)):
        return {"mode": f"bi{mode}", "align_corners": not is_centred, "antialias": antialias}
    return None


def resampled(x: Array, targets: Sequence[ResizedAxis], convention: Convention) -> Array:
    """A new array with these axes resized. Integers are rounded and clipped."""
    if convention.mode not in _TAPS or convention.rounding not in (*_ROUNDINGS, "ceil_if_shrinking"):
        raise ValueError(f"interpolate: unknown mode {convention.mode!r} or rounding {convention.rounding!r}")
    if any(not x.shape[target.axis] or target.outputs < 1 for target in targets):
        raise ValueError(
            f"interpolate: cannot resize shape {x.shape} to {[each.outputs for each in targets]}"
        )
    targets = sorted(targets, key=lambda target: target.axis)
    is_narrow = convention.mode == "nearest" or k.is_float(x.dtype) or x.dtype.itemsize < 4
    if is_narrow and (options := _resize_options(x, targets, convention)):
        first, size = targets[0].axis, [target.outputs for target in targets]
        before, after = x.shape[:first], x.shape[first + 2 :]
        images = x.reshape(math.prod(before), *x.shape[first : first + 2], *[math.prod(after)] * bool(after))
        result = ts.resize(images, size, layout="channels_last" if after else "channels_first", **options)
        return result.reshape(*before, *size, *after)  # type: ignore[no-any-return]
    result = x if convention.mode == "nearest" else x.astype(k.f64 if x.dtype == k.f64 else k.f32, copy=False)
    for target in targets:
        result = _along(result, target, convention)
    if result.dtype != x.dtype and not k.is_float(x.dtype):
        result = ts.clip(ts.rint(result), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return result.astype(x.dtype, copy=not targets)  # type: ignore[no-any-return]


_MODES = {
    "nearest": Convention("nearest", "asymmetric"),
    "nearest-exact": Convention("nearest", "tf_half_pixel_for_nn"),
    **dict.fromkeys(("linear", "bilinear", "trilinear"), Convention("linear", "half_pixel")),
    "bicubic": Convention("cubic", "half_pixel"),
}


@partial(routine, image_axes=2)
def interpolate(
    x: ArrayT | HostData,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    *,
    mode: Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic"] = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    layout: Layout = "channels_first",
) -> ArrayT:
    """Resize signals, images or volumes, as PyTorch's function of this name. It calls `resize` where that is the same.

    Args:
        x: Shape (batch, channels, *spatial), with one to three spatial axes.
        size: The new length of each spatial axis, or one for all.
        scale_factor: In place of `size`: a factor for each, or one for all. Lengths are rounded down, and the factor
            itself places the outputs.
        mode: "nearest" takes the pixel at `floor(i / factor)`, and "nearest-exact" the one with the nearest centre.
            The three linear modes are one, and like "bicubic" it serves any number of axes.
        align_corners, antialias, layout: As for `resize`. The first two are not for the nearest modes.

    Returns:
        The resized array, with the dtype and the layout of `x`.

    >>> ts.interpolate(np.array([[[1, 2, 3]]]), scale_factor=1.5).tolist()
    [[[1, 1, 2, 3]]]
    """
    name = "interpolate"
    (array,), restore = arrays(name, x)
    if not 3 <= array.ndim <= 5:
        raise ValueError(
            f"{name}: x must have a batch, channels and 1 to 3 more axes, not shape {array.shape}"
        )
    if mode not in _MODES or ("nearest" in mode and (align_corners or antialias)):
        raise ValueError(
            f"{name}: mode must be one of {', '.join(_MODES)}, and a nearest one takes neither align_corners nor "
            f"antialias; it is {mode!r}"
        )
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{name}: give either size or scale_factor")
    count = array.ndim - 2
    images, scales = as_images(name, array.shape, count, layout), list[Any]([None] * count)
    if size is not None:
        lengths = per_axis(name, "size", size, count)
    else:
        scales = [float(each) for each in np.atleast_1d(np.asarray(symbolic.concrete(scale_factor)))]
        scales *= count if len(scales) == 1 else 1
        if len(scales) != count or not all(0 < scale < math.inf for scale in scales):
            raise ValueError(
                f"{name}: scale_factor must be one positive number or {count}, not {scale_factor!r}"
            )
        lengths = tuple(math.floor(n * scale) for n, scale in zip(images.lengths, scales, strict=True))
    convention = _MODES[mode]
    if antialias:
        convention = convention._replace(antialias=True, exclude_outside=True, slope=filters.SMOOTH_CUBIC)
    if align_corners:
        convention, scales = convention._replace(coordinates="align_corners"), [None] * count
    # PyTorch's CPU kernels ignore a factor that leaves a length as it is, or doubles it, in these cases. Small images
    # have a nearest kernel of their own, which is always in float32.
    may_differ = array.dtype == k.f64 or any(scale and scale % 1 for scale in scales)
    is_small = "nearest" in mode and count == 2 and may_differ and sum(lengths) <= 128
    ignored = (1,) if "linear" in mode or antialias else (1, 2) if mode == "nearest" and is_small else ()
    scales = [
        None if scale and any(new == factor * old for factor in ignored) else scale
        for scale, old, new in zip(scales, images.lengths, lengths, strict=True)
    ]
    if "nearest" in mode:
        convention = convention._replace(step_dtype=k.f64 if array.dtype == k.f64 and not is_small else k.f32)
    first = 1 if images.channels_last else 2
    targets = map(ResizedAxis, range(first, first + count), lengths, scales)
    return restore(resampled(array, list(targets), convention))
