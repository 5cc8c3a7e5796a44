"""Bilinear interpolation of feature maps, for use inside kernels."""

from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array

CORNERS = 4
"""The pixels around a point."""


class FeatureMap(NamedTuple):
    """A (C, H, W) array of any strides, as a kernel's argument."""

    values: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any
    height: Any
    width: Any


def as_feature_map(array: Array) -> FeatureMap:
    channel_stride, row_stride, column_stride = array.strides
    return FeatureMap(array, channel_stride, row_stride, column_stride, array.shape[1], array.shape[2])


def linear_taps(at: k.Value, size: k.Value) -> list[tuple[k.Value, k.Value]]:
    """The two pixels around a coordinate, which is clamped to the axis, each with its weight."""
    at = k.clamp(at, 0.0, (size - 1).to(k.f32))
    low = at.to(k.i32)
    fraction = at - low.to(k.f32)
    return [(low, 1.0 - fraction), (k.minimum(low + 1, size - 1), fraction)]


def corners(source: FeatureMap, x: k.Value, y: k.Value) -> list[tuple[k.Value, k.Value]]:
    """The offsets of the four pixels around a point, row by row, and their bilinear weights."""
    columns = linear_taps(x, source.width)
    return [
        (row * source.row_stride + column * source.column_stride, row_weight * column_weight)
        for row, row_weight in linear_taps(y, source.height)
        for column, column_weight in columns
    ]


def interpolate(source: FeatureMap, channel: k.Operand, x: k.Value, y: k.Value) -> k.Value:
    return k.add_up(
        source.values[source.channel_stride * channel + at] * weight for at, weight in corners(source, x, y)
    )
