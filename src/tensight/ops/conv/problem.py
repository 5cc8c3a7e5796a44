"""`ConvProblem`, which every method of convolution is given, and the epilogue that they all end with."""

from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import copy
from tensight.algorithms.epilogue import activate
from tensight.array import Array


class Stencil(NamedTuple):
    """Where a filter's taps lie. Each field is (vertical, horizontal)."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return self.size[0] * self.size[1]

    def extent(self, axis: int, outputs: int) -> int:
        """The input pixels along an axis that so many neighbouring outputs read."""
        return (outputs - 1) * self.stride[axis] + (self.size[axis] - 1) * self.dilation[axis] + 1


class ConvEpilogue(NamedTuple):
    """The steps after the bias, which are compiled into a kernel. `ConvProblem` holds the bias and the residual."""

    activation: str | None = None
    pool: bool = False
    """Whether to keep only the maximum of each 2x2 square, as `max_pool2d(..., 2)` would."""
    last_activation: str | None = None
    """Applied after the residual is added."""

    @property
    def pool_size(self) -> int:
        """The side of the square of sums that one output is made from."""
        return 2 if self.pool else 1

    def adding_residual(self, out: "StridedImages") -> "StridedImages":
        """In a kernel, wrap `ConvProblem.kernel_out` so that its stores add any residual and `last_activation`."""
        if not isinstance(out.data, tuple):
            return out
        return out._replace(data=_AddingResidual(out.data[0], out.data[1], self.last_activation))

    def apply(self, square: Sequence[k.Value], bias: k.Value | None) -> k.Value:
        """One output from its `square` of sums, one or four: add the bias, activate, and take the maximum."""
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
        results = [activate(a + b, self.activation) for a, b in zip(values, added, strict=True)]
        self.out.store_wide(at, results, aligned=aligned)

    def __setitem__(self, at: k.Operand, value: k.Value) -> None:
        self.store_wide(at, [value])

    def prefetch(self, at: k.Operand) -> None:
        self.out.prefetch(at)
        self.residual.prefetch(at)


class ConvProblem(NamedTuple):
    """One layer on its arrays, which are viewed as (batch, channels, height, width) whatever their layout."""

    out: Array
    x: Array
    bias: Array | None
    stencil: Stencil
    top: int
    left: int
    """Like `top`, the padding before the first row or column. It is negative where some are skipped."""
    groups: int
    epilogue: ConvEpilogue
    residual: Array | None = None
    """With the strides and the alignment of `out`."""

    def sliced(self, index: Any) -> "ConvProblem":
        """The problem with a slice of its result and its residual. The caller slices `x` to match."""
        return self._replace(
            out=self.out[index], residual=None if self.residual is None else self.residual[index]
        )

    def writing_to(self, out: Array) -> "ConvProblem":
        """The problem with its result in contiguous scratch memory. The residual is copied, to match its strides."""
        if out is self.out:
            return self
        return self._replace(out=out, residual=None if self.residual is None else copy(self.residual))

    @property
    def kernel_out(self) -> "StridedImages":
        """The result and any residual as a kernel's argument, for `ConvEpilogue.adding_residual`."""
        data = self.out if self.residual is None else (self.out, self.residual)
        return strided_images(self.out)._replace(data=data)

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
        return self.out.size * self.epilogue.pool_size**2 * self.channels * self.stencil.taps

    @property
    def unpooled_size(self) -> tuple[int, int]:
        """The result's height and width before pooling."""
        return self.out.shape[2] * self.epilogue.pool_size, self.out.shape[3] * self.epilogue.pool_size


class StridedImages(NamedTuple):
    """A batch of images as a kernel's argument: its memory, sizes and strides."""

    data: Any
    channels: Any
    height: Any
    width: Any
    image_stride: Any
    channel_stride: Any
    row_stride: Any
    column_stride: Any

    def start(self, image: k.Operand, channel: k.Operand, row: k.Operand = 0) -> Any:
        """The offset of a row's first pixel."""
        return self.image_stride * image + self.channel_stride * channel + self.row_stride * row

    def has_row(self, row: k.Value) -> Any:
        return (row >= 0) & (row < self.height)

    def nearest_row(self, row: k.Value) -> k.Value:
        return k.clamp(row, 0, self.height - 1)

    def has_column(self, column: k.Value) -> Any:
        return (column >= 0) & (column < self.width)


def strided_images(images: Array) -> StridedImages:
    return StridedImages(images, *images.shape[1:], *images.strides)


def is_interleaved(images: Array) -> bool:
    """Whether a pixel's channels are neighbours in memory. Otherwise a row's pixels must be."""
    return images.shape[1] > 1 and images.strides[1] == 1


def with_interleaved_input(problem: ConvProblem) -> ConvProblem:
    """The problem with x copied, unless it has interleaved channels and the result's dtype."""
    if is_interleaved(x := problem.x) and x.dtype == problem.out.dtype:
        return problem
    return problem._replace(x=copy(x.permuted((0, 2, 3, 1)), problem.out.dtype).permuted((0, 3, 1, 2)))


def without_gaps(problem: ConvProblem) -> ConvProblem:
    """Slice away the rows that no window reads, and likewise the columns if channels are interleaved."""
    x, (size, stride, dilation), before = problem.x, map(list, problem.stencil), [problem.top, problem.left]
    for axis in range(1 + is_interleaved(x)):
        step = symbolic.gcd(stride[axis], dilation[axis] if size[axis] > 1 else 0)
        if (first := -before[axis] % step) < x.shape[2 + axis]:
            x = x[:, :, :, first::step] if axis else x[:, :, first::step]
            stride[axis], dilation[axis] = stride[axis] // step, max(1, dilation[axis] // step)
            before[axis] = (before[axis] + first) // step
    stencil = problem.stencil._replace(stride=tuple(stride), dilation=tuple(dilation))
    return problem._replace(x=x, stencil=stencil, top=before[0], left=before[1])


def as_one_row(problem: ConvProblem) -> ConvProblem:
    """For an unpadded 1x1 filter, view each image as one long row, if its strides allow."""
    arrays = (problem.x, problem.out)
    is_plain = problem.stencil[:2] == ((1, 1), (1, 1)) and problem.top == problem.left == 0
    if not is_plain or problem.epilogue.pool or problem.x.shape[2:] != problem.out.shape[2:]:
        return problem
    if any(a.strides[2] != a.shape[3] * a.strides[3] for a in arrays):
        return problem
    length = problem.x.shape[2] * problem.x.shape[3]
    # The old stride between rows is never used, but could make Triton doubt that the row is aligned.
    x, out = (
        a.restrided((*a.shape[:2], 1, length), (*a.strides[:2], length * a.strides[3], a.strides[3]))
        for a in arrays
    )
    residual = None if problem.residual is None else problem.residual.restrided(out.shape, out.strides)
    return problem._replace(x=x, out=out, residual=residual)


def can_vectorize(images: Array, axis: int, width: int) -> bool:
    """Whether an axis can be read and written in aligned vectors of `width` elements."""
    size = width * images.dtype.itemsize
    others = (
        stride for number, stride in enumerate(images.strides) if number != axis and images.shape[number] > 1
    )
    return (
        width in (2, 4, 8)
        and images.strides[axis] == 1
        and images.alignment % size == 0
        and not any(number % width for number in (images.shape[axis], *others))
    )
