"""`attention` and `multi_head_attention`: their checks, and the choice of kernel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from tensight import kernel, symbolic
from tensight.algorithms.copy import copy, fill
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, operands
from tensight.array.dtypes import result_type
from tensight.array.typing import AnyArray, ArrayLike, ArrayT, HostData
from tensight.backends.precision import may_round
from tensight.graph import operation, primitive
from tensight.ops.attention.kernels import any_by_lanes, cuda_tensor, gpu_few_keys, gpu_tiled
from tensight.ops.attention.kernels.softmax import split_scale
from tensight.ops.attention.problem import AttentionProblem

MAX_HEAD = 256


@operation
def attention(
    q: ArrayT | HostData,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | AnyArray | None = None,
) -> ArrayT:
    """softmax(q k^T * scale + mask) v, in memory that is linear in the number of tokens.

    A query that attends to nothing gives zeros. What is masked out has no effect, even if it is NaN. Finite
    inputs give a finite result, however large they are.

    Args:
        q: (..., heads, queries, head_size), of floats. Head sizes go up to 256.
        k: (..., key_heads, keys, head_size). Each key head serves `heads / key_heads` neighbouring heads.
        v: (..., key_heads, keys, value_size).
        mask: Broadcasts to (..., heads, queries, keys). True attends; floats are added to the scores.
        causal: Query i attends only to keys 0 to i.
        scale: By default, one over the square root of the head size. It may be a 0-d array.

    Returns:
        An array of shape (..., heads, queries, value_size).

    >>> ts.attention(np.ones((1, 1, 4)), np.ones((1, 2, 4)), np.float64([[[2], [4]]]))
    array([[[3.]]])
    """
    return cast(ArrayT, _call("attention", (q, k, v), mask, None, causal, scale))


@operation
def multi_head_attention(
    q: ArrayT | HostData,
    k: ArrayLike,
    v: ArrayLike,
    num_heads: int,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | AnyArray | None = None,
) -> ArrayT:
    """`attention` on (..., tokens, hidden) arrays, whose last axis is split among the heads without a copy.

    Args:
        q: (..., queries, hidden), of floats.
        k: (..., keys, hidden).
        v: (..., keys, value_hidden).
        num_heads: It must divide both hidden sizes, into heads of at most 256 channels.
        mask: Broadcasts to (..., num_heads, queries, keys). True attends; floats are added to the scores.
        causal: Query i attends only to keys 0 to i.
        scale: By default, one over the square root of the head size. It may be a 0-d array.

    Returns:
        An array of shape (..., queries, value_hidden), with the heads side by side.

    >>> ts.multi_head_attention(np.ones((1, 2)), np.ones((2, 2)), np.float64([[2, 10], [4, 30]]), num_heads=2)
    array([[ 3., 20.]])
    """
    heads = symbolic.index(num_heads)
    return cast(ArrayT, _call("multi_head_attention", (q, k, v), mask, heads, causal, scale))


def _call(
    operation: str, given: tuple[Any, ...], mask: Any, heads: int | None, causal: bool, scale: Any
) -> Any:
    arrays, restore = operands(operation, *given) if mask is None else operands(operation, *given, mask)
    if getattr(scale, "shape", None) == () and not isinstance(scale, np.generic | np.ndarray):
        # It may be learned, so it stays on the device.
        factor = operands(operation, arrays[0], scale).arrays[1]
        arrays[0], scale = (
            (arrays[0] * factor).astype(result_type([arrays[0].dtype, float], factor.device)),
            1.0,
        )
    scale, is_fast = None if scale is None else float(scale), may_round(arrays[0].device, arrays[0].dtype)
    return restore(partial(attend, is_fast=is_fast)(operation, heads, bool(causal), scale, *arrays))


def as_heads(array: Array, heads: int) -> Array:
    """View (..., tokens, hidden) as (..., heads, tokens, head size)."""
    *batch, tokens, hidden = array.shape
    *outer, pitch, stride = array.strides
    return array.restrided(
        (*batch, heads, tokens, hidden // heads), (*outer, hidden // heads * stride, pitch, stride)
    )


def _check(operation: str, heads: int | None, q: Array, k: Array, v: Array) -> None:
    def refuse(reason: str) -> None:
        raise ValueError(f"{operation}: {reason}; q, k and v have shapes {q.shape}, {k.shape} and {v.shape}")

    if min(q.ndim, k.ndim, v.ndim) < 2:
        refuse("each needs an axis of tokens and one of channels")
    if k.shape[-2] != v.shape[-2] or q.shape[-1] != k.shape[-1]:
        refuse("k must have as many tokens as v, and as many channels as q")
    if heads is not None and (heads < 1 or q.shape[-1] % heads or v.shape[-1] % heads):
        refuse(f"the hidden size must divide among {heads} heads")
    if not all(1 <= x.shape[-1] // (heads or 1) <= MAX_HEAD for x in (q, v)):
        refuse(f"a head's size must be from 1 to {MAX_HEAD}")


def group_count(q: Array, k: Array) -> int:
    """Into how many groups the heads fall that share a key head."""
    return k.shape[-3] if min(q.ndim, k.ndim) > 2 and k.shape[-3] and q.shape[-3] % k.shape[-3] == 0 else 1


def grouped(array: Array, groups: int, size: int) -> Array:
    """View the axis of heads as (groups, size), for grouped-query attention. Key heads get a size of 1."""
    if array.ndim < 3:
        return array
    *outer, heads, tokens, channels = array.shape
    *strides, step, pitch, stride = array.strides
    split = (groups, size) if heads == groups * size else (heads, 1)
    return array.restrided(
        (*outer, *split, tokens, channels), (*strides, step * split[1], step, pitch, stride)
    )


def _choose_kernel(
    result: Array, queries: int, keys: int, scale: float
) -> Callable[[AttentionProblem, float, bool], None]:
    device, dtype = result.device, result.dtype
    # Tensor cores take half precision without a split, so their tiles pay from fewer keys. A single key never goes to a
    # tiled kernel, so that its value comes back exactly.
    has_fast_tiles = bool(device.tensor_cores) and dtype.itemsize == 2
    few_keys = (
        (8 if has_fast_tiles else 32) if queries <= device.parallelism else (1 if has_fast_tiles else 4)
    )
    if (device.target.is_gpu and keys <= few_keys) or split_scale(scale)[1]:
        return gpu_few_keys.attend
    if dtype != kernel.f64 and device.tensor_cores:
        return cuda_tensor.attend
    return gpu_tiled.attend if dtype != kernel.f64 and device.target.is_gpu else any_by_lanes.attend


@primitive
def attend(
    operation: str,
    heads: int | None,
    causal: bool,
    scale: float | None,
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    is_fast: bool | None = None,
) -> Array:
    """The primitive of `attention`, or with `heads` of `multi_head_attention`. `operation` names it in errors."""
    _check(operation, heads, q, k, v)
    device, given = q.device, (q.shape, k.shape, v.shape)
    dtype = result_type([q.dtype, k.dtype, v.dtype], device)
    if not kernel.is_float(dtype) or not (
        mask is None or mask.dtype == kernel.bool_ or kernel.is_float(mask.dtype)
    ):
        raise TypeError(f"{operation}: q, k and v must be floats, and a mask bools or floats")
    q, k, v = (
        x if x.dtype == dtype and (x.strides[-1] == 1 or x.shape[-1] == 1) else copy(x, dtype)
        for x in (q, k, v)
    )
    if heads is not None:
        q, k, v = (as_heads(x, heads) for x in (q, k, v))
    groups = group_count(q, k)
    try:
        stretched = [
            (*x.shape[:-3], q.shape[-3]) if groups > 1 and x.shape[-3:-2] == (groups,) else x.shape[:-2]
            for x in (k, v)
        ]
        batch = symbolic.broadcast_shapes(q.shape[:-2], *stretched)
    except ValueError:
        raise ValueError(
            f"{operation}: the batches and heads of shapes {given[0]}, {given[1]} and {given[2]} do not fit together"
        ) from None
    (num_queries, head), (num_keys, value_head) = q.shape[-2:], v.shape[-2:]
    if mask is not None:
        if mask.dtype == kernel.f64 and dtype != kernel.f64:
            mask = copy(mask, kernel.f32)
        mask = broadcast(f"{operation}: mask", mask, (*batch, num_queries, num_keys))
    result = empty(
        (*batch, num_queries, value_head)
        if heads is None
        else (*batch[:-1], num_queries, heads * value_head),
        dtype,
        device,
    )
    if wants_only_shapes():
        return result
    if not (result.size and num_keys):
        fill(result, 0)
        return result
    scale = 1 / math.sqrt(head) if scale is None else scale
    run_kernel = _choose_kernel(result, math.prod(batch) * num_queries, num_keys, scale)
    # A GPU's fast kernels flag the queries that overflow or meet a masked NaN, for a second launch to recompute.
    # Unmasked float16 needs none, because its sums cannot overflow. The CPU's kernel recomputes them itself.
    can_flag = run_kernel is cuda_tensor.attend or (
        device.target.is_gpu and run_kernel is not gpu_few_keys.attend
    )
    needs_fallback = can_flag and (mask is not None or causal or dtype != kernel.f16)
    flags = empty((*batch, num_queries, 1), kernel.i32, device) if needs_fallback else None
    arrays = [result if heads is None else as_heads(result, heads), q, k, v, mask, flags]
    if groups > 1:
        arrays = [None if x is None else grouped(x, groups, batch[-1] // groups) for x in arrays]
        batch = (*batch[:-1], groups, batch[-1] // groups)
    problem = AttentionProblem(
        *(None if x is None else broadcast(operation, x, (*batch, *x.shape[-2:])) for x in arrays)
    )
    if is_fast and dtype == kernel.f32 and run_kernel is cuda_tensor.attend:
        run_kernel = partial(cuda_tensor.attend, is_fast=True)
    run_kernel(problem, scale, causal)
    if needs_fallback:
        gpu_few_keys.attend(problem, scale, causal)
    return result
