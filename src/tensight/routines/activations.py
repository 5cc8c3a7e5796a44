"""Activations that are a few elementwise operations. Under `compile` they fuse with their neighbours."""

import tensight as ts
from tensight.array.typing import ArrayT, HostData
from tensight.routines.base import arrays, routine


@routine
def relu(x: ArrayT | HostData, /) -> ArrayT:
    """`maximum(x, 0)`.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape and dtype of `x`.

    >>> ts.relu([-1.0, 2.0])
    array([0., 2.])
    """
    (array,), restore = arrays("relu", x)
    return restore(ts.maximum(array, 0))


@routine
def leaky_relu(x: ArrayT | HostData, /, negative_slope: float = 0.01) -> ArrayT:
    """`x` where it is positive, and `negative_slope * x` elsewhere.

    Args:
        x: An array, or Python numbers.
        negative_slope: The slope below zero.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype.

    >>> ts.leaky_relu([-1.0, 2.0], 0.1)
    array([-0.1,  2. ])
    """
    (array,), restore = arrays("leaky_relu", x)
    return restore(ts.where(array > 0, array, array * negative_slope))


@routine
def elu(x: ArrayT | HostData, /, alpha: float = 1.0) -> ArrayT:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere.

    Args:
        x: An array, or Python numbers.
        alpha: The result tends to `-alpha` far below zero.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype.

    >>> ts.elu([-np.inf, 2.0])
    array([-1.,  2.])
    """
    (array,), restore = arrays("elu", x)
    is_positive = array > 0
    # The inner choice keeps an overflow of the unused branch out of the gradient.
    return restore(ts.where(is_positive, array, ts.expm1(ts.where(is_positive, 0, array)) * alpha))


@routine
def softplus(x: ArrayT | HostData, /) -> ArrayT:
    """`log(1 + exp(x))`, without overflow.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype.

    >>> ts.softplus([0.0, 1000.0]).round(3).tolist()
    [0.693, 1000.0]
    """
    (array,), restore = arrays("softplus", x)
    return restore(ts.logaddexp(array, 0))


@routine
def mish(x: ArrayT | HostData, /) -> ArrayT:
    """`x * tanh(softplus(x))`.

    Args:
        x: An array, or Python numbers.

    Returns:
        A new array of the shape of `x`. Floats keep their dtype.

    >>> ts.mish([0.0, 1.0])
    array([0.        , 0.86509839])
    """
    (array,), restore = arrays("mish", x)
    return restore(array * ts.tanh(softplus(array)))
