"""Which values of a model that is converted to half precision stay in float32."""

from typing import Any, NamedTuple

import numpy as np

from tensight.array import Array
from tensight.onnx.table import TABLE, Node

NEVER_ROUNDED = {"Attention": 3, "GridSample": 1, "RoiAlign": 1, "Shape": 0, "Size": 0}
"""The input of each operator that gains nothing from half precision: a mask, positions, or one that is not read."""


class Rounding(NamedTuple):
    """What a node that is given half precision rounds to it."""

    dtype: np.dtype[Any]
    constants: bool
    results: bool


def _before_products(nodes: list[Node], ends: tuple[str, ...] = ()) -> set[str]:
    """The values that reach a convolution or a product, other than through the operators in `ends`."""
    found = set[str]()
    for node in reversed(nodes):
        if node.operator not in TABLE or node.operator in ends:
            continue
        if TABLE[node.operator].half == "narrows" or not found.isdisjoint(node.outputs):
            skipped = NEVER_ROUNDED.get(node.operator)
            found.update(name for place, name in enumerate(node.inputs) if name and place != skipped)
    return found


class Conversion:
    """Rounding pays only on the way to a convolution or a product. Elsewhere it would only lose digits and range."""

    def __init__(self, nodes: list[Node], dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._before_products = _before_products(nodes)
        # Scores with a float32 mask added may be past float16's range, but their softmax is not.
        self._rounded = _before_products(nodes, ("Softmax", "LogSoftmax"))
        self._from_integers = set[str]()

    def rounding(self, node: Node, inputs: list[Any]) -> Rounding:
        """It must be called for the nodes in their order, since it notes which values come from integers."""
        entry = TABLE[node.operator]
        counted = [x for name, x in zip(node.inputs, inputs, strict=True) if name in self._from_integers]
        has_half = entry.half == "narrows" or any(type(x) is Array and x.dtype == self._dtype for x in inputs)
        # A result counts as coming from integers only until it meets a half-precision operand. Otherwise a position
        # embedding would keep all later residuals in float32.
        if (counted and not has_half) or (
            node.operator in ("Cast", "CastLike") and inputs[0].dtype.kind in "iu"
        ):
            self._from_integers.update(filter(None, node.outputs))
        if not entry.host:  # a layer with weights, not plain arithmetic
            return Rounding(self._dtype, True, True)
        # One number on the host is a scale, such as the root of a head's size.
        if any(type(x) is Array or (type(x) is not list and x.size > 1) for x in counted):
            return Rounding(self._dtype, False, False)
        return Rounding(
            self._dtype,
            not self._before_products.isdisjoint(node.outputs),
            not self._rounded.isdisjoint(node.outputs),
        )
