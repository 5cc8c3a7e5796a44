"""What each reduction does to its elements, as a `Reducer`."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensight import kernel as k
from tensight.algorithms import ordering
from tensight.algorithms.exponents import joined, separated
from tensight.algorithms.predicates import truth
from tensight.algorithms.reduce import State

_HEADROOM = 2.0**64  # more than any array has elements
_MOST_EXPONENT = 1 << 29  # so that adding two cannot wrap


class Total(NamedTuple):
    """The `Reducer` for the sum or the mean of one array, or of the elementwise product of several."""

    state: tuple[k.DType, ...]
    averages: bool = False

    def identity(self) -> State:
        return [k.constant(0, self.state[0])]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return [functools.reduce(operator.mul, (value.to(self.state[0]) for value in values))]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]

    def finish(self, state: State, count: k.Value) -> State:
        return [state[0] / count] if self.averages else state


class Product(NamedTuple):
    """The `Reducer` for `prod` of integers. They are multiplied as unsigned, so that they wrap as NumPy's do."""

    state: tuple[k.DType, ...]

    def identity(self) -> State:
        return [k.constant(1, self.state[0])]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return [values[0].to(self.state[0])]

    def merge(self, a: State, b: State) -> State:
        return [(a[0].bits(k.u32) * b[0].bits(k.u32)).bits(k.i32) if self.state[0] == k.i32 else a[0] * b[0]]

    def finish(self, state: State, count: k.Value) -> State:
        return state


class FloatProduct(NamedTuple):
    """The `Reducer` for `prod` of floats. Its state is a mantissa and an exponent.

    A plain product of a part could overflow or underflow, and would then make NaN of another part's zero or infinity.
    """

    state: tuple[k.DType, ...]

    def identity(self) -> State:
        return [k.constant(1, self.state[0]), k.constant(0, k.i32)]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return list(separated(values[0].to(self.state[0])))

    def merge(self, a: State, b: State) -> State:
        return self.normalised(self.merge_few(a, b))

    def merge_few(self, a: State, b: State) -> State:
        """`merge`, for a product of up to 40 states that are `normalised`. Its mantissa cannot overflow."""
        return [a[0] * b[0], a[1] + b[1]]

    def normalised(self, state: State) -> State:
        mantissa, exponent = separated(state[0])
        return [mantissa, k.clamp(state[1] + exponent, -_MOST_EXPONENT, _MOST_EXPONENT)]

    def finish(self, state: State, count: k.Value) -> State:
        # A multiplication that underflows is slow on a CPU, and a long running product may be mostly such.
        mantissa, exponent = state
        vanishes = (exponent < np.finfo(mantissa.dtype).minexp - 100) & k.is_finite(mantissa)
        return [joined(mantissa * k.where(vanishes, 0.0, 1.0).to(mantissa.dtype), exponent)]


class OverflowSafeMean(NamedTuple):
    """The `Reducer` for the mean of floats whose sum may overflow.

    Beside the plain sum, its backup is the sum of the elements divided by `_HEADROOM`, which cannot overflow. The
    backup alone would not do, since small elements underflow in it.
    """

    state: tuple[k.DType, ...]

    def without_backup(self) -> Total:
        return Total(self.state[:1], averages=True)

    def identity(self) -> State:
        return [k.constant(0, dtype) for dtype in self.state]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        value = values[0].to(self.state[0])
        return [value, k.optimization_barrier(value * (1 / _HEADROOM))]

    def restore_backup(self, state: State) -> State:
        return [state[0], k.where(k.is_finite(state[0]), state[0] * (1 / _HEADROOM), state[1])]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0], a[1] + b[1]]

    def finish(self, state: State, count: k.Value) -> State:
        total, scaled = state[0], k.optimization_barrier(state[1] / count)
        # Rounding must not take the mean of finite numbers past the largest float.
        limit = float(np.finfo(total.dtype).max) / _HEADROOM
        scaled = k.where(k.is_finite(scaled), k.clamp(scaled, -limit, limit), scaled)
        return [k.where(k.is_finite(total), total / count, scaled * _HEADROOM)]


class Extreme(NamedTuple):
    """The `Reducer` for `max`, `min`, `argmax`, `argmin`, `any` and `all`.

    Its state is the greatest `ordering` key and, for `argmax` and `argmin`, the first index that has it.
    """

    state: tuple[k.DType, ...]
    kind: str
    source: k.DType

    @property
    def reverse(self) -> bool:
        return self.kind in ("min", "argmin", "all")

    def identity(self) -> State:
        key, *index = self.state
        return [
            k.constant(~ordering.greatest(key), key),
            *(k.constant(ordering.greatest(t), t) for t in index),
        ]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        key = ordering.to_key(
            truth(values[0]) if self.kind in ("any", "all") else values[0], reverse=self.reverse
        )
        return [key, *(index.to(dtype) for dtype in self.state[1:])]

    def merge(self, a: State, b: State) -> State:
        if len(a) == 1:
            return [k.maximum(a[0], b[0])]
        first = (a[0] > b[0]) | (a[0] == b[0]) & (a[1] < b[1])
        return [k.where(first, x, y) for x, y in zip(a, b, strict=True)]

    def finish(self, state: State, count: k.Value) -> State:
        dtype = k.bool_ if self.kind in ("any", "all") else self.source
        return state[1:] or [ordering.from_key(state[0], dtype, reverse=self.reverse)]


class BothExtremes(NamedTuple):
    """The `Reducer` for the least and the greatest value, in one pass. Its state is the `ordering` key of each."""

    state: tuple[k.DType, ...]
    source: k.DType

    def identity(self) -> State:
        return [k.constant(~ordering.greatest(key), key) for key in self.state]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        return [ordering.to_key(values[0], reverse=reverse) for reverse in (True, False)]

    def merge(self, a: State, b: State) -> State:
        return list(map(k.maximum, a, b))

    def finish(self, state: State, count: k.Value) -> State:
        return [ordering.from_key(key, self.source, reverse=not n) for n, key in enumerate(state)]


class AnyOrAll(Extreme):
    """It is a `CanStopEarly`."""

    __slots__ = ()

    def is_final(self, state: State) -> k.Value:
        return self.finish(state, state[0])[0].to(k.bool_) == (self.kind == "any")
