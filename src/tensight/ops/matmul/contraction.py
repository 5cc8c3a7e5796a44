"""Evaluates a contraction: a sum of products over labelled axes. Every einsum and matmul is one."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from tensight import kernel as k
from tensight import locks, symbolic
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import copy, fill
from tensight.algorithms.epilogue import Epilogue, apply_epilogue
from tensight.array import Array, empty
from tensight.array.dtypes import check_holds, result_type
from tensight.ops.matmul import lower
from tensight.ops.matmul.kernels import any_small
from tensight.ops.matmul.problem import MatmulProblem
from tensight.ops.reduction.api import reduced

Labels: TypeAlias = tuple[int, ...]


class Equation(NamedTuple):
    """An einsum's equation, with an integer label for each axis of each operand and of the result."""

    inputs: tuple[Labels, ...]
    output: Labels
    is_fast: bool | None = None
    """As in `Epilogue`."""


class _LabelledArray(NamedTuple):
    """An array with one label for each axis, none repeated and none of size 1."""

    array: Array
    labels: Labels

    def ordered(self, labels: Sequence[int]) -> Array:
        """The array, with its axes in the order of `labels`."""
        return self.array.permuted([self.labels.index(label) for label in labels])

    def stride(self, label: int) -> int:
        return self.array.strides[self.labels.index(label)] if label in self.labels else 0

    def broadcast_to(self, labels: Sequence[int], sizes: Sequence[int]) -> Array:
        """A view with an axis for each of `labels`, in which the array is repeated along those that it lacks."""
        return self.array.restrided(sizes, [self.stride(label) for label in labels])


def labelled(array: Array, labels: Labels) -> _LabelledArray:
    """Drop axes of size 1, and merge those that share a label into a diagonal, whose stride is the sum of theirs."""
    axes: dict[int, tuple[int, int]] = {}
    for label, size, stride in zip(labels, array.shape, array.strides, strict=True):
        if size != 1:
            axes[label] = size, axes.get(label, (0, 0))[1] + stride
    return _LabelledArray(
        array.restrided([size for size, _ in axes.values()], [step for _, step in axes.values()]), tuple(axes)
    )


def _sum_unneeded(operand: _LabelledArray, needed: set[int]) -> _LabelledArray:
    """Sum over the axes whose labels are not `needed` by the output or by another operand."""
    axes = tuple(axis for axis, label in enumerate(operand.labels) if label not in needed)
    if not axes:
        return operand
    labels = tuple(label for label in operand.labels if label in needed)
    return _LabelledArray(reduced("sum", operand.array, axes, False, operand.array.dtype), labels)


def _contract_pair(
    a: _LabelledArray, b: _LabelledArray, needed: set[int], output: Labels, epilogue: Epilogue, dtype: k.DType
) -> _LabelledArray:
    """Multiply two operands, summing over the labels that they share and that are not `needed` later."""
    if epilogue.is_empty and output and output[-1] in a.labels and output[-1] not in b.labels:
        a, b = b, a  # so that the result comes out in the order asked for

    def in_order(labels: set[int], *operands: _LabelledArray) -> list[int]:
        """The labels in the output's order if all are in the output, or else in the largest operand's memory order."""
        if labels <= set(output):
            return sorted(labels, key=output.index)
        if len(labels) == 1:
            return list(labels)
        largest = max(operands, key=lambda operand: operand.array.size)
        return sorted(labels, key=lambda label: -abs(largest.stride(label)))

    common = set(a.labels) & set(b.labels)
    batch, inner = in_order(common & needed, a, b), in_order(common - needed, a, b)
    rows, columns = in_order(set(a.labels) - common, a), in_order(set(b.labels) - common, b)
    problem = MatmulProblem(
        a.ordered(batch + rows + inner), b.ordered(batch + columns + inner), len(batch), len(inner)
    )
    return _LabelledArray(lower.multiply(problem, epilogue, dtype), (*batch, *rows, *columns))


def _size_class(size: int) -> int:
    """The size, rounded down to three significant bits."""
    shift = max(size.bit_length() - 3, 0)
    return size >> shift << shift


@lru_cache(4096)
def _search_order(equation: Equation, shapes: tuple[tuple[int, ...], ...]) -> int:
    """The cheapest order as one number, which a symbolic plan can guard. Each step has a bit for each operand."""
    opt_einsum = locks.imported("opt_einsum")
    *inputs, result = (
        "".join(map(opt_einsum.get_symbol, labels)) for labels in (*equation.inputs, equation.output)
    )
    path = opt_einsum.contract_path(f"{','.join(inputs)}->{result}", *shapes, shapes=True, optimize="auto")[0]
    return sum(1 << step * len(shapes) + number for step, chosen in enumerate(path) for number in chosen)


def _pairwise_order(factors: list[_LabelledArray], output: Labels) -> list[tuple[int, ...]]:
    """The operands to multiply at each step, as in `numpy.einsum_path`: each result joins the end of the list."""
    if len(factors) <= 2:
        return [(0, 1)] * (len(factors) - 1)
    count, equation = len(factors), Equation(tuple(x.labels for x in factors), output)
    shapes = tuple(tuple(symbolic.computed(_size_class, size) for size in x.array.shape) for x in factors)
    code = int(symbolic.computed(_search_order, equation, shapes))
    steps = (code >> shift for shift in range(0, code.bit_length(), count))
    return [tuple(number for number in range(count) if step >> number & 1) for step in steps]


def _evaluate(
    factors: list[_LabelledArray], output: Labels, sizes: dict[int, int], epilogue: Epilogue, dtype: k.DType
) -> _LabelledArray:
    """Contract the operands. Each label of `output` must be in one of them. The result has these in any order."""
    device = factors[0].array.device
    summed = [label for label in dict.fromkeys(n for x in factors for n in x.labels) if label not in output]
    shape, count = [sizes[label] for label in output], math.prod(sizes[label] for label in summed)
    is_small = count * math.prod(shape) <= any_small.MOST_WORK[device.kind] and count <= any_small.MOST_TERMS
    if not count or 0 in shape or (is_small and 1 < len(factors) <= any_small.MOST_OPERANDS):
        result = empty(shape, epilogue.before(dtype), device)
        if count and result.size:
            kept, inner = (
                merged(Axis(sizes[label], tuple(x.stride(label) for x in factors)) for label in labels)
                for labels in (output, summed)
            )
            any_small.contract(result, [operand.array for operand in factors], kept, inner)
        else:
            fill(result, 0)
        return _LabelledArray(apply_epilogue(result, epilogue, dtype), output)

    def needed(others: Sequence[_LabelledArray]) -> set[int]:
        return {*output, *(label for other in others for label in other.labels)}

    factors = [_sum_unneeded(x, needed(factors[:n] + factors[n + 1 :])) for n, x in enumerate(factors)]
    for step in _pairwise_order(factors, output):
        chosen, factors = [factors[n] for n in step], [x for n, x in enumerate(factors) if n not in step]
        while len(chosen) > 1:
            a, b, *chosen = chosen
            chosen = [_contract_pair(a, b, needed(factors + chosen), output, epilogue, dtype), *chosen]
        factors += chosen
    return factors[0]


def _sizes(operation: str, arrays: Sequence[Array], equation: Equation) -> dict[int, int]:
    """The size of each label's axes, which must agree or broadcast."""
    sizes: dict[int, int] = {}
    for array, labels in zip(arrays, equation.inputs, strict=True):
        size_of = dict(zip(labels, array.shape, strict=True))
        for label, size in zip(labels, array.shape, strict=True):
            if size != size_of[label] or (size != 1 and sizes.get(label, 1) not in (1, size)):
                shapes = " and ".join(str(array.shape) for array in arrays)
                other = size_of[label] if size != size_of[label] else sizes[label]
                raise ValueError(
                    f"{operation}: axes that must match have sizes {other} and {size}, in shapes {shapes}"
                )
            sizes[label] = size if size != 1 else sizes.get(label, 1)
    return sizes


def evaluate(
    operation: str,
    arrays: Sequence[Array],
    equation: Equation,
    epilogue: Epilogue,
    out_dtype: k.DType | None = None,
) -> Array:
    """Evaluate the equation. An epilogue, or a result wider than the operands, is allowed only with exactly two.

    The result may be a permuted view, or a view of a single operand.
    """
    sizes = _sizes(operation, arrays, equation)
    dtype = result_type(dtypes := [x.dtype for x in arrays], arrays[0].device)
    check_holds("einsum", dtypes, [dtype] * len(dtypes), arrays[0].device)
    factors = [
        labelled(x if x.dtype == dtype else copy(x, dtype), labels)
        for x, labels in zip(arrays, equation.inputs, strict=True)
    ]
    result = _evaluate(
        factors,
        tuple(label for label in equation.output if sizes[label] != 1),
        sizes,
        epilogue,
        dtype if out_dtype is None else out_dtype,
    )
    return result.broadcast_to(equation.output, [sizes[label] for label in equation.output])
