"""The order in which items go through the blocks of a map: planned on the host, and followed in the kernel.

A block or a vector that would stick out is moved back over the one before, and does a part of it again.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

from tensight import kernel as k

Corner: TypeAlias = list[k.Value]
"""A block's first coordinates: x, v and then the other axes."""

_PANEL = 150  # vectors; about what the CPU guesses for two loops, when it decides how many threads to use


class Block(NamedTuple):
    """An item's share of the first axis, x, and of the second, v."""

    across: int = 1
    down: int = 1
    tiled: bool = False
    """Whether items go through v in tiles. If not, one takes the whole of it."""
    repeats: int = 1
    """Blocks that a GPU's item takes, a subgroup's width apart, so that it has enough loads under way."""
    layers: int = 1
    """Results of the function that go to each target."""
    woven: bool = False
    """Whether an element's layers are neighbours, and the next element's follow them."""
    masked: bool = False
    """Whether x is shorter than the CPU's vector."""
    streamed: bool = False
    """Whether the CPU stores past its caches."""

    @property
    def cells(self) -> list[tuple[int, int]]:
        return [(u, v) for u in range(self.across) for v in range(self.down)]


def _digits(number: k.Value, bases: Sequence[k.Divisor]) -> list[k.Value]:
    """Least significant first."""
    digits = []
    for base in bases[:-1]:
        number, digit = base.divide(number)
        digits.append(digit)
    return [*digits, number]


class Numbered(NamedTuple):
    """Each block has a number."""

    bases: tuple[k.Divisor, ...]
    """Of a number's digits: x's, or a tile's two and the tiles' two; then one for each other axis."""
    last: Any
    last_x: Any
    last_v: Any

    def _locate(self, number: k.Value, block: Block) -> tuple[Corner, k.Value]:
        """The corner, and whether no other number stands for it."""
        digits = _digits(number, self.bases)
        if not block.tiled:
            return [digits[0] * block.across, k.constant(0, number.dtype), *digits[1:]], k.constant(
                True, k.bool_
            )
        # Neighbouring items share a tile, so that both ways through it use whole cache lines.
        x, v = ((digits[2 + axis] * self.bases[axis].size + digits[axis]) * block[axis] for axis in (0, 1))
        is_new = (x < self.last_x + block.across) & (v < self.last_v + block.down)
        return [k.minimum(x, self.last_x), k.minimum(v, self.last_v), *digits[4:]], is_new

    def turns(self, block: Block) -> Iterator[list[Corner]]:
        """The blocks that this item does together."""
        (x, subgroup), lanes = k.position(), k.target().lanes
        if block.repeats > 1:
            first = (x & -lanes) * block.repeats + (x & lanes - 1)
            numbers = (k.minimum(first + repeat * lanes, self.last) for repeat in range(block.repeats))
            yield [self._locate(number, block)[0] for number in numbers]
            return
        corner, is_new = self._locate(x if k.target().is_gpu else subgroup, block)
        with k.if_(is_new):
            yield [corner]


class Panels(NamedTuple):
    """Each subgroup of the CPU takes a few rows, or a part of one, so that a short row needs no division."""

    bases: tuple[k.Divisor, ...]
    """Of a subgroup's number: the panels along x, those along the third axis, and then each other axis."""
    width: Any
    height: Any
    columns: Any
    rows: Any

    def turns(self, block: Block) -> Iterator[list[Corner]]:
        (lane, subgroup), lanes = k.position(), k.target().lanes
        column, row, *others = _digits(subgroup, self.bases)
        left, top, v = column * self.columns, row * self.rows, k.constant(0, lane.dtype)
        right = k.minimum(self.width - left, self.columns) + left
        with k.if_(lane < self.width) if block.masked else nullcontext():
            for y in k.loop(top, k.minimum(self.height - top, self.rows) + top):
                for x in k.loop(left, right, lanes):
                    yield [[lane if block.masked else k.minimum(x, self.width - lanes) + lane, v, y, *others]]


def _parts(size: int, most: int) -> tuple[int, int]:
    """The size and the number of the fewest equal parts of up to `most` that cover `size`."""
    number = -(-size // most)
    return -(-size // number), number


def _tile(block: Block, target: k.Target) -> tuple[int, int]:
    """Its blocks along x and v. On CUDA it has more along the side where they are thin."""
    if target.kind != "cuda":
        return (8, 16) if target.is_gpu else (4, 16)
    return (16, 16) if block.across == block.down else (32, 8) if block.across < block.down else (8, 32)


def plan(sizes: Sequence[int], block: Block, target: k.Target, lanes: int) -> tuple[Numbered | Panels, int]:
    """The walk, and its number of items. On the CPU they are subgroups of `lanes`, and there are three axes or more."""
    x, v, *rest = sizes
    if not (target.is_gpu or block.tiled):
        vectors, across = _parts(-(-x // lanes), _PANEL)
        rows, down = _parts(rest[0], _PANEL // vectors)
        bases = [across, down, *rest[1:]]
        return Panels(tuple(map(k.divisor, bases)), x, rest[0], vectors * lanes, rows), math.prod(bases)
    counts = [-(-x // block.across), -(-v // block.down)]
    if block.tiled:
        within, tiles = zip(*map(_parts, counts, _tile(block, target)), strict=True)
        bases = [*within, *tiles, *rest]
    else:
        bases = [counts[0], *rest]
    count = math.prod(bases)
    walk = Numbered(tuple(map(k.divisor, bases)), count - 1, x - block.across, v - block.down)
    return walk, count if block.repeats == 1 else -(-count // (block.repeats * lanes)) * lanes
