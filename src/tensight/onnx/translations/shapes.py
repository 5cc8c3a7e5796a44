"""Shapes, views, joins, new tensors and sequences."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

import tensight as ts
from tensight import symbolic
from tensight.array import Array
from tensight.onnx.table import Node, Tensor, operator
from tensight.onnx.values import device_dtype, is_small, moved, on_device, on_host


def in_memory_order(x: Tensor, function: Callable[[Tensor, list[int]], Tensor]) -> Tensor:
    """Keep the channels of images last in memory, through a function whose result is row-major.

    It gets `x` with its axes in their order in memory, and that order.
    """
    if type(x) is not Array or x.ndim < 4 or x.strides[1] != 1 or x.shape[1] == 1:
        return function(x, list(range(x.ndim)))
    order = [0, *range(2, x.ndim), 1]
    return ts.moveaxis(function(x.permuted(order), order), -1, 1)


def along(x: Tensor, axis: int, part: slice) -> Tensor:
    return x[(*[slice(None)] * normalize_axis_index(axis, x.ndim), part)]


def as_rows(x: Tensor, axis: int) -> Tensor:
    """With the axes from `axis` on as one."""
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis:]))


def _list(given: Any) -> list[Any]:
    """Some exporters write a number where ONNX asks for a list of one."""
    return given if type(given) is list else [given]


def only(given: Any) -> Any:
    """One number, which some exporters write as a list of one."""
    (number,) = _list(given)
    return number


@operator("Identity", host="raw")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Dropout", static="ratio training_mode", host="raw")
def dropout(x: Tensor, ratio: float = 0.5, training_mode: bool = False, *, seed: int = 0, node: Node) -> Any:
    if training_mode and ratio:
        raise ValueError("random dropout is for training; export the model in evaluation mode")
    return (x, ts.ones(x.shape, bool)) if any(node.outputs[1:]) else x


@operator("CastLike", host="raw")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    """The attributes are for 8-bit floats."""
    if x.dtype == like.dtype:
        return x
    if type(x) is np.ndarray and is_small(x.shape):
        return x.astype(like.dtype)
    return on_device(x).astype(device_dtype(like.dtype))


@operator("Shape", host="raw")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return on_host(np.int64, [len(x.shape[start:end])], x.shape[start:end])


@operator("Size", host="raw")
def size_of(x: Tensor) -> Tensor:
    return on_host(np.int64, (), [x.size])


@operator("Reshape", static="shape", host="moves")
def reshape(x: Tensor, shape: list[int], *, allowzero: int = 0) -> Tensor:
    return x.reshape(
        [x.shape[n] if size == 0 and not allowzero else size for n, size in enumerate(_list(shape))]
    )


@operator("Flatten", host="moves")
def flatten(x: Tensor, *, axis: int) -> Tensor:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static="axes", host="moves")
def squeeze(x: Tensor, axes: list[int] | None = None) -> Tensor:
    return np.squeeze(x, None if axes is None else tuple(_list(axes)))


@operator("Unsqueeze", static="axes", host="moves")
def unsqueeze(x: Tensor, axes: list[int]) -> Tensor:
    return np.expand_dims(x, tuple(_list(axes)))


@operator("Transpose", host="moves")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return np.transpose(x, perm)


@operator("Slice", static="starts ends axes steps", host="moves")
def sliced(x: Tensor, starts: list[int], ends: list[int], axes: Any = None, steps: Any = None) -> Tensor:
    count = len(starts := _list(starts))
    axes, steps = (
        range(count) if axes is None else _list(axes),
        [1] * count if steps is None else _list(steps),
    )
    for start, end, axis, step in zip(starts, _list(ends), axes, steps, strict=True):
        # Going backwards, ONNX moves a start that is before the axis to its first element. Python gives nothing.
        x = along(x, axis, slice(0 if step < 0 and start < -x.shape[axis] else start, end, step))
    return x


@operator("Concat", host="moves")
def concatenate(*inputs: Tensor, axis: int) -> Tensor:
    axis = normalize_axis_index(axis, inputs[0].ndim)
    first, *others = ((x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs)
    if any(other != first for other in others):  # here, where the axes are still in the model's order
        raise ValueError(f"the inputs' shapes may differ only along axis {axis}")

    def joined(_: Tensor, order: list[int]) -> Tensor:
        parts = [np.transpose(x, order) for x in inputs]
        return np.concatenate(parts, order.index(axis))

    return inputs[0] if len(inputs) == 1 else in_memory_order(max(inputs, key=lambda x: x.shape[1:2]), joined)


def _pieces(x: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    if sum(lengths) != x.shape[axis] or min(lengths, default=0) < 0:
        raise ValueError(f"lengths {list(lengths)} do not add up to that of axis {axis}")
    ends = itertools.accumulate(lengths, initial=0)
    return [along(x, axis, slice(*pair)) for pair in itertools.pairwise(ends)]


@operator("Split", static="split", host="moves")
def split(x: Tensor, split: Any = None, *, axis: int, num_outputs: int = 0, node: Node) -> tuple[Tensor, ...]:
    if not split:
        count, length = len(node.outputs), x.shape[axis]
        each = (length + count - 1) // count
        split = [each] * (count - 1) + [length - each * (count - 1)]
    return tuple(_pieces(x, axis, split))


@operator("Expand", static="shape", host="raw")
def expand(x: Tensor, shape: list[int]) -> Tensor:
    wanted = symbolic.broadcast_shapes(x.shape, _list(shape))
    if type(x) is not Array and is_small(wanted):
        return moved(lambda numbers: np.broadcast_to(numbers, wanted), [x], [0])
    return ts.broadcast_to(on_device(x), wanted)


@operator("Tile", static="repeats", host="raw")
def tile(x: Tensor, repeats: list[int]) -> Tensor:
    shape = [size * count for size, count in zip(x.shape, repeats, strict=True)]
    if type(x) is not Array and is_small(shape):
        return moved(lambda numbers: np.tile(numbers, repeats), [x], [0])
    return ts.tile(on_device(x), repeats)


@operator("ConstantOfShape", static="shape", host="raw")
def constant_of_shape(shape: list[int], *, value: Tensor = None) -> Tensor:
    return expand(np.zeros((), np.float32) if value is None else value.reshape(()), shape)


@operator("Range", static="start limit delta", host="raw")
def arange(start: Any, limit: Any, delta: Any, *, stash_type: int = 1, dtypes: list[Any]) -> Tensor:
    start, limit, delta, dtype = *map(only, (start, limit, delta)), dtypes[0]
    count = symbolic.max(
        -((start - limit) // delta) if dtype.kind in "iu" else math.ceil((limit - start) / delta), 0
    )
    if is_small([count]):
        return on_host(dtype, [count], [start + n * delta for n in range(count)])
    wide = np.dtype(np.float32) if dtype.itemsize == 2 and dtype.kind not in "iu" else device_dtype(dtype)
    return (ts.arange(count, dtype=wide) * delta + start).astype(device_dtype(dtype), copy=False)


@operator("Pad", static="pads value axes")
def pad(x: Tensor, pads: list[int], value: Any = None, axes: list[int] | None = None, *, mode: Any) -> Tensor:
    widths, axes = [(0, 0)] * x.ndim, list(range(x.ndim)) if axes is None else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if (length := x.shape[axis] + before + after) < 0:
            raise ValueError(f"the pads {pads} remove more than there is")
        if before < 0 or after < 0:
            x = along(x, axis, slice(max(-before, 0), max(x.shape[axis] + min(after, 0), 0)))
        first = min(max(before, 0), length)
        widths[axis] = first, length - first - x.shape[axis]
    if not any(map(any, widths)):
        return x
    number = 0 if value in (None, []) else only(value)
    return in_memory_order(
        x, lambda x, order: ts.pad(x, [widths[n] for n in order], mode, constant_values=number)
    )


@operator("Trilu", static="k")
def triangle(x: Tensor, k: int = 0, *, upper: int) -> Tensor:
    return (ts.triu if upper else ts.tril)(x, only(k))


@operator("EyeLike")
def eye_like(x: Tensor, *, k: int, dtype: Any = None) -> Tensor:
    rows, columns = x.shape
    return ts.eye(rows, columns, k, x.dtype if dtype is None else device_dtype(dtype))


@operator("DepthToSpace")
def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    if mode == "CRD":
        return ts.moveaxis(ts.pixel_shuffle(ts.moveaxis(x, 1, -1), blocksize, layout="channels_last"), -1, 1)
    parts = x.reshape(batch, blocksize, blocksize, channels // blocksize**2, height, width)
    shape = batch, height * blocksize, width * blocksize, channels // blocksize**2
    return ts.moveaxis(parts.transpose(0, 4, 1, 5, 2, 3).reshape(shape), -1, 1)


@operator("SpaceToDepth")
def space_to_depth(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    if mode == "CRD":
        return ts.moveaxis(
            ts.pixel_unshuffle(ts.moveaxis(x, 1, -1), blocksize, layout="channels_last"), -1, 1
        )
    parts = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    shape = batch, height // blocksize, width // blocksize, channels * blocksize**2
    return ts.moveaxis(parts.transpose(0, 2, 4, 3, 5, 1).reshape(shape), -1, 1)


@operator("SequenceConstruct", host="raw")
def sequence(*inputs: Tensor) -> list[Tensor]:
    return list(inputs)


@operator("SplitToSequence", static="split")
def split_to_sequence(x: Tensor, split: Any = None, *, axis: int, keepdims: int) -> list[Tensor]:
    if type(split) is list:
        return _pieces(x, axis, split)
    whole, rest = divmod(x.shape[axis], split or 1)
    pieces = _pieces(x, axis, [split or 1] * whole + [rest] * bool(rest))
    return pieces if keepdims or split else [ts.squeeze(piece, axis) for piece in pieces]


@operator("SequenceAt", static="position", host="raw")
def sequence_at(items: list[Tensor], position: int) -> Tensor:
    return items[only(position)]


@operator("ConcatFromSequence")
def concatenate_sequence(items: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return ts.stack(items, axis) if new_axis else concatenate(*items, axis=axis)
