"""A case at many sizes near its own, so that every call has one not seen before."""

import math
from collections.abc import Iterator

import numpy as np

from benchmarks.breadth.case import Case, Operand

SIZES = 48
"""Up to this many. The first third are for compiling, and the rest are timed."""
_FEWEST = 9
_STILL_TINY = 20_000  # elements

Sides = dict[int, int]
"""The new length of each side that varies, by its length in the case. Equal sides so stay equal."""


def _data_sides(case: Case) -> Iterator[int]:
    yield from case.sides
    for operand in case.operands:
        yield from (operand.shape[axis] for axis in operand.axes_that_vary())


def draw(case: Case, rng: np.random.Generator) -> list[Sides]:
    """Different sizes, or none if the case has too few.

    The two longest sides of the data vary. They only grow, which keeps windows, indices and counts valid.
    """
    longest = sorted(set(_data_sides(case)) - {1}, reverse=True)
    sides = longest[:1] + [side for side in longest[1:2] if side > 8]
    if not sides:
        return []
    elements = max(math.prod(shape) for shape in (case.sides, *(operand.shape for operand in case.operands)))
    enough, growth = math.ceil(SIZES ** (1 / len(sides))), max(1 / 4, _STILL_TINY / elements)
    reaches = [max(1, side // 8, min(enough, int(side * growth))) for side in sides]
    if math.prod(reaches) < _FEWEST:
        return []
    chosen = rng.choice(math.prod(reaches), min(SIZES, math.prod(reaches)), replace=False)
    steps = np.transpose(np.unravel_index(chosen, reaches)).tolist()
    return [{side: side + 1 + step for side, step in zip(sides, each, strict=True)} for each in steps]


def largest(sizes: list[Sides]) -> Sides:
    return {side: max(size[side] for size in sizes) for side in sizes[0]}


def resized(operand: Operand, size: Sides) -> Operand:
    vary = operand.axes_that_vary()
    shape = (size.get(side, side) if axis in vary else side for axis, side in enumerate(operand.shape))
    return operand._replace(shape=tuple(shape))
