"""The identity as a node, which marks where differentiation starts or stops. The passes remove most of them."""

from typing import cast

from tensight.algorithms.copy import copy_into
from tensight.array import Array, empty, operands
from tensight.array.recording import recording
from tensight.array.typing import ArrayT, HostData
from tensight.graph import operation, primitive
from tensight.ops.elementwise.expression import specs_for


@primitive
def identity(x: Array, stops_gradient: bool = False) -> Array:
    """A dense copy, with the axes in the same order in memory."""
    ((shape, strides, dtype),) = specs_for("identity", [x], [x.dtype])
    copy_into(result := empty(shape, dtype, x.device).restrided(shape, strides), x)
    return result


@primitive
def marked(x: Array, rule: str, inputs: tuple[Array, ...]) -> Array:
    return identity(x)


def with_rule(rule: str, x: Array, *inputs: Array) -> Array:
    """`x`, whose gradient goes straight to `inputs` by the rule of this name, and not through what computed it."""
    return marked(x, rule, inputs) if getattr(recording.get(), "variables", None) else x


@operation
def stop_gradient(x: ArrayT | HostData) -> ArrayT:
    """The same values, which `grad` takes as constants.

    Args:
        x: An array.

    Returns:
        A copy, which costs nothing inside `grad` or `compile` if `x` is a whole array.

    >>> float(ts.grad(lambda x: x * ts.stop_gradient(x))(3.0))
    3.0
    """
    (array,), restore = operands("stop_gradient", x)
    return cast(ArrayT, restore(identity(array, True)))
