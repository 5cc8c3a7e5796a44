"""The public `softmax`, `log_softmax`, `normalize` and `layer_norm`, and the primitive that they share."""

from typing import cast

from numpy.lib.array_utils import normalize_axis_index

from tensight import kernel as k
from tensight.algorithms import axis_slices
from tensight.algorithms.dry_runs import wants_only_shapes
from tensight.algorithms.rounding import round_up
from tensight.array import Array, empty, limits, operands
from tensight.array.typing import ArrayLike, ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.reduction.normalization import multi_pass, one_pass
from tensight.ops.reduction.normalization.stages import Normalization


@primitive
def normalized(
    name: str, array: Array, axis: int, weight: Array | None = None, bias: Array | None = None, eps: float = 0
) -> Array:
    if not k.is_float(array.dtype):
        raise TypeError(f"{name}: needs floats, not {array.dtype}")
    axis, device, has_weight = normalize_axis_index(axis, array.ndim, name), array.device, weight is not None
    if not array.size:
        return empty(array.shape, array.dtype, device)
    source, axis, back = axis_slices.in_memory_order(array, axis)
    shape, length = source.shape, source.shape[axis]
    out = empty(shape, array.dtype, device)
    if wants_only_shapes():
        return out.permuted(back)
    # In steps of 8 bits from 16, so that few lengths compile a kernel of their own.
    length_bits = max(round_up(length.bit_length(), 8), 16) if name == "layer_norm" else 0
    norm = Normalization(name, array.dtype, eps, length_bits)
    parameters = [
        x.restrided(shape, [x.strides[0] * (n == axis) for n in range(array.ndim)])
        for x in (weight, bias)
        if x is not None
    ]
    if limits.can_bind(source, out) and (schedule := one_pass.schedule(source, axis)):
        one_pass.run(norm, schedule, source, out, axis, parameters, has_weight)
    else:
        multi_pass.run(norm, source, out, axis, parameters, has_weight)
    return out.permuted(back)


@operation
def softmax(x: ArrayT | HostData, axis: int = -1) -> ArrayT:
    """exp(x), scaled to sum to 1 along an axis. The greatest value is subtracted first, so exp cannot overflow.

    Args:
        x: An array of floats.
        axis: The axis along which the result sums to 1.

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.softmax([0.0, 0.0, -np.inf])
    array([0.5, 0.5, 0. ])
    """
    (array,), restore = operands("softmax", x)
    return cast(ArrayT, restore(normalized("softmax", array, axis)))


@operation
def log_softmax(x: ArrayT | HostData, axis: int = -1) -> ArrayT:
    """The logarithm of `softmax`, which stays finite where that underflows.

    Args:
        x: An array of floats.
        axis: The axis along which the result's exponentials sum to 1.

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.log_softmax([0.0, -1000.0])
    array([    0., -1000.])
    """
    (array,), restore = operands("log_softmax", x)
    return cast(ArrayT, restore(normalized("log_softmax", array, axis)))


@operation
def normalize(x: ArrayT | HostData, axis: int = -1) -> ArrayT:
    """Scale vectors to Euclidean length 1, whatever their magnitude. A vector of zeros stays zero.

    Args:
        x: An array of floats.
        axis: The axis along which the vectors lie.

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.normalize([[3.0, 4.0], [0.0, 0.0]])
    array([[0.6, 0.8],
           [0. , 0. ]])
    """
    (array,), restore = operands("normalize", x)
    return cast(ArrayT, restore(normalized("normalize", array, axis)))


@operation
def layer_norm(
    x: ArrayT | HostData,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    eps: float = 1e-5,
    axis: int = -1,
) -> ArrayT:
    """(x - mean) / sqrt(variance + eps) * weight + bias along an axis.

    It holds at any magnitude of `x`: no sum or square overflows or underflows.

    Args:
        x: An array of floats.
        weight, bias: 1-D arrays as long as the axis. Either may be left out.
        eps: Added to the variance; 0 or more.
        axis: The axis over which the mean and the variance are taken. The variance divides by its size, n, not n - 1.

    Returns:
        An array of the shape and dtype of `x`.

    >>> ts.layer_norm([1.0, 3.0], bias=[10.0, 10.0], eps=0)
    array([ 9., 11.])
    """
    if not eps >= 0:
        raise ValueError(f"layer_norm: eps must be 0 or more, not {eps!r}")
    arrays, restore = operands("layer_norm", x, *(item for item in (weight, bias) if item is not None))
    array = arrays.pop(0)
    parameters = [None if item is None else arrays.pop(0) for item in (weight, bias)]
    for name, given in zip(("weight", "bias"), parameters, strict=True):
        if given is not None and given.shape != (
            array.shape[normalize_axis_index(axis, array.ndim, "layer_norm")],
        ):
            raise ValueError(
                f"layer_norm: {name} of shape {given.shape} does not fit axis {axis} of shape {array.shape}"
            )
    return cast(
        ArrayT, restore(normalized("layer_norm", array, axis, parameters[0], parameters[1], float(eps)))
    )
