"""What the portable attention kernels share: finding a block of queries, and the online softmax."""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from tensight import kernel as k
from tensight.algorithms.axes import Axis, offsets
from tensight.algorithms.rounding import ceil_div, runs
from tensight.array import Array, limits
from tensight.kernel.math.elementary import format_of
from tensight.ops.attention.problem import BATCH_AXES, AttentionProblem, launch_views


class AttentionConfig(NamedTuple):
    """What is compiled into a kernel."""

    head: int
    value_head: int
    block: int
    """The number of queries that one subgroup or workgroup takes."""
    causal: bool


class AttentionSizes(NamedTuple):
    """A kernel's run-time sizes, strides and scale."""

    queries: Any
    keys: Any
    batch: tuple[Axis, ...]
    strides: tuple[tuple[Any, Any], ...]
    """The strides of the last two axes of each array that is not None."""
    scale: tuple[Any, Any]
    """The scale as the sum of two float32s, so that float64 keeps more than float32's precision."""
    exponent: Any
    """An extreme scale is `scale` times two to this power. Only `gpu_few_keys` takes one that is not 0."""
    first_block: Any
    """The launch's first block of queries. A call that would keep the device busy too long takes several launches."""


def split_scale(scale: float) -> tuple[float, int]:
    """The scale as a factor and the exponent of a power of two. The exponent is 0 unless the scale is extreme."""
    factor, exponent = math.frexp(scale)
    return (scale, 0) if abs(exponent) <= 32 else (factor, exponent)


def is_minus_infinity(x: k.Value) -> k.Value:
    """WebGPU's compilers may assume that floats are finite, so there this tests the bits."""
    if k.target().kind != "webgpu":
        return x == -math.inf
    integer, mantissa, _ = format_of(x)
    return x.bits(integer) == -1 << mantissa


def _nan_if_minus_infinity(x: k.Value) -> k.Value:
    """Make NaN of a score that overflowed to minus infinity, so that its query is flagged and not taken as masked."""
    return k.where(is_minus_infinity(x), math.nan, x) if k.target().kind == "webgpu" else k.fma(x, 0.0, x)


def greater(maximum: k.Value, score: k.Value) -> k.Value:
    """The maximum of the two, ignoring a score that is NaN."""
    return k.where(score > maximum, score, maximum)


class QueryBlock:
    """The block of one head's queries that this subgroup or workgroup takes, and how to index its arrays."""

    def __init__(self, arrays: AttentionProblem, sizes: AttentionSizes, config: AttentionConfig) -> None:
        subgroup, blocks = k.position()[1] + sizes.first_block, ceil_div(sizes.queries, config.block)
        names = [name for name, array in arrays._asdict().items() if array is not None]
        self._bases = dict(zip(names, offsets(sizes.batch, subgroup // blocks), strict=True))
        self._strides = dict(zip(names, sizes.strides, strict=True))
        self.arrays, self.sizes, self.config = arrays, sizes, config
        self.first, self.dtype = subgroup % blocks * config.block, k.register_type(arrays.out.dtype)
        self.visible_keys = k.minimum(sizes.keys, self.first + config.block) if config.causal else sizes.keys
        """The number of leading keys that any query of the block may attend to."""
        self.scale: k.Value = sizes.scale[0].to(self.dtype) + sizes.scale[1]

    def row(self, number: k.Value) -> k.Value:
        """The row of query `number`. Those past the end, which only fill the block, repeat the last query."""
        return k.minimum(number, self.sizes.queries - 1)

    def pitch(self, name: str) -> k.Value:
        pitch: k.Value = self._strides[name][0]
        return pitch

    def at(self, name: str, row: k.Operand, column: k.Operand) -> k.Value:
        """The offset of an element of this head in the array that `AttentionProblem` calls `name`."""
        pitch, stride = self._strides[name]
        offset: k.Value = self._bases[name] + row * pitch + column * (stride if name == "mask" else 1)
        return offset

    def attends(self, row: k.Value, key: k.Value) -> tuple[k.Value, k.Value | None]:
        """Whether a query attends to a key, and what a mask of floats adds to their score."""
        attends, bias = key < self.sizes.keys, None
        if self.config.causal:
            attends = attends & (key <= row)
        if self.arrays.mask is not None:
            mask = self.arrays.mask[self.at("mask", row, k.minimum(key, self.sizes.keys - 1))]
            if mask.dtype != k.bool_:
                bias, mask = mask.to(self.dtype), ~is_minus_infinity(mask)
            attends = attends & mask
        return attends, bias

    def masked(self, product: k.Value, row: k.Value, key: k.Value) -> k.Value:
        """The score from a query's product with a key: scaled and biased, or minus infinity if it is masked out."""
        (attends, bias), score = self.attends(row, key), product * self.scale
        return k.where(attends, _nan_if_minus_infinity(score if bias is None else score + bias), -math.inf)


class OnlineSoftmax:
    """One query's greatest score so far, and the `total` of its weights, which are relative to that score.

    For each block of keys, call `update_max` with the scores, then `rescale`, and then `exponentiate`.
    """

    def __init__(self, dtype: k.DType) -> None:
        self._previous_max, self._max, self.total = (
            k.var(start, dtype) for start in (-math.inf, -math.inf, 0)
        )

    def update_max(self, scores: Sequence[k.Value]) -> k.Value:
        self._max.set(reduce(greater, scores, self._max.get()))
        return self._max.get()

    def rescale(self) -> k.Value:
        """Make the total relative to the new maximum. Returns the factor that does the same to the caller's sums."""
        self._offset = k.where(is_minus_infinity(self._max), 0.0, self._max)
        correction = k.fast_exp(self._previous_max - self._offset)
        self.total.set(self.total * correction)
        self._previous_max.set(self._max)
        return correction

    def exponentiate(self, scores: Sequence[k.Value], total: k.Var | None = None) -> list[k.Value]:
        """The scores' weights. They are added to `self.total`, or to a partial `total` that the caller adds later."""
        weights = [k.fast_exp(score - self._offset) for score in scores]
        total = self.total if total is None else total
        total.set(total + k.add_up(weights))
        return weights

    @staticmethod
    def normaliser(total: k.Value) -> k.Value:
        """The final factor on the sums: 1 / total, or 0 for a query that attends to nothing."""
        return k.where((total == 0.0) & ~k.is_nan(total), 0.0, 1.0 / total)


def launch_all(
    launch: Callable[..., None],
    problem: AttentionProblem,
    num_keys: int,
    scale: float,
    config: AttentionConfig,
    iterations: int,
) -> None:
    """Cover the problem with launches that keep within the device's limits.

    `launch` takes a number of blocks and then the kernel's arguments. `iterations` counts those of one thread's loops.
    """
    out: Array = problem.out
    limits.check_iterations(
        out.device, iterations, lambda: f"attention: a list of {num_keys} keys of this size"
    )
    (scale, exponent), num_queries = split_scale(scale), out.shape[-2]
    high, block_work = float(k.f32.type(scale)), config.block * num_keys * (config.head + config.value_head)
    most = limits.most_per_launch(out.device, work=block_work)
    for views in launch_views(problem):
        present = [view for view in views if view is not None]
        batch = tuple(
            Axis(views[0].shape[n], tuple(view.strides[n] for view in present)) for n in range(BATCH_AXES)
        )
        strides = tuple(view.strides[-2:] for view in present)
        blocks = math.prod(views[0].shape[:BATCH_AXES]) * ceil_div(num_queries, config.block)
        for first, launched in runs(blocks, most):
            sizes = AttentionSizes(
                num_queries, num_keys, batch, strides, (high, scale - high), exponent, first
            )
            launch(launched, AttentionProblem(*views), sizes, config=config, work=launched * block_work)
