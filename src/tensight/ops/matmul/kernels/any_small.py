"""A whole small contraction, of any number of operands, as one launch."""

import functools
import math
import operator
from collections.abc import Sequence

from tensight import kernel as k
from tensight.algorithms.axes import Axis, offsets
from tensight.algorithms.epilogue import accumulator_type
from tensight.array import Array, launch

MOST_TERMS = 128  # in each output's sum
MOST_OPERANDS = 7  # WebGPU may bind only eight arrays
MOST_WORK = {"cpu": 1 << 10, "cuda": 1 << 19, "webgpu": 1 << 19}  # outputs times terms


@k.kernel(block=(64, 1))
def _contract_small(
    out: k.Ref, arrays: tuple[k.Ref, ...], kept: tuple[Axis, ...], summed: tuple[Axis, ...], terms: k.Value
) -> None:
    """A thread computes one output. Each of the `kept` and `summed` axes has a stride for every array."""
    output, _ = k.position()
    starts, total = offsets(kept, output), k.var(0, accumulator_type(out.dtype))
    for term in k.loop(0, terms):
        operands = zip(arrays, starts, offsets(summed, term), strict=True)
        total.set(
            total
            + functools.reduce(operator.mul, (x[start + at].to(total.dtype) for x, start, at in operands))
        )
    out[output] = total


def contract(out: Array, arrays: Sequence[Array], kept: list[Axis], summed: list[Axis]) -> None:
    none = [Axis(1, (0,) * len(arrays))]
    terms = math.prod(axis.size for axis in summed)
    launch(_contract_small, out.size, out, tuple(arrays), tuple(kept or none), tuple(summed or none), terms)
