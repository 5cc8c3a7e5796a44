"""`matmul`, with the epilogue of a network's layer."""

from typing import Any, Literal, cast

from tensight import kernel as k
from tensight import symbolic
from tensight.algorithms.copy import contiguous
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.epilogue import Epilogue, apply_epilogue, check_activation
from tensight.algorithms.views import broadcast
from tensight.array import Array, empty, operands
from tensight.array.dtypes import check_holds, result_type
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.backends.precision import may_round
from tensight.graph import operation, primitive
from tensight.ops.matmul.contraction import Equation, evaluate

# Axis labels. Batch axes are labelled from 0 up, last axis first, so that they line up as in broadcasting.
_ROW, _COLUMN, _INNER = -1, -2, -3


def equation_of(a: Array, b: Array) -> Equation:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"matmul: the inner sizes of shapes {a.shape} and {b.shape} do not match")
    a_batch, b_batch = (tuple(range(x.ndim - 2))[::-1] for x in (a, b))
    row, column = (_ROW,) * (a.ndim > 1), (_COLUMN,) * (b.ndim > 1)
    output = (*max(a_batch, b_batch, key=len), *row, *column)
    return Equation(((*a_batch, *row, _INNER), (*b_batch, _INNER, *column)), output)


@primitive
def product(a: Array, b: Array, epilogue: Epilogue) -> Array:
    """The primitive of `matmul`. The result is contiguous."""
    equation, bias, residual = equation_of(a, b), epilogue.bias, epilogue.residual
    if epilogue.is_empty and not (wants_only_shapes() and a.dtype == b.dtype):
        return contiguous(evaluate("matmul", (a, b), equation, epilogue))
    dtype = result_type([a.dtype, b.dtype], a.device)
    check_holds("matmul", [a.dtype, b.dtype], [dtype] * 2, a.device)
    if not (k.is_float(dtype) or epilogue.is_empty):
        raise TypeError(f"matmul: a bias, activation or residual needs floats, not {dtype}")
    try:
        batch = symbolic.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"matmul: the batches of shapes {a.shape} and {b.shape} do not broadcast") from None
    shape = (*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    if bias is not None:
        if b.ndim < 2:
            raise ValueError(f"matmul: a bias needs b to be a matrix, not a vector of shape {b.shape}")
        if bias.shape != shape[-1:]:
            raise ValueError(
                f"matmul: bias must have one value for each column of {b.shape}, not shape {bias.shape}"
            )
        epilogue = epilogue._replace(bias=contiguous(bias))
    if residual is not None:
        epilogue = epilogue._replace(residual=contiguous(broadcast("matmul: residual", residual, shape)))
    if wants_only_shapes():
        return empty(shape, dtype, a.device)
    # A kernel can fuse the epilogue only if its result comes out in this order, with the columns of b as its columns.
    if b.ndim > 1 and shape[-1] > 1 and (b.ndim == 2 or a.shape[:-2] == b.shape[:-2]):
        return contiguous(evaluate("matmul", (a, b), equation, epilogue))
    sums = evaluate("matmul", (a, b), equation, Epilogue(is_fast=epilogue.is_fast), epilogue.before(dtype))
    return apply_epilogue(sums, epilogue, dtype)


@operation
def matmul(
    a: ArrayT | HostData,
    b: ArrayLike,
    /,
    *,
    bias: ArrayLike | None = None,
    activation: Literal["relu", "gelu", "sigmoid", "silu", "tanh"] | None = None,
    residual: ArrayLike | None = None,
) -> ArrayT:
    """The matrix product, as `numpy.matmul`; with the options, `activation(a @ b + bias) + residual`.

    float32 keeps float32's accuracy on any data, also on tensor cores, and half precision is summed in float32. With
    the options, the product must be of floats.

    Args:
        a: (..., m, k), or a vector.
        b: (..., k, n), or a vector. The leading axes of `a` and `b` broadcast.
        bias: (n,): one value for each column of `b`.
        activation: "relu", "gelu", "sigmoid", "silu" or "tanh".
        residual: An array that broadcasts to the result.

    Returns:
        A contiguous array of shape (..., m, n), without the axis that a vector operand lacks.

    >>> ts.matmul(np.float32([[1, -2]]), np.float32([[3, 1], [1, 1]]), activation="relu")
    array([[1., 0.]], dtype=float32)
    """
    check_activation("matmul", activation)
    given = (a, b, bias, residual)
    arrays, restore = operands("matmul", *(x for x in given if x is not None))
    wrapped: list[Any] = [None if x is None else arrays.pop(0) for x in given]
    is_fast = may_round(wrapped[0].device, wrapped[0].dtype, wrapped[1].dtype)
    epilogue = Epilogue(wrapped[2], wrapped[3], activation, is_fast=is_fast)
    return cast(ArrayT, restore(product(wrapped[0], wrapped[1], epilogue)))
