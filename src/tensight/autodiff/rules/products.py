"""Contractions, and the epilogue that products and convolutions share."""

from collections.abc import Callable
from typing import cast

import tensight as ts
from tensight.algorithms.epilogue import Epilogue
from tensight.array import Array
from tensight.autodiff.backward import Backward, Tape, rule
from tensight.ops.matmul.api import equation_of, product
from tensight.ops.matmul.contraction import Equation, labelled
from tensight.ops.matmul.einsum import contracted


@rule("contracted")
def _contracted(
    backward: Backward, g: Array, y: Array, name: str, equation: Equation, *arrays: Array
) -> None:
    """A contraction is linear in each operand, whose gradient is so the contraction of the others with `g`."""
    for number, x in enumerate(arrays):
        if not (backward.wants(x) and x.size):
            continue
        terms = [
            labelled(*pair) for pair in zip((*arrays, g), (*equation.inputs, equation.output), strict=True)
        ]
        target = terms.pop(number)
        known = tuple(label for label in target.labels if any(label in term.labels for term in terms))
        found = contracted(
            "gradient",
            Equation(tuple(term.labels for term in terms), known),
            *(term.array if term.array.dtype == g.dtype else term.array.astype(g.dtype) for term in terms),
        )
        backward.add(target.array, labelled(found, known).broadcast_to(target.labels, target.array.shape))


def before_activation(
    backward: Backward, g: Array, y: Array, epilogue: Epilogue, sums: Callable[[], Array]
) -> Array:
    """The gradient of the sums with their bias. `sums` computes those again, if the result does not say enough."""
    backward.add(epilogue.residual, g)
    if (name := epilogue.activation) is None:
        return g
    if name == "relu":
        return cast(Array, ts.where((y if epilogue.residual is None else sums()) > 0, g, 0))
    tape = Tape([sums()])
    return tape.gradients([(tape.run(getattr(ts, name), *tape.variables), g)])[0]


@rule("product")
def _product(backward: Backward, g: Array, y: Array, a: Array, b: Array, epilogue: Epilogue) -> None:
    g = before_activation(backward, g, y, epilogue, lambda: product(a, b, Epilogue(epilogue.bias)))
    backward.add(epilogue.bias, g)
    _contracted(backward, g, y, "matmul", equation_of(a, b), a, b)
