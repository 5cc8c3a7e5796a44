"""Reductions, running sums and softmax."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import tensight as ts
from tensight import kernel as k
from tensight.onnx.table import Node, Tensor, operator
from tensight.onnx.translations.shapes import along, as_rows, only
from tensight.onnx.values import Numbers, on_device, on_host, widened


def _extreme(function: Callable[..., Tensor], sign: int, x: Tensor, **options: Any) -> Tensor:
    """The maximum, with a `sign` of 1, or the minimum. That of nothing is the dtype's other end."""
    if x.size:
        return function(x, **options)
    if x.dtype.kind in "iu":
        end: Any = np.iinfo(x.dtype).min if sign > 0 else np.iinfo(x.dtype).max
    else:
        end = sign < 0 if x.dtype == k.bool_ else -sign * math.inf
    return np.full_like(np.sum(x, **options), end, x.dtype)


def _log_sum_exp(x: Tensor, *, axis: tuple[int, ...], keepdims: bool) -> Tensor:
    x = widened(x)
    top = _extreme(np.max, 1, x, axis=axis, keepdims=True)
    top = np.where(np.isfinite(top), top, 0)
    result = np.log(np.sum(np.exp(x - top), axis, keepdims=True)) + top
    return result if keepdims else np.squeeze(result, axis)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        axes = [axes] if isinstance(axes, int) else axes
        chosen = tuple(axes or (() if noop_with_empty_axes else range(x.ndim)))
        return function(x, axis=chosen, keepdims=bool(keepdims)).astype(x.dtype, copy=False)

    return reduce


_SUMS: dict[str, Callable[..., Tensor]] = {
    "ReduceSum": np.sum,
    "ReduceL1": lambda x, **options: np.sum(abs(x), **options),
    "ReduceL2": lambda x, **options: np.sqrt(np.sum(x * x, **options)),
    "ReduceSumSquare": lambda x, **options: np.sum(x * x, **options),
    "ReduceLogSum": lambda x, **options: np.log(np.sum(x, **options)),
    "ReduceLogSumExp": _log_sum_exp,
}
_WITHIN_RANGE: dict[str, Callable[..., Tensor]] = {
    "ReduceMean": np.mean,
    "ReduceMax": partial(_extreme, np.max, 1),
    "ReduceMin": partial(_extreme, np.min, -1),
}
for _name, _function in (_SUMS | _WITHIN_RANGE).items():
    operator(_name, static="axes", host="ordinary", half="widens" if _name in _SUMS else "follows")(
        _reduction(_function)
    )


@operator("ReduceProd", static="axes", host="raw")
def product(x: Tensor, axes: Any = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
    if type(x) is Numbers and x.ndim == 1 and x.dtype.kind == "i" and not noop_with_empty_axes:
        return on_host(x.dtype, [1] * keepdims, [math.prod(x.items)])  # of a shape, which stays symbolic
    x = x if type(x) is np.ndarray else on_device(x)
    return _reduction(np.prod)(x, axes, keepdims=keepdims, noop_with_empty_axes=noop_with_empty_axes)


@operator("ArgMax", "ArgMin")
def position(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0, node: Node) -> Tensor:
    find = partial(ts.argmax if node.operator == "ArgMax" else ts.argmin, axis=axis, keepdims=bool(keepdims))
    return x.shape[axis] - 1 - find(ts.flip(x, axis)) if select_last_index else find(x)


@operator("CumSum", static="axis", half="widens")
def running_sum(x: Tensor, axis: Any, *, exclusive: int, reverse: int) -> Tensor:
    axis = int(only(axis))
    sums = ts.cumulative_sum(ts.flip(x, axis) if reverse else x, axis=axis, include_initial=bool(exclusive))
    sums = along(sums, axis, slice(x.shape[axis])).astype(x.dtype, copy=False)
    return ts.flip(sums, axis) if reverse else sums


def _hardmax(x: Tensor, axis: int) -> Tensor:
    places = ts.moveaxis(ts.arange(x.shape[axis], dtype=k.i32)[(*[None] * (x.ndim - 1), ...)], -1, axis)
    return (ts.argmax(x, axis, keepdims=True) == places).astype(x.dtype)


@operator("Softmax", "LogSoftmax", "Hardmax")
def softmax(x: Tensor, *, axis: int, node: Node) -> Tensor:
    function: Any = {"Softmax": ts.softmax, "LogSoftmax": ts.log_softmax, "Hardmax": _hardmax}[node.operator]
    if node.opset >= 13 or axis in (-1, x.ndim - 1):
        return function(x, axis)
    # Before opset 13, all the axes from `axis` on counted as one.
    return function(as_rows(x, axis), -1).reshape(x.shape)
