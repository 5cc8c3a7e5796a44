"""Resizing, and sampling at a grid."""

import itertools
import math
from functools import reduce
from typing import Any

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight import symbolic
from tensight.onnx.table import Node, Tensor, operator
from tensight.onnx.translations.shapes import in_memory_order
from tensight.onnx.translations.windows import channels_first, channels_last
from tensight.onnx.values import on_device, widened
from tensight.routines.interpolation import Convention, ResizedAxis, resampled


def _scaled_length(length: int, scale: float) -> int:
    return int(np.float32(length) * np.float32(scale))  # in float32, so that 10 times 0.7 is 7


def _resized(x: Tensor, targets: list[ResizedAxis], convention: Convention) -> Tensor:
    # As in ONNX Runtime, scales that change no length move nothing.
    if all(t.outputs == x.shape[t.axis] and t.crop == (0, 1) for t in targets):
        return x
    # Enlarging the model's batch or its channels by 1 is no work.
    targets = [t for t in targets if t.axis > 1 or _changes(x, t)]

    def resize(x: Tensor, order: list[int]) -> Tensor:
        return resampled(x, [t._replace(axis=order.index(t.axis)) for t in targets], convention)

    return in_memory_order(x, resize)


def _changes(x: Tensor, target: ResizedAxis) -> bool:
    return target.outputs != x.shape[target.axis] or target.scale not in (None, 1) or target.crop != (0, 1)


def _by_scales(x: Tensor, axes: Any, scales: list[float]) -> list[ResizedAxis]:
    lengths = [
        x.shape[axis] * int(scale)
        if scale % 1 == 0
        else symbolic.computed(_scaled_length, x.shape[axis], scale)
        for axis, scale in zip(axes, scales, strict=True)
    ]
    return list(map(ResizedAxis, axes, lengths, scales))


@operator("Upsample", static="scales")
def upsample(x: Tensor, scales: list[float], *, mode: str) -> Tensor:
    return _resized(
        x,
        _by_scales(x, range(x.ndim), scales),
        Convention(mode.removeprefix("bi"), "asymmetric", "ceil_if_shrinking"),
    )


@operator("Resize", static="roi scales sizes")
def resize(
    x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, *, mode: str, node: Node, axes: Any = None,
    coordinate_transformation_mode: str = "", nearest_mode: str = "", cubic_coeff_a: float = 0, antialias: int = 0,
    exclude_outside: int = 0, extrapolation_value: float = 0, keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:  # fmt: skip
    if node.opset < 11:  # its second input was the scales
        return upsample(x, roi, mode=mode)
    axes = [range(x.ndim)[axis] for axis in axes or range(x.ndim)]
    if bool(scales) == bool(sizes):
        raise ValueError("it needs either scales or sizes")
    if scales:
        targets = _by_scales(x, axes, scales)
    elif keep_aspect_ratio_policy == "stretch":
        targets = [ResizedAxis(*pair) for pair in zip(axes, sizes, strict=True)]
    else:
        ratios = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        scale = min(ratios) if keep_aspect_ratio_policy == "not_larger" else max(ratios)
        targets = [ResizedAxis(axis, math.floor(scale * x.shape[axis] + 0.5), scale) for axis in axes]
    if coordinate_transformation_mode == "tf_crop_and_resize" and roi:
        crops = zip(roi[: len(axes)], roi[len(axes) :], strict=True)
        targets = [target._replace(crop=crop) for target, crop in zip(targets, crops, strict=True)]
    convention = Convention(
        mode, coordinate_transformation_mode, nearest_mode, cubic_coeff_a, bool(antialias) and mode != "nearest",
        bool(exclude_outside), extrapolation_value,
    )  # fmt: skip
    return _resized(x, targets, convention)


def _sampled_volumes(x: Tensor, grid: Tensor, mode: str, padding_mode: str, align_corners: bool) -> Tensor:
    """`grid_sample` of (batch, channels, depth, height, width), a corner of each cell at a time."""
    if mode == "bicubic":
        raise ValueError("cubic sampling is only for images")
    axes, grid = [], widened(grid)
    for number, length in enumerate(x.shape[2:]):
        edge, span = (0.0, length - 1) if align_corners else (-0.5, length)
        at = (grid[..., 2 - number] + 1) * (span / 2)
        if padding_mode == "reflection":
            at = abs(at - 2 * span * ts.rint(at / symbolic.max(2 * span, 1)))
        at = at + edge if padding_mode == "zeros" else ts.clip(at + edge, 0, length - 1)
        places = [ts.rint(at)] if mode == "nearest" else [ts.floor(at), ts.floor(at) + 1]
        weights = [1.0] if mode == "nearest" else [places[1] - at, at - places[0]]
        axes.append([
            (ts.clip(place, 0, length - 1).astype(k.i32), ts.where((place >= 0) & (place < length), weight, 0))
            for place, weight in zip(places, weights, strict=True)
        ])  # fmt: skip
    rows, total = channels_last(x).reshape(-1, x.shape[1]), 0
    for corner in itertools.product(*axes):
        row = ts.arange(x.shape[0], dtype=k.i32)[:, None, None, None]
        for length, (place, _) in zip(x.shape[2:], corner, strict=True):
            row = row * length + place
        weight = reduce(ts.multiply, (weight for _, weight in corner))[..., None]
        total = total + ts.where(weight == 0, 0, ts.take(rows, row, 0, mode="clip") * weight)
    return channels_first(total).astype(x.dtype, copy=False)


@operator("GridSample", host="raw")
def grid_sample(x: Tensor, grid: Tensor, *, mode: Any, padding_mode: Any, align_corners: int) -> Tensor:
    """It takes its inputs raw so that a constant grid stays in float32 when a model is converted."""
    x, grid, mode = (
        on_device(x),
        on_device(grid),
        mode if mode == "nearest" else "bi" + mode.removeprefix("bi"),
    )
    if x.ndim == 5:
        return _sampled_volumes(x, grid, mode, padding_mode, bool(align_corners))
    options: dict[str, Any] = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    if x.strides[1] != 1:
        return ts.grid_sample(x, grid, **options)
    return channels_first(ts.grid_sample(channels_last(x), grid, layout="channels_last", **options))


@operator("AffineGrid", static="size", half="widens")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int) -> Tensor:
    return ts.affine_grid(theta, size, align_corners=bool(align_corners))
