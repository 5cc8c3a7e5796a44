"""The Euclidean norm along axes, in one pass and at any scale."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tensight import kernel as k
from tensight.algorithms.copy import fill
from tensight.algorithms.reduce import State, reduce_axes
from tensight.array import Array, empty
from tensight.graph import primitive
from tensight.ops.reduction.api import reduced_shape

# The magnitude past which an element is large (and under whose reciprocal it is small), and the factors for each.
_SCALING = {k.f32: (2.0**40, 2.0**-70, 2.0**90), k.f64: (2.0**400, 2.0**-560, 2.0**600)}


class _EuclideanNorm(NamedTuple):
    """The `Reducer` of Blue's algorithm: the squares of large, ordinary and small elements are added apart.

    The large and the small are scaled first, so no square overflows or underflows.
    """

    state: tuple[k.DType, ...]

    def identity(self) -> State:
        return [k.constant(0, dtype) for dtype in self.state]

    def start(self, values: Sequence[k.Value], index: k.Value) -> State:
        (limit, down, up), size = _SCALING[self.state[0]], abs(values[0].to(self.state[0]))
        is_large, is_small = size > limit, size < 1 / limit
        factor = k.where(is_large, down, k.where(is_small, up, k.constant(1, size.dtype)))
        scaled = k.optimization_barrier(size * factor)
        return [k.where(kind, scaled * scaled, 0.0) for kind in (is_large, ~(is_large | is_small), is_small)]

    def merge(self, a: State, b: State) -> State:
        return [x + y for x, y in zip(a, b, strict=True)]

    def finish(self, state: State, count: k.Value) -> State:
        """The first sum that is not zero gives the scale, and only the one after it can matter too."""
        (_, down, up), (large, ordinary, small) = _SCALING[self.state[0]], state

        def chosen(*options: k.Operand) -> k.Value:
            last = k.constant(options[2], large.dtype) if isinstance(options[2], float) else options[2]
            return k.where(large > 0.0, options[0], k.where(ordinary > 0.0, options[1], last))

        ratio = chosen(down, 1 / up, 0.0)
        lesser = k.optimization_barrier(chosen(ordinary, small, 0.0) * ratio) * ratio
        norm = k.sqrt(chosen(large, ordinary, small) + lesser) * chosen(1 / down, 1.0, 1 / up)
        return [k.where(k.is_nan(large + ordinary + small), math.nan, norm)]


@primitive
def euclidean_norms(array: Array, axes: tuple[int, ...], keepdims: bool, dtype: k.DType) -> Array:
    _, shape = reduced_shape("norm", array, axes, keepdims)
    if not array.size:
        fill(result := empty(shape, dtype, array.device), 0)
        return result
    reducer = _EuclideanNorm((k.register_type(dtype),) * 3)
    return reduce_axes(reducer, [array], axes, (dtype,))[0].restrided(shape)
