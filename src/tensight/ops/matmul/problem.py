"""A product of two operands, in the form that every kernel takes."""

import math
from typing import NamedTuple

from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import copy_into, fill
from tensight.algorithms.epilogue import (
    accumulator_type,
)
from tensight.algorithms.views import reshaped
from tensight.array import Array, empty, limits
from tensight.array.core import Shape

ADDED_IN_A_ROW = 128
"""Terms that go into one running sum before it joins the total."""
NEAR = (1, 2)
"""Strides that are worth compiling in: a vector's elements then come from whole loads."""
LONGEST_SUM = 8192
"""The most terms that one launch of our kernels adds. They add in two levels, which is accurate this far."""


class Plane(NamedTuple):
    """A product as a batch of plain matrix products. Each axis has the strides of a contiguous result, a and b."""

    outer: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    inner: Axis


class Product(NamedTuple):
    """`a` is (*batch, *rows, *inner) and `b` (*batch, *columns, *inner). The result is (*batch, *rows, *columns)."""

    a: Array
    b: Array
    batch_axes: int
    inner_axes: int

    @property
    def batch(self) -> Shape:
        return self.a.shape[: self.batch_axes]

    @property
    def rows(self) -> Shape:
        return self.a.shape[self.batch_axes : self.a.ndim - self.inner_axes]

    @property
    def columns(self) -> Shape:
        return self.b.shape[self.batch_axes : self.b.ndim - self.inner_axes]

    @property
    def inner(self) -> Shape:
        return self.a.shape[self.a.ndim - self.inner_axes :]

    @property
    def shape(self) -> Shape:
        return (*self.batch, *self.rows, *self.columns)

    @property
    def sizes(self) -> tuple[int, int, int, int]:
        """Of the batch, rows, columns and inner axes."""
        return math.prod(self.batch), math.prod(self.rows), math.prod(self.columns), math.prod(self.inner)

    @property
    def is_bindable(self) -> bool:
        """Whether one launch can take the operands, or copies of them, and the result."""
        spans = (max(x.span_bytes, x.nbytes) for x in (self.a, self.b))
        result = math.prod(self.shape) * accumulator_type(self.a.dtype).itemsize
        return limits.fits_launch(self.a.device, nbytes=max(*spans, result))

    def flat(self) -> tuple[Array, Array]:
        """(count, m, k) and (count, n, k), copied only where the strides do not allow a view."""
        count, m, n, depth = self.sizes
        return reshaped(self.a, (count, m, depth)), reshaped(self.b, (count, n, depth))

    def with_one_inner_axis(self) -> "Product":
        """Copied only where the strides do not allow a view."""
        a, b = (reshaped(x, (*x.shape[: x.ndim - self.inner_axes], self.sizes[3])) for x in (self.a, self.b))
        return Product(a, b, self.batch_axes, 1)

    def groups(self) -> tuple[list[Axis], ...]:
        """The batch, row, column and inner axes, each merged as far as they go, with a's and b's strides."""
        a, b, first = self.a.strides, self.b.strides, self.batch_axes
        a_end, b_end = len(a) - self.inner_axes, len(b) - self.inner_axes
        parts = [
            (self.batch, a[:first], b[:first]),
            (self.rows, a[first:a_end], [0] * len(self.rows)),
            (self.columns, [0] * len(self.columns), b[first:b_end]),
            (self.inner, a[a_end:], b[b_end:]),
        ]
        return tuple(
            merged(map(Axis, sizes, zip(*strides, strict=True))) or [Axis(1, (0, 0))]
            for sizes, *strides in parts
        )

    def plane(self) -> Plane:
        """Of the longest axis of rows and the last of columns; others join the batch. Needs one inner axis."""
        *kept, ((depth, inner_strides),) = self.groups()
        sizes = [axis.size for group in kept for axis in group]
        steps = (math.prod(sizes[number + 1 :]) for number in range(len(sizes)))
        batch, rows, columns = (
            [Axis(size, (next(steps), *strides)) for size, strides in group] for group in kept
        )
        rows.sort(key=lambda axis: axis.size)
        return Plane(
            (*batch, *rows[:-1], *columns[:-1]), rows[-1], columns[-1], Axis(depth, (0, *inner_strides))
        )


def padded(array: Array, length: int) -> Array:
    """A contiguous copy whose last axis is filled out with zeros."""
    result = empty((*array.shape[:-1], length), array.dtype, array.device)
    copy_into(result[..., : array.shape[-1]], array)
    fill(result[..., array.shape[-1] :], 0)
    return result
