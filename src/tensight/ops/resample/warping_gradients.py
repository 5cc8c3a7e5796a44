"""The gradients of `grid_sampled`. With it, these two primitives also give each other's, to any order.

Images here have shape (batch, channels, height, width) and any strides. `g` is the gradient of the sampled ones.
"""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple, cast

import numpy as np

from tensight import kernel as k
from tensight.algorithms.copy import contiguous
from tensight.algorithms.taps import Tap
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty, launch
from tensight.graph import primitive
from tensight.ops.indexing.scatter import weighted_segment_sum
from tensight.ops.resample.filters import TAPS, Interpolation
from tensight.ops.resample.sampling import Footprint, load_in_pairs, suits_pairs, weighted_sum
from tensight.ops.resample.warping import Orders, PaddingMode, locate_point, precision_of


class Sampling(NamedTuple):
    """The options of `grid_sampled`."""

    mode: Interpolation
    padding_mode: PaddingMode
    align_corners: bool
    orders: Orders

    def along(self, axis: int) -> "Sampling":
        """Differentiated once more by the grid's x, for 0, or by its y."""
        return self._replace(orders=(self.orders[0] + 1 - axis, self.orders[1] + axis))

    def footprint(self, grid: k.Ref, lengths: Any, point: k.Value, precision: k.DType) -> Footprint:
        mode, padding_mode, align_corners, orders = self
        return locate_point(
            (grid, None), lengths, point, None, None, mode, padding_mode, align_corners, precision, orders
        )


@k.kernel()
def _grid_taps(
    pixels: k.Ref, weights: k.Ref, grid: k.Ref, lengths: Any, points: k.Value, *, sampling: Sampling
) -> None:
    """The flat index and the weight of each point's taps. One that adds nothing gets an index out of bounds."""
    number, image = k.position()
    rows, columns, *reasons = sampling.footprint(
        grid, lengths, point := image * points + number, weights.dtype
    )
    places, products = [], []
    for row, column in itertools.product(cast(list[Tap], rows), cast(list[Tap], columns)):
        weight = (
            k.constant(1, weights.dtype)
            if row.weight is None or column.weight is None
            else row.weight * column.weight
        )
        is_unused = functools.reduce(operator.or_, [x for x in reasons if x is not None], weight == 0)
        place = (image.to(pixels.dtype) * lengths[0] + row.position) * lengths[1] + column.position
        places.append(k.where(is_unused, np.iinfo(pixels.dtype).max, place))
        products.append(weight)
    pixels.store_wide(point * len(places), places, aligned=len(places) == 4 and pixels.dtype == k.i32)
    weights.store_wide(point * len(places), products, aligned=len(places) == 4 and weights.dtype == k.f32)


@primitive
def image_gradient(g: Array, grid: Array, lengths: tuple[int, ...], sampling: Sampling) -> Array:
    """Each point's gradient goes to its taps through a sum by label, whose bits repeat."""
    (batch, channels, *_), points, device = g.shape, math.prod(g.shape[2:]), g.device
    shape, count, dtype = (
        (batch, points, TAPS[sampling.mode] ** 2),
        batch * math.prod(lengths),
        precision_of(g, grid),
    )
    pixels, weights = empty(shape, k.i32 if count < 2**31 else k.i64, device), empty(shape, dtype, device)
    launch(_grid_taps, (points, batch), pixels, weights, contiguous(grid), lengths, points, sampling=sampling)
    by_point = contiguous(reshaped(g, (batch, channels, points)).mT)
    sums = weighted_segment_sum(pixels, weights, by_point, count)
    return sums.restrided((batch, *lengths, channels)).permuted((0, 3, 1, 2))


@k.kernel()
def _grid_gradient(
    out: k.Ref, grid: k.Ref, x: k.Ref, shape: Any, strides: Any, g: k.Ref, points: k.Value, *,
    sampling: Sampling, precision: k.DType, in_pairs: bool,
) -> None:  # fmt: skip
    number, image = k.position()
    footprints = [
        sampling.along(axis).footprint(grid, shape[2:], image * points + number, precision) for axis in (0, 1)
    ]
    totals = [k.var(0, precision) for _ in footprints]
    for channel in k.loop(0, shape[1]):
        plane, own = (
            x.shifted(image * strides[0] + channel * strides[1]),
            g[(image * shape[1] + channel) * points + number],
        )
        # Both footprints have the same pixels, which are loaded once.
        rows, columns = cast(Any, footprints[0][:2])
        block = [
            load_in_pairs(columns, plane, start, shape[3])
            if in_pairs
            else [plane[start + column.position * strides[3]] for column in columns]
            for start in (row.position * strides[2] for row in rows)
        ]
        for total, (rows, columns, *_) in zip(totals, cast(Any, footprints), strict=True):
            total.set(total + weighted_sum(rows, [weighted_sum(columns, values) for values in block]) * own)
    out.store_wide((image * points + number) * 2, totals)


@primitive
def grid_gradient(g: Array, x: Array, grid: Array, sampling: Sampling) -> Array:
    out, points = empty(grid.shape, grid.dtype, grid.device), math.prod(g.shape[2:])
    launch(
        _grid_gradient, (points, g.shape[0]), out, contiguous(grid), x, x.shape, x.strides, contiguous(g), points,
        sampling=sampling, precision=precision_of(x, grid), in_pairs=suits_pairs(x),
    )  # fmt: skip
    return out
