"""A product of two operands, in the form that every kernel takes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.array import Array, empty
from tensight.array.core import Shape
from tensight.ops.activations import activate
from tensight.ops.copy import copy_into, fill
from tensight.ops.elementwise.schedule import Axis, map_into, merged
from tensight.ops.shapes import reshaped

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
        spans = (max(x.window.high - x.window.low, x.nbytes) for x in (self.a, self.b))
        return (
            max(*spans, math.prod(self.shape) * held_type(self.a.dtype).itemsize)
            <= self.a.device.window_limit
        )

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


def offsets(axes: Sequence[Any], index: k.Value) -> list[k.Value]:
    """Where a flat index into some `Axis` records leads, for each operand."""
    totals = [k.constant(0, index.dtype)] * len(axes[0].strides)
    for number in reversed(range(len(axes))):
        size, strides = axes[number]
        digit, index = (index % size, index // size) if number else (index, index)
        totals = [total + digit * stride for total, stride in zip(totals, strides, strict=True)]
    return totals


def padded(array: Array, length: int) -> Array:
    """A contiguous copy whose last axis is filled out with zeros."""
    result = empty((*array.shape[:-1], length), array.dtype, array.device)
    copy_into(result[..., : array.shape[-1]], array)
    fill(result[..., array.shape[-1] :], 0)
    return result


def held_type(dtype: k.DType) -> k.DType:
    """What products of a dtype are added in."""
    return k.i32 if dtype == k.bool_ else k.register_type(dtype)


class Epilogue(NamedTuple):
    """activation(product + bias) + residual. The bias is one contiguous row, and the residual is the result's
    shape and contiguous.
    """

    bias: Any = None
    residual: Any = None
    activation: str | None = None

    @property
    def is_empty(self) -> bool:
        return all(part is None for part in self)

    def before(self, dtype: k.DType) -> k.DType:
        """The dtype of a result to which this is still to be applied."""
        return dtype if self.is_empty else held_type(dtype)


def _finished(
    value: k.Value, bias: k.Value | None, residual: k.Value | None, activation: str | None
) -> k.Value:
    value = activate(value if bias is None else value + bias, activation)
    return value if residual is None else value + residual


def store_finished(out: k.Ref, place: k.Value, column: k.Value, value: k.Value, epilogue: Epilogue) -> None:
    bias, residual = (
        None if x is None else x[at] for x, at in zip(epilogue[:2], (column, place), strict=True)
    )
    out[place] = _finished(value, bias, residual, epilogue.activation)


class _Finish(NamedTuple):
    has_bias: bool
    has_residual: bool
    activation: str | None

    def __call__(self, value: k.Value, *more: k.Value) -> list[k.Value]:
        return [
            _finished(
                value,
                more[0] if self.has_bias else None,
                more[-1] if self.has_residual else None,
                self.activation,
            )
        ]


def finish(result: Array, epilogue: Epilogue, dtype: k.DType) -> Array:
    """Apply an epilogue that the product's kernel could not, and convert."""
    if epilogue.is_empty and result.dtype == dtype:
        return result
    bias, residual, activation = epilogue
    sources = [
        result,
        *([] if bias is None else [bias]),
        *([] if residual is None else [residual.restrided(result.shape)]),
    ]
    target = empty(result.shape, dtype, result.device)
    map_into([target], _Finish(bias is not None, residual is not None, activation), sources)
    return target
