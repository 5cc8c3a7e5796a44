"""Evaluates a sum of products over labelled axes. Every einsum and matmul is one."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from tensight import locks
from tensight.algorithms.axes import Axis, merged
from tensight.algorithms.copy import copy, copy_into, fill
from tensight.algorithms.epilogue import Epilogue, apply_epilogue
from tensight.array import Array, empty, operands
from tensight.array.dtypes import result_type
from tensight.graph import primitive
from tensight.ops.gradients import needs_gradient, with_gradient
from tensight.ops.matmul import lower
from tensight.ops.matmul.kernels import any_small
from tensight.ops.matmul.problem import Product
from tensight.ops.reduction.api import reduced

Labels: TypeAlias = tuple[int, ...]


class Equation(NamedTuple):
    inputs: tuple[Labels, ...]
    output: Labels


class _Term(NamedTuple):
    """An array with one label for each axis, none repeated and none of size 1."""

    array: Array
    labels: Labels

    def ordered(self, labels: Sequence[int]) -> Array:
        return self.array.permuted([self.labels.index(label) for label in labels])

    def stride(self, label: int) -> int:
        return self.array.strides[self.labels.index(label)] if label in self.labels else 0

    def spread(self, labels: Sequence[int], sizes: Sequence[int]) -> Array:
        return self.array.restrided(sizes, [self.stride(label) for label in labels])


def _term(array: Array, labels: Labels) -> _Term:
    """A repeated label is a diagonal, whose stride is the sum of its axes'."""
    axes: dict[int, tuple[int, int]] = {}
    for label, size, stride in zip(labels, array.shape, array.strides, strict=True):
        if size != 1:
            axes[label] = size, axes.get(label, (0, 0))[1] + stride
    return _Term(
        array.restrided([size for size, _ in axes.values()], [step for _, step in axes.values()]), tuple(axes)
    )


def _summed(term: _Term, needed: set[int]) -> _Term:
    """Without the labels that nothing else has."""
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in needed)
    if not axes:
        return term
    labels = tuple(label for label in term.labels if label in needed)
    return _Term(reduced("sum", term.array, axes, False, term.array.dtype), labels)


def _pair(a: _Term, b: _Term, needed: set[int], output: Labels, epilogue: Epilogue) -> _Term:
    if epilogue.is_empty and output and output[-1] in a.labels and output[-1] not in b.labels:
        a, b = b, a  # so that the result comes out in the order asked for

    def in_order(labels: set[int], term: _Term) -> list[int]:
        """That of the output if all are in it, and otherwise that of memory."""
        return sorted(
            labels, key=output.index if labels <= set(output) else lambda label: -abs(term.stride(label))
        )

    common, larger = set(a.labels) & set(b.labels), max(a, b, key=lambda term: term.array.size)
    batch, inner = in_order(common & needed, larger), in_order(common - needed, larger)
    rows, columns = in_order(set(a.labels) - common, a), in_order(set(b.labels) - common, b)
    product = Product(
        a.ordered(batch + rows + inner), b.ordered(batch + columns + inner), len(batch), len(inner)
    )
    return _Term(lower.multiply(product, epilogue), (*batch, *rows, *columns))


def _order(terms: list[_Term], output: Labels) -> list[tuple[int, ...]]:
    if len(terms) <= 2:
        return [(0, 1)] * (len(terms) - 1)
    opt_einsum = locks.imported("opt_einsum")
    *inputs, result = (
        "".join(map(opt_einsum.get_symbol, labels)) for labels in (*(t.labels for t in terms), output)
    )
    shapes = (term.array.shape for term in terms)
    return list(
        opt_einsum.contract_path(f"{','.join(inputs)}->{result}", *shapes, shapes=True, optimize="auto")[0]
    )


def _evaluate(terms: list[_Term], output: Labels, sizes: dict[int, int], epilogue: Epilogue) -> _Term:
    """`output` holds only labels that some term has. The result's own are in any order."""
    device, dtype = terms[0].array.device, terms[0].array.dtype
    summed = [
        label for label in dict.fromkeys(n for term in terms for n in term.labels) if label not in output
    ]
    shape, count = [sizes[label] for label in output], math.prod(sizes[label] for label in summed)
    is_small = count <= any_small.MOST_TERMS and count * math.prod(shape) <= any_small.MOST_WORK[device.kind]
    if not count or 0 in shape or (is_small and 1 < len(terms) <= any_small.MOST_OPERANDS):
        result = empty(shape, dtype, device)
        if count and result.size:
            kept, inner = (
                merged(Axis(sizes[label], tuple(term.stride(label) for term in terms)) for label in labels)
                for labels in (output, summed)
            )
            any_small.contract(result, [term.array for term in terms], kept, inner)
        else:
            fill(result, 0)
        return _Term(apply_epilogue(result, epilogue, dtype), output)

    def needed(others: Sequence[_Term]) -> set[int]:
        return {*output, *(label for other in others for label in other.labels)}

    terms = [_summed(term, needed(terms[:number] + terms[number + 1 :])) for number, term in enumerate(terms)]
    for step in _order(terms, output):
        chosen, terms = [terms[n] for n in step], [term for n, term in enumerate(terms) if n not in step]
        while len(chosen) > 1:
            a, b, *chosen = chosen
            chosen = [_pair(a, b, needed(terms + chosen), output, epilogue), *chosen]
        terms += chosen
    return terms[0]


def _sizes(operation: str, arrays: Sequence[Array], equation: Equation) -> dict[int, int]:
    sizes: dict[int, int] = {}
    for array, labels in zip(arrays, equation.inputs, strict=True):
        own = dict(zip(labels, array.shape, strict=True))
        for label, size in zip(labels, array.shape, strict=True):
            if size != own[label] or (size != 1 and sizes.get(label, 1) not in (1, size)):
                shapes = " and ".join(str(array.shape) for array in arrays)
                raise ValueError(f"{operation}: axes that go together differ in size, in shapes {shapes}")
            sizes[label] = size if size != 1 else sizes.get(label, 1)
    return sizes


def evaluate(operation: str, arrays: Sequence[Array], equation: Equation, epilogue: Epilogue) -> Array:
    """The result may be a permuted view, or a view of the one operand. An epilogue needs two operands."""
    sizes, dtype = (
        _sizes(operation, arrays, equation),
        result_type([x.dtype for x in arrays], arrays[0].device),
    )
    terms = [
        _term(x if x.dtype == dtype else copy(x, dtype), labels)
        for x, labels in zip(arrays, equation.inputs, strict=True)
    ]
    result = _evaluate(terms, tuple(label for label in equation.output if sizes[label] != 1), sizes, epilogue)
    return result.spread(equation.output, [sizes[label] for label in equation.output])


@primitive
def _gradient(gradient: Array, arrays: tuple[Array, ...], equation: Equation, number: int) -> Array:
    """A product is linear in each operand, so its gradient is the product of the others with the result's."""
    sizes, own = _sizes("gradient", arrays, equation), arrays[number]
    result = empty(own.shape, own.dtype, own.device)
    target = _term(result, equation.inputs[number])
    if target.array.size < result.size:  # off the diagonal
        fill(result, 0)
    pairs = [*zip(arrays, equation.inputs, strict=True), (gradient, equation.output)]
    others = [
        _term(x if x.dtype == gradient.dtype else copy(x, gradient.dtype), labels)
        for x, labels in pairs[:number] + pairs[number + 1 :]
    ]
    known = tuple(label for label in target.labels if any(label in other.labels for other in others))
    copy_into(
        target.array, _evaluate(others, known, sizes, Epilogue()).spread(target.labels, target.array.shape)
    )
    return result


def differentiable(operation: str, forward: Any, describe: Any, given: Sequence[Any]) -> Any:
    """`forward(*given)`, with gradients if a tensor needs them. `describe` gives the arrays' equation."""
    if not needs_gradient(*given):
        return forward(*given)

    def backward(gradient: Any, inputs: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
        (own, *arrays), restore = operands(operation, gradient, *inputs)
        equation = describe(*arrays)
        return [
            restore(_gradient(own, tuple(arrays), equation, n)) if need else None
            for n, need in enumerate(needs)
        ]

    return with_gradient(forward, backward, *given)
