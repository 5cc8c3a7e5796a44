"""`einsum`: parses NumPy's equations into the integer labels that `contraction` takes."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import cast

from tensight.algorithms.epilogue import Epilogue
from tensight.array import Array, operands
from tensight.array.typing import ArrayT, HostData
from tensight.backends.precision import may_round
from tensight.graph import operation, primitive
from tensight.ops.matmul.contraction import Equation, Labels, evaluate

_TERM = re.compile(r"([A-Za-z]*)(\.\.\.)?([A-Za-z]*)")


def _labels(equation: str, term: str, ndim: int | None, output_ellipsis_axes: int = 0) -> Labels:
    """The labels of one operand of `ndim` axes, or of the output if `ndim` is None.

    A letter's label is its character code. The axes of an ellipsis get negative labels that count from its end, so that
    they line up as in broadcasting.
    """
    parts = _TERM.fullmatch(term)
    if parts is None:
        raise ValueError(f"einsum: {term!r} in {equation!r} must be letters, with at most one ellipsis")
    before, dots, after = parts.groups()
    ellipsis_axes = output_ellipsis_axes if ndim is None else ndim - len(before + after)
    if ellipsis_axes < 0 or (ellipsis_axes and not dots):
        what = "the operands' ellipsis" if ndim is None else f"an operand of {ndim} axes"
        raise ValueError(f"einsum: {term!r} in {equation!r} does not fit {what}")
    return (*map(ord, before), *range(-ellipsis_axes, 0), *map(ord, after))


def _parse(equation: str, *arrays: Array) -> Equation:
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    if len(terms) != len(arrays):
        raise ValueError(f"einsum: {equation!r} has {len(terms)} operands, but {len(arrays)} were given")
    inputs = tuple(_labels(equation, term, array.ndim) for term, array in zip(terms, arrays, strict=True))
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        return Equation(inputs, tuple(sorted(label for label in counts if label < 0 or counts[label] == 1)))
    output = _labels(equation, right, None, sum(label < 0 for label in counts))
    for label in output:
        if label not in counts or output.count(label) > 1:
            raise ValueError(
                f"einsum: output label {chr(label)!r} of {equation!r} is repeated, or in no operand"
            )
    return Equation(inputs, output)


@primitive
def contracted(name: str, equation: Equation, *arrays: Array) -> Array:
    """The primitive of `einsum`. `name` opens its errors."""
    return evaluate(name, arrays, equation, Epilogue(is_fast=equation.is_fast))


@operation
def einsum(
    equation: str, *arrays: ArrayT | HostData, optimize: bool | str | Sequence[object] = True
) -> ArrayT:
    """A sum of products over labelled axes, as `numpy.einsum` with a string.

    It is as accurate as `matmul`.

    Args:
        equation: Such as "bij,bjk->bik". It may have an implicit output, an ellipsis and repeated labels.
        arrays: One operand for each comma-separated part of the equation. Axes of size 1 broadcast.
        optimize: Accepted as in NumPy, and ignored: the order of the products is always optimised.

    Returns:
        The result. As in NumPy, it may be a permuted view, and a diagonal or a transpose is a view of its operand.

    >>> ts.einsum("ii,j->j", [[1, 2], [3, 4]], [1, 10])
    array([ 5, 50])
    """
    if not isinstance(equation, str) or not arrays:
        raise TypeError("einsum: takes an equation as a string, and then its operands")
    found, restore = operands("einsum", *arrays)
    parsed = _parse(equation, *found)._replace(is_fast=may_round(found[0].device, *(x.dtype for x in found)))
    return cast(ArrayT, restore(contracted(f"einsum {equation!r}", parsed, *found)))
