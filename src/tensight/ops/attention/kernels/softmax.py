"""What the portable attention kernels share: finding a block of queries, and their running softmax."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, offsets
from tensight.algorithms.rounding import ceil_div
from tensight.array import Array, limits
from tensight.kernel.math.elementary import format_of
from tensight.ops.attention.problem import LEVELS, Problem, launches


class Shape(NamedTuple):
    """What is compiled in."""

    head: int
    value_head: int
    block: int
    """Queries of a subgroup or a workgroup."""
    causal: bool


class Sizes(NamedTuple):
    queries: Any
    keys: Any
    batch: tuple[Axis, ...]
    strides: tuple[tuple[Any, Any], ...]
    """Along the last two axes of each array."""
    scale: tuple[Any, Any]
    """As the sum of two float32s, for float64's sake."""
    exponent: Any
    """An extreme scale is `scale` times two to this power. Only `by_channels` takes one that is not 0."""
    first_block: Any
    """A call that would keep the device busy for too long is cut into several launches."""


def split_scale(scale: float) -> tuple[float, int]:
    """A factor and a power of two. The power is 0 unless the scale is extreme."""
    factor, exponent = math.frexp(scale)
    return (scale, 0) if abs(exponent) <= 32 else (factor, exponent)


def is_nothing(x: k.Value) -> k.Value:
    """Whether it is minus infinity."""
    if k.target().kind != "webgpu":
        return x == -math.inf
    integer, mantissa, _ = format_of(x)
    return x.bits(integer) == -1 << mantissa


def _nan_if_nothing(x: k.Value) -> k.Value:
    """A score that overflowed to minus infinity must spoil its result, or it would pass for masked out."""
    return k.where(is_nothing(x), math.nan, x) if k.target().kind == "webgpu" else k.fma(x, 0.0, x)


def greater(top: k.Value, score: k.Value) -> k.Value:
    """A score that is NaN leaves the top as it is."""
    return k.where(score > top, score, top)


class Queries:
    """A subgroup's or a workgroup's block of one head's queries."""

    def __init__(self, arrays: Problem, sizes: Sizes, shape: Shape) -> None:
        subgroup, blocks = k.position()[1] + sizes.first_block, ceil_div(sizes.queries, shape.block)
        names = [name for name, array in arrays._asdict().items() if array is not None]
        self._bases = dict(zip(names, offsets(sizes.batch, subgroup // blocks), strict=True))
        self._strides = dict(zip(names, sizes.strides, strict=True))
        self.arrays, self.sizes, self.shape = arrays, sizes, shape
        self.first, self.dtype = subgroup % blocks * shape.block, k.register_type(arrays.out.dtype)
        self.reach = k.minimum(sizes.keys, self.first + shape.block) if shape.causal else sizes.keys
        """How many keys any of them attends to."""
        self.scale: k.Value = sizes.scale[0].to(self.dtype) + sizes.scale[1]

    def row(self, number: k.Value) -> k.Value:
        """The last query stands in for those that only fill the block."""
        return k.minimum(number, self.sizes.queries - 1)

    def pitch(self, name: str) -> k.Value:
        pitch: k.Value = self._strides[name][0]
        return pitch

    def at(self, name: str, row: k.Operand, column: k.Operand) -> k.Value:
        pitch, stride = self._strides[name]
        place: k.Value = self._bases[name] + row * pitch + column * (stride if name == "mask" else 1)
        return place

    def attends(self, row: k.Value, key: k.Value) -> tuple[k.Value, k.Value | None]:
        """Whether a query attends to a key, and what a mask of floats adds to their score."""
        attends, bias = key < self.sizes.keys, None
        if self.shape.causal:
            attends = attends & (key <= row)
        if self.arrays.mask is not None:
            mask = self.arrays.mask[self.at("mask", row, k.minimum(key, self.sizes.keys - 1))]
            if mask.dtype != k.bool_:
                bias, mask = mask.to(self.dtype), ~is_nothing(mask)
            attends = attends & mask
        return attends, bias

    def masked(self, product: k.Value, row: k.Value, key: k.Value) -> k.Value:
        """A query's product with a key, as a score."""
        (attends, bias), score = self.attends(row, key), product * self.scale
        return k.where(attends, _nan_if_nothing(score if bias is None else score + bias), -math.inf)


class Softmax:
    """One query's greatest score so far, and the `total` of its weights.

    For each block of keys: `note` the scores, `settle`, and then `weigh` them.
    """

    def __init__(self, dtype: k.DType) -> None:
        self._settled, self._top, self.total = (k.var(start, dtype) for start in (-math.inf, -math.inf, 0))

    def note(self, scores: Sequence[k.Value]) -> k.Value:
        self._top.set(reduce(greater, scores, self._top.get()))
        return self._top.get()

    def settle(self) -> k.Value:
        """Returns the factor for earlier sums."""
        self._level = k.where(is_nothing(self._top), 0.0, self._top)
        fade = k.decay(self._settled - self._level)
        self.total.set(self.total * fade)
        self._settled.set(self._top)
        return fade

    def weigh(self, scores: Sequence[k.Value], total: k.Var | None = None) -> list[k.Value]:
        """The weights are added to `total`, if they are to join the query's own later."""
        weights, total = (
            [k.decay(score - self._level) for score in scores],
            self.total if total is None else total,
        )
        total.set(total + k.add_up(weights))
        return weights

    @staticmethod
    def share(total: k.Value) -> k.Value:
        """What the sums must be multiplied by in the end."""
        return k.where((total == 0.0) & ~k.is_nan(total), 0.0, 1.0 / total)


def launch_all(
    launch: Callable[..., None], problem: Problem, length: int, scale: float, shape: Shape, turns: int
) -> None:
    """`launch` takes a number of blocks and a kernel's arguments. `turns` counts an item's loop iterations."""
    out: Array = problem.out
    limits.check_iterations(out.device, turns, f"attention: a list of {length} keys of this size")
    (scale, exponent), count = split_scale(scale), out.shape[-2]
    high, block_work = float(k.f32.type(scale)), shape.block * length * (shape.head + shape.value_head)
    most = limits.most_per_launch(out.device, work=block_work)
    for views in launches(problem):
        present = [view for view in views if view is not None]
        batch = tuple(
            Axis(views[0].shape[n], tuple(view.strides[n] for view in present)) for n in range(LEVELS)
        )
        strides = tuple(view.strides[-2:] for view in present)
        blocks = math.prod(views[0].shape[:LEVELS]) * ceil_div(count, shape.block)
        for first in range(0, blocks, most):
            sizes = Sizes(count, length, batch, strides, (high, scale - high), exponent, first)
            some = min(most, blocks - first)
            launch(some, Problem(*views), sizes, shape=shape, work=some * block_work)
