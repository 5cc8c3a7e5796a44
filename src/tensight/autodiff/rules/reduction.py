"""Reductions, running sums and the norms. Half precision is worked on in float32."""

import math
from typing import Any, cast

import tensight as ts
from tensight import kernel as k
from tensight.algorithms.views import reshaped
from tensight.array import Array
from tensight.autodiff.backward import Backward, rule
from tensight.ops.reduction.api import Axes, reduced_shape
from tensight.routines.sequences import accumulated


def widened(x: Array) -> Array:
    return x if x.dtype == (dtype := k.register_type(x.dtype)) else x.astype(dtype)


def _kept(x: Array, axis: Axes, *results: Array) -> tuple[Any, ...]:
    """The reduced axes, and each result with those axes kept."""
    axes, shape = reduced_shape("gradient", x, axis, True)
    return axes, *(reshaped(result, tuple(shape)) for result in results)


def _over(numerator: Array, length: Array) -> Array:
    """The quotient, or 0 where a length is 0. The divisor is safe too, or the second derivative would be NaN."""
    return cast(Array, ts.where(length == 0, 0, numerator / ts.where(length == 0, 1, length)))


def _products_of_others(x: Array, axes: tuple[int, ...]) -> Array:
    """Without dividing by the element itself, which may be 0."""
    order = [*(axis for axis in range(x.ndim) if axis not in axes), *axes]
    moved = x.permuted(order)
    rows = reshaped(moved, (*moved.shape[: x.ndim - len(axes)], math.prod(x.shape[axis] for axis in axes)))
    before, after = (
        ts.cumulative_prod(side[..., :-1], axis=-1, include_initial=True) for side in (rows, rows[..., ::-1])
    )
    return reshaped(before * after[..., ::-1], moved.shape).permuted([order.index(n) for n in range(x.ndim)])


@rule("reduced")
def _reduced(
    backward: Backward, g: Array, y: Array, kind: str, x: Array, axis: Axes, *args: Any, **options: Any
) -> None:
    if not x.size:
        return
    axes, g, y = _kept(x, axis, g, y)
    if kind == "mean":
        g = widened(g) / (x.size // y.size)
    elif kind == "prod":
        g = g * _products_of_others(widened(x), axes)
    elif kind != "sum":  # equal extremes share it
        is_extreme = (x == y) | ts.isnan(x)
        g = ts.where(is_extreme, widened(g) / ts.sum(is_extreme, axes, k.f32, keepdims=True), 0)
    backward.add(x, g)


@rule("global_mean")
def _global_mean(
    backward: Backward, g: Array, y: Array, x: Array, dimensions: int, keepdims: bool, layout: str
) -> None:
    first = x.ndim - dimensions - (layout == "channels_last")
    _reduced(backward, g, y, "mean", x, tuple(range(first, first + dimensions)))


@rule("running")
def _running(
    backward: Backward, g: Array, y: Array, kind: str, x: Array, axis: int | None, dtype: Any
) -> None:
    axis = (axis or 0) % y.ndim
    if kind == "sum":
        backward.add(x, reshaped(ts.flip(ts.cumsum(ts.flip(g, axis), axis), axis), x.shape))
    else:  # by products alone, since an element may be 0
        backward.through(
            lambda x: accumulated(ts.multiply, widened(reshaped(x, y.shape).astype(y.dtype)), axis), g, x
        )


@rule("spread")
def _spread(
    backward: Backward,
    g: Array,
    y: Array,
    name: str,
    x: Array,
    axis: Axes,
    keepdims: bool,
    dtype: Any,
    correction: float,
) -> None:
    if not x.size:
        return
    (axes, g, y), values = _kept(x, axis, widened(g), y), widened(x)
    if "nan" in name:
        count = ts.sum(~ts.isnan(x), axes, values.dtype, keepdims=True)
        centred = ts.where(ts.isnan(x), 0, values - ts.nanmean(values, axes, keepdims=True))
    else:
        count, centred = x.size // y.size, values - ts.mean(values, axes, keepdims=True)
    backward.add(x, g / (count - correction) * (_over(centred, y) if "std" in name else 2 * centred))


@rule("euclidean_norms")
def _euclidean_norms(
    backward: Backward, g: Array, y: Array, x: Array, axes: tuple[int, ...], *args: Any
) -> None:
    values = widened(x)
    # A norm in half precision may have overflowed.
    _, g, y = _kept(x, axes, g, y if values is x else ts.linalg.vector_norm(values, axis=axes))
    backward.add(x, g * _over(values, y))


@rule("normalized")
def _normalized(
    backward: Backward, g: Array, y: Array, name: str, x: Array, axis: int, weight: Array | None = None,
    bias: Array | None = None, eps: float = 0,
) -> None:  # fmt: skip
    g, values = widened(g), widened(x)
    if name == "softmax":
        backward.add(x, y * (g - ts.sum(g * y, axis, keepdims=True)))
    elif name == "log_softmax":
        backward.add(x, g - ts.softmax(values, axis) * ts.sum(g, axis, keepdims=True))
    elif name == "normalize":
        length = ts.linalg.vector_norm(values, axis=axis, keepdims=True)
        backward.add(x, _over(g - y * ts.sum(g * y, axis, keepdims=True), length))
    else:
        # The deviation comes by way of a length, since the variance could overflow.
        centred = values - ts.mean(values, axis, keepdims=True)
        length = ts.linalg.vector_norm(centred, axis=axis, keepdims=True)
        inverse = 1 / ts.hypot(length / x.shape[axis] ** 0.5, math.sqrt(eps))
        standard, spread = centred * inverse, (..., *[None] * (x.ndim - 1 - axis % x.ndim))
        if bias is not None:
            backward.add(bias[spread], g)
        if weight is not None:
            backward.add(weight[spread], g * standard)
            g = g * weight[spread]
        level, slope = (ts.mean(term, axis, keepdims=True) for term in (g, g * standard))
        backward.add(x, (g - level - standard * slope) * inverse)
