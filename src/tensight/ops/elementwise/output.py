"""NumPy's `out=`, `where=`, `dtype=` and `casting=`."""

from typing import Any

import numpy as np

from tensight import kernel as k
from tensight.algorithms.axes import is_in_order, may_overlap_itself
from tensight.array import Array, asarray, operands
from tensight.array.interop.kinds import kind_of
from tensight.array.operators import operations
from tensight.array.recording import NotRecordable, Trace, host_device, recording
from tensight.array.writing import check_writable, may_overlap
from tensight.graph import operation
from tensight.ops.elementwise.builder import ExpressionBuilder, Symbol, device_of


def _single(name: str, out: Any) -> Any:
    if type(out) is tuple and len(out) != 1:
        raise ValueError(f"{name}: out must be one array, or a tuple of one")
    return out[0] if type(out) is tuple else out


def _target(name: str, out: Any) -> Array:
    """The memory of `out`, wherever `on` would move an operand."""
    if (context := recording.get()) is not None and not isinstance(context, Trace):
        raise NotRecordable  # a plan's key says neither whether an array is writable nor what it overlaps
    is_copied = isinstance(out, np.ndarray) and not (out.flags.aligned and out.dtype.isnative)
    if is_copied or type(target := kind_of(type(out)).wrap(out, name)) is not Array:
        raise TypeError(
            f"{name}: out must be an array, aligned and in native byte order, not {type(out).__name__}"
        )
    check_writable(f"{name}: out", target)
    return target


def _check_fits(
    name: str, target: Array, shapes: list[tuple[int, ...]], dtype: k.DType, casting: Any
) -> None:
    for shape in shapes:
        pairs = zip(shape[::-1], target.shape[::-1], strict=False)
        if len(shape) > target.ndim or any(size != wanted and size != 1 for size, wanted in pairs):
            raise ValueError(f"{name}: shape {shape} does not broadcast to that of out, {target.shape}")
    given, stored_as = (k.f16 if k.is_bfloat16(each) else each for each in (dtype, target.dtype))
    if not np.can_cast(given, stored_as, casting):
        raise TypeError(
            f"{name}: the result, {dtype}, cannot be stored in {target.dtype} under casting={casting!r}"
        )


def stored(name: str, result: Any, out: Any, casting: str = "same_kind") -> Any:
    """`out`, with a result of any library copied into it; or the result, if `out` is None."""
    if (out := _single(name, out)) is None:
        return result
    target, result = _target(name, out), asarray(result)
    _check_fits(name, target, [result.shape], result.dtype, casting)
    operations["assign"](target, (), result.to("cpu") if target.device.kind == "cpu" else result)
    return out


def _built(
    rule: str, dtype: Any, casting: str, where: Any, like: Array | None, args: tuple[Any, ...]
) -> tuple[ExpressionBuilder, Symbol]:
    """The expression for a call whose `out` is `like`."""
    builder = ExpressionBuilder(rule, device_of((*args, where, like)))
    value = builder.apply_as(rule, dtype, casting, *args)
    if like is not None:
        _check_fits(rule, like, [x.shape for x in (*args, where) if type(x) is Array], value.dtype, casting)
        value = builder.astype(value, like.dtype)
    if where is not True:
        if (mask := builder.symbol(where)).dtype != k.bool_:
            raise TypeError(f"{rule}: where must be bools, not {mask.dtype}")
        value = builder.apply("where", mask, value, value.dtype.type(0) if like is None else like)
    return builder, value


@operation(takes_floats=True)
def _into_new(rule: str, dtype: Any, casting: str, where: Any, like: Array | None, *args: Any) -> Array:
    builder, value = _built(rule, dtype, casting, where, like, args)
    return builder.run(value)


@operation(takes_floats=True)
def _into(rule: str, dtype: Any, casting: str, target: Array, *args: Any) -> None:
    """None among the arguments stands for the target."""
    builder, value = _built(
        rule, dtype, casting, True, target, tuple(target if x is None else x for x in args)
    )
    builder.run_into(target, value)


def _is_same(x: Any, target: Array) -> bool:
    if type(x) is not Array or (x.shape, x.strides, x.dtype) != (target.shape, target.strides, target.dtype):
        return False
    is_addressed = x.device.addressed and x.device == target.device
    return (
        x.handle == target.handle if is_addressed else x.buffer is target.buffer and x.offset == target.offset
    )


def can_update(target: Array, *others: Any) -> bool:
    """Whether one kernel can read the others while it changes `target` in place. Transposes would be slow."""
    for x in others:
        if type(x) is Array and (
            x.ndim > target.ndim or may_overlap(target, x) or not is_in_order(x, target)
        ):
            return False
    return not may_overlap_itself(target)


def applied(rule: str, args: tuple[Any, ...], out: Any, where: Any, dtype: Any, casting: str) -> Any:
    """A rule applied to any library's arrays, with a ufunc's keywords."""
    if (out := _single(rule, out)) is None:
        (*arrays, mask), restore = operands(rule, *args, where, numbers=True)
        return restore(_into_new(rule, dtype, casting, mask, None, *arrays))
    target = _target(rule, out)
    # Wrapping an array takes longer than a small kernel, so `out` is wrapped only once where nothing needs moving.
    is_eager, is_alone = recording.get() is None, host_device.get() is None
    own = target if is_eager and is_alone and all(type(x) in (type(out), int, float) for x in args) else out
    (*arrays, mask, like), _ = operands(
        rule, *[own if x is out else x for x in args], where, own, numbers=True
    )
    sources = [x for x in arrays if type(x) is Array]
    if mask is True and is_eager and like.device == target.device:
        if not any(x is like or may_overlap(like, x) for x in sources):
            _into(rule, dtype, casting, like, *arrays)
            return out
        marked = [None if x is like or _is_same(x, like) else x for x in arrays]
        if rule != "power" and can_update(like, *marked):
            _into(rule, dtype, casting, like, *marked)
            return out
    if not sources and mask is True:
        mask = np.True_  # so that `like` is a source, and gives the numbers a shape
    return stored(rule, _into_new(rule, dtype, casting, mask, like, *arrays), out)
