"""A product of two operands, in the form that every kernel takes."""

import math
from typing import NamedTuple

from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.epilogue import accumulator_type
from tensight.algorithms.views import reshaped
from tensight.array import Array, limits
from tensight.array.core import Shape

SUM_BLOCK = 128
"""The number of terms in a partial sum. Adding partial sums to the total rounds less than one long sum does."""
SMALL_STRIDES = (1, 2)
"""Strides that are worth compiling in, because a vector's elements then come from contiguous loads, not a gather."""
LONGEST_SUM = 8192
"""The most terms that one launch of our kernels adds. Their two levels of sums are accurate up to this length."""


class GemmAxes(NamedTuple):
    """A problem as a batch of plain matrix products.

    Each axis has three strides: those of the contiguous result, of `a` and of `b`.
    """

    outer: tuple[Axis, ...]
    rows: Axis
    columns: Axis
    inner: Axis


class MatmulProblem(NamedTuple):
    """A product of two operands, in which each of the batch, rows, columns and sum may span several axes.

    `a` is (*batch, *rows, *inner) and `b` is (*batch, *columns, *inner). The result is (*batch, *rows, *columns).
    """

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
        """(count, m, n, depth): the total sizes of the batch, row, column and inner axes."""
        return math.prod(self.batch), math.prod(self.rows), math.prod(self.columns), math.prod(self.inner)

    @property
    def is_bindable(self) -> bool:
        """Whether one launch can take the operands, or copies of them, and the result."""
        sizes = (nbytes for x in (self.a, self.b) for nbytes in (x.span_bytes, x.nbytes))
        result = math.prod(self.shape) * accumulator_type(self.a.dtype).itemsize
        return all(limits.fits_launch(self.a.device, nbytes=nbytes) for nbytes in (*sizes, result))

    def flat(self) -> tuple[Array, Array]:
        """The operands as (count, m, depth) and (count, n, depth), copied only if their strides allow no view."""
        count, m, n, depth = self.sizes
        return reshaped(self.a, (count, m, depth)), reshaped(self.b, (count, n, depth))

    def with_one_inner_axis(self) -> "MatmulProblem":
        """The same problem with its inner axes merged. An operand is copied only if its strides allow no view."""
        a, b = (reshaped(x, (*x.shape[: x.ndim - self.inner_axes], self.sizes[3])) for x in (self.a, self.b))
        return MatmulProblem(a, b, self.batch_axes, 1)

    def axis_groups(self) -> tuple[list[Axis], ...]:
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

    def gemm_axes(self) -> GemmAxes:
        """Take the longest row axis and the last column axis as the matrix, and all others as the batch.

        The inner axes must merge into one.
        """
        *kept, ((depth, inner_strides),) = self.axis_groups()
        sizes = [axis.size for group in kept for axis in group]
        steps = (math.prod(sizes[number + 1 :]) for number in range(len(sizes)))
        batch, rows, columns = (
            [Axis(size, (next(steps), *strides)) for size, strides in group] for group in kept
        )
        rows.sort(key=lambda axis: axis.size)
        return GemmAxes(
            (*batch, *rows[:-1], *columns[:-1]), rows[-1], columns[-1], Axis(depth, (0, *inner_strides))
        )
