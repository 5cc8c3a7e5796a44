"""What every way of convolving is given, and the steps that they all end with."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import copy
from tensight.algorithms.epilogue import activate
from tensight.array import Array


class Stencil(NamedTuple):
    """A filter's taps, each field as (down, across)."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def reach(self, axis: int, outputs: int) -> int:
        """The input pixels along an axis that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1


class ConvEpilogue(NamedTuple):
    """What happens to the sums after the bias."""

    activation: str | None = None
    pool: bool = False
    """Whether to keep only the maximum of each 2x2 square, as `max_pool2d(..., 2)` would."""
    last_activation: str | None = None
    """After a residual."""

    @property
    def side(self) -> int:
        """The side of the square of sums that one output is made from."""
        return 2 if self.pool else 1

    def storing(self, out: "Planes") -> "Planes":
        """In a kernel, `ConvProblem.target` as memory whose stores finish the epilogue."""
        has_residual = isinstance(out.data, tuple)
        return (
            out._replace(data=_AddingResidual(out.data[0], out.data[1], self.last_activation))
            if has_residual
            else out
        )

    def apply(self, square: Sequence[k.Value], bias: k.Value | None) -> k.Value:
        biased = square if bias is None else [total + bias for total in square]
        return reduce(k.maximum_or_nan, [activate(value, self.activation) for value in biased])


class _AddingResidual(NamedTuple):
    """In a kernel, the result's memory. A store first adds the residual's element from the same place."""

    out: k.Ref
    residual: k.Ref
    activation: str | None

    @property
    def dtype(self) -> k.DType:
        return self.out.dtype

    def store_wide(self, at: k.Operand, values: Sequence[k.Value], *, aligned: bool = False) -> None:
        added = self.residual.load_wide(at, len(values), aligned=aligned)
        self.out.store_wide(
            at,
            [activate(a + b, self.activation) for a, b in zip(values, added, strict=True)],
            aligned=aligned,
        )

    def __setitem__(self, at: k.Operand, value: k.Value) -> None:
        self.store_wide(at, [value])

    def prefetch(self, at: k.Operand) -> None:
        self.out.prefetch(at)
        self.residual.prefetch(at)


class ConvProblem(NamedTuple):
    """A convolution that one launch can do. The arrays are (batch, channels, height, width) in any layout."""

    out: Array
    x: Array
    bias: Array | None
    stencil: Stencil
    top: int
    left: int
    """The zeros before the first row and column."""
    groups: int
    epilogue: ConvEpilogue
    residual: Array | None = None
    """With the strides and the alignment of `out`."""

    def part(self, index: Any) -> "ConvProblem":
        """With a slice of the result."""
        return self._replace(
            out=self.out[index], residual=None if self.residual is None else self.residual[index]
        )

    def writing_to(self, out: Array) -> "ConvProblem":
        """With the result in contiguous scratch memory instead, which takes a copy of the residual to match."""
        return (
            self
            if out is self.out
            else self._replace(out=out, residual=None if self.residual is None else copy(self.residual))
        )

    @property
    def target(self) -> "Planes":
        """The result as a kernel takes it. The kernel passes it through `ConvEpilogue.storing`."""
        return planes(self.out)._replace(
            data=self.out if self.residual is None else (self.out, self.residual)
        )

    @property
    def channels(self) -> int:
        """The input channels of one group."""
        return self.x.shape[1] // self.groups

    @property
    def outputs(self) -> int:
        """The output channels of one group."""
        return self.out.shape[1] // self.groups

    @property
    def work(self) -> int:
        """Its multiply-adds."""
        return self.out.size * self.epilogue.side**2 * self.channels * self.stencil.taps

    @property
    def sums(self) -> tuple[int, int]:
        """The height and width before pooling."""
        return self.out.shape[2] * self.epilogue.side, self.out.shape[3] * self.epilogue.side


class Planes(NamedTuple):
    """A batch of images as a kernel takes it."""

    data: Any
    channels: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any

    def start(self, image: k.Operand, channel: k.Operand, row: k.Operand = 0) -> Any:
        return self.image_stride * image + self.channel_stride * channel + self.row_stride * row

    def has_row(self, row: k.Value) -> Any:
        return (row >= 0) & (row < self.height)

    def nearest_row(self, row: k.Value) -> k.Value:
        return k.clamp(row, 0, self.height - 1)

    def has_column(self, column: k.Value) -> Any:
        return (column >= 0) & (column < self.width)


def planes(images: Array) -> Planes:
    return Planes(images, *images.shape[1:], *images.strides)


def is_interleaved(images: Array) -> bool:
    """Whether a pixel's channels are neighbours in memory. Otherwise a row's pixels must be."""
    return images.shape[1] > 1 and images.strides[1] == 1


def without_gaps(job: ConvProblem) -> ConvProblem:
    """Leave out the rows, and the columns of interleaved channels, that every window steps over."""
    x, (size, stride, dilation), before = job.x, map(list, job.stencil), [job.top, job.left]
    for axis in range(1 + is_interleaved(x)):
        step = math.gcd(stride[axis], dilation[axis] if size[axis] > 1 else 0)
        if (first := -before[axis] % step) < x.shape[2 + axis]:
            x = x[:, :, :, first::step] if axis else x[:, :, first::step]
            stride[axis], dilation[axis] = stride[axis] // step, max(1, dilation[axis] // step)
            before[axis] = (before[axis] + first) // step
    stencil = job.stencil._replace(stride=tuple(stride), dilation=tuple(dilation))
    return job._replace(x=x, stencil=stencil, top=before[0], left=before[1])


def as_one_row(job: ConvProblem) -> ConvProblem:
    """A 1x1 filter need not care where rows end."""
    arrays, is_plain = (job.x, job.out), job.stencil[:2] == ((1, 1), (1, 1)) and job.top == job.left == 0
    if not is_plain or job.epilogue.pool or job.x.shape[2:] != job.out.shape[2:]:
        return job
    if any(a.strides[2] != a.shape[3] * a.strides[3] for a in arrays):
        return job
    x, out = (a.restrided((*a.shape[:2], 1, a.shape[2] * a.shape[3]), a.strides) for a in arrays)
    residual = None if job.residual is None else job.residual.restrided(out.shape, out.strides)
    return job._replace(x=x, out=out, residual=residual)


def in_runs(images: Array, axis: int, run: int) -> bool:
    """Whether an axis can be read and written `run` elements at a time, at addresses that divide by their size."""
    size = run * images.dtype.itemsize
    others = (
        stride for number, stride in enumerate(images.strides) if number != axis and images.shape[number] > 1
    )
    return (
        run in (2, 4, 8)
        and images.strides[axis] == 1
        and images.alignment % size == 0
        and not any(number % run for number in (images.shape[axis], *others))
    )
